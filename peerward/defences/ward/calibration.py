"""Turns a score of any scale into guilt, by comparing it with honest scores."""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor

# Guilt is capped, so that one extreme score is not held against a neighbour for ever.
MOST_GUILT = 4.0
# A false alarm seldom reaches this guilt, so from here on a node acts without further evidence.
SETTLED = 1.4
# A backdoor leaves the same trace in every round and noise does not, so some tests add up rounds.
# This share of the sum is kept from one to the next.
KEPT = 0.7
# Another score counts as honest only up to this many times the median, or a second backdoor could
# serve as a decoy.
_MOST_HONEST = 2.0
# On skewed data they have a longer upper tail than a normal law, so their spread is widened.
_TAIL = 1.15
# A score in units of a neighbour's median says little if that is this many times the node's own.
# A larger site or another camera can cause it too, so it calls for a search and is no guilt.
BLURRED = 1.5


def limit(honest: Sequence[float], rate: float, noise: float) -> float:
    """Student's one-sided prediction limit, which another honest score passes at `rate`. `noise` is
    added to their deviation, so that scores which happen to agree do not make a finding of a small
    difference."""
    return statistics.fmean(honest) + _width(honest, rate, noise)


def guilt(score: float, honest: Sequence[float], rate: float, noise: float = 1e-12) -> float:
    """It is 0 at the mean honest score, and 1 at their `limit`."""
    found = (score - statistics.fmean(honest)) / _width(honest, rate, noise)
    return MOST_GUILT if math.isnan(found) else min(max(found, 0.0), MOST_GUILT)


def _width(honest: Sequence[float], rate: float, noise: float) -> float:
    deviation = math.hypot(statistics.stdev(honest), noise) * math.sqrt(1 + 1 / len(honest))
    return float(stdtrit(len(honest) - 1, 1 - rate)) * deviation


def odd_one(scores: Tensor, known: Collection[int], rate: float, noise: float) -> tuple[float, int]:
    """The guilt of the highest of one neighbour's scores, and its index. There is a score for each
    class, in units of their median, and the others serve as the honest ones. `known` are the
    targets of the backdoors that the node has found."""
    ranked, order = scores.sort(descending=True, stable=True)
    honest, first = ranked[1:].clamp(max=_MOST_HONEST), int(order[0])
    others = honest.mean().lerp(honest, _TAIL).tolist()
    # Any class could have come first, so they all share the rate, unless it was named beforehand.
    rivals = len(known if first in known else scores)
    return guilt(float(ranked[0]), others, rate / rivals, noise), first


def running_mean(record: dict[str, Any], key: str, values: Tensor) -> Tensor:
    """Over recent rounds. `record` keeps the sum, and the weight of the rounds in it."""
    total, weight = record.get(key, (torch.zeros(()), 0.0))
    total, weight = record[key] = [values + KEPT * total.cpu(), 1 + KEPT * weight]
    return total / weight
