"""One experiment, from its settings to its summary."""

import time
from pathlib import Path
from typing import Any

from peerward.core.errors import RunError, listed
from peerward.core.files import locked
from peerward.core.machine import check_nccl, keep_freed_memory
from peerward.lab import folder
from peerward.lab.experiment import Experiment
from peerward.lab.plan import Plan, make_plan
from peerward.lab.reading import data_lines, describe_data, graph_line
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.lab.simulator import simulate
from peerward.launch.progress import Progress
from peerward.runs.record import Record
from peerward.runs.store import disk_error
from peerward.tasks.base import Workload


def title(plan: Plan, transport: str) -> str:
    experiment, attackers = plan.experiment, sorted(plan.layout.attackers)
    attack = f"{experiment.attack.name} from node {listed(attackers)}" if attackers else "no attack"
    return (
        f"{experiment.task.name}: {len(plan.nodes)} nodes over {transport}, "
        f"defence {experiment.defence.name}, {attack}"
    )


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
    began = time.monotonic()
    keep_freed_memory()
    folder.check(out, experiment, resume)
    folder.check_budget(out, experiment)
    plan = make_plan(experiment)
    plan.require_met()
    folder.check_graph(out, plan.neighbours)
    if experiment.transport == "nccl":
        check_nccl(experiment.device, len(plan.nodes))
    workload = workload or load_workload(experiment, out)
    places, setup = assignments(plan, workload), Setup(experiment, workload)
    described = plan.describe()
    record = Record(out, described["nodes"], experiment.training.rounds)
    try:
        with locked(out):
            data = describe_data(experiment, workload, plan, out)
            remark = folder.remark_on_resume(out, experiment, data)
            folder.create(out, experiment, described, data)
            with Progress(record, title(plan, experiment.transport), quiet) as progress:
                progress.say(
                    "\n".join([*data_lines(workload), graph_line(plan), *filter(None, [remark])])
                )
                for text in described["unmet"] + described["warnings"]:
                    progress.say(f"warning: {text}")
                if experiment.transport == "memory":
                    simulate(setup, places, out, progress.poll)
                    failures = {}
                else:
                    from peerward.launch.processes import run_processes

                    failures = run_processes(setup, places, out, progress)
            # The logs are read afresh, as a resumed node has rewritten its own.
            final = Record(out, described["nodes"], experiment.training.rounds)
            summary = folder.conclude(out, final, time.monotonic() - began)
    except OSError as error:
        raise disk_error(out, error) from None
    if failures:
        raise RunError(f"Node {listed(sorted(failures))} failed. {failures[min(failures)]}")
    if not any(node.scores.get(final.rounds) for node in final.honest):
        raise RunError(f"No honest node finished. Go on from {out} with --resume.")
    final.require_mixing()
    return summary
