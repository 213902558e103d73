"""What a state loses when it is stored or sent in fewer bits than its vector has.

A node keeps what rounding drops, and adds it back, so that small steps add up until they show.
"""

import torch
from torch import Tensor

from peerward.core.blocks import as_state
from peerward.core.state import Schema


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
        """Rounding to the nearest would leave neighbours that average one step apart for good."""
        rounded = vector.clone()
        for span, dtype in self._targets:
            rounded[span] = as_state(vector[span].float(), vector.new_empty(0, dtype=dtype), seed)
        return rounded
