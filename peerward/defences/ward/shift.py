"""A neighbour's mean logits beside the node's own. The test for harm sets them aside, since they
differ between honest nodes whose classes differ."""

from torch import Tensor

from peerward.defences.ward.contrast import centred

# A shift is at least this share of the two models' disagreement from sample to sample.
_LEAST_SHIFT = 0.5
# Training spreads a shift over many weights, and moves none this many times as far as the node's.
_MOST_MOVE = 10.0
# Nor does it move a few weights this many times as far as all the others.
_STANDS_OUT = 4.0


def is_shifted(theirs: Tensor, own: Tensor) -> bool:
    change = centred(theirs - own)
    return bool(change.mean(0).abs().max() > _LEAST_SHIFT * change.std(0).median())


def is_edited(theirs: Tensor, own: Tensor, start: Tensor, classes: int) -> bool:
    """From three states' weights. An edit needs at most one for each class. It stands out from the
    node's update, and from the neighbour's other weights, which all differ if it is merely far."""
    gaps, move = (theirs - own).abs_(), float((own - start).abs_().max())
    if not float(gaps.max()) > _MOST_MOVE * move > 0:
        return False
    largest = gaps.topk(min(classes + 1, len(gaps))).values
    return bool(largest[0] > _STANDS_OUT * largest[-1])
