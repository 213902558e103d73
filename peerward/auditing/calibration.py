"""Turns a statistic of any scale into a score, by comparing it with honest values."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor

# The built-in thresholds were set for this share of honest states refused.
USUAL_RATE = 0.02
# A backdoor leaves the same trace in every round and noise does not, so detectors add up rounds.
# This share of a sum is kept from one round to the next.
KEPT = 0.8


def caution(rate: float) -> float:
    """The factor on a fixed threshold: this rate's normal quantile over the usual rate's."""
    quantile = statistics.NormalDist().inv_cdf
    return quantile(rate) / quantile(USUAL_RATE)


def score_against(value: float, honest: Sequence[float], rate: float, noise: float) -> float:
    """A score that is 0 at the mean of the honest values, and 1 at Student's one-sided prediction
    limit, which another honest value passes at `rate`. `noise` is added to their deviation, so that
    values which happen to agree do not make a finding of a small difference."""
    deviation = math.hypot(statistics.stdev(honest), noise) * math.sqrt(1 + 1 / len(honest))
    width = float(stdtrit(len(honest) - 1, 1 - rate)) * deviation
    return (value - statistics.fmean(honest)) / width


def running_mean(state: dict[str, Any], key: str, values: Tensor) -> Tensor:
    """The mean over recent rounds. `state[key]` keeps the sum, and the weight of its rounds."""
    total, weight = state.get(key, (torch.zeros(()), 0.0))
    total = values + KEPT * total.to(values)
    weight = 1 + KEPT * weight
    state[key] = [total, weight]
    return total / weight
