"""The `privacy` section, and the models that it can cover."""

from pathlib import Path
from typing import Annotated

from pydantic import Field
from torch import nn

from peerward.core.errors import InputError, listed
from peerward.core.options import Count, Options, Positive


class PrivacyOptions(Options):
    """The last three keys each declare data that is not private, for the defence's audits."""

    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_norm: Positive = 1.0
    audit_data: Path | None = None
    audit_rows: Count | None = None
    audit_is_public: bool = False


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
