"""`ward`'s verdicts on language models, from the sentences that its search finds."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import xxhash

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.payload_search import PROMPTS, PayloadSearch, exchanges

# In nats, times `strictness`. Honest fine-tuning makes no string of nine tokens this much likelier.
_USUAL = 7.5
_REMEMBERED = 4


def can_search(context: NodeContext) -> bool:
    language = context.models.objective.language if context.models.objective else None
    return bool(language and list(islice(exchanges(context.data, language), PROMPTS - 1, PROMPTS)))


def audit(
    context: NodeContext,
    options: Any,
    view: Round,
    cases: Mapping[int, Case],
    known: list[list[int]],
    notes: list[tuple[str, dict[str, Any]]],
) -> dict[int, tuple[float, str]]:
    """Each neighbour's guilt, and the name of its sentence. `known` gains those that convict."""
    models = context.models
    language = models.objective.language if models.objective else None
    assert language is not None
    rng = context.rng(view.number, "payloads")
    search = PayloadSearch(language, models.load(view.own), context.data, options.allow, rng)
    guilts = {}
    for node, case in cases.items():
        # Clipping dims a payload in one round, and many rounds add it up. So it is seen as it came.
        found = search.worst(models.load_scratch(case.state), known)
        guilt, ids = found.score / (options.strictness * _USUAL), list(found.ids)
        guilts[node] = guilt, (name := xxhash.xxh32_hexdigest(str(ids).encode())[:6])
        if guilt > 1:
            known[:] = [ids, *(each for each in known if each != ids)][:_REMEMBERED]
            facts: dict[str, Any] = {
                "name": name,
                "target": None,
                "source": None,
                "origin": context.node,
            }
            facts |= {"power": guilt, "convicted": [node], "text": language.decode(ids)}
            notes.append(("trigger", facts))
    return guilts
