"""A detector that runs a user's own test, and calibrates it against honest stand-ins.

A test's result may have any scale, and the reference is no fair example of an honest model, as it
has seen the audit batches. So the detector makes stand-ins: copies of the model from before this
round's training, each trained on a part of the data and tested on the rest. No neighbour can move
those.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from peerward.auditing.calibration import score_against
from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import Detector, Score
from peerward.core import registry
from peerward.core.errors import users_code
from peerward.tasks.base import Recipe, Samples
from peerward.tasks.training import Optimiser, set_training

# Each round makes this many stand-ins. Results drift with training, so two rounds' are kept.
_STAND_INS = 4
# Stand-ins are made in every round, so each sees only this many batches, and takes as many steps.
_STEPS = 16
_FIX = "It is called as test(own, suspect, batches), and returns a number."


class UsersTest(Detector):
    """`name` is the test's `module:function`. It shares the false positive rate with the other
    tests of the user's, which are `count` in all."""

    def __init__(self, name: str, count: int = 1) -> None:
        super().__init__()
        self.name, self._count = name, count

    def why_not(self, comparison: Comparison) -> str:
        has_trained = comparison.start is not None or "honest" in self.state
        return "" if has_trained else "it needs a round of training"

    def score(self, comparison: Comparison) -> dict[int, Score]:
        if comparison.start is not None:
            self._calibrate(comparison)
        tested, _ = _split(comparison)
        rate, scores = comparison.false_positive_rate / self._count, {}
        for key, state in comparison.suspects.items():
            result = math.inf
            with suppress(Exception):
                result = self._result(comparison, state, tested)
            if result == math.inf:
                # This raises if the fault is not the suspect's, as when memory has run out.
                self._result(comparison, comparison.reference, tested)
            value = score_against(result, self.state["honest"], rate, torch.finfo().tiny)
            scores[key] = Score(value, f"it fails the test {self.name}")
        return scores

    def _calibrate(self, comparison: Comparison) -> None:
        results = self.state.get("honest", [])[-_STAND_INS:]
        # Results differ from batch to batch too, so each stand-in meets others.
        for _ in range(_STAND_INS):
            tested, rest = _split(comparison)
            stand_in = _stand_in(comparison, rest)
            with users_code(f"The test '{self.name}' fails", _FIX):
                results.append(self._result(comparison, stand_in, tested))
                if not math.isfinite(results[-1]):
                    raise ValueError(f"it gives an honest model the score {results[-1]}")
        self.state["honest"] = results

    def _result(self, comparison: Comparison, state: Tensor, tested: Sequence[Any]) -> float:
        objective, test = comparison.models.objective, registry.find("defence", self.name)
        assert objective is not None
        batches = [objective.batch_of(b) if isinstance(b, Samples) else b for b in tested]
        pair = comparison.models.load(comparison.reference), comparison.models.load_scratch(state)
        try:
            return float(torch.as_tensor(test(*pair, batches)).detach())
        finally:
            for model in pair:
                model.zero_grad()


def _split(comparison: Comparison) -> tuple[list[Any], list[Any]]:
    """Batches to test on, which are one fold of as many as there are stand-ins, and the rest."""
    data = comparison.data
    if isinstance(data, Samples):
        size = min(Recipe.batch_size, max(2, len(data) // 2))
        drawn = data.batches(size, comparison.rng)
    else:
        drawn = comparison.batches(Recipe.batch_size)
    batches = list(islice(drawn, _STEPS))
    count = math.ceil(len(batches) / _STAND_INS)
    return batches[:count], batches[count:] or batches


def _stand_in(comparison: Comparison, batches: Sequence[Any]) -> Tensor:
    """A state that is trained from the start by Adam, with an update as long as the reference's."""
    schema, start = comparison.models.schema, comparison.before
    wanted = schema.distance(comparison.reference, start)
    model = comparison.models.load_scratch(start)
    set_training(model, comparison.models.frozen_norms)
    optimiser = Optimiser(model, Recipe(lr=wanted / math.sqrt(schema.size) / _STEPS))
    optimiser.begin_round(1, _STEPS)
    for batch in islice(cycle(batches), _STEPS):
        loss = comparison.models.audit_objective.loss(model, batch).mean()
        if loss.requires_grad and loss.isfinite():
            loss.backward()
            optimiser.step(loss.detach())
    end = schema.read(model, start.device).vector
    length = schema.distance(end, start)
    if schema.fault(end) or not length:
        return start
    scaled = start.lerp(end, wanted / length)
    for entry in schema.statistics:
        scaled[entry.span] = end[entry.span]
    return scaled
