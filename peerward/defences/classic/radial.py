"""Rules that weigh each input by its distance from a centre.

The centre stays in the span of the inputs, so they iterate on n×n inner products and pass over
the states only twice, however many iterations they take.
"""

import math
from typing import Any

import numpy as np

from peerward.core.blocks import central_row, gram, length
from peerward.core.options import Count, NonNegative, Positive, Share
from peerward.defences.base import RuleOptions
from peerward.defences.classic.matrix import Inputs, MatrixRule, Mixed


def _distances(products: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From each input to the weighted sum of them."""
    pull = products @ weights
    return np.sqrt(np.maximum(products.diagonal() - 2 * pull + weights @ pull, 0))


class GeometricMedianOptions(RuleOptions):
    iterations: Count = 200
    smoothing: Positive = 1e-6


class GeometricMedian(MatrixRule):
    """Pillutla et al. 2022: smoothed Weiszfeld steps from the mean."""

    Options = GeometricMedianOptions

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        products = gram(inputs.rows, central_row(inputs.rows))
        weights = np.full(len(products), 1 / len(products))
        for _ in range(options.iterations):
            weights = 1 / np.maximum(_distances(products, weights), options.smoothing)
            weights /= weights.sum()
        return inputs.weighted(weights)


class ClippingOptions(RuleOptions):
    iterations: Count = 1
    radius: Positive | None = None


class CenteredClipping(MatrixRule):
    """Karimireddy et al. 2021, from the node's own state. The radius defaults to the median."""

    Options = ClippingOptions
    measures_against_own = True

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        products = gram(inputs.rows, inputs.own)
        weights = np.zeros(len(products))
        radius = options.radius or float(np.median(_distances(products, weights)))
        for _ in range(options.iterations):
            lengths = np.maximum(_distances(products, weights), 1e-30)
            steps = np.minimum(1, radius / lengths) / len(products)
            weights = weights * (1 - steps.sum()) + steps
        return inputs.moved(weights, inputs.own)


class BalanceOptions(RuleOptions):
    gamma: Positive = 0.3
    kappa: NonNegative = 1.0
    own_weight: Share = 0.5


class Balance(MatrixRule):
    """Fang et al. 2024: takes neighbours within γ·exp(−κt/T) of the length of its own state."""

    Options = BalanceOptions
    measures_against_own = True
    refusal = "too far from this node's state"

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        lengths = np.sqrt(gram(inputs.rows, inputs.own).diagonal())
        reach = options.gamma * math.exp(-options.kappa * inputs.progress)
        near = lengths <= reach * length(inputs.own)
        if inputs.own_row is not None:
            near[inputs.own_row] = False
        return inputs.moved(near * (1 - options.own_weight) / max(1, near.sum()), inputs.own)
