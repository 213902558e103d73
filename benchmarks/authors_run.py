"""The simulator's loop, for benchmarks whose rules and attackers see more than a real node can."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ward.simulation import UnscoredTrainer

from peerward.core.autocast import mixed_precision
from peerward.core.buffers import spilling_to
from peerward.lab.cohort import Cohort
from peerward.lab.setup import Assignment, Setup
from peerward.lab.simulator import run_round, start_all
from peerward.lab.trainer import Trainer


@contextmanager
def started(setup: Setup, places: Sequence[Assignment]) -> Iterator[list[Trainer]]:
    """The nodes before their first round. They score nothing by themselves."""
    with tempfile.TemporaryDirectory() as scratch, spilling_to(Path(scratch)):
        yield [UnscoredTrainer(**vars(each)) for each in start_all(setup, places, Path(scratch))]


def rounds(trainers: list[Trainer]) -> Iterator[int]:
    """Yields each round's number just before it runs that round."""
    models = trainers[0].node.spec.models
    cohort = None if models.device.type == "cpu" else Cohort(models)
    for number in range(1, trainers[0].recipe.rounds + 1):
        yield number
        run_round(trainers, number, cohort)


def score(trainer: Trainer) -> dict[str, Any]:
    models, state = trainer.node.spec.models, trainer.node.state
    with mixed_precision(models.device, trainer.recipe.autocast):
        return trainer.scorer.score(models.load(state.vector, state.extras), whole=True)
