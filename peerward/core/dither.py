"""Stochastic rounding from float32 to half precision.

Rounding to the nearest would undo any change of under half a step, in every round. This has no
bias, so small changes add up. Nodes with the same seed round alike, so those that keep averaging
end on the same values.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

# The thresholds repeat after this many values.
_PERIOD = 1 << 18
# A threshold stays this share of a step from both ends, so that a mean's own rounding error moves
# no value.
_MARGIN = 2.0**-8


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of this one are added up."""
    return torch.promote_types(dtype, torch.float32)


def round_into(target: Tensor, values: Tensor, seed: int) -> None:
    """Copies a vector, rounding each value up or down at random. It overwrites `values`."""
    if target.dtype != wide(target.dtype):
        values = values.float()
        dropped = round(math.log2(torch.finfo(target.dtype).eps / torch.finfo(values.dtype).eps))
        bits, thresholds = values.view(torch.int32), _thresholds(seed, dropped).to(values.device)
        whole = len(bits) // _PERIOD * _PERIOD
        bits[:whole].view(-1, _PERIOD).add_(thresholds)
        bits[whole:].add_(thresholds[: len(bits) - whole])
        bits.bitwise_and_(-1 << dropped)
    target.copy_(values)


@lru_cache(maxsize=2)
def _thresholds(seed: int, bits: int) -> Tensor:
    margin, rng = int(_MARGIN * (1 << bits)), torch.Generator().manual_seed(seed)
    return torch.randint(margin, (1 << bits) - margin, (_PERIOD,), generator=rng, dtype=torch.int32)
