"""Renders report.html for a run folder or a sweep folder."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from peerward.core.errors import InputError, listed
from peerward.core.files import read_text, write_text
from peerward.core.settings import read_yaml
from peerward.runs.record import Record
from peerward.runs.report import figures, findings, sweep
from peerward.runs.stored import (
    CONFIG,
    PLAN,
    REPORT,
    SUMMARY,
    exposure_pairs,
    kendall_tau,
    read_json,
)

_BARS_SHOWN = 120


def write_report(folder: Path) -> Path:
    if (folder / sweep.INDEX).exists():
        template, facts = "sweep.html", _sweep(folder)
    elif (folder / PLAN).exists():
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
    pages.filters["listed"] = listed
    try:
        write_text(folder / REPORT, pages.get_template(template).render(facts))
    except PermissionError:
        raise InputError(f"Cannot write in {folder}. Copy it to where you can.") from None
    return folder / REPORT


def _run(folder: Path) -> dict[str, Any]:
    """A run that is unfinished is reported as far as its logs go."""
    settings, plan = read_yaml(folder / CONFIG), read_json(folder / PLAN)
    record = Record(folder, plan["nodes"], settings["training"]["rounds"])
    record.refresh()
    summary = record.summary(
        read_json(folder / SUMMARY)["seconds"] if (folder / SUMMARY).exists() else 0
    )
    pairs, curves = exposure_pairs(plan, summary), findings.curves(record)
    seconds, traffic = findings.costs(record)
    return {
        "settings": settings,
        "settings_text": read_text(folder / CONFIG, 1 << 20),
        "summary": summary,
        "health": [*plan.get("unmet", []), *plan.get("warnings", []), *findings.health(record)],
        "graph": figures.infection(summary["nodes"]),
        "curves": figures.by_round(curves) if curves else None,
        "exposure": figures.exposure(pairs) if pairs else None,
        "tau": kendall_tau(pairs),
        "trust": findings.trust(record),
        "triggers": findings.triggers(record),
        "triggers_shown": findings.TRIGGERS_SHOWN,
        "seconds": seconds,
        "traffic": traffic,
    }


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
