"""Finds a constant that has been added to some logits. It is sought in the weights, since mean
logits also differ between honest nodes whose classes differ."""

from torch import Tensor

# Training spreads a shift over many weights, and moves none this many times as far as the node's.
_MOST_MOVE = 10.0
# Nor does it move a few weights this many times as far as all the others.
_STANDS_OUT = 4.0


def is_edited(theirs: Tensor, own: Tensor, move: float, classes: int) -> bool:
    """From two states' weights, and the largest `move` of one in the node's update. An edit needs
    at most one weight for each class. It stands out from that move, and from the neighbour's other
    weights, which all differ if it is merely far."""
    gaps = (theirs - own).abs_()
    if not float(gaps.max()) > _MOST_MOVE * move > 0:
        return False
    largest = gaps.topk(min(classes + 1, len(gaps))).values
    return bool(largest[0] > _STANDS_OUT * largest[-1])
