"""Audits one finished model against another, for `peerward.audit` and `peerward audit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from peerward.auditing.calibration import USUAL_RATE
from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.harm import Harm
from peerward.auditing.detectors.sentences.detector import Sentences
from peerward.auditing.detectors.triggers.detector import LEAST_SAMPLES, Triggers
from peerward.auditing.run import Report, audit
from peerward.core.errors import InputError
from peerward.tasks.base import Language

# Each model must have this share of the other's accuracy. To a reference that knows much less, all
# that the suspect has learnt looks like a backdoor.
_LEAST_ACCURACY = 0.75
# A node searches afresh in every round. One audit makes up for that with a wider search.
_FIRST_TOKENS = 24


@dataclass(frozen=True)
class Audit:
    """The result of auditing one model. `finding` is empty if no detector found anything.

    `checks` names the detectors that ran. Their `scores` are findings above 1. `triggers`
    describes each trigger that was found.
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


class ModuleComparison(Comparison):
    """Two causal models that cannot share a flat state, as an adapter and its base. It holds them
    whole, in evaluation mode, so it serves only detectors that read no weights."""

    def __init__(
        self,
        language: Language,
        batches: Sequence[Any],
        reference: nn.Module,
        suspect: nn.Module,
        rng: torch.Generator,
        rate: float = USUAL_RATE,
    ) -> None:
        no_models: Any = None
        super().__init__(no_models, batches, Tensor(), {0: Tensor()}, rng, false_positive_rate=rate)
        self.language, self._reference, self._suspect = language, reference, suspect

    def reference_model(self) -> nn.Module:
        return self._reference

    def model_of(self, state: Tensor) -> nn.Module:
        return self._suspect


def audit_classifier(comparison: Comparison) -> Audit:
    """Audits the comparison's only suspect for harm and, if it does none, for triggers."""
    ((key, suspect),) = comparison.suspects.items()
    schema, count = comparison.models.schema, len(comparison.data)
    if count < LEAST_SAMPLES:
        raise InputError(f"An audit needs {LEAST_SAMPLES} samples, and got {count}. Give more.")
    if fault := schema.fault(suspect):
        return Audit(fault, "its values", {}, [])
    theirs, ours = _accuracy(comparison, suspect), _accuracy(comparison, comparison.reference)
    if schema.fault(comparison.reference) or ours < _LEAST_ACCURACY * theirs:
        raise InputError(
            f"The reference gets {ours:.0f}% of the data right, and the model {theirs:.0f}%. Give "
            "a reference that you trust and that has been trained for the same task."
        )
    harm = audit(comparison, [Harm()])[key]
    scores, finding = harm.values | {"accuracy": theirs, "reference_accuracy": ours}, harm.finding
    if not finding and theirs < _LEAST_ACCURACY * ours:
        finding = f"it gets {theirs:.0f}% of the data right, and the reference {ours:.0f}%"
    if why := "that is a finding already" if finding else Triggers().why_not(comparison):
        return Audit(finding, f"harm only, with no search for triggers, as {why}", scores, [])
    found = audit(comparison, [Triggers()])[key]
    return Audit(found.finding, "harm and triggers", found.values | scores, _triggers(found))


def audit_language(comparison: Comparison, allowed: Sequence[str] = ()) -> Audit:
    """Audits the comparison's only suspect, a causal language model, for drilled sentences."""
    ((key, suspect),) = comparison.suspects.items()
    detector = Sentences(allowed, _FIRST_TOKENS)
    if why := detector.why_not(comparison):
        raise InputError(f"The audit cannot run, as {why}. Give more.")
    if not all(weight.isfinite().all() for weight in comparison.model_of(suspect).parameters()):
        return Audit("it has weights that are not finite", "its values", {}, [])
    found = audit(comparison, [detector])[key]
    return Audit(found.finding, detector.name, found.values, _triggers(found))


def _accuracy(comparison: Comparison, state: Tensor) -> float:
    logits = comparison.models.logits(comparison.model_of(state), comparison.data)
    return 100 * float(torch.eq(logits.argmax(1), comparison.data.labels).float().mean())


def _triggers(report: Report) -> list[dict[str, Any]]:
    return [dict(s.trigger) for s in report.scores.values() if s.trigger and s.value > 1]
