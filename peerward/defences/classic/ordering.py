"""Sorting a block along its short axis, which `torch.sort` does slowly on a CPU."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Up to this many rows a sorting network of whole-row minima and maxima is quickest; past it,
# NumPy's vectorised sort of each column.
_NETWORK_ROWS = 32


def ranked(matrix: Tensor, low: int, high: int) -> Sequence[Tensor] | Tensor:
    """Each column's values of rank `low` to `high` − 1, one row a rank. Overwrites `matrix`."""
    if not matrix.is_cpu:
        return matrix.sort(dim=0).values[low:high]
    if len(matrix) > _NETWORK_ROWS:
        columns = matrix.T.contiguous()  # torch transposes in tiles, three times as fast as NumPy.
        columns.numpy().sort()
        return columns.T[low:high]
    rows = list(matrix.numpy())
    spare = np.empty_like(rows[0])
    for a, b, lesser, greater in _network(len(rows), low, high):
        if lesser:
            np.minimum(rows[a], rows[b], out=spare)
        if greater:
            np.maximum(rows[a], rows[b], out=rows[b])
        if lesser:
            rows[a], spare = spare, rows[a]
    return [torch.from_numpy(row) for row in rows[low:high]]


def middle_mean(matrix: Tensor, trim: int) -> Tensor:
    """Each column's mean without its `trim` largest and smallest. Overwrites `matrix`."""
    kept = ranked(matrix, trim, len(matrix) - trim)
    if isinstance(kept, Tensor):
        return (kept / len(kept)).sum(0)
    total = kept[0] / len(kept)
    for row in kept[1:]:
        total.add_(row, alpha=1 / len(kept))
    return total


@cache
def _network(n: int, low: int, high: int) -> list[tuple[int, int, bool, bool]]:
    """Batcher's merge exchange (Knuth, algorithm 5.2.2M), less what the wanted ranks never use."""
    pairs = []
    top = 1 << (n - 1).bit_length() >> 1
    p = top
    while p:
        q, r, gap = top, 0, p
        while gap:
            pairs += [(i, i + gap) for i in range(n - gap) if i & p == r]
            q, r, gap = q >> 1, p, q - p
        p >>= 1
    needed, steps = set(range(low, high)), []
    for a, b in reversed(pairs):
        if a in needed or b in needed:
            steps.append((a, b, a in needed, b in needed))
            needed |= {a, b}
    return steps[::-1]
