"""A sweep's results: a tidy CSV with a row a run, and a table over its seeds."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from peerward.core.csv_text import csv_text
from peerward.core.files import write_text
from peerward.runs.record import Record
from peerward.runs.report.findings import costs
from peerward.runs.stored import PLAN, SUMMARY, exposure_pairs, kendall_tau, read_json

INDEX, CELLS = "sweep.json", "cells"
MEASURES = {
    "accuracy": "accuracy",
    "attack_success": "attack success",
    "worst_attack_success": "worst node",
    "honest_refused": "honest refused",
    "hostile_refused": "hostile refused",
    "kendall_tau": "Kendall's τ",
    "defence_seconds": "defence, s",
    "seconds": "run, s",
    "processor_seconds": "processor, s",
}


@dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed."""

    labels: dict[str, str]
    runs: list[dict[str, Any]]
    # These are the names of the tasks' other metrics, over the whole sweep.
    metrics: tuple[str, ...] = ()

    def spread(self, key: str) -> tuple[float, float] | None:
        """The mean, and the sample deviation."""
        values = [run[key] for run in self.runs if run.get(key) is not None]
        return (fmean(values), stdev(values) if values[1:] else 0.0) if values else None

    def cells(self) -> list[str]:
        finished = sum(run["status"] == "done" for run in self.runs)
        texts = []
        for key in (*MEASURES, *self.metrics):
            form = ".2f" if key == "kendall_tau" else ".1f" if key in MEASURES else ".4g"
            numbers = [f"{number:{form}}" for number in self.spread(key) or ()]
            texts.append(" ± ".join(numbers[: 1 + (finished > 1)]) or "-")
        return [*self.labels.values(), f"{finished}/{len(self.runs)}", *texts]


def read_groups(out: Path) -> list[Group]:
    groups, metrics = defaultdict(list), dict[str, float]()
    for cell in read_json(out / INDEX)["cells"]:
        run = {
            "seed": cell["seed"],
            "status": "failed",
            "folder": cell["folder"],
            "error": cell["error"],
        }
        home = out / cell["folder"]
        if not cell["error"] and (home / SUMMARY).exists():
            plan, summary = read_json(home / PLAN), read_json(home / SUMMARY)
            record = Record(
                home, [n for n in plan["nodes"] if n["role"] != "attacker"], summary["rounds"]
            )
            record.refresh()
            seconds, _ = costs(record)
            summary["kendall_tau"] = kendall_tau(exposure_pairs(plan, summary))
            summary["defence_seconds"] = round(seconds.get("audit", 0) + seconds.get("mix", 0), 3)
            run |= {"status": "done", **{key: summary.get(key) for key in MEASURES}}
            own = {f"metrics.{name}": value for name, value in summary.get("metrics", {}).items()}
            run, metrics = run | own, metrics | own
        groups[tuple(cell["labels"].items())].append(run)
    return [Group(dict(labels), runs, tuple(metrics)) for labels, runs in groups.items()]


def header(groups: list[Group]) -> list[str]:
    return [*groups[0].labels, "runs", *MEASURES.values(), *groups[0].metrics]


def write_tables(out: Path) -> str:
    """Writes results.csv and table.md, and returns the table."""
    groups = read_groups(out)
    columns = ["seed", "status", *MEASURES, "folder", "error", *groups[0].metrics]
    runs = ([*g.labels.values(), *map(run.get, columns)] for g in groups for run in g.runs)
    write_text(out / "results.csv", csv_text([[*groups[0].labels, *columns], *runs]))
    rows = [
        [_plain(cell) for cell in row] for row in (header(groups), *(g.cells() for g in groups))
    ]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    table = "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)
    write_text(out / "table.md", table)
    return table


def _plain(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(text.split()))
