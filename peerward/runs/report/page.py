"""Renders report.html for a run folder or a sweep folder."""

from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from peerward.core import events
from peerward.core.errors import InputError, listed
from peerward.core.files import read_text, write_text
from peerward.core.settings import read_yaml
from peerward.runs.notices import number
from peerward.runs.record import Record
from peerward.runs.report import figures, findings, sweep
from peerward.runs.stored import (
    CONFIG,
    JOINED,
    PLAN,
    REPORT,
    SUMMARY,
    exposure_pairs,
    kendall_tau,
    read_json,
)

_BARS_SHOWN, _METRICS_DRAWN = 120, 12


def write_report(folder: Path) -> Path:
    if (folder / sweep.INDEX).exists():
        template, facts = "sweep.html", _sweep(folder)
    elif (folder / PLAN).exists() or (folder / JOINED).exists():
        template, facts = "run.html", _run(folder)
    else:
        raise InputError(f"{folder} is not a run or a sweep: it has no {PLAN} or {sweep.INDEX}.")
    pages = Environment(
        loader=PackageLoader("peerward.runs.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["percent"] = lambda value: "–" if value is None else f"{value:.1f}%"
    pages.filters["number"] = number
    pages.filters["listed"] = listed
    try:
        write_text(folder / REPORT, pages.get_template(template).render(facts))
    except PermissionError:
        raise InputError(f"Cannot write in {folder}. Copy it to where you can.") from None
    return folder / REPORT


def _run(folder: Path) -> dict[str, Any]:
    """A run that is unfinished is reported as far as its logs go."""
    joined = (folder / JOINED).exists()
    settings, plan = (
        _joined(folder) if joined else (read_yaml(folder / CONFIG), read_json(folder / PLAN))
    )
    record = Record(folder, plan["nodes"], settings["training"]["rounds"])
    record.refresh()
    summary = record.summary(
        read_json(folder / SUMMARY)["seconds"] if (folder / SUMMARY).exists() else 0
    )
    pairs, curves = exposure_pairs(plan, summary), findings.curves(record)
    seconds, traffic = findings.costs(record)
    return {
        "settings": settings,
        "settings_text": read_text(folder / (JOINED if joined else CONFIG), 1 << 20),
        "summary": summary,
        "health": [*plan.get("unmet", []), *plan.get("warnings", []), *findings.health(record)],
        "graph": figures.infection(summary["nodes"]),
        "curves": figures.by_round(curves) if curves else None,
        "metric_curves": {
            name: figures.by_round({name: rounds}, in_percent=False)
            for name, rounds in islice(findings.metric_curves(record).items(), _METRICS_DRAWN)
        },
        "exposure": figures.exposure(pairs) if pairs else None,
        "tau": kendall_tau(pairs),
        "trust": findings.trust(record),
        "triggers": findings.triggers(record),
        "triggers_shown": findings.TRIGGERS_SHOWN,
        "seconds": seconds,
        "traffic": traffic,
    }


def _joined(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A script has no settings file or plan, so its logs stand in for them."""
    logged = [e for log in folder.glob(f"nodes/*/{events.LOG}") for e in events.read(log)]
    nodes = {e.node: {"id": e.node, **e.data} for e in logged if e.kind == "start"}
    settings = {
        "task": {"name": "script"},
        "defence": read_json(folder / JOINED)["defence"],
        "attack": {"name": "unknown"},
        "training": {"rounds": max((e.round for e in logged if e.kind == "round"), default=0)},
    }
    return settings, {"nodes": [nodes[node] for node in sorted(nodes)]}


def _sweep(folder: Path) -> dict[str, Any]:
    groups = sweep.read_groups(folder)
    shown = groups[:_BARS_SHOWN]

    def chart(unit: str, *keys: str) -> str | None:
        series = {
            sweep.MEASURES[key]: [group.spread(key) or (0.0, 0.0) for group in shown]
            for key in keys
            if any(group.spread(key) for group in shown)
        }
        labels = [" · ".join(group.labels.values()) for group in shown]
        return figures.bars(labels, series, unit) if series else None

    return {
        "groups": groups,
        "header": sweep.header(groups),
        "scores": chart("%", "accuracy", "attack_success"),
        "durations": chart("seconds, over all honest nodes", "defence_seconds"),
    }
