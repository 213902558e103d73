"""Renders report.html for a run folder, a sweep folder or a consortium's bundles."""

from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from peerward.core import events
from peerward.core.errors import InputError, listed
from peerward.core.files import make_folder, read_text, write_text
from peerward.core.settings import read_yaml
from peerward.runs.bundle import bundles_in, read_sites
from peerward.runs.notices import number
from peerward.runs.record import Record
from peerward.runs.report import consortium, figures, findings, sweep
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


def report_on(paths: list[Path], out: Path | None) -> Path:
    """One run or sweep gets its own page. Anything else is taken for a consortium's bundles."""
    (first, *rest) = paths
    is_run = any((first / name).exists() for name in (sweep.INDEX, PLAN, JOINED))
    if out and (out.is_dir() or not out.suffix):
        out /= REPORT
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page. End {out} in .html.")
    if not rest and (is_run or not (first.is_file() or bundles_in(first))):
        return write_report(first, out)
    facts = consortium.facts(read_sites(paths))
    return _render("consortium.html", facts, out or Path("consortium.html"))


def write_report(folder: Path, out: Path | None = None) -> Path:
    if (folder / sweep.INDEX).exists():
        return _render("sweep.html", _sweep(folder), out or folder / REPORT)
    if (folder / PLAN).exists() or (folder / JOINED).exists():
        return _render("run.html", _run(folder), out or folder / REPORT)
    raise InputError(f"{folder} is not a run or a sweep: it has no {PLAN} or {sweep.INDEX}.")


def _render(template: str, facts: dict[str, Any], path: Path) -> Path:
    make_folder(path.parent)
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
        write_text(path, pages.get_template(template).render(facts))
    except PermissionError:
        raise InputError(
            f"Cannot write in {path.parent}. Choose another place with --out."
        ) from None
    return path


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
        "answers": record.honest and record.honest[0].scores.get(record.rounds, {}).get("answers"),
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
