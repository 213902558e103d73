"""Measures a site's `local` BatchNorm statistics anew, for weights that mixing has just changed.

Training left them fitted to the site's own weights. Kept as they were, they would cost the mixed
model all that it gains from having its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from peerward.tasks.base import Samples
from peerward.tasks.batches import length_of
from peerward.tasks.working_models import WorkingModels

# The statistics are those of this many samples, and of no fewer values in a channel than the last.
_SAMPLES, _BATCH, _LEAST_VALUES = 512, 64, 16


class _Moments:
    """A hook that sets a layer's statistics to those of all the inputs that it has had."""

    def __init__(self) -> None:
        self._count = 0
        self._sum: Any = 0.0
        self._squares: Any = 0.0

    def __call__(self, layer: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        channels = inputs[0].transpose(0, 1).flatten(1).float()
        variance, mean = (each.cpu().double() for each in torch.var_mean(channels, 1, correction=0))
        count = channels.shape[1]
        self._count += count
        self._sum += count * mean
        self._squares += count * (variance + mean.square())
        mean = self._sum / self._count
        variance = (self._squares / self._count - mean.square()).clamp(min=0)
        if self._count >= _LEAST_VALUES and variance.isfinite().all():
            assert layer.running_mean is not None and layer.running_var is not None
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)


@torch.no_grad()
def refresh_statistics(
    models: WorkingModels, vector: Tensor, data: Samples | Sequence[Any], rng: torch.Generator
) -> None:
    """Changes `models.personal`. A frozen layer keeps its statistics."""
    own = models.personal.state_dict()
    names = {name.removesuffix(".running_var") for name in own if name.endswith(".running_var")}
    names -= set(models.frozen_norms)
    if not (names and models.objective and data):
        return
    model = models.load_scratch(vector)
    with ExitStack() as hooks:
        for layer in map(model.get_submodule, names):
            if isinstance(layer, _BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(_Moments()))
        for batch in _some_batches(data, rng):
            models.audit_objective.loss(model, batch)
    models.personal.load_state_dict(model.state_dict())


def _some_batches(data: Samples | Sequence[Any], rng: torch.Generator) -> Iterator[Any]:
    order = torch.randperm(len(data), generator=rng)
    if isinstance(data, Samples):
        yield from (data[rows] for rows in order[:_SAMPLES].split(_BATCH))
        return
    count = 0
    for at in order.tolist():
        yield data[at]
        if (count := count + length_of(data[at])) >= _SAMPLES:
            return
