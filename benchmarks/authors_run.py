"""The simulator's loop, for benchmarks whose rules and attackers see more than a real node can."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ward.simulation import UnscoredTrainer

from peerward.core.buffers import spilling_to
from peerward.lab.setup import Assignment, Setup
from peerward.lab.simulator import cohort_of, run_round, start_all
from peerward.lab.trainer import Trainer


@contextmanager
def started(setup: Setup, places: Sequence[Assignment]) -> Iterator[list[Trainer]]:
    """The nodes before their first round. They score nothing by themselves."""
    with tempfile.TemporaryDirectory() as scratch, spilling_to(Path(scratch)):
        yield [UnscoredTrainer(**vars(each)) for each in start_all(setup, places, Path(scratch))]


def rounds(trainers: list[Trainer]) -> Iterator[int]:
    """Yields each round's number just before it runs that round."""
    cohort = cohort_of(trainers)
    for number in range(1, trainers[0].recipe.rounds + 1):
        yield number
        run_round(trainers, number, cohort)
