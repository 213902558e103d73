"""The slope test, which finds a backdoor without finding its trigger.

Honest training on a class lengthens its slope, and tells the class better from the others. A
backdoor has to turn the slope of its target toward features that do neither.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peerward.defences.ward import calibration
from peerward.defences.ward.charges import Charge
from peerward.defences.ward.slopes import Change

# The noise of the measurement, in units of the median class's turn.
_NOISE = 0.15
# An honest site that is rich in a class turns its slope too. So these shares of the slope's
# lengthening, and of the class's better separation, are put down to honest training.
_BY_LENGTH, _BY_SEPARATION = 0.5, 0.2
# Separation cannot be seen for a class that the node lacks, so this share of its excess counts.
_UNSEEN = 0.5


def charge(
    theirs: Change,
    own: Change,
    labels: Tensor,
    rare: Sequence[int],
    known: Collection[int],
    record: dict[str, Any],
    rate: float,
) -> Charge:
    """`own` is the change from the node's own training. `record` holds the running mean."""
    scores = calibration.running_mean(record, "slopes", unexplained(theirs, labels, rare))
    guilt, target = calibration.odd_one(scores, known, rate, _NOISE)
    # Noise in the weights turns every class, and so hides one.
    # The node's own change lies partly along its slopes by construction, so all of it counts.
    usual = float(theirs.across.norm(dim=1).median())
    own_usual = float(own.across.norm(dim=1).hypot(own.along).median())
    reason = f"features that do not belong there move it toward class {target}"
    return Charge(guilt, reason, target, blurred=usual > calibration.BLURRED * own_usual)


def unexplained(change: Change, labels: Tensor, rare: Sequence[int] = ()) -> Tensor:
    """By class, the turn that honest training does not explain, in units of the median class's.
    `rare` classes are passed over."""
    across, rise = change.across.norm(dim=1), change.rise
    turns = (across - _BY_LENGTH * change.along.relu()) / across.median()
    members = functional.one_hot(labels, len(turns)).float()
    counts = members.sum(0)
    separation = ((members * rise).sum(0) / counts - rise.mean(0)) / rise.std(0).median()
    seen, unseen = turns - _BY_SEPARATION * separation.relu(), 1 + _UNSEEN * (turns - 1)
    turns = torch.where(counts > 0, seen, unseen).nan_to_num(0, 0, 0).relu().cpu()
    turns[list(rare)] = turns.median()
    return turns
