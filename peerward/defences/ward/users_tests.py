"""Runs a user's own tests, and calibrates their scores against honest stand-ins.

A score may have any scale, and the node's own model is no fair example of an honest one, as it has
seen the audit batches. So the node makes stand-ins: copies of its model from before this round's
training, each trained on a part of its data and scored on the rest. No neighbour can move those.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from peerward.core import registry
from peerward.core.errors import users_code
from peerward.defences import mixing
from peerward.defences.base import NodeContext, Round
from peerward.defences.ward import calibration
from peerward.defences.ward.charges import Charge
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.short_training import sized_optimiser, unless_overflowed
from peerward.tasks.base import Classification, Samples
from peerward.tasks.training import set_training

# Each round makes this many stand-ins. Scores drift with training, so only two rounds' are kept.
_STAND_INS, _KEPT = 4, 8
# Stand-ins are made in every round, so each trains briefly, and a test sees only a few batches.
_BATCH, _SCORED_BATCHES, _STEPS = 32, 4, 16
_FIX = "It is called as test(own, suspect, batches), and returns a number."


class UsersTests:
    """One round's tests. `nulls` holds each test's scores of stand-ins, and outlives the round."""

    def __init__(
        self,
        context: NodeContext,
        options: WardOptions,
        view: Round,
        step: float,
        nulls: dict[str, list[float]],
    ) -> None:
        self._models, self._nulls, self._view = context.models, nulls, view
        self._rate = options.false_positive_rate / len(options.tests)
        self._tests = {name: registry.find("defence", name) for name in options.tests}
        rng = context.rng(view.number, "users' tests")
        # Scores differ from batch to batch too, so each stand-in meets others.
        for _ in range(_STAND_INS):
            self._scored, rest = _parts(context.data, rng)
            stand_in = self._stand_in(rest, step)
            for name in self._tests:
                with users_code(f"The test '{name}' fails", _FIX):
                    score = self._score(name, stand_in)
                    if not math.isfinite(score):
                        raise ValueError(f"it gives an honest model the score {score}")
                nulls[name] = [*nulls.get(name, []), score][-_KEPT:]

    def charges(self, suspect: Tensor) -> Mapping[str, Charge]:
        """By test."""
        found = {}
        for name in self._tests:
            try:
                score = self._score(name, suspect)
            except Exception:  # It worked on the stand-ins, and no neighbour may crash the node.
                score = math.inf
            guilt = calibration.guilt(score, self._nulls[name], self._rate)
            found[name] = Charge(guilt, f"it fails the test {name}")
        return found

    def _score(self, name: str, suspect: Tensor) -> float:
        models, objective = self._models, self._models.objective
        assert objective is not None
        batches = [objective.batch_of(b) if isinstance(b, Samples) else b for b in self._scored]
        pair = models.load(self._view.own), models.load_scratch(suspect)
        try:
            return float(torch.as_tensor(self._tests[name](*pair, batches)).detach())
        finally:
            for model in pair:
                model.zero_grad()

    def _stand_in(self, batches: Sequence[Any], step: float) -> Tensor:
        """Its update is as long as the node's own."""
        models, start = self._models, self._view.start
        objective = Classification(models.task) if models.classifier else models.objective
        assert objective is not None
        model = models.load_scratch(start)
        set_training(model, models.frozen_norms)
        optimiser = sized_optimiser(model, step, _STEPS)
        for batch in islice(cycle(batches), _STEPS):
            loss = objective.loss(model, batch).mean()
            if loss.requires_grad and loss.isfinite():
                loss.backward()
                optimiser.step(loss.detach())
        end = unless_overflowed(models, model, start)
        length = float(models.schema.weights(end - start).norm())
        return mixing.moved(models.schema, end, start, end, step / length - 1) if length else end


def _parts(data: Any, rng: torch.Generator) -> tuple[list[Any], list[Any]]:
    """Batches to score on, which are at most half, and batches to train on."""
    if isinstance(data, Samples):
        size = min(_BATCH, max(2, len(data) // 2))
        batches = list(islice(data.batches(size, rng), _SCORED_BATCHES + _STEPS))
    else:
        batches = [data[at] for at in torch.randperm(len(data), generator=rng).tolist()]
    count = max(1, min(_SCORED_BATCHES, len(batches) // 2))
    return batches[:count], batches[count:] or batches
