"""Noise and samples from the operating system's cryptographic generator. There is no seed."""

import os

import numpy as np
import torch
from torch import Tensor


def _uniform(count: int) -> Tensor:
    """Strictly between 0 and 1, with 52 random bits each."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2.0**52)


def gaussian(count: int) -> Tensor:
    """In double precision. Rounding the noised sum to single precision then hides the gaps between
    the values that can be drawn, which are what attacks on floating-point noise read."""
    return torch.special.ndtri(_uniform(count))


def poisson_sample(rows: int, rate: float) -> Tensor:
    """Each row is drawn on its own, as the accounting assumes."""
    return (_uniform(rows) < rate).nonzero().flatten()
