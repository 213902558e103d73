"""Whether a neighbour's model plainly hurts the node's own data.

On skewed data an honest neighbour is often worse on those samples, mostly by favouring its own
classes. So the loss must also be higher once every model's mean logits are replaced by the node's
own. That alone would not do, since the means of a very sure model swamp the logits of a less sure
one. And a higher loss is never enough by itself.
"""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from peerward.defences.ward.contrast import centred

# A neighbour is far if clipping leaves less than this share of its difference from the node.
FAR = 0.5
# Honest updates agree or are near orthogonal, though one on skewed data can stray a little below.
# A neighbour that was once plainly opposed must come back further than that.
OPPOSED, STILL_OPPOSED = -0.3, -0.12
# A node that lacks many classes pulls against everyone who has them, and answers unlike them.
_FLATLY_OPPOSED = -0.6
# Honest neighbours often know less than the node did, so only a fall below this share is harm.
_KEPT_SKILL = 0.25
# Once training has converged, honest updates cancel out, and each raises the others' loss a little.
_HARMLESS_LOSS = 0.2
# A node that has learnt its few samples by heart sees any other model get some of them wrong. So a
# rise in the loss counts only if it is spread over many samples.
_STANDARD_ERRORS = 3.5
# A neighbour that is lopsided, or whose answers are unlike the node's, is refused if it raises the
# loss by this share, or by half as much if it did harm in the last round.
_MUCH_WORSE = 0.25


class Signs(NamedTuple):
    """What a node knows beside the losses. `cosine` is between the two updates. The neighbour's
    state may be `far` out of range, its answers `unlike` the node's, its layers `lopsided`, and it
    may be suspect `again` after doing harm. A `narrow` node lacks many of the classes."""

    cosine: float
    far: bool = False
    unlike: bool = False
    lopsided: bool = False
    again: bool = False
    narrow: bool = False


def _skill(logits: Tensor, labels: Tensor) -> Tensor:
    """Per sample, how far its true class's logit is above that logit's usual level."""
    return centred(logits - logits.mean(0)).gather(1, labels[:, None])[:, 0]


def _rise(theirs: Tensor, start: Tensor, labels: Tensor, errors: float) -> float:
    """The rise in the loss, as a share of a loss of at least 1. It is 0 if the loss is harmless, or
    has risen by no more than that many standard `errors`."""
    losses, earlier = (
        functional.cross_entropy(z, labels, reduction="none") for z in (theirs, start)
    )
    loss, before = float(losses.mean()), float(earlier.mean())
    error = float((losses - earlier).std()) / math.sqrt(len(labels))
    if loss <= max(before + errors * error, _HARMLESS_LOSS):
        return 0.0
    return (loss - before) / max(1.0, before)


def is_plainly_worse(theirs: Tensor, ours: Tensor, labels: Tensor) -> bool:
    """Whether the loss of `theirs` logits is higher than chance explains, and is not harmless."""
    return _rise(theirs, ours, labels, _STANDARD_ERRORS) > 0


def harm(
    theirs: Tensor, start: Tensor, own: Tensor, labels: Tensor, signs: Signs, caution: float = 1.0
) -> str | None:
    """From the logits of the neighbour, and of the node before and after its training. `caution`
    scales the standard errors."""
    cosine, far, unlike, lopsided, again, narrow = signs
    if not theirs.isfinite().all():
        return "its outputs are not finite"
    after, before = (z - z.mean(0) + own.mean(0) for z in (theirs, start))
    plain_rise, rise = (
        min(_rise(theirs, start, labels, errors), _rise(after, before, labels, errors))
        for errors in (0, 0 if far else caution * _STANDARD_ERRORS)
    )
    much = math.inf if narrow else _MUCH_WORSE / (1 + again)
    if lopsided and not far and plain_rise > much:
        return "one of its layers has moved far more than the rest, and it raises this node's loss"
    if not rise:
        return None
    if cosine < (_FLATLY_OPPOSED if narrow else STILL_OPPOSED if again else OPPOSED):
        return "it undoes this node's training and raises its loss"
    if far:
        return "it is far from this node's state and raises its loss"
    if unlike and rise > much:
        return "its answers are unlike this node's and raise its loss"
    known = _skill(start, labels)
    knows_something = known.mean() > known.std()
    if knows_something and _skill(theirs, labels).mean() < _KEPT_SKILL * known.mean():
        return "it has lost what the node's model knew"
    return None
