"""Krum and Multi-Krum (Blanchard et al. 2017), and Bulyan (El Mhamdi et al. 2018)."""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerward.core.blocks import blocks, central_row, gram, squared_distances
from peerward.core.dither import round_into
from peerward.defences.classic.matrix import Inputs, MatrixRule, Mixed
from peerward.defences.classic.ordering import ranked

# Scores this close are equal but for rounding.
_TIE = 1e-5


def _ranking(rows: Sequence[Tensor], distances: np.ndarray, among: list[int], f: int) -> list[int]:
    """`among`, best first, by summed squared distance to the n − f − 2 nearest.

    Ties are common: with one nearest neighbour the closest pair always ties. They go to the row
    that is lower at the first coordinate where the two differ, whatever the order of the inputs.
    """
    nearest = np.sort(distances[np.ix_(among, among)], axis=1)[
        :, 1 : max(1, len(among) - f - 2) + 1
    ]
    score = dict(zip(among, nearest.sum(axis=1), strict=True))

    def compare(a: int, b: int) -> int:
        if abs(score[a] - score[b]) > _TIE * min(score[a], score[b]):
            return -1 if score[a] < score[b] else 1
        return _lexical(rows[a], rows[b])

    return sorted(among, key=cmp_to_key(compare))


def _lexical(a: Tensor, b: Tensor) -> int:
    for first, second in zip(a.split(4096), b.split(4096), strict=True):
        if len(differing := (first != second).nonzero()):
            return -1 if first[differing[0]] < second[differing[0]] else 1
    return 0


def _distances(rows: Sequence[Tensor]) -> np.ndarray:
    return squared_distances(gram(rows, central_row(rows)))


class Krum(MatrixRule):
    uses_f = True
    refusal = "too far from its nearest inputs"

    @classmethod
    def fewest(cls, f: int) -> int:
        return 2 * f + 3

    @classmethod
    def keeps(cls, n: int, f: int) -> int:
        return 1

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        rows, n = inputs.rows, len(inputs.rows)
        best = _ranking(rows, _distances(rows), list(range(n)), inputs.f)[: cls.keeps(n, inputs.f)]
        weights = np.zeros(n)
        weights[best] = 1 / len(best)
        return inputs.weighted(weights)


class MultiKrum(Krum):
    @classmethod
    def keeps(cls, n: int, f: int) -> int:
        return max(1, n - f)


class Bulyan(Krum):
    """Krum picks n − 2f rows; each coordinate averages the n − 4f nearest to their median."""

    @classmethod
    def fewest(cls, f: int) -> int:
        return 4 * f + 3

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        rows, f = inputs.rows, inputs.f
        distances, left, picked = _distances(rows), list(range(len(rows))), []
        for _ in range(max(1, len(rows) - 2 * f)):
            picked.append(_ranking(rows, distances, left, f)[0])
            left.remove(picked[-1])
        count, kept = len(picked), max(1, len(picked) - 2 * f)
        result = inputs.room.result_like(rows[0])
        for columns, matrix in blocks([rows[i] for i in picked]):
            ordered = torch.stack(list(ranked(matrix, 0, count))).double()
            twice_median = ordered[(count - 1) // 2] + ordered[count // 2]
            # The nearest values are a run of sorted ones. It starts above each low value that is
            # further from the median than the value which would replace it.
            first = (ordered[: count - kept] + ordered[kept:] < twice_median).sum(0)
            run = first + torch.arange(kept, device=first.device)[:, None]
            round_into(result[columns], ordered.gather(0, run).mean(0), inputs.room.seed)
        weights = np.zeros(len(rows))
        weights[picked] = 1 / count
        return Mixed(result, weights)
