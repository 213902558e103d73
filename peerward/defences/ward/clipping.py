"""Bounds how far a neighbour can move the node."""

import math

import numpy as np
import torch
from torch import Tensor

from peerward.auditing.comparison import Comparison
from peerward.core.blocks import distance
from peerward.core.state import Schema
from peerward.defences.base import Round
from peerward.defences.ward.verdicts import Gaps, Memory

# This is BatchNorm's own floor under a variance.
_EPSILON = 1e-5


def in_yardsticks(comparison: Comparison, gaps: Gaps, memory: Memory) -> dict[int, float]:
    """By neighbour, the greater of its two `distances`, each in units of its own yardstick.

    A small or slow site's own update would be too short a yardstick. So it is the longest of three:
    the node's last update, the distance of its nearest other neighbour, and the distance at which
    this neighbour last lowered the node's loss.
    """
    if comparison.start is not None:
        memory["own"] = distances(comparison, comparison.start)
    lengths = {}
    for node, gap in gaps.items():
        if comparison.suspect_losses[node] < comparison.start_loss and np.isfinite(gap).all():
            memory[str(node)] = gap
        nearest = np.min([gaps[other] for other in gaps if other != node] or [[0, 0]], axis=0)
        remembered = np.maximum(memory.get("own", 0.0), memory.get(str(node), 0.0))
        ratios = torch.tensor(np.array(gap)) / torch.tensor(np.maximum(remembered, nearest))
        lengths[node] = float(ratios.nan_to_num(0, math.inf).max())
    return lengths


def distances(comparison: Comparison, state: Tensor) -> list[float]:
    """From the node's state: the whole distance, and the largest root mean square of a matrix's
    differences, since a long move in a small layer hardly shows in the whole."""
    schema, own = comparison.models.schema, comparison.reference
    spans = [entry.span for entry in schema.floats if len(entry.shape) > 1 and all(entry.shape)]
    means = [distance(own[at], state[at]) / math.sqrt(at.stop - at.start) for at in spans]
    return [schema.distance(own, state), max(means, default=0.0)]


def clip_statistics(schema: Schema, state: Tensor, view: Round) -> Tensor:
    """The state with each running mean held to within one of the node's deviations, and each
    deviation to twice the node's. They are in the data's units, so distances leave them out."""
    spans, clipped, own = {entry.name: entry.span for entry in schema.statistics}, state, view.own
    for name, span in spans.items():
        variance = spans.get(name.replace("running_mean", "running_var"))
        if variance is None:
            continue
        deviation = (own[variance] + _EPSILON).sqrt()
        if span == variance:
            bounded = state[span].clamp(max=(2 * deviation).square())
        else:
            bounded = state[span].clamp(own[span] - deviation, own[span] + deviation)
        if not torch.equal(bounded, state[span]):
            clipped = view.room.editable(state) if clipped is state else clipped
            clipped[span] = bounded
    return clipped
