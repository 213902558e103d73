"""The word test, which finds a phrase trigger in the embedding table without running a model.

Training moves a word's embedding further the more often the word decides a label. A trigger's
words decide one in every batch, so they move much further than any that honest data holds.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peerward.core.state import Entry
from peerward.defences.base import Round
from peerward.defences.ward import calibration
from peerward.defences.ward.charges import Charge, record_of
from peerward.defences.ward.hearing import Case
from peerward.tasks.text import TextClassifier, input_embeddings
from peerward.tasks.working_models import WorkingModels

# The word that moved furthest is compared with the one at this rank. A trigger has fewer words, and
# a site's own vocabulary has more.
_RANK = 16
_HONEST_KEPT, _WORDS_SHOWN = 16, 3
# In the logarithm of that ratio.
_NOISE = 0.08
# The table is read this many rows at a time, as a copy of it may be most of a state.
_ROWS = 4096


def embedding_table(models: WorkingModels) -> Entry | None:
    """Its place in a text classifier's state, or None if it is frozen, as with LoRA."""
    if not isinstance(models.classifier, TextClassifier):
        return None
    table = input_embeddings(models.model).weight
    names = [n for n, p in models.model.named_parameters(remove_duplicate=False) if p is table]
    found = (entry for entry in models.schema.floats if entry.name in names)
    return next(found, None) if len(table) > 2 * _RANK else None


def charges(
    models: WorkingModels,
    view: Round,
    cases: Mapping[int, Case],
    memory: dict[str, Any],
    rate: float,
) -> dict[int, Charge]:
    """The honest scores come from swapping roles: they are the node's own, beside each neighbour.
    So the limit suits the optimiser and the data, whatever they are."""
    table, task = embedding_table(models), models.task
    if table is None or not view.trained:
        return {}
    assert isinstance(task, TextClassifier)
    own, leads = _moves(table, view.own, view.start), {}
    for node, case in cases.items():
        record, lead = record_of(memory, node), _moves(table, case.state, view.start) - own
        earlier = torch.as_tensor(record.get("words", 0.0)).cpu()
        leads[node] = record["words"] = lead + calibration.KEPT * earlier
    honest = [*memory.get("word scores", []), *(_score(-lead) for lead in leads.values())]
    honest = memory["word scores"] = honest[-_HONEST_KEPT:]
    found = {}
    for node, lead in leads.items():
        guilt = calibration.guilt(_score(lead), honest, rate, _NOISE) if len(honest) > 1 else 0.0
        words = task.decode(lead.topk(_WORDS_SHOWN).indices.tolist())
        reason = f"it has been trained on a few words far more than on any others: {words!r}"
        found[node] = Charge(guilt, reason, averaged=True)
    return found


def _moves(table: Entry, state: Tensor, start: Tensor) -> Tensor:
    """How far each word has moved. The whole has length 1, since sites' updates differ in size."""
    after, before = (each[table.span].view(table.shape).split(_ROWS) for each in (state, start))
    lengths = torch.cat([(a - b).norm(dim=1) for a, b in zip(after, before, strict=True)])
    return functional.normalize(lengths, dim=0).nan_to_num(0, 0, 0).cpu()


def _score(lead: Tensor) -> float:
    """`lead` is how much further each word has moved in one model than in the other."""
    first, usual = lead.topk(_RANK).values[[0, -1]].tolist()
    # A model that has moved nothing but its trigger has no usual word, so the other's sets a floor.
    usual = max(usual, -float(lead.kthvalue(_RANK).values) / 2)
    return math.log(first / usual) if first > usual > 0 else 0.0
