"""The sum of a weight matrix's recent updates, kept in a small part of the matrix's memory."""

import math
from typing import Any

import torch
from torch import Tensor

from peerward.auditing.calibration import KEPT

# Only this many directions are kept from one round to the next.
_RANK = 16


def add_update(state: dict[str, Any], key: str, update: Tensor, rng: torch.Generator) -> Tensor:
    """Adds an update of a finite length above 0 to the sum in `state[key]`. Returns the sum over
    its length.

    The result has this update whole, and the leading directions of the earlier ones. Their other
    directions are taken for noise, and count only toward the length.
    """
    matrix, dropped = update, 0.0
    if key in state:
        left, right, dropped = state[key]
        matrix = update.addmm(left.to(update), right.to(update), alpha=KEPT)
    length = math.hypot(float(matrix.norm()), KEPT * dropped)
    unit = matrix / length
    # This is a randomised range finder with one power step (Halko et al., 2011).
    probes = torch.randn(unit.shape[1], min(_RANK, *unit.shape), generator=rng).to(unit)
    left = torch.linalg.qr(unit @ (unit.T @ (unit @ probes))).Q
    right = left.T @ unit
    dropped = length * math.sqrt(max(0.0, 1 - float(right.square().sum())))
    state[key] = [left.bfloat16().contiguous(), (right * length).bfloat16(), dropped]
    return unit
