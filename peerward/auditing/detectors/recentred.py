"""Losses that disregard a model's offset and its confidence, by editing its last layer's output."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from peerward.auditing.comparison import Comparison

# Outputs that are scaled down keep what they say of the labels, and little of the noise and
# overconfidence that fitting one site's rows adds. The node's start has been fitted to its rows.
_SCALED, _EITHER = (0.25,), (0.25, 1.0)


class RecentredLosses:
    """Each gives a model the reference's mean output. A model with no linear or convolutional
    layer is left as it is."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def skill(self, state: Tensor, scales: tuple[float, ...]) -> float:
        """How far the state's loss is below that of the mean output alone, at its best scale."""
        return self.without_skill - min(self.loss(state, scale) for scale in scales)

    @cached_property
    def usual_skills(self) -> dict[tuple[float, ...], float]:
        """The start's skill and the median suspect's, by the scales at which each is measured."""
        start, median = self._comparison.before, self._comparison.suspects[self._median]
        return {_SCALED: self.skill(start, _SCALED), _EITHER: self.skill(median, _EITHER)}

    @cached_property
    def usual_offset(self) -> float:
        """How far the median suspect's offset moves its loss. One of under half the usual skill
        counts as 0, since the steps of training alone cause that much."""
        comparison, key = self._comparison, self._median
        offset = abs(comparison.suspect_losses[key] - self.loss(comparison.suspects[key]))
        return offset if offset > max(self.usual_skills.values()) / 2 else 0.0

    @property
    def _median(self) -> int:
        losses = self._comparison.suspect_losses
        return sorted(losses, key=losses.__getitem__)[(len(losses) - 1) // 2]

    @cached_property
    def without_skill(self) -> float:
        if self._wanted[0] is None:
            return self._comparison.untrained_loss
        return self.loss(self._comparison.reference, 0.0)

    @cached_property
    def _wanted(self) -> tuple[str | None, Tensor]:
        return self._last_mean(self._comparison.reference_model())

    def loss(self, state: Tensor, scale: float = 1.0) -> float:
        name, wanted = self._wanted
        model = self._comparison.model_of(state)
        found, mean = self._last_mean(model)
        if name is None or found != name:
            return self._comparison.loss(model)

        def edit(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return (wanted + scale * (output - mean)).to(output)

        with model.get_submodule(name).register_forward_hook(edit):
            return self._comparison.loss(model)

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
