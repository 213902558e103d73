"""An attack of your own: override the parts of `peerward.Attack` that it changes."""

from typing import Any

import torch

import peerward


class Shrink(peerward.Attack):
    """Sends its trained state, scaled by `factor`, which is a key under `attack`."""

    class Options(peerward.Attack.Options):  # type: ignore[valid-type,misc]
        factor: float = -3.0

    def craft(self, move: Any) -> torch.Tensor:
        return self.options.factor * move.trained
