"""What a detector is given: suspect models, a reference model, and data to compare them on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from peerward.auditing.calibration import USUAL_RATE
from peerward.core.state import generator
from peerward.tasks.base import Language, Samples
from peerward.tasks.batches import length_of
from peerward.tasks.working_models import WorkingModels

# Every model is run on this many samples.
SAMPLES = 64
# A language model's answer is many predictions, so it counts as this many samples.
_AN_ANSWER = 8
# From this many classes on, one can be compared with the others.
MANY_CLASSES = 8
# The thresholds were set for nodes with at least this many samples.
_ENOUGH = 300


@dataclass(frozen=True, eq=False)
class Comparison:
    """The inputs of one audit. Models are flat states, which must not be edited.

    `data` is `Samples` for a classifier, and otherwise a list of batches. `start` is the state
    from which the reference has just been trained on that data, or None if it is a finished
    model. `first_loss` is the loss before its `rounds` of training, where that is known. Losses are
    measured on the batches that `seed` draws, so audits with one seed can compare theirs.
    `far` are the suspects that lie further from the reference than training explains. None is
    measured against a `distrusted` one, and `audit` adds to those each that has a finding.
    """

    models: WorkingModels
    data: Any
    reference: Tensor
    suspects: Mapping[int, Tensor]
    rng: torch.Generator
    start: Tensor | None = None
    first_loss: float | None = None
    rounds: int = 1
    false_positive_rate: float = USUAL_RATE
    seed: int = 0
    far: set[int] = field(default_factory=set)
    distrusted: set[int] = field(default_factory=set)

    @cached_property
    def language(self) -> Language | None:
        return self.models.audit_objective.language

    @property
    def before(self) -> Tensor:
        """The reference before its round of training, or as it is if it has had none."""
        return self.reference if self.start is None else self.start

    @property
    def scarcity(self) -> float:
        """The factor by which sampling noise is greater here than in data that is large enough."""
        rows = len(self.data) if isinstance(self.data, Samples) else sum(map(length_of, self.data))
        return math.sqrt(max(1.0, _ENOUGH / (rows * (_AN_ANSWER if self.language else 1))))

    @cached_property
    def coverage(self) -> float:
        """The share of a classifier's classes that the data has, and 1 for any other model."""
        classifier = self.models.classifier
        return len(self.data.labels.unique()) / classifier.classes if classifier else 1.0

    def reference_model(self) -> nn.Module:
        return self.models.view(self.reference)

    def model_of(self, state: Tensor) -> nn.Module:
        """A second model with this state. It lasts until the next call, and must not train."""
        return self.models.view_scratch(state)

    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator[Any]:
        """One pass in a random order. A classifier's batches have `size` samples, and its classes
        take turns, so that no model is judged on the commonest alone."""
        order = torch.randperm(len(self.data), generator=rng or self.rng)
        if isinstance(self.data, Samples):
            order = _classes_in_turn(order, self.data.labels.cpu())
            return (self.data[rows] for rows in order.split(size))
        return (self.data[at] for at in order.tolist())

    @cached_property
    def _probe(self) -> list[tuple[Any, float]]:
        """The batches on which losses are compared, each with the reference's loss.

        A survival loss is NaN or 0 on a batch without an event, whatever the model, so such
        batches serve only where there are no others.
        """
        model, wanted = self.reference_model(), SAMPLES // (_AN_ANSWER if self.language else 1)
        usable, others = list[tuple[Any, float]](), list[tuple[Any, float]]()
        for batch in self.batches(wanted, generator(self.seed)):
            loss = self.loss(model, [batch])
            if loss and math.isfinite(loss):
                usable.append((batch, loss))
            elif not others or loss == 0:
                others = [(batch, loss)]
            if sum(length_of(each) for each, _ in usable) >= wanted:
                break
        return usable or others

    @torch.no_grad()
    def loss(self, model: nn.Module, batches: Sequence[Any] | None = None) -> float:
        """The mean loss, by default on the batches that every model of this audit meets."""
        batches = [batch for batch, _ in self._probe] if batches is None else batches
        losses = [float(self.models.audit_objective.loss(model, batch)) for batch in batches]
        return sum(losses) / len(losses)

    @cached_property
    def reference_loss(self) -> float:
        return sum(loss for _, loss in self._probe) / len(self._probe)

    @cached_property
    def start_loss(self) -> float:
        return self.reference_loss if self.start is None else self.loss(self.model_of(self.start))

    @cached_property
    def suspect_losses(self) -> dict[int, float]:
        return {key: self.loss(self.model_of(state)) for key, state in self.suspects.items()}

    @property
    def untrained_loss(self) -> float:
        """The loss of a model that has learnt nothing. It is the scale of all other losses."""
        if self.models.classifier:
            return math.log(self.models.classifier.classes)
        return self.start_loss if self.first_loss is None else self.first_loss


def _classes_in_turn(rows: Tensor, labels: Tensor) -> Tensor:
    """The rows, reordered so that no class has its second before every class has its first."""
    classes, order = labels[rows].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(rows)) - torch.searchsorted(classes, classes)
    return rows[turn.argsort(stable=True)]
