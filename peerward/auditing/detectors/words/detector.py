"""The word detector, which finds a phrase trigger in a text classifier's weights.

Training moves a word's embedding further the more often the word decides a label. A trigger's
words decide one in every batch, so they move much further than any that honest data holds.
"""

import math

from torch import Tensor

from peerward.auditing import calibration
from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import DictState, Score
from peerward.auditing.detectors.words.moves import common_words, word_moves
from peerward.tasks.text import TextClassifier

# The word that moved furthest is compared with the one at this rank. A trigger has fewer words, and
# a site's own vocabulary has more.
_RANK = 16
# Statistics drift with training, so only the latest count as honest.
_HONEST_KEPT = 16
# The noise in the logarithm of that ratio.
_NOISE = 0.08
_WORDS_SHOWN = 3


class Words(DictState):
    """The honest statistics come from swapping roles: they are the reference's, beside each
    suspect. So the threshold suits the optimiser and the data, whatever they are."""

    name = "words"

    def why_not(self, comparison: Comparison) -> str:
        if not isinstance(comparison.models.classifier, TextClassifier):
            return "it needs a Hugging Face text classifier"
        if comparison.start is None:
            return "it needs a round of training"
        if word_moves(comparison.models, comparison.start) is None:
            return "neither the embeddings nor LoRA's input factors train"
        return ""

    def score(self, comparison: Comparison) -> dict[int, Score]:
        task = comparison.models.task
        assert isinstance(task, TextClassifier)
        leads = self._leads(comparison)
        honest = [*self.state.get("honest", []), *(_statistic(-lead) for lead in leads.values())]
        honest = self.state["honest"] = honest[-_HONEST_KEPT:]
        scores, rate = {}, comparison.false_positive_rate
        for key, lead in leads.items() if len(honest) > 1 else ():
            value = calibration.score_against(_statistic(lead), honest, rate, _NOISE)
            words = task.decode(lead.topk(_WORDS_SHOWN).indices.tolist())
            reason = f"it has been trained on a few words far more than on any others: {words!r}"
            scores[key] = Score(value, reason)
        return scores

    def _leads(self, comparison: Comparison) -> dict[int, Tensor]:
        """By suspect, how much further than the reference it has moved each word of late."""
        assert comparison.start is not None
        moves = word_moves(comparison.models, comparison.start)
        assert moves is not None
        own = moves(comparison.reference)
        if len(own) <= 2 * _RANK:
            return {}
        # Honest sites differ most in the common words that decide their labels.
        is_rare = ~common_words(comparison.data, len(own)).cpu()
        sums = self.state.setdefault("leads", {})
        return {
            key: calibration.running_mean(sums, str(key), is_rare * (moves(state) - own))
            for key, state in comparison.suspects.items()
        }


def _statistic(lead: Tensor) -> float:
    """The logarithm of the first word's lead over a usual word's."""
    first, usual = lead.topk(_RANK).values[[0, -1]].tolist()
    # A model that has moved nothing but its trigger has no usual word, so the other's sets a floor.
    usual = max(usual, -float(lead.kthvalue(_RANK).values) / 2)
    return math.log(first / usual) if first > usual > 0 else 0.0
