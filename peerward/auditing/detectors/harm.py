"""The harm detector, which finds a model that plainly spoils the task. It needs only a loss.

A higher loss is never enough, since an honest site with other data often has one. Most of that is
an offset in its outputs, toward its own classes or its own range of a target, or too much
confidence. So the loss must stay higher once those are taken out, and there must be a cause.
"""

import math
import statistics
from itertools import islice

from scipy.special import stdtrit
from torch import Tensor

from peerward.auditing.calibration import caution
from peerward.auditing.comparison import SAMPLES, Comparison
from peerward.auditing.detector import MOST_SCORE, Detector, Score
from peerward.auditing.detectors.recentred import RecentredLosses
from peerward.core.state import generator

# A rise of under this share of what has been learnt is no harm. Once training has converged,
# honest updates cancel out, and each raises the others' loss a little.
_HARMLESS = 0.05
# An average is of use if it keeps this share of the round's gain.
_KEPT = 0.25
# Honest updates agree or are near orthogonal, though one on skewed data can stray a little below.
_OPPOSED = -0.3
# Training moves no weight this many times as far as nearly all the others, and as the node's own.
_STANDS_OUT = 6.0
# An honest site that lags or overfits drifts away over many rounds. So its distance and direction
# count only if its loss has risen this many times as far as it ever has while near and unrefused.
# A rise of this many times all that was learnt needs no test of significance.
_SUDDEN = 2.0


class Harm(Detector):
    name = "harm"

    def score(self, comparison: Comparison) -> dict[int, Score]:
        if not math.isfinite(comparison.start_loss + comparison.reference_loss):
            return {}
        usual = max(comparison.start_loss, comparison.reference_loss)
        learnt = self._learnt(comparison)
        harmless = _HARMLESS * learnt * caution(comparison.false_positive_rate)
        recentred, rises = RecentredLosses(comparison), self.state.setdefault("rises", {})
        scores = {}
        for key, state in comparison.suspects.items():
            loss, earlier = comparison.suspect_losses[key], rises.get(str(key), 0.0)
            reason = "" if math.isfinite(loss) else "its loss is not finite"
            if loss > comparison.reference_loss + harmless:
                reason = reason or _edit(comparison, state)
            cause = ""
            if loss > usual + harmless + _SUDDEN * earlier:
                cause = self._bad_move(comparison, key, recentred, harmless)
            if loss > max(usual + harmless, comparison.untrained_loss - learnt / 2):
                cause = cause or _lost_skill(comparison, key, recentred, harmless)
            if cause and (loss > usual + _SUDDEN * learnt or _is_significant(comparison, state)):
                reason = reason or cause
            if not reason and key not in comparison.far:
                rises[str(key)] = max(earlier, loss - usual)
            scores[key] = Score(MOST_SCORE if reason else 0.0, reason)
        return scores

    def _learnt(self, comparison: Comparison) -> float:
        """The fall from an untrained model's loss to the lowest. A slow site has learnt little
        itself, so this round's suspects count too."""
        self.state["lowest"] = min(comparison.reference_loss, self.state.get("lowest", math.inf))
        others = filter(math.isfinite, comparison.suspect_losses.values())
        return max(0.0, comparison.untrained_loss - min([self.state["lowest"], *others]))

    def _bad_move(
        self, comparison: Comparison, key: int, recentred: RecentredLosses, harmless: float
    ) -> str:
        state, is_far = comparison.suspects[key], key in comparison.far
        # A round that has gained next to nothing has nothing to undo.
        has_gained = comparison.start_loss - comparison.reference_loss > harmless
        if not (is_far or (has_gained and _is_opposed(comparison, state))):
            return ""
        own = comparison.reference_loss
        before = max(own, recentred.loss(comparison.before))
        # A node that lacks classes may learn only an offset. A model that knows more seems worse.
        is_excused = comparison.coverage < 1 and recentred.without_skill - own <= harmless
        if recentred.loss(state) <= before + (comparison.untrained_loss if is_excused else 0.0):
            return ""
        if is_far:
            return "it is far from this node's state and raises its loss"
        # Where sites differ, the average can be a gain though the suspect itself is worse.
        average = recentred.loss(comparison.reference.lerp(state, 1 / 2))
        is_gain = average <= before - _KEPT * (before - own)
        return "" if is_gain else "it undoes this node's training and raises its loss"


def _is_significant(comparison: Comparison, state: Tensor) -> bool:
    """Whether the loss is higher from batch to batch, by Student's test. On a small site with a
    weak signal, any other model can seem to have undone the node's training."""
    count = math.isqrt(SAMPLES)
    batches = list(islice(comparison.batches(count, generator(comparison.seed)), count))
    theirs, ours = (
        [comparison.loss(model, [batch]) for batch in batches]
        for model in map(comparison.model_of, (state, comparison.before))
    )
    rises = [a - b for a, b in zip(theirs, ours, strict=True) if math.isfinite(a - b) and (a or b)]
    if len(rises) < 2:
        return False
    error = statistics.stdev(rises) / math.sqrt(len(rises))
    rate = comparison.false_positive_rate / len(comparison.suspects)
    return statistics.fmean(rises) > float(stdtrit(len(rises) - 1, 1 - rate)) * error


def _is_opposed(comparison: Comparison, state: Tensor) -> bool:
    products = comparison.models.schema.gram([state, comparison.reference], comparison.before)
    (theirs, shared), (_, own) = products.tolist()
    return shared < _OPPOSED * math.sqrt(theirs * own)


def _edit(comparison: Comparison, state: Tensor) -> str:
    """A constant that is added to some outputs takes one weight for each. It is the one harm that
    an offset could hide."""
    schema, classifier = comparison.models.schema, comparison.models.classifier
    own, outputs = comparison.reference, classifier.classes if classifier else 1
    largest = schema.largest_gaps(state, own, outputs + 1)
    if largest[0] <= _STANDS_OUT * max(largest[-1], *schema.largest_gaps(own, comparison.before)):
        return ""
    return "a few of its weights are edited, as to add a constant to some outputs"


def _lost_skill(comparison: Comparison, key: int, losses: RecentredLosses, harmless: float) -> str:
    """Whether it lacks half of a usual skill. A site with other data does too, so the average with
    it must also know less, and by more than the sites' offsets show that they differ."""
    state = comparison.suspects[key]
    for scales, known in losses.usual_skills.items():
        if known / 2 > harmless > 0 and losses.skill(state, scales) < known / 2:
            # The node cannot see what the average gains in classes that it lacks.
            average = comparison.reference.lerp(state, 1 / 2)
            if losses.skill(average, scales) < known * comparison.coverage - losses.usual_offset:
                return "it knows far less than the other models"
    return ""
