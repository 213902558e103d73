"""Tries a copy of a script's model on a few rows, for what the accounting assumes of a step.

Clipping bounds what a row adds only if each row has a gradient of its own, which no other row
changes, and if nothing but the optimiser changes the model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.autocast import ignore_autocast
from peerward.core.errors import InputError, listed, users_code
from peerward.core.randomness import seeded
from peerward.core.state import changed_since, sums_of_bits
from peerward.privacy.rows import PrivateRows
from peerward.tasks.batches import tensors_of, to_device
from peerward.tasks.outputs import main_output
from peerward.tasks.own.objective import has_own_loss, transformers_loss, usual_outputs
from peerward.tasks.twin import copy_of

# A few rows are watched, in batches with each of several groups of others.
_WATCHED, _GROUP, _GROUPS = 3, 4, 6
# Rounding moves a row's gradient by far less than this share of its length.
_ROUNDING = 0.01
_DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
_OPACUS_NEEDS = (
    "A layer that trains must get the rows along its first dimension, its output must not be "
    "changed in place, as by ReLU(inplace=True) or +=, and a block with parameters of its own must "
    "draw nothing at random, as stochastic depth does. Change that layer, or freeze it."
)


class Trial:
    """Without a `loss`, a made-up one of the model's outputs serves, so only the model is tried."""

    def __init__(
        self,
        model: nn.Module,
        rows: PrivateRows,
        loss: Callable[..., Any] | None,
        device: torch.device,
    ) -> None:
        self._model = copy_of(model).train()
        self._rows, self._loss, self._device = rows, loss, device
        ignore_autocast(self._model, device)
        self._trained = {n: p for n, p in self._model.named_parameters() if p.requires_grad}

    def require_sound(self) -> None:
        before = sums_of_bits(self._model)
        with seeded(0, self._device):
            samples = self._rows.spread(_WATCHED + _GROUP * _GROUPS)
        # Each group has rows from all over the data, and so have the watched ones.
        stride = len(samples) // _WATCHED
        watched, others = samples[::stride], [s for at, s in enumerate(samples) if at % stride]
        groups = [others[at : at + _GROUP] for at in range(0, len(others), _GROUP)]
        self._add_hooks(watched)
        first, shapes = self._gradients([*watched, *groups[0]])
        if changed := changed_since(before, self._model):
            raise InputError(
                f"A pass over a batch changes {listed(changed, 3)}, which no noise protects. Keep "
                "what counts or averages the data outside the model."
            )
        # A model with random draws of its own repeats them only for batches of the same shape.
        is_random = _differ(first, self._gradients([*watched, *groups[0]], seed=1)[0])
        for group in (*groups[1:], []):
            found, its_shapes = self._gradients([*watched, *group])
            if (its_shapes == shapes or not is_random) and _differ(first, found):
                raise InputError(
                    "A row's gradient depends on the other rows of its batch, so clipping does not "
                    "bound what one row adds. The model must treat each row alone, padding "
                    "included, and the loss must be the plain mean of the rows' own losses: no "
                    "sum, no mean over tokens or by class weights, and no term that compares rows."
                )

    def _add_hooks(self, samples: Sequence[Any]) -> None:
        """A pass without them comes first, so that a fault of the loss is not laid to Opacus."""
        from opacus import GradSampleModule

        fix = "Give join loss=, the function loss(model, batch) that the loop trains by."
        problem = "The model cannot be tried on the loader's batches"
        with seeded(0, self._device), users_code(problem, fix):
            self._loss_on(to_device(self._rows.collate(samples), self._device), len(samples))
        with users_code("Opacus cannot take this model", "See its ModuleValidator."):
            GradSampleModule(self._model)

    def _gradients(self, samples: Sequence[Any], seed: int = 0) -> tuple[Tensor, list[Any]]:
        """Those of the watched rows, end to end, and the shapes of the batch."""
        for parameter in self._trained.values():
            parameter.grad = parameter.grad_sample = None  # type: ignore[attr-defined]
        with seeded(seed, self._device), torch.enable_grad(), _WithoutDropout():
            batch = to_device(self._rows.collate(samples), self._device)
            with users_code("Opacus cannot take each row's gradient in this model", _OPACUS_NEEDS):
                self._loss_on(batch, len(samples)).backward()
        rows = row_gradients(self._trained, len(samples))
        found = torch.cat([each[:_WATCHED].flatten() for each in rows]).nan_to_num(0, 0, 0)
        return found, [tensor.shape for tensor in tensors_of(batch).values()]

    def _loss_on(self, batch: Any, count: int) -> Tensor:
        model = self._model
        if loss := self._loss or (transformers_loss if has_own_loss(model, batch) else None):
            return loss(model, batch)
        outputs = main_output(usual_outputs(model, batch))
        # Only the first place of a sequence is there whatever the padding.
        firsts = outputs.reshape(count, -1)[:, : outputs.shape[-1]]
        return (firsts + 1).sin().sum() / count


def row_gradients(trained: dict[str, Any], count: int) -> list[Tensor]:
    """Each parameter's gradients for the `count` rows of a batch, after its backward pass."""
    for name, parameter in trained.items():
        if parameter.grad_sample is None:
            if parameter.grad is not None and parameter.grad.any():
                raise InputError(
                    f"Opacus has no gradient of {name} for each row, as it is used outside its own "
                    "layer's forward, or in evaluation mode. Use it only there, or freeze it."
                )
            parameter.grad_sample = parameter.new_zeros(count, *parameter.shape)
        elif isinstance(parameter.grad_sample, list):
            raise InputError("A private step takes one backward pass, over one whole batch.")
        elif len(parameter.grad_sample) != count:
            raise InputError(
                f"Opacus would clip {len(parameter.grad_sample)} gradients of {name} for a batch "
                f"of {count} rows. Every layer that trains must get one entry for each row along "
                "its first dimension: put the batch before time, do not merge the two, and expand "
                "an input that the rows share, such as position_ids. Or freeze that layer before "
                "join."
            )
    return [parameter.grad_sample for parameter in trained.values()]


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() > _ROUNDING * first.norm())


class _WithoutDropout(torch.overrides.TorchFunctionMode):
    """Its masks depend on a batch's shape. Evaluation mode would also hide what the trial is
    for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            return args[0]
        if kwargs and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs or {})
