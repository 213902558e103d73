"""One experiment, from its settings to its summary."""

import os
import time
from pathlib import Path
from typing import Any

from peerward.core.buffers import spilling_to
from peerward.core.errors import RunError, listed
from peerward.core.files import locked
from peerward.core.machine import keep_freed_memory
from peerward.lab import folder
from peerward.lab.experiment import Experiment
from peerward.lab.plan import make_plan
from peerward.lab.simulator import simulate
from peerward.launch.prepare import Prepared, prepare, title
from peerward.launch.progress import Progress
from peerward.runs.store import disk_error
from peerward.tasks.base import Workload


def run_experiment(
    experiment: Experiment,
    out: Path,
    resume: bool = False,
    quiet: bool = False,
    workload: Workload | None = None,
) -> dict[str, Any]:
    """Nodes are forked from the caller, which must not have used gRPC, CUDA or torch's threads.

    The simulator has no such need.
    """
    began, spent = time.monotonic(), _processor_seconds()
    keep_freed_memory()
    folder.check(out, experiment, resume)
    folder.check_budget(out, experiment)
    plan = make_plan(experiment)
    prepared = prepare(plan, out, len(plan.nodes), workload)
    try:
        with locked(out):
            opening = prepared.opening()
            prepared.create_folder()
            with Progress(prepared.record(), title(plan), quiet) as progress:
                for text in opening:
                    progress.say(text)
                failures = _run_nodes(prepared, progress)
            final = prepared.record()
            spent = round(_processor_seconds() - spent, 2)
            summary = folder.conclude(out, final, time.monotonic() - began, processor_seconds=spent)
    except OSError as error:
        raise disk_error(out, error) from None
    if failures:
        raise RunError(f"Node {listed(sorted(failures))} failed. {failures[min(failures)]}")
    if not any(node.scores.get(final.rounds) for node in final.honest):
        raise RunError(f"No honest node finished. Go on from {out} with --resume.")
    final.require_mixing()
    return summary


def _processor_seconds() -> float:
    """Of this process and of its children that have ended."""
    return sum(os.times()[:4])


def _run_nodes(prepared: Prepared, progress: Progress) -> dict[int, str]:
    """Returns the errors of the nodes that failed."""
    if prepared.setup.experiment.transport == "memory":
        with spilling_to(prepared.out):
            simulate(prepared.setup, prepared.assignments, prepared.out, progress.poll)
        return {}
    from peerward.launch.processes import run_processes

    return run_processes(prepared.setup, prepared.assignments, prepared.out, progress)
