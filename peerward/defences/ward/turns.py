"""The slope test, which finds a backdoor without finding its trigger.

Honest training on a class lengthens its slope, and tells the class well from the others. A
backdoor has to turn the slope of its target toward features that do neither.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from peerward.defences.ward import calibration
from peerward.defences.ward.by_class import ClassScores, lessened
from peerward.defences.ward.rare_classes import LACKED, well_known
from peerward.defences.ward.slopes import Change

# The noise of the measurement, in units of the median class's turn.
_NOISE = 0.15
# An honest site that is rich in a class turns its slope too. So these shares of the slope's
# lengthening, and of the class's separation beyond the median class's, are put down to that.
_BY_LENGTH, _BY_SEPARATION = 0.5, 0.25


def scores(
    theirs: Change,
    own: Change,
    labels: Tensor,
    leeway: Tensor,
    rare: Sequence[int],
    record: dict[str, Any],
) -> ClassScores:
    """`own` is the change from the node's own training. `record` holds the running mean."""
    values = calibration.running_mean(record, "slopes", unexplained(theirs, labels, leeway, rare))
    # Noise in the weights turns every class, and so hides one.
    # The node's own change lies partly along its slopes by construction, so all of it counts.
    usual = float(theirs.across.norm(dim=1).median())
    own_usual = float(own.across.norm(dim=1).hypot(own.along).median())
    cause = "features that do not belong there move it"
    blurred = usual > calibration.BLURRED * own_usual
    # To learn a class turns its slope, which a neighbour that has not learnt it cannot show.
    return ClassScores(values, _NOISE, cause, blurred, witness=well_known(theirs.logits))


def unexplained(change: Change, labels: Tensor, leeway: Tensor, rare: Sequence[int] = ()) -> Tensor:
    """By class, the turn that honest training does not explain, in units of the median class's.
    Its excess over that is divided by its `leeway`, and `rare` classes are passed over."""
    across, logits = change.across.norm(dim=1), change.logits
    turns = (across - _BY_LENGTH * change.along.relu()) / across.median()
    members = functional.one_hot(labels, len(turns)).float()
    counts, levels = members.sum(0), logits.mean(0)
    separation = ((members * logits).sum(0) / counts - levels) / logits.std(0).median()
    turns -= _BY_SEPARATION * (separation - separation.nanmedian()).nan_to_num(0).relu()
    # Two models also differ in a class that the neighbour lacks, whose logit its training has sunk.
    leeway = leeway.masked_fill((levels < -levels.std()).cpu(), LACKED)
    turns = lessened(turns.nan_to_num(0, 0, 0).relu().cpu(), leeway)
    turns[list(rare)] = turns.median()
    return turns
