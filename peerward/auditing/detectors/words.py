"""The word detector, which finds a phrase trigger in a text classifier's weights.

Training moves a word's embedding further the more often the word decides a label. A trigger's
words decide one in every batch, so they move much further than any that honest data holds.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from peerward.auditing import calibration
from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import Detector, Score
from peerward.core.state import Entry
from peerward.tasks.base import PAD, Samples
from peerward.tasks.text.classifier import TextClassifier, input_embeddings
from peerward.tasks.working_models import WorkingModels

# The table is read this many rows at a time, as a copy of it may be most of a state.
ROWS = 4096
# A word in more than this share of the node's own texts is ordinary language.
_COMMON = 0.02
# The word that moved furthest is compared with the one at this rank. A trigger has fewer words, and
# a site's own vocabulary has more.
_RANK = 16
# The noise in the logarithm of that ratio, at a node that has enough texts.
_NOISE = 0.08
_WORDS_SHOWN = 3


class Words(Detector):
    """The honest statistics come from swapping roles: they are the reference's, beside each
    suspect. So the threshold suits the optimiser and the data, whatever they are."""

    name = "words"

    def why_not(self, comparison: Comparison) -> str:
        if not isinstance(comparison.models.classifier, TextClassifier):
            return "it needs a Hugging Face text classifier"
        if comparison.start is None:
            return "it needs a round of training"
        return "" if _trained_table(comparison.models) else "the embeddings do not train"

    def score(self, comparison: Comparison) -> dict[int, Score]:
        task = comparison.models.task
        assert isinstance(task, TextClassifier)
        leads = self._leads(comparison)
        honest = [*self.state.get("honest", []), *(_statistic(-lead) for lead in leads.values())]
        # Statistics drift with training, so they count for as many rounds as a sum remembers.
        honest = self.state["honest"] = honest[-round(len(leads) / (1 - calibration.KEPT)) :]
        scores, rate, noise = {}, comparison.false_positive_rate, _NOISE * comparison.scarcity
        for key, lead in leads.items() if len(honest) > 1 else ():
            value = calibration.score_against(_statistic(lead), honest, rate, noise)
            words = task.decode(lead.topk(_WORDS_SHOWN).indices.tolist())
            reason = f"it has been trained on a few words far more than on any others: {words!r}"
            scores[key] = Score(value, reason)
        return scores

    def _leads(self, comparison: Comparison) -> dict[int, Tensor]:
        """By suspect, how much further than the reference it has moved each word of late."""
        table, start = _trained_table(comparison.models), comparison.before
        assert table is not None
        own = _word_moves(table, start, comparison.reference)
        if len(own) <= 2 * _RANK:
            return {}
        # Honest sites differ most in the common words that decide their labels.
        is_rare = ~common_words(comparison.data, len(own)).cpu()
        sums, leads = self.state.setdefault("leads", {}), {}
        for key, state in comparison.suspects.items():
            lead = is_rare * (_word_moves(table, start, state) - own)
            leads[key] = calibration.running_mean(sums, str(key), lead)
        return leads


def _statistic(lead: Tensor) -> float:
    """The logarithm of the first word's lead over a usual word's."""
    first, usual = lead.topk(_RANK).values[[0, -1]].tolist()
    # A model that has moved nothing but its trigger has no usual word, so the other's sets a floor.
    usual = max(usual, -float(lead.kthvalue(_RANK).values) / 2)
    return math.log(first / usual) if first > usual > 0 else 0.0


def common_words(data: Samples, vocabulary: int) -> Tensor:
    """For each token id, whether the node's own texts use it too often for a trigger."""
    ids = data.inputs.flatten().long()
    return ids[ids != PAD].bincount(minlength=vocabulary) > max(1, _COMMON * len(data))


def _trained_table(models: WorkingModels) -> Entry | None:
    table = input_embeddings(models.model).weight
    names = [n for n, p in models.model.named_parameters(remove_duplicate=False) if p is table]
    return next((entry for entry in models.schema.floats if entry.name in names), None)


def _word_moves(table: Entry, start: Tensor, state: Tensor) -> Tensor:
    """How far each word has moved. The whole has length 1, since sites' updates differ in size."""
    after, before = (each[table.span].view(table.shape).split(ROWS) for each in (state, start))
    lengths = torch.cat([rows.float().norm(dim=1) for rows in map(torch.sub, after, before)])
    return functional.normalize(lengths, dim=0).nan_to_num(0, 0, 0).cpu()
