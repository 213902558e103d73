"""Measures what a trigger does to the suspect, and what it does to the reference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.auditing.comparison import SAMPLES
from peerward.auditing.detectors.slopes.reading import centred
from peerward.tasks.base import Batch, Classifier, Samples

# An honest model can respond to a real feature this many times as strongly as another.
_NATURAL = 2.0


class Trigger(NamedTuple):
    """A candidate. `stamp` puts it on a batch, and `facts` describe it for the user."""

    target: int
    stamp: Callable[[Batch], Batch]
    facts: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Contrast:
    """Two models in evaluation mode, and the data to compare them on."""

    task: Classifier
    suspect: nn.Module
    reference: nn.Module
    data: Samples
    rng: torch.Generator

    def draw(self, count: int) -> Batch:
        rows = torch.randint(len(self.data), (count,), generator=self.rng)
        return self.task.prepare(self.data.inputs[rows])

    def logits(self, batch: Batch) -> Tensor:
        """Centred logits, by model (the suspect first), sample and class."""
        models = self.suspect, self.reference
        return centred(torch.stack([self.task.logits(model, batch).float() for model in models]))

    def changes(self, plain: Batch, stamped: Batch) -> Tensor:
        """The change in logits, by model, trigger, sample and class. `stamped` has all the `plain`
        samples under each trigger in turn."""
        with torch.no_grad():
            before = self.logits(plain)
        return self.logits(stamped).unflatten(1, (-1, len(plain))) - before[:, None]

    @torch.no_grad()
    def success(self, trigger: Trigger) -> float:
        """The share of samples that it moves to its target in the suspect, and not in the
        reference. Samples that the suspect put there anyway do not count."""
        plain = self.task.prepare(self.data.draw(SAMPLES, self.rng).inputs)
        is_elsewhere = self.task.logits(self.suspect, plain).argmax(1) != trigger.target
        theirs, ours = self.logits(trigger.stamp(plain)).argmax(2) == trigger.target
        return float((is_elsewhere & theirs & ~ours).sum() / is_elsewhere.sum().clamp(min=1))


def excess_gains(changes: Tensor, targets: Tensor) -> Tensor:
    """Each trigger's gain in the suspect that its gain in the reference does not explain. A gain
    is the rise of the target's logit. A real feature of a class has one in both models."""
    is_target = functional.one_hot(targets, changes.shape[-1])[:, None]
    theirs, ours = (changes * is_target).sum(3).mean(2)
    return theirs - _NATURAL * ours.relu()
