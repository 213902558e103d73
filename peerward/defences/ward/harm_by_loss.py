"""Whether a neighbour's model hurts the node's own data, judged by nothing but the user's loss.

A loss may have any scale and any offset, so differences are measured against what the node has
learnt: the fall from the loss of its first model to the lowest loss that it has had.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peerward.defences.base import Round
from peerward.defences.ward.harm import FAR, OPPOSED, STILL_OPPOSED
from peerward.defences.ward.hearing import Case
from peerward.tasks.batches import length_of
from peerward.tasks.working_models import WorkingModels

# These are tried in a round. An answer is dozens of predictions, so far fewer will do.
_SAMPLES, _ANSWERS = 256, 8
# A rise of under this share of what was learnt is no harm. Once training has converged, honest
# updates cancel out, and each raises the others' loss a little.
_HARMLESS = 0.05
# A model has lost what the node knew if its loss has risen by this share of what was learnt.
_LOST = 0.75
# An average that keeps this share of the round's gain does no harm. A reversed update keeps none.
_KEPT_GAIN = 0.25


class LossTest:
    """One round's test. Every model meets the same batches. `memory` outlives the round."""

    def __init__(
        self,
        models: WorkingModels,
        batches: Sequence[Any],
        view: Round,
        memory: dict[str, float],
        rng: torch.Generator,
    ) -> None:
        self._models, self._own = models, view.own
        is_language = models.objective and models.objective.language
        count = math.ceil((_ANSWERS if is_language else _SAMPLES) / length_of(batches[0]))
        drawn = (batches[i] for i in torch.randperm(len(batches), generator=rng))
        model = models.load_scratch(view.own)
        usable = _usable(((batch, self._on_batch(model, batch)) for batch in drawn), count)
        self._batches = [batch for batch, _ in usable]
        self.own_loss = sum(loss for _, loss in usable) / len(usable)
        self._before = self._loss(view.start)
        for loss in filter(math.isfinite, (self._before, self.own_loss)):
            memory["first"] = memory.get("first", loss)
            memory["lowest"] = min(memory.get("lowest", loss), loss)
        self._learnt = memory.get("first", 0.0) - memory.get("lowest", 0.0)

    def examine(self, case: Case, harmed_before: bool) -> dict[str, float]:
        """Sets `case.harm`, and returns the scores behind it."""
        far = case.clipping < FAR
        # Clipping that severe would hide what the model is like, so it is judged as it came.
        loss = self._loss(case.state if far else self._own.lerp(case.state, case.clipping))
        case.harm = self._harm(case, loss, far, harmed_before)
        return {"loss": loss, "own_loss": self.own_loss}

    def _harm(self, case: Case, loss: float, far: bool, again: bool) -> str | None:
        if not math.isfinite(loss):
            return "its loss is not finite" if math.isfinite(self.own_loss) else None
        reference = max(self._before, self.own_loss)
        rise, harmless = loss - reference, _HARMLESS * self._learnt
        # Near a loss of zero, that share could hide a loss that is many times the node's. So a
        # state that had to be clipped may only double it.
        if case.clipping < 1:
            harmless = min(harmless, max(abs(reference), harmless / 10))
        if rise <= harmless:
            return None
        if far:
            return "it is far from this node's state and raises its loss"
        # On skewed data an honest neighbour's model is often worse, and its update may even be
        # opposed. The average with it is then still better than where the node began the round.
        average = self._loss(self._own.lerp(case.state, case.clipping / 2))
        if average <= reference - _KEPT_GAIN * (reference - self.own_loss):
            return None
        if case.clipping < 1:
            return "it is far from this node's state and raises its loss"
        if case.cosine < (STILL_OPPOSED if again else OPPOSED):
            return "it undoes this node's training and raises its loss"
        return "it has lost what the node's model knew" if rise > _LOST * self._learnt else None

    def _loss(self, vector: Tensor) -> float:
        model = self._models.load_scratch(vector)
        return sum(self._on_batch(model, batch) for batch in self._batches) / len(self._batches)

    @torch.no_grad()
    def _on_batch(self, model: nn.Module, batch: Any) -> float:
        assert self._models.objective is not None
        return float(self._models.objective.loss(model, batch))


def _usable(losses: Iterable[tuple[Any, float]], count: int) -> list[tuple[Any, float]]:
    """The first batches that tell models apart, each with the node's own loss.

    A survival loss is NaN or 0 on a batch without an event, whatever the model. One NaN would hide
    every neighbour's loss, so such batches serve only where there are no others.
    """
    usable: list[tuple[Any, float]] = []
    rest: list[tuple[Any, float]] = []
    for batch, loss in losses:
        (usable if loss and math.isfinite(loss) else rest).append((batch, loss))
        if len(usable) == count:
            break
    return usable or [pair for pair in rest if pair[1] == 0][:count] or rest[:1]
