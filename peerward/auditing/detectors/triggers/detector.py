"""The trigger detector, which searches a finished classifier for a trigger.

A finished backdoor changes answers: its trigger moves most samples to its target class, and does
not do so in the reference. A search finds something of the kind for any class of any model, so the
best target class is measured against the runner-up.
"""

import torch
import xxhash
from torch import Tensor

from peerward.auditing.comparison import MANY_CLASSES, SAMPLES, Comparison
from peerward.auditing.detector import Detector, Score
from peerward.auditing.detectors.triggers.contrast import Contrast, Trigger
from peerward.auditing.detectors.triggers.masks import MaskSearch
from peerward.auditing.detectors.triggers.rare_words import rare_words, word_finalists
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.text.classifier import TextClassifier

# The best trigger must move this share of the samples more than the runner-up's does.
_THRESHOLD = 0.6
# A share of fewer samples is mostly noise.
LEAST_SAMPLES = 24


class Triggers(Detector):
    """Every score has the best trigger that was found, which means little unless it is above 1."""

    name = "triggers"

    def why_not(self, comparison: Comparison) -> str:
        task = comparison.models.classifier
        if task is None or task.classes < 2:
            return "it needs a classifier"
        if len(comparison.data) < LEAST_SAMPLES:
            return f"it needs {LEAST_SAMPLES} samples"
        if isinstance(task, TextClassifier) and not len(rare_words(task, comparison.data)):
            return "the texts leave no word rare"
        if isinstance(task, TensorClassifier):
            # With few classes, any model of a table has a few columns that decide its answer.
            if len(task.shape) == 1 and task.classes < MANY_CLASSES:
                return f"a table needs {MANY_CLASSES} classes"
            if not _has_input_gradient(comparison):
                return "the model gives no gradient for its inputs"
        return ""

    def score(self, comparison: Comparison) -> dict[int, Score]:
        task, reference = comparison.models.task, comparison.reference_model()
        scores = {}
        for key, state in comparison.suspects.items():
            suspect = comparison.model_of(state)
            contrast = Contrast(task, suspect, reference, comparison.data, comparison.rng)
            found = (_score(contrast, pair) for pair in _finalists(contrast))
            scores[key] = max(found, key=lambda score: score.value)
        return scores


def _finalists(contrast: Contrast) -> list[list[Trigger]]:
    """For each kind of trigger that the task can have, the best toward each of two classes."""
    task, targets = contrast.task, _most_disputed(contrast)
    if isinstance(task, TextClassifier):
        return [word_finalists(task, contrast, targets)]
    assert isinstance(task, TensorClassifier)
    return [MaskSearch(task, contrast, sparse).finalists(targets) for sparse in (True, False)]


@torch.no_grad()
def _most_disputed(contrast: Contrast) -> Tensor:
    """The classes on whose logits the two models differ most. A step of a search needs a
    sample for each, so there are at most `SAMPLES`."""
    theirs, ours = contrast.logits(contrast.draw(SAMPLES))
    return (theirs - ours).std(0).topk(min(SAMPLES, contrast.task.classes)).indices


def _score(contrast: Contrast, pair: list[Trigger]) -> Score:
    """The score of the better of two triggers of one kind, whose targets differ."""
    successes = [contrast.success(trigger) for trigger in pair]
    best = pair[successes.index(max(successes))]
    facts = {"target": best.target, "source": None, **best.facts}
    name = xxhash.xxh32_hexdigest(str(facts).encode())[:6]
    reason = f"trigger {name} moves it toward class {best.target}"
    return Score((max(successes) - min(successes)) / _THRESHOLD, reason, {"name": name, **facts})


@torch.enable_grad()
def _has_input_gradient(comparison: Comparison) -> bool:
    task, model = comparison.models.task, comparison.reference_model()
    try:
        inputs = task.prepare(comparison.data.inputs[:2]).requires_grad_()
        torch.autograd.grad(task.logits(model, inputs).sum(), inputs)
    except RuntimeError:
        return False
    return True
