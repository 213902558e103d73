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
_FLOOR = 0.1


def scores(
    theirs: Change, own: Change, shape: torch.Size, leeway: Tensor, record: dict[str, Any]
) -> ClassScores:
    """`own` is the change from the node's own training. `record` holds the running means."""
    turns, own_turns = (_turns(each, shape) for each in (theirs, own))
    usual, own_usual = (each.median(0, keepdim=True).values + _FLOOR for each in (turns, own_turns))
    peaks = calibration.running_mean(record, "peaks", _over_median(turns / usual).sqrt()).amax(1)
    values = lessened(_over_median(peaks[None])[0], leeway)
    # An attacker can hide its target by turning every class at that place.
    crowding = float(_over_median(usual / own_usual).sqrt().max())
    cause = "one small place in a picture moves it"
    return ClassScores(values, _NOISE, cause, crowding > calibration.BLURRED)


def _turns(change: Change, shape: torch.Size) -> Tensor:
    """By class and place, the squared turn, in units of that class's median place."""
    rows, columns = (min(side, _SIDE) for side in shape[1:])
    squares = change.across.view(-1, *shape).square().sum(1)
    return _over_median(functional.adaptive_avg_pool2d(squares, (rows, columns)).flatten(1).cpu())


def _over_median(values: Tensor) -> Tensor:
    return (values / values.median(1, keepdim=True).values).nan_to_num(0, None, 0)
