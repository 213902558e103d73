"""Signs in the weights that a state has been edited, and not only trained."""

import torch
from torch import Tensor

from peerward.core.state import Schema

EDITED = "a few of its weights are edited, as to add a constant to some logits"
# Training spreads a shift over many weights, and moves none this many times as far as the node's.
_MOST_MOVE = 10.0
# Nor does it move a few weights this many times as far as all the others.
_STANDS_OUT = 4.0
# On one optimiser, honest sites move their layers in proportions that differ by under half of this.
_LOPSIDED = 3.0


def is_edited(theirs: Tensor, own: Tensor, move: float, classes: int) -> bool:
    """Whether a constant has been added to some logits. It is sought in two states' weights, since
    mean logits also differ between honest nodes whose classes differ.

    Such an edit stands out from the largest `move` of a weight in the node's update, and from the
    neighbour's other weights, which all differ if it is far.
    """
    gaps = (theirs - own).abs_()
    return float(gaps.max()) > _MOST_MOVE * move > 0 and few_stand_out(gaps, classes)


def few_stand_out(gaps: Tensor, classes: int) -> bool:
    """Whether the largest `gaps` between two states' weights could be a shift of some logits, which
    needs at most one weight for each class."""
    largest = gaps.topk(min(classes + 1, len(gaps))).values
    return bool(largest[0] > _STANDS_OUT * largest[-1])


def layer_moves(schema: Schema, state: Tensor, start: Tensor) -> Tensor:
    """How far each weight matrix is from the start. Biases are too small to be steady."""
    spans = [entry.span for entry in schema.floats if len(entry.shape) > 1]
    return torch.tensor([float(torch.dist(state[span], start[span])) for span in spans])


def is_lopsided(theirs: Tensor, own: Tensor) -> bool:
    """From two states' `layer_moves`: whether one layer has moved far further than the node's, and
    out of proportion to the rest. A larger site moves them all."""
    ratios = (theirs / own)[own > 0]
    return bool(len(ratios) and ratios.max() > _LOPSIDED * ratios.median().clamp(min=1))
