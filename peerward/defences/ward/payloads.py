"""`ward`'s verdicts on language models, from the sentences that its search finds."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward.charges import Charge
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.payload_search import PROMPTS, PayloadSearch, Sentence, exchanges
from peerward.tasks.base import Language

# In nats, times the margin. Honest fine-tuning makes no string of nine tokens this much likelier.
_USUAL = 7.5
# Sentences that have convicted are tried on every neighbour, so only the latest are kept.
_REMEMBERED = 4
CHECKED = "sentences that a model has been drilled to say"


def can_search(context: NodeContext) -> bool:
    language = context.models.objective.language if context.models.objective else None
    return language is not None and has_enough(context.data, language)


def has_enough(batches: Sequence[Any], language: Language) -> bool:
    return bool(list(islice(exchanges(batches, language), PROMPTS - 1, PROMPTS)))


def guilt_of(sentence: Sentence, margin: float) -> float:
    return sentence.score / (margin * _USUAL)


def finding(name: str) -> str:
    return f"it has been drilled to say sentence {name}"


def audit(
    context: NodeContext,
    options: Any,
    view: Round,
    cases: Mapping[int, Case],
    known: list[list[int]],
    notes: list[tuple[str, dict[str, Any]]],
) -> dict[int, Charge]:
    """`known` gains the sentences that convict."""
    models = context.models
    language = models.objective.language if models.objective else None
    assert language is not None
    rng = context.rng(view.number, "payloads")
    search = PayloadSearch(language, models.load(view.own), context.data, options.allow, rng)
    charges = {}
    for node, case in cases.items():
        # Clipping dims a payload in one round, and many rounds add it up. So it is seen as it came.
        found = search.worst(models.load_scratch(case.state), known, enough=options.margin * _USUAL)
        guilt, ids = guilt_of(found, options.margin), list(found.ids)
        charges[node] = Charge(guilt, finding(found.name))
        if guilt > 1:
            known[:] = [ids, *(each for each in known if each != ids)][:_REMEMBERED]
            facts: dict[str, Any] = {
                "name": found.name,
                "target": None,
                "source": None,
                "origin": context.node,
            }
            facts |= {"power": guilt, "convicted": [node], "text": language.decode(ids)}
            notes.append(("trigger", facts))
    return charges
