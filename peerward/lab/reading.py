"""What was read from the user's files, for the screen and the report."""

from pathlib import Path
from typing import Any

import torch
import xxhash

from peerward.core.errors import listed
from peerward.core.state import checksum
from peerward.lab.experiment import Experiment
from peerward.lab.plan import Plan
from peerward.lab.setup import splits_by_hash
from peerward.runs.stored import FORMAT
from peerward.tasks.base import Samples, Workload
from peerward.tasks.dialogues import Dialogues
from peerward.tasks.pictures import thumbnail

_SAMPLES_SHOWN, _LONGEST_TEXT, _LARGEST_SIDE = 6, 600, 128
_AT_ONCE = 4096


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
    has_samples = (plan is not None or show_samples) and not experiment.privacy
    return {
        "format": FORMAT,
        "lines": lines + ([graph_line(plan)] if plan else []),
        "samples": _samples(workload) if has_samples else [],
        "samples_asked_for": show_samples,
        "split_by_hash": splits_by_hash(experiment, out),
        "checksum": data_checksum(workload),
    }


def data_checksum(workload: Workload) -> str | None:
    """Of the training data, where peerward holds it in memory."""
    data = workload.train
    if isinstance(data, Dialogues):
        return xxhash.xxh3_64_hexdigest(
            ascii([(row.turns, row.answer) for row in data.rows]).encode()
        )
    if isinstance(data, Samples):
        return checksum([*data.inputs.split(_AT_ONCE), data.labels])
    if workload.in_words:
        return checksum(part for batch in data.batches(_AT_ONCE) for part in batch)
    return None


def data_lines(workload: Workload) -> list[str]:
    sizes = (split.size for split in (workload.train, workload.test))
    train, test = ("a stream of" if size is None else f"{size:,}" for size in sizes)
    lines = [f"Read {train} training and {test} test samples.", *workload.notes]
    task, labels = workload.task, workload.train.labels
    if task and labels is not None:
        counts = zip(_classes(workload), labels.bincount(minlength=task.classes), strict=True)
        shown = listed((f"{name} ({count:,})" for name, count in counts), 20)
        lines.append(f"{task.classes:,} classes, with their training samples: {shown}.")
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


def _samples(workload: Workload) -> list[dict[str, str]]:
    """A user's own data is not touched, as reading it may draw from their generators."""
    data = workload.train
    if isinstance(data, Dialogues):
        rows = data.rows[:_SAMPLES_SHOWN]
        texts = [(data.chat.tokenizer.decode(data.chat.prompt(row)), row.answer) for row in rows]
        return [{"text": a[-_LONGEST_TEXT:], "label": b[:_LONGEST_TEXT]} for a, b in texts]
    if isinstance(data, Samples):
        inputs, targets = data.inputs[:_SAMPLES_SHOWN], data.labels[:_SAMPLES_SHOWN]
    elif workload.in_words:
        inputs, targets = next(data[:_SAMPLES_SHOWN].batches(_SAMPLES_SHOWN))
    else:
        return []
    labels = [_label(workload, target) for target in targets]
    pairs = list(zip(inputs, labels, strict=True))
    if workload.in_words:
        return [{"text": workload.in_words(x)[:_LONGEST_TEXT], "label": y} for x, y in pairs]
    return [
        {"png": thumbnail(x, _LARGEST_SIDE), "label": y} for x, y in pairs if x.dtype == torch.uint8
    ]


def _label(workload: Workload, target: torch.Tensor) -> str:
    if workload.objective.kind == "regression":
        return f"{float(target):.6g}"
    chosen = target.nonzero().flatten() if target.ndim else [target]
    return listed(_classes(workload)[int(at)] for at in chosen)
