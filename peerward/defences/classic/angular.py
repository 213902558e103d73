"""Rules that compare the directions of updates, each taken from the node's starting state."""

from typing import Any

import numpy as np
import torch

from peerward.core.blocks import gram, weighted_sum
from peerward.core.buffers import blank_like
from peerward.core.options import NonNegative
from peerward.defences.base import RuleOptions
from peerward.defences.classic.matrix import Inputs, MatrixRule, Mixed

_TINY = 1e-30


def _geometry(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and norms of the updates, with the node's own added last."""
    products = gram([*inputs.rows, inputs.own], inputs.start)
    norms = np.sqrt(products.diagonal())
    return np.clip(products / np.maximum(np.outer(norms, norms), _TINY), -1, 1), norms


def _clipping(norms: np.ndarray, limit: float) -> np.ndarray:
    return np.where(norms > limit, limit / np.maximum(norms, _TINY), 1.0)


class CosL2(MatrixRule):
    """Drops the share β of neighbours least like the node; clips the rest to the median norm."""

    needs_own = measures_against_own = uses_f = True
    refusal = "its update points away from this node's"

    @classmethod
    def assumed(cls, options: RuleOptions, n: int) -> int:
        return super().assumed(options, n - 1)

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        cosines, norms = _geometry(inputs)
        others = [i for i in range(len(inputs.rows)) if i != inputs.own_row]
        others.sort(key=lambda i: (-round(cosines[-1, i], 6), norms[i]))
        kept = others[: max(1, len(others) - inputs.f)]
        weights = np.zeros(len(inputs.rows))
        weights[kept] = _clipping(norms[kept], float(np.median(norms[:-1])))
        if inputs.own_row is not None:
            weights[inputs.own_row] = 1
        return inputs.moved(weights / (len(kept) + (inputs.own_row is not None)), inputs.start)


class FlameOptions(RuleOptions):
    noise: NonNegative = 0.001


class Flame(MatrixRule):
    """Nguyen et al. 2022: the majority by cosine, clipped to the median norm, plus noise."""

    Options = FlameOptions
    refusal = "outside the majority cluster"

    @classmethod
    def fewest(cls, f: int) -> int:
        return 3

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        cosines, norms = _geometry(inputs)
        kept = _majority_cluster(1 - cosines[:-1, :-1])
        limit = float(np.median(norms[:-1]))
        weights = kept * _clipping(norms[:-1], limit) / kept.sum()
        noise = blank_like(inputs.start)
        for part in noise.split(1 << 20):
            part.copy_(torch.randn(len(part), generator=inputs.rng))
        shares = [*weights, 1 - weights.sum(), options.noise * limit]
        return Mixed(
            weighted_sum([*inputs.rows, inputs.start, noise], shares, inputs.room), weights
        )


def _majority_cluster(distances: np.ndarray) -> np.ndarray:
    from sklearn.cluster import HDBSCAN

    if len(distances) < 2:
        return np.ones(len(distances), bool)
    distances = np.maximum(distances.round(6), 1e-6)
    np.fill_diagonal(distances, 0)
    clusterer = HDBSCAN(
        min_cluster_size=len(distances) // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    return clusterer.fit_predict(distances) >= 0


class FlTrust(MatrixRule):
    """Cao et al. 2021, with the node's own update as the root of trust."""

    needs_own = measures_against_own = True
    refusal = "its update points away from this node's"

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        cosines, norms = _geometry(inputs)
        trust = np.maximum(cosines[-1, :-1], 0)
        scale = norms[-1] / np.maximum(norms[:-1], _TINY)
        return inputs.moved(trust * scale / max(trust.sum(), _TINY), inputs.start)
