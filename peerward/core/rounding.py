"""What a state loses when it is stored or sent in fewer bits than its vector has.

A node keeps what rounding drops, and adds it back, so that small steps add up until they show.
"""

import torch
from torch import Tensor

from peerward.core.state import Schema, generator

# A threshold stays this far from 0 and 1, so that a mean's own rounding error moves no value.
_MARGIN = 2.0**-8


class Rounding:
    """To each tensor's own dtype, or to `dtype`. It is false if no value is ever rounded."""

    def __init__(self, schema: Schema, dtype: torch.dtype | None = None) -> None:
        targets = ((entry.span, dtype or entry.dtype) for entry in schema.floats)
        self._targets = [(span, kind) for span, kind in targets if kind != schema.dtype]
        self._statistics = [entry.span for entry in schema.statistics]

    def __bool__(self) -> bool:
        return bool(self._targets)

    def nearest(self, vector: Tensor) -> Tensor:
        rounded = vector.clone()
        for span, dtype in self._targets:
            rounded[span] = vector[span].to(dtype)
        return rounded

    def dropped(self, vector: Tensor) -> Tensor:
        """It is zero for running statistics, where adding it back could make a variance
        negative."""
        dropped = self.nearest(vector).neg_().add_(vector)
        for span in self._statistics:
            dropped[span] = 0
        return dropped

    def stochastic(self, vector: Tensor, seed: int) -> Tensor:
        """Rounds each value up or down at random, without bias.

        Nodes that share the seed and keep averaging end on the same values. Rounding to the nearest
        would leave neighbours one step apart for good.
        """
        rounded, rng = vector.clone(), generator(seed)
        for span, dtype in self._targets:
            values = vector[span]
            nearest = values.to(dtype)
            below = nearest.nextafter(nearest.new_tensor(-torch.inf))
            low = nearest.where(nearest <= values, below)
            high = low.nextafter(low.new_tensor(torch.inf))
            share = (values - low) / (high.to(values) - low)
            threshold = torch.rand(len(values), generator=rng).clamp_(_MARGIN, 1 - _MARGIN)
            rounded[span] = high.where(share > threshold.to(share), low)
        return rounded
