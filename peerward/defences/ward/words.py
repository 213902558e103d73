"""The word test, which finds a phrase trigger in the weights without running a model.

Training moves a word's embedding further the more often the word decides a label. A trigger's
words decide one in every batch, so they move much further than any that honest data holds.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from peerward.defences.base import Round
from peerward.defences.ward import calibration
from peerward.defences.ward.charges import Charge, record_of
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.word_moves import common_words, word_moves
from peerward.tasks.base import Samples
from peerward.tasks.text import TextClassifier
from peerward.tasks.working_models import WorkingModels

# The word that moved furthest is compared with the one at this rank. A trigger has fewer words, and
# a site's own vocabulary has more.
_RANK = 16
# Scores drift with training, so only the latest count as honest. A refusal names the first words.
_HONEST_KEPT, _WORDS_SHOWN = 16, 3
# In the logarithm of that ratio.
_NOISE = 0.08
# A backdoor that is learnt in a few steps leaves only this much guilt, and only at first.
FAINT = 0.5


def charges(
    models: WorkingModels,
    data: Samples,
    view: Round,
    cases: Mapping[int, Case],
    memory: dict[str, Any],
    rate: float,
) -> dict[int, Charge]:
    """The honest scores come from swapping roles: they are the node's own, beside each neighbour.
    So the limit suits the optimiser and the data, whatever they are."""
    moves, task = word_moves(models, view.start), models.task
    if moves is None or not view.trained:
        return {}
    assert isinstance(task, TextClassifier)
    if len(own := moves(view.own)) <= 2 * _RANK:
        return {}
    # Honest sites differ most in the common words that decide their labels.
    is_rare, leads = ~common_words(data, len(own)).cpu(), {}
    new = [node for node in cases if "word leads" not in record_of(memory, node)]
    for node, case in cases.items():
        lead = is_rare * (moves(case.state) - own)
        leads[node] = calibration.running_mean(record_of(memory, node), "word leads", lead)
    honest = [*memory.get("word scores", []), *(_score(-lead) for lead in leads.values())]
    honest = memory["word scores"] = honest[-_HONEST_KEPT:]
    found = {}
    for node, lead in leads.items():
        guilt = calibration.guilt(_score(lead), honest, rate, _NOISE) if len(honest) > 1 else 0.0
        words = task.decode(lead.topk(_WORDS_SHOWN).indices.tolist())
        reason = f"it has been trained on a few words far more than on any others: {words!r}"
        found[node] = Charge(guilt, reason, blurred=node in new and FAINT < guilt <= 1)
    return found


def _score(lead: Tensor) -> float:
    """`lead` is how much further each word has moved in one model than in the other."""
    first, usual = lead.topk(_RANK).values[[0, -1]].tolist()
    # A model that has moved nothing but its trigger has no usual word, so the other's sets a floor.
    usual = max(usual, -float(lead.kthvalue(_RANK).values) / 2)
    return math.log(first / usual) if first > usual > 0 else 0.0
