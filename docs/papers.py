"""Writes the tables of docs/papers.md and draws its figures.

Given the folders of sweeps, it first adds their finished cells to docs/papers/cells.json.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from matplotlib.figure import Figure

from peerward.lab.experiment import Experiment, load
from peerward.lab.sweep import load_sweep
from peerward.runs.stored import CONFIG, PLAN, SUMMARY, exposure_pairs, kendall_tau, read_json

PAGE = Path(__file__).with_suffix(".md")
FOLDER, SWEEPS = PAGE.with_suffix(""), PAGE.parents[1] / "launch/papers"
RECORD = FOLDER / "cells.json"
PUBLISHED = yaml.safe_load((FOLDER / "published.yaml").read_text())
# For each sweep, the axis that its table has across the top.
_COLUMNS = {"auditing-gtsrb": "graph.name", "swb-cifar10": "attack", "swb-differences": "attack"}
_TABLE = re.compile(r"(<!-- table (\S+) -->\n).*?(\n<!-- end -->)", re.DOTALL)
Run = dict[str, Any]


def _settings(experiment: Experiment) -> str:
    """Those that make a cell what it is, wherever it runs."""
    settings = experiment.resolved()
    del settings["task"]["data"], settings["imports"], settings["threads"], settings["device"]
    return json.dumps(settings, sort_keys=True)


def record(runs: list[Run], outs: list[Path]) -> list[Run]:
    """The runs, with the cells that have finished in these folders in place of earlier ones."""
    homes = (path.parent for out in outs for path in out.glob(f"cells/*/{SUMMARY}"))
    finished = {_settings(load(home / CONFIG)): home for home in homes}
    known = {(run["sweep"], str(run["labels"]), run["seed"]): run for run in runs}
    for file in sorted(SWEEPS.glob("*.yaml")):
        for cell in load_sweep(file, {}, {}):
            if home := finished.get(_settings(cell.experiment)):
                run = {"sweep": file.stem, "labels": cell.labels, "seed": cell.experiment.seed}
                known[file.stem, str(cell.labels), cell.experiment.seed] = run | _results(home)
    return [known[key] for key in sorted(known)]


def _results(home: Path) -> Run:
    summary = read_json(home / SUMMARY)
    keys = "accuracy", "attack_success", "honest_refused", "hostile_refused", "processor_seconds"
    pairs = exposure_pairs(read_json(home / PLAN), summary)
    return {key: summary[key] for key in keys} | {"exposure_and_success": pairs}


def table(sweep: str, runs: list[Run]) -> str:
    across, rows = _COLUMNS.get(sweep, ""), defaultdict[str, dict[str, str]](dict)
    for cell in load_sweep(SWEEPS / f"{sweep}.yaml", {}, {}):
        own = [run for run in runs if (run["sweep"], run["labels"]) == (sweep, cell.labels)]
        row = ", ".join(label for axis, label in cell.labels.items() if axis != across)
        column = cell.labels.get(across, "Result")
        paper = PUBLISHED.get(sweep, {}).get(cell.labels.get("rule"), {}).get(column, [])
        rows[row][column] = _cell(own, paper, with_tau="rule" not in cell.labels)
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[row, *(cells.get(each, "") for each in columns)] for row, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(runs: list[Run], paper: list[float], with_tau: bool) -> str:
    beside = f" ({' / '.join(map(str, paper))})" if paper else ""
    if not runs:
        return f"not run{beside}"
    keys = [key for key in ("accuracy", "attack_success") if runs[0][key] is not None]
    ours = " / ".join(f"{_mean(runs, key):.1f}" for key in keys)
    parts = [f"**{ours}**{beside}", f"{_mean(runs, 'processor_seconds') / 60:.0f} min"]
    if runs[1:]:
        parts.append(f"{len(runs)} seeds")
    if with_tau:
        taus = [kendall_tau(run["exposure_and_success"]) for run in runs]
        parts.append(f"τ = {fmean(tau or 0 for tau in taus):.2f}")
    return ", ".join(parts)


def _mean(runs: list[Run], key: str) -> float:
    return fmean(run[key] for run in runs)


def page(runs: list[Run]) -> str:
    return _TABLE.sub(lambda found: found[1] + table(found[2], runs) + found[3], PAGE.read_text())


def draw_diffusion(runs: list[Run], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_node, by_boost = figure.subplots(1, 2)
    own = [run for run in runs if run["sweep"] == "auditing-diffusion"]
    own.sort(key=lambda run: float(run["labels"]["attack.boost"]))
    boosts = [float(run["labels"]["attack.boost"]) for run in own]
    for boost, run in zip(boosts, own, strict=True):
        by_node.scatter(*zip(*run["exposure_and_success"], strict=True), label=f"boost {boost:g}")
    for key in ("accuracy", "attack_success"):
        by_boost.plot(boosts, [run[key] for run in own], "o-", label=key.replace("_", " "))
    by_node.set(xlabel="An honest node's predicted exposure", ylabel="Its attack success, %")
    by_boost.set(xlabel="attack.boost", xscale="log", ylabel="Mean over honest nodes, %")
    by_node.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize="small")
    by_boost.legend()
    figure.savefig(path)


def draw_agreement(runs: list[Run], path: Path) -> None:
    """Each of our figures against the paper's."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = {
        "GTSRB, attack success": ("auditing-gtsrb", "attack_success"),
        "CIFAR-10, accuracy": ("swb-cifar10", "accuracy"),
    }
    for axes, (title, (sweep, key)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for rule, columns in PUBLISHED[sweep].items():
            own = [r for r in runs if r["sweep"] == sweep and r["labels"]["rule"] == rule]
            paper = [columns[run["labels"][_COLUMNS[sweep]]][-1] for run in own]
            axes.scatter(paper, [run[key] for run in own], label=rule)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.5)
        axes.set(title=title, xlabel="The paper's, %", ylabel="Ours, %")
        axes.legend(fontsize="x-small")
    figure.savefig(path)


if __name__ == "__main__":
    recorded = record(json.loads(RECORD.read_text()), [*map(Path, sys.argv[1:])])
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, recorded)) + "\n]\n")
    PAGE.write_text(page(recorded))
    draw_diffusion(recorded, FOLDER / "diffusion.png")
    draw_agreement(recorded, FOLDER / "agreement.png")
