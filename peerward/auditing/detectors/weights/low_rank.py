"""A weight matrix's leading directions: to keep a sum of updates small, and to whiten by one."""

import math
from typing import Any

import torch
from torch import Tensor

from peerward.auditing.calibration import KEPT

# Only this many directions of a matrix are kept.
_RANK = 16
# This is added to the variances that whiten, whose mean is 1.
_DAMPING = 0.1


def factors(matrix: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """An orthonormal left factor and a right one, whose product has the leading directions. This
    is a randomised range finder with one power step (Halko et al., 2011)."""
    probes = torch.randn(matrix.shape[1], min(_RANK, *matrix.shape), generator=rng).to(matrix)
    left = torch.linalg.qr(matrix @ (matrix.T @ (matrix @ probes))).Q
    return left, left.T @ matrix


def add_update(state: dict[str, Any], key: str, update: Tensor, rng: torch.Generator) -> Tensor:
    """Adds an update of a finite length above 0 to the sum in `state[key]`. Returns the sum over
    its length: this update whole, and the leading directions of the earlier ones. Their other
    directions are taken for noise, and count only toward the length."""
    matrix, dropped = update, 0.0
    if key in state:
        left, right, dropped = state[key]
        matrix = update.addmm(left.to(update), right.to(update), alpha=KEPT)
    length = math.hypot(float(matrix.norm()), KEPT * dropped)
    unit = matrix / length
    left, right = factors(unit, rng)
    dropped = length * math.sqrt(max(0.0, 1 - float(right.square().sum())))
    state[key] = [left.bfloat16().contiguous(), (right * length).bfloat16(), dropped]
    return unit


class Whitening:
    """Rescales a matrix, so that directions in which `own`, of length 1, never pushes count for
    more. It is Shampoo's preconditioner (Gupta et al., 2018), at a low rank."""

    def __init__(self, own: Tensor, rng: torch.Generator) -> None:
        left, right = factors(own, rng)
        rotation, values, self._inputs = torch.linalg.svd(right, full_matrices=False)
        self._outputs, self.shares = (left @ rotation).T, values.square()

    def __call__(self, update: Tensor) -> Tensor:
        update = self._rows(update, self._inputs)
        return self._rows(update.T, self._outputs).T

    def _rows(self, rows: Tensor, directions: Tensor) -> Tensor:
        """All the other directions share the rest of the variance."""
        rank, width = directions.shape
        rest = width * (1 - self.shares.sum()).clamp(min=0) / max(1, width - rank)
        usual = (rest + _DAMPING).rsqrt()
        changes = ((width * self.shares).maximum(rest) + _DAMPING).rsqrt() - usual
        return rows * usual + (rows @ directions.T * changes) @ directions
