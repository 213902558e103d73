"""Losses that disregard a model's offset and its confidence, by editing its last layer's output."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from peerward.auditing.comparison import Comparison

# Skill is measured with the outputs at these scales, so that a model which is too sure keeps it.
_SCALES = (1.0, 0.25)


class RecentredLosses:
    """Each gives a model the reference's mean output. A model with no linear or convolutional
    layer is left as it is."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def loss(self, state: Tensor) -> float:
        return self._losses(state, (1.0,))[0]

    def skill(self, state: Tensor) -> float:
        """How far the state's loss can be below that of the mean output alone."""
        return self._without_skill - min(self._losses(state, _SCALES))

    @cached_property
    def _without_skill(self) -> float:
        if self._wanted[0] is None:
            return self._comparison.untrained_loss
        return self._losses(self._comparison.reference, (0.0,))[0]

    @cached_property
    def _wanted(self) -> tuple[str | None, Tensor]:
        return self._last_mean(self._comparison.reference_model())

    def _losses(self, state: Tensor, scales: tuple[float, ...]) -> list[float]:
        name, wanted = self._wanted
        model = self._comparison.model_of(state)
        found, mean = self._last_mean(model)
        if name is None or found != name:
            return [self._comparison.loss(model)]

        def edit(scale: float, _: nn.Module, __: Any, output: Tensor) -> Tensor:
            return (wanted + scale * (output - mean)).to(output)

        losses = []
        for scale in scales:
            with model.get_submodule(name).register_forward_hook(partial(edit, scale)):
                losses.append(self._comparison.loss(model))
        return losses

    def _last_mean(self, model: nn.Module) -> tuple[str | None, Tensor]:
        """The name of the layer that runs last, and the mean of each of its outputs."""
        means: list[tuple[str, Tensor]] = []

        def record(name: str, layer: nn.Module, _: Any, output: Tensor) -> None:
            if isinstance(layer, nn.Linear):
                mean = output.reshape(-1, output.shape[-1]).float().mean(0)
            else:
                mean = output.float().mean([0, *range(2, output.ndim)], keepdim=True)
            means.append((name, mean))

        with ExitStack() as hooks:
            for name, layer in model.named_modules():
                if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
                    hooks.enter_context(layer.register_forward_hook(partial(record, name)))
            self._comparison.loss(model)
        if not means:
            return None, torch.zeros(())
        last = means[-1][0]
        return last, torch.stack([mean for name, mean in means if name == last]).mean(0)
