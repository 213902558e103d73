"""A cell's figures, from its honest sites' states and event logs."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

from peerward.core import event_log, events
from peerward.core.machine import CPU
from peerward.core.state import State
from peerward.lab.evaluate import Scorer
from peerward.lab.setup import Setup
from peerward.runs import store
from peerward.runs.record import node_folder
from ward.cells import Result


def time_phases_by_processor() -> None:
    """Event logs then hold processor time, which other work on the machine does not change."""
    store.time = SimpleNamespace(perf_counter=time.thread_time, time=time.time)  # type: ignore[assignment]


def scored(setup: Setup, states: Sequence[State]) -> Result:
    """Utility is the task's metric of that name, or else its accuracy."""
    experiment, models = setup.experiment, setup.models(CPU)
    scorer = Scorer(models, setup.workload, setup.backdoor, experiment.evaluate, experiment.attack)
    result = Result(utility=[])
    for state in states:
        score = scorer.score(models.load(state.vector, state.extras), whole=True)
        utility = score["metrics"].get("utility", score["accuracy"])
        # JSON cannot hold what a model that has diverged scores.
        result.utility.append(utility if math.isfinite(utility) else 0.0)
        if score["attack_success"] is not None:
            result.attack_success.append(score["attack_success"])
    return result


def add_closing(result: Result, setup: Setup, states: Sequence[State]) -> None:
    """`states` are the sites' after the closing rounds."""
    schema = setup.models(CPU).schema
    weights = [schema.weights(state.vector) for state in states]
    largest = max(float((first - second).norm()) for first, second in combinations(weights, 2))
    result.distance = largest / fmean(float(each.norm()) for each in weights)
    result.closed_utility = scored(setup, states).utility


def add_audits(
    result: Result,
    run_folders: Mapping[int, Path],
    attackers: Collection[int],
    epochs: int,
    script_seconds: float = 0.0,
) -> None:
    """Counts refusals and time over the honest nodes' rounds of training.

    `script_seconds` is the training that scripts did, which no event log holds.
    """
    training, auditing = script_seconds, 0.0
    for node, folder in run_folders.items():
        for event in event_log.read(node_folder(folder, node) / event_log.LOG):
            if not isinstance(event, events.RoundDone):
                continue
            training += event.seconds.get("train", 0.0)
            auditing += event.seconds.get("audit", 0.0)
            for sender, verdict in event.neighbours.items():
                counts = result.hostile_states if sender in attackers else result.honest_states
                counts[0] += verdict.refused
                counts[1] += 1
    if auditing:
        result.audit_epochs = auditing / (training / epochs)
