"""A trigger's score: its gain beyond the node's own, over a yardstick that grows as gains do."""

import torch
from torch import Tensor

# A node that holds much of a class responds to its real features up to about this many times as
# strongly as a node that holds little of it.
_NATURAL = 2.0
# The yardstick's bounds, in units of the two models' ordinary disagreement.
_LEAST, _MOST = 0.15, 1.6


def excess(gain: Tensor, own: Tensor) -> Tensor:
    """The part of a suspect's gain that the node's own does not explain."""
    return gain - _NATURAL * own.clamp(min=0)


def yardstick(stir: Tensor, spread: Tensor, classes: int, fitted: bool = False) -> Tensor:
    """The stir. With few classes there is little to stir, and the ordinary disagreement takes over.

    A trigger that was `fitted` to this very state may be an adversarial example, which any deep
    network has, and which stirs much. That does not last to another state. So there the stir
    counts only up to a bound, since an attacker can stir on purpose.
    """
    whole = stir.hypot(spread * max(_LEAST, 2 / classes))
    return whole if fitted else torch.minimum(whole, _MOST * spread)
