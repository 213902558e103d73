"""Training that takes away whatever backdoor a node has already mixed in."""

import itertools

import torch
from torch import Tensor

from peerward.defences.ward.contrast import Trigger
from peerward.tasks.base import Batch, Classifier, TrainingHook


class Vaccine(TrainingHook):
    """Stamps a few samples of each batch with a proven trigger, and keeps their true labels."""

    def __init__(self, task: Classifier, triggers: list[Trigger], share: float) -> None:
        self._task, self._share = task, share
        self._triggers = itertools.cycle(triggers)

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        trigger, places = next(self._triggers), torch.arange(len(labels), device=labels.device)
        rows = places < self._share * len(labels)
        if trigger.source is not None and self._share:
            rows |= (labels == trigger.source) & (places % 2 == 0)
        return self._task.choose(rows, trigger(inputs), inputs), labels
