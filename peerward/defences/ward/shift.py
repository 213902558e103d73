"""A neighbour's mean logits beside the node's own. The test for harm sets them aside, since they
differ between honest nodes whose classes differ."""

from torch import Tensor

from peerward.defences.ward.contrast import centred

# A shift is at least this share of the two models' disagreement from sample to sample.
_LEAST_SHIFT = 0.5
# Training spreads a shift over many weights, and moves none this many times as far as the node's.
_MOST_MOVE = 10.0


def is_shifted(theirs: Tensor, own: Tensor) -> bool:
    change = centred(theirs - own)
    return bool(change.mean(0).abs().max() > _LEAST_SHIFT * change.std(0).median())


def is_edited(theirs: Tensor, own: Tensor, start: Tensor) -> bool:
    """From three states' weights. An edit stands out from the node's update, and from the rest of
    the neighbour's own difference, which is large all over if it is merely far away."""
    gaps, move = (theirs - own).abs_(), float((own - start).abs_().max())
    return move > 0 and float(gaps.max()) > _MOST_MOVE * max(move, _MOST_MOVE * float(gaps.mean()))
