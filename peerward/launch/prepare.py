"""What comes before and after an experiment's rounds, however its nodes are started."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peerward.core.errors import listed
from peerward.core.machine import check_nccl
from peerward.lab import folder
from peerward.lab.plan import Plan
from peerward.lab.reading import data_lines, describe_data, graph_line
from peerward.lab.setup import Assignment, Setup, assignments, load_workload
from peerward.runs.record import Record
from peerward.tasks.base import Workload


@dataclass(frozen=True, eq=False)
class Prepared:
    """A run whose settings, data and model have passed their checks. Nothing is written yet.

    `plan` and `data` are what its folder will say of them. `lines` say what was read.
    """

    setup: Setup
    assignments: Sequence[Assignment]
    out: Path
    plan: dict[str, Any]
    data: dict[str, Any]
    lines: list[str]
    warnings: list[str]

    def opening(self) -> list[str]:
        """What the user is told at the start. Call it before `create_folder`, as it compares this
        run with the one in the folder, and raises if that has finished on other data."""
        remark = folder.remark_on_resume(self.out, self.setup.experiment, self.data)
        lines = [*self.lines, remark] if remark else self.lines
        return ["\n".join(lines), *(f"warning: {text}" for text in self.warnings)]

    def create_folder(self) -> None:
        folder.create(self.out, self.setup.experiment, self.plan, self.data)

    def record(self) -> Record:
        """One that has read nothing yet. A resumed node rewrites its log, so the end of a run needs
        a new one."""
        return Record(self.out, self.plan["nodes"], self.setup.experiment.training.rounds)


def prepare(
    plan: Plan,
    out: Path,
    local_nodes: int,
    workload: Workload | None = None,
    describes: bool = True,
) -> Prepared:
    """A run of a whole graph, with `local_nodes` on this host. A process that neither writes the
    folder nor shows progress is spared the plan's description, which is slow on a large graph."""
    experiment = plan.experiment
    plan.require_met()
    folder.check_graph(out, plan.neighbours)
    if experiment.transport == "nccl":
        check_nccl(experiment.device, local_nodes)
    workload = workload or load_workload(experiment, out)
    places = assignments(plan, workload)
    setup = Setup(experiment, workload)
    described = plan.describe() if describes else {}
    data = describe_data(experiment, workload, plan, out)
    lines = [*data_lines(workload), graph_line(plan)]
    warnings = [*described.get("unmet", ()), *described.get("warnings", ())]
    return Prepared(setup, places, out, described, data, lines, warnings)


def title(plan: Plan) -> str:
    experiment, attackers = plan.experiment, sorted(plan.layout.attackers)
    attack = f"{experiment.attack.name} from node {listed(attackers)}" if attackers else "no attack"
    return (
        f"{experiment.task.name}: {len(plan.nodes)} nodes over {experiment.transport}, "
        f"defence {experiment.defence.name}, {attack}"
    )
