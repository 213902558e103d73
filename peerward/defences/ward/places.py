"""The place test, which finds a sticker without searching for it.

A sticker turns one class's slope at one place in the picture. Skewed data turns some classes more
than others, and the subject of the pictures turns some places more than others. Both are divided
out, so honest scores hardly depend on the skew.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peerward.defences.ward import calibration
from peerward.defences.ward.by_class import ClassScores, lessened
from peerward.defences.ward.slopes import Change

# The noise of the measurement, in units of the median class's. A real symbol has a place too.
_NOISE = 0.22
# A finer map is pooled to this many places on a side, each about the size of a sticker.
_SIDE = 8
# This share of the usual turn is added to each place's, since training may never reach a blank one.
_FLOOR = 0.05
# Two honest models drift apart at a place that is withheld, which adds this much to its leeway.
_DRIFT = 0.5
# They also drift where either withholds from a third, so once withholding has begun, every class
# at one place can turn up to this many times as far as the node's own.
_CROWDED = 2.25


def scores(
    theirs: Change, own: Change, shape: torch.Size, leeway: Tensor, record: dict[str, Any]
) -> ClassScores:
    """`own` is the change from the node's own training. `record` holds the running means."""
    turns, own_turns = (by_place(each.across, shape) for each in (theirs, own))
    usual, own_usual = (each.median(0, keepdim=True).values + _FLOOR for each in (turns, own_turns))
    peaks = calibration.running_mean(record, "peaks", _over_median(turns / usual))
    withheld = withheld_of_late(record)
    highest = lessened(peaks, 1 + _DRIFT * withheld).amax(1)
    values = lessened(_over_median(highest[None])[0], leeway)
    # An attacker can hide its target by turning every class at that place.
    crowding = float((_over_median(usual / own_usual) * (1 - withheld)).max())
    cause = "one small place in a picture moves it"
    most = _CROWDED if withheld.any() else calibration.BLURRED
    return ClassScores(values, _NOISE, cause, crowding > most, peaks)


def withheld_of_late(record: dict[str, Any]) -> Tensor:
    """By place, a share that nears 1 the longer the place has been withheld from this neighbour."""
    share: Tensor = record.get("withheld", torch.zeros(()))
    return share.cpu()


def grid(shape: torch.Size) -> tuple[int, int]:
    """The rows and columns of places in a map of this shape."""
    return min(shape[1], _SIDE), min(shape[2], _SIDE)


def by_place(slopes: Tensor, shape: torch.Size) -> Tensor:
    """By class and place, the size of slopes or of their turns, in units of that class's median
    place. Sizes are not squared, as a sticker moves many channels and a real symbol a few."""
    sizes = slopes.view(-1, *shape).abs().sum(1)
    return _over_median(functional.adaptive_avg_pool2d(sizes, grid(shape)).flatten(1).cpu())


def _over_median(values: Tensor) -> Tensor:
    return (values / values.median(1, keepdim=True).values).nan_to_num(0, None, 0)
