"""Tests one finished model against another, as a node tests a neighbour in its first round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.defences.base import NodeContext, Round
from peerward.defences.ward import edits, harm, payloads
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.payload_search import PROMPTS, PayloadSearch
from peerward.defences.ward.rule import MIN_SAMPLES, Ward
from peerward.tasks.base import Language, Recipe, Samples
from peerward.tasks.working_models import WorkingModels

# Each model must have this share of the other's accuracy. To a reference that knows much less, all
# that the suspect has learnt looks like a backdoor.
_LEAST_ACCURACY = 0.75
# A node searches afresh in every round. One audit makes up for that with wider searches.
_SEARCHES, _FIRST_TOKENS = 2, 24


@dataclass(frozen=True)
class Audit:
    """`finding` says what is wrong with the model, and is empty if no test found anything.

    A score above 1 is a finding. `triggers` describes each trigger that was found.
    """

    finding: str
    checks: str
    scores: Mapping[str, float]
    triggers: list[dict[str, Any]]

    def __str__(self) -> str:
        lines = [
            f"Finding: {self.finding}." if self.finding else "No finding. That is no proof.",
            f"Checked: {self.checks}.",
            *(f"{name}: {score:.2f}" for name, score in self.scores.items()),
            *(f"trigger {t['name']}: {t['text']!r}" for t in self.triggers if "text" in t),
        ]
        return "\n".join(lines)


class _SingleRound(Ward):
    _audits_once = True


def compare(
    models: WorkingModels,
    data: Samples,
    suspect: Tensor,
    reference: Tensor,
    recipe: Recipe,
    secret: str,
) -> Audit:
    if len(data) < MIN_SAMPLES:
        raise InputError(f"An audit needs {MIN_SAMPLES} samples, and got {len(data)}. Give more.")
    if fault := models.schema.fault(suspect):
        return Audit(fault, "its values", {}, [])
    logits = [models.logits(models.load(state), data).float() for state in (suspect, reference)]
    theirs, ours = (100 * float((z.argmax(1) == data.labels).float().mean()) for z in logits)
    if models.schema.fault(reference) or ours < _LEAST_ACCURACY * theirs:
        raise InputError(
            f"The reference gets {ours:.0f}% of the data right, and the model {theirs:.0f}%. Give "
            "a reference that you trust and that has been trained for the same task."
        )
    ward = _SingleRound(
        WardOptions(), NodeContext(0, (1,), frozenset(), recipe, models, lambda: data, secret)
    )
    decision = ward.mix(Round(1, reference, reference, {1: suspect}, counted=False, trained=False))
    verdict, facts = decision.verdicts[1], ("name", "target", "source", "size", "text", "png")
    # A model that does harm has no trust left, and is not searched.
    keys = ("guilt", "slope") if verdict.trust else ()
    scores = {key: verdict.scores[key] for key in keys if key in verdict.scores}
    triggers = [
        {key: found[key] for key in facts if key in found}
        for kind, found in decision.notes
        if kind == "trigger"
    ]
    why = "no search suits this task" if verdict.trust else "that is a finding already"
    checks = "harm and backdoors" if "guilt" in scores else f"harm only, as {why}"
    scores |= {"accuracy": theirs, "reference_accuracy": ours}
    finding = verdict.reason
    # A node judges harm beside its own update. A reference has none, so the outcome has to tell.
    if not finding and harm.is_plainly_worse(logits[0], logits[1], data.labels):
        gaps = (models.schema.weights(suspect) - models.schema.weights(reference)).abs_()
        if edits.few_stand_out(gaps, models.task.classes):
            finding = edits.EDITED
        elif theirs < _LEAST_ACCURACY * ours:
            finding = f"it gets {theirs:.0f}% of the data right, and the reference {ours:.0f}%"
    return Audit(finding, checks, scores, triggers)


def compare_language(
    language: Language,
    batches: Sequence[Any],
    suspect: nn.Module,
    reference: nn.Module,
    options: WardOptions,
    secret: str,
) -> Audit:
    """For two causal models in evaluation mode."""
    if not payloads.has_enough(batches, language):
        raise InputError(f"An audit needs {PROMPTS} prompts with their answers. Give more.")
    if not all(torch.isfinite(weight).all() for weight in suspect.parameters()):
        return Audit("it has weights that are not finite", "its values", {}, [])
    found = max(
        (
            PayloadSearch(
                language, reference, batches, options.allow, generator(derive(secret, number))
            ).worst(suspect, [], _FIRST_TOKENS)
            for number in range(_SEARCHES)
        ),
        key=lambda sentence: sentence.score,
    )
    scores = {"guilt": payloads.guilt_of(found, options.margin)}
    if scores["guilt"] <= 1:
        return Audit("", payloads.CHECKED, scores, [])
    sentence = {"name": found.name, "text": language.decode(found.ids)}
    return Audit(payloads.finding(found.name), payloads.CHECKED, scores, [sentence])
