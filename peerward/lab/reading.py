"""What was read from the user's files, for the screen and the report."""

from pathlib import Path
from typing import Any

from peerward.core.errors import listed
from peerward.lab.experiment import Experiment
from peerward.lab.plan import Plan
from peerward.lab.setup import reading_for
from peerward.runs.stored import FORMAT
from peerward.tasks.base import Workload


def describe_data(
    experiment: Experiment,
    workload: Workload,
    plan: Plan | None,
    out: Path,
    show_samples: bool = False,
) -> dict[str, Any]:
    """A report may be passed on. So that of a site, which has no `plan`, holds a sample only if its
    user asks for that, and that of a private run holds no sample and no count."""
    lines = [] if experiment.privacy else data_lines(workload)
    reading = reading_for(experiment, out)
    has_samples = (plan is not None or show_samples) and not experiment.privacy
    return {
        "format": FORMAT,
        "lines": lines + ([graph_line(plan)] if plan else []),
        "samples": workload.contents.previews() if has_samples else [],
        "samples_asked_for": show_samples,
        "split_by_hash": reading.private,
        "is_earlier": reading.earlier is not None,
        "checksum": workload.contents.checksum(),
    }


def data_lines(workload: Workload) -> list[str]:
    sizes = (split.size for split in (workload.train, workload.test))
    train, test = ("a stream of" if size is None else f"{size:,}" for size in sizes)
    lines = [f"Read {train} training and {test} test samples.", *workload.notes]
    task, labels = workload.task, workload.train.labels
    if task and labels is not None:
        counts = zip(_classes(workload), labels.bincount(minlength=task.classes), strict=True)
        shown = listed((f"{name} ({count:,})" for name, count in counts), 20)
        lines.append(f"{task.classes:,} classes, with their training samples: {shown}.")
        tested = labels if workload.test.labels is None else workload.test.labels
        if untested := sorted(set(labels.unique().tolist()) - set(tested.unique().tolist())):
            names = listed(_classes(workload)[at] for at in untested)
            lines.append(f"warning: no test sample has the class {names}, so no score covers it.")
    elif kind := workload.objective.kind:
        outputs = workload.description.get("classes")
        lines.append(f"The task is {kind}{f', of {listed(outputs)}' if outputs else ''}.")
    # A file's control characters must not reach a terminal.
    return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines]


def graph_line(plan: Plan) -> str:
    graph = plan.layout.graph
    names = [f"{node} is {name!r}" for node, name in sorted(graph.nodes(data="name")) if name]
    line = f"The graph has {len(graph):,} nodes and {graph.number_of_edges():,} edges."
    return f"{line} Node {listed(names)}." if names else line


def _classes(workload: Workload) -> list[str]:
    names, count = workload.description.get("classes", ()), getattr(workload.task, "classes", 0)
    return list(names) if len(names) >= count else list(map(str, range(count)))
