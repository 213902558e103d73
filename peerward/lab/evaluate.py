"""Accuracy and attack success on the test set. Nothing here reaches a rule."""

from torch import Tensor, nn

from peerward.core.options import Count, Options
from peerward.lab.attacks.base import Backdoor
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels


class EvaluateOptions(Options):
    every: Count = 1
    sample: Count = 1000


def victims(labels: Tensor, backdoor: Backdoor) -> Tensor:
    """The samples on which a backdoor's success is measured."""
    return labels != backdoor.target if backdoor.source is None else labels == backdoor.source


class Scorer:
    def __init__(
        self,
        models: WorkingModels,
        test: Samples,
        backdoor: Backdoor | None,
        options: EvaluateOptions,
    ) -> None:
        self._models = models
        self._test = test.to(models.device)
        self._backdoor = backdoor
        self.options = options

    def score(self, model: nn.Module, whole: bool) -> dict[str, float | None]:
        """In percent, on the whole test set or on its first samples, which are a fair draw."""
        part = slice(None if whole else self.options.sample)
        test = self._test[part]
        predicted = self._models.logits(model, test).argmax(1)
        success = None
        if backdoor := self._backdoor:
            rows = victims(self._test.labels, backdoor).nonzero().flatten()[part]
            fooled = self._models.logits(model, self._test[rows], backdoor.stamp).argmax(1)
            success = _percent(fooled == backdoor.target)
        return {
            "accuracy": _percent(predicted == test.labels),
            "attack_success": success,
            "commonest_prediction": _percent(predicted == predicted.mode().values),
            "samples": len(test),
        }


def _percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)
