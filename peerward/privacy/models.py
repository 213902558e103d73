"""The models and training aids that private training refuses on sight."""

from typing import Any

import torch
from torch import nn

from peerward.core.attributes import reachable
from peerward.core.errors import InputError, listed

SCALER = (
    "Private training cannot use a GradScaler: it skips a step by the raw gradient, so one row "
    "would decide whether the model changes. Call loss.backward() and optimizer.step() without it."
)


def refuse_statistics(model: nn.Module) -> None:
    """BatchNorm also mixes the rows of a batch, so clipping a row's gradient bounds nothing."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        or getattr(module, "running_mean", None) is not None
    ]
    if names:
        raise InputError(
            f"Private training cannot cover the batch statistics of {listed(names, 3)}. Use a "
            "model with GroupNorm or LayerNorm, as opacus.validators.ModuleValidator.fix gives."
        )


def refuse_layers(model: nn.Module) -> None:
    """For a script's model, whose rows' gradients Opacus takes from one backward pass."""
    refuse_statistics(model)
    refuse_own_engine(model)
    for name, module in model.named_modules():
        layer = f"{name or 'the model'} ({type(module).__name__})"
        is_trained = any(parameter.requires_grad for parameter in module.parameters())
        if is_trained and isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            raise InputError(
                f"Opacus cannot take each row's gradient in {layer}. Before join, build the model "
                "with opacus.layers' DPLSTM, DPGRU, DPRNN or DPMultiheadAttention in its place, "
                "or freeze it."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"With max_norm, {layer} shortens the vectors that are looked up, so the model "
                "would show which ids the data holds. Remove max_norm."
            )
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.element_size() < 4:
            raise InputError(
                f"Private training cannot cover {name}, which is {parameter.dtype}: one row would "
                "change how every other row's gradient is rounded. Call model.float() before join."
            )


def refuse_scalers(keep: Any) -> None:
    kept = reachable(*keep.values()) if isinstance(keep, dict) else reachable(keep)
    if any(isinstance(item, torch.amp.GradScaler) and item.is_enabled() for item in kept):
        raise InputError(SCALER)


def refuse_own_engine(model: nn.Module) -> None:
    """For a site that audits or keeps a ledger. Opacus marks each parameter that it watches."""
    if any(hasattr(parameter, "grad_sample") for parameter in model.parameters()):
        raise InputError(
            "The model has the hooks of Opacus's PrivacyEngine, which accounts neither for a "
            "defence's audits nor for a round that is trained twice. Remove it, give the site "
            "'privacy: {epsilon, delta}', and call peer.make_private(optimizer, loader, epochs)."
        )
