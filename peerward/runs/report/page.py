"""Renders report.html for a run folder, a sweep folder or a consortium's bundles."""

import os
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from peerward.core import event_log, events
from peerward.core.errors import InputError, listed
from peerward.core.files import make_folder, read_text, write_text
from peerward.core.settings import read_yaml
from peerward.runs.bundle import bundles_in, read_sites
from peerward.runs.earlier import data_in
from peerward.runs.notices import number
from peerward.runs.record import Record, node_folder
from peerward.runs.report import consortium, figures, findings, sweep, verdict
from peerward.runs.stored import (
    CONFIG,
    DESCRIPTION,
    JOINED,
    PLAN,
    REPORT,
    STUDY_PAGE,
    exposure_pairs,
    kendall_tau,
    read_json,
)
from peerward.runs.study_view import StudyView, read_view
from peerward.study.heard_file import read_heard
from peerward.study.names import with_names

_BARS_SHOWN, _METRICS_DRAWN = 120, 12
_IN_PERCENT = ("balanced_accuracy", "auc", "payload_leak")


def report_on(paths: list[Path], out: Path | None) -> Path:
    """One run or sweep gets its own page. Anything else is taken for a consortium's bundles."""
    (first, *rest) = paths
    is_run = any((first / name).exists() for name in (sweep.INDEX, PLAN, JOINED))
    out = out and _page_at(out)
    if not rest and (is_run or not (first.is_file() or bundles_in(first))):
        return write_report(first, out)
    facts = consortium.facts(read_sites(paths))
    return _render("consortium.html", facts, out or Path("consortium.html"))


def _page_at(out: Path) -> Path:
    if out.is_dir() or not out.suffix:
        return out / REPORT
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page. End {out} in .html.")
    return out


def write_study_page(view: StudyView, out: Path) -> Path:
    return _render("consortium.html", consortium.facts_of_view(view), _page_at(out))


def write_report(folder: Path, out: Path | None = None) -> Path:
    if (folder / sweep.INDEX).exists():
        path = out or folder / REPORT
        cells = os.path.relpath(folder.resolve(), path.resolve().parent)
        return _render("sweep.html", _sweep(folder) | {"cells": cells}, path)
    if (folder / PLAN).exists() or (folder / JOINED).exists():
        # A cell's page is written before its sweep's index is.
        in_sweep = out is None and folder.resolve().parent.name == sweep.CELLS
        facts = _run(folder)
        facts["in_sweep"] = in_sweep
        if out is None and (view := facts["view"]) and view.sites[1:]:
            facts["study_page"] = write_study_page(view, folder / STUDY_PAGE).name
        return _render("run.html", facts, out or folder / REPORT)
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
    pages.filters["spoken"] = _spoken
    pages.filters["suffix"] = lambda metric: "%" * (metric in _IN_PERCENT)
    pages.filters["listed"] = listed
    names = facts.get("names", {})
    pages.filters["site"] = lambda node: names.get(node, node)
    page = pages.get_template(template).render(facts)
    try:
        write_text(path, with_names(page, {node: escape(name) for node, name in names.items()}))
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
    at_site = "graph" not in plan
    summary = record.summary(0, verdict.scored_round(record))
    pairs, curves = exposure_pairs(plan, summary), findings.curves(record)
    seconds, traffic = findings.costs(record)
    data = data_in(folder)
    # A site's samples are real people's, and its report may be passed on.
    shows_samples = not at_site or bool(data and data["samples_asked_for"])
    view = _view(folder, record)
    own = (
        next((s.status for s in view.sites if s.status.site in record.nodes), None)
        if view
        else None
    )
    alone = own.alone if own else {}
    together = own.scores if own else {}
    sentences = verdict.verdict(record, summary, settings, at_site)
    if view and own:
        sentences[1:1] = verdict.of_study(view, own)
    return {
        "view": view,
        "names": view.heard.names if view else {},
        "alone": {name: (alone[name], each) for name, each in together.items() if name in alone},
        "is_refused": any(each.topic == "refused-by" for each in sentences),
        "has_closed": any(node.result for node in record.honest),
        "shows_samples": shows_samples,
        "settings": settings,
        "settings_text": read_text(folder / (JOINED if joined else CONFIG), 1 << 20),
        "at_site": at_site,
        "verdict": sentences,
        "summary": summary,
        "planned_rounds": record.rounds,
        "graph_names": {node["id"]: node["name"] for node in plan["nodes"] if "name" in node},
        "data": data,
        "classes": _classes(folder),
        "health": [*plan.get("unmet", []), *plan.get("warnings", []), *findings.health(record)],
        "graph": None if at_site else figures.scored_graph(summary["nodes"]),
        "curves": figures.by_round(curves, "%", record.rounds) if curves else None,
        "metric_curves": {
            name: figures.by_round({_spoken(name): rounds}, _unit(name), record.rounds)
            for name, rounds in islice(findings.metric_curves(record).items(), _METRICS_DRAWN)
        },
        "exposure": figures.exposure(pairs) if pairs else None,
        "tau": kendall_tau(pairs),
        "trust": findings.trust(record),
        "highest_scores": findings.highest_scores(record),
        "unusual": findings.notes(record, events.Unusual),
        "changes": findings.notes(record, events.Changed),
        "triggers": findings.triggers(record, at_site),
        "answers": record.honest[0].score(record.rounds).answers if record.honest else None,
        "triggers_shown": findings.TRIGGERS_SHOWN,
        "seconds": seconds,
        "traffic": traffic,
    }


def _view(folder: Path, record: Record) -> StudyView | None:
    """That of a folder which holds one site."""
    nodes = list(record.nodes)
    is_site = len(nodes) == 1 and read_heard(node_folder(folder, nodes[0]))
    return read_view(folder, nodes[0]) if is_site else None


def _spoken(metric: str) -> str:
    return metric.replace("_", " ") if metric in _IN_PERCENT else metric


def _unit(metric: str) -> str:
    return "%" if metric in _IN_PERCENT else "in the labels' unit" if metric == "rmse" else ""


def _classes(folder: Path) -> dict[int, str]:
    file = next(folder.glob(f"nodes/*/{DESCRIPTION}"), None)
    return dict(enumerate(read_json(file).get("classes", ()) if file else ()))


def _joined(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A script has no settings file or plan, so its logs stand in for them."""
    logged = [e for log in folder.glob(f"nodes/*/{event_log.LOG}") for e in event_log.read(log)]
    nodes = {e.node: {"id": e.node, **e.data} for e in logged if isinstance(e, events.Started)}
    settings = {
        "task": {"name": "script"},
        "defence": read_json(folder / JOINED)["defence"],
        "attack": {"name": "unknown"},
        "training": {
            "rounds": max((e.round for e in logged if isinstance(e, events.RoundDone)), default=0)
        },
    }
    return settings, {"nodes": [nodes[node] for node in sorted(nodes)]}


def _sweep(folder: Path) -> dict[str, Any]:
    groups = sweep.read_groups(folder)
    shown = groups[:_BARS_SHOWN]

    def chart(unit: str, *keys: str) -> str | None:
        series = {
            sweep.MEASURES.get(key, key): [group.spread(key) for group in shown]
            for key in keys
            if any(group.spread(key) for group in shown)
        }
        labels = [" · ".join(group.labels.values()) for group in shown]
        return figures.bars(labels, series, unit) if series else None

    return {
        "groups": groups,
        "runs": [run | {"labels": group.labels} for group in groups for run in group.runs],
        "header": sweep.header(groups),
        "in_percent": [*list(sweep.MEASURES.values())[:5], *(f"metrics.{m}" for m in _IN_PERCENT)],
        "scores": chart("%", "accuracy", "attack_success") or chart("test loss", "metrics.loss"),
        "durations": chart("seconds, over all honest nodes", "defence_seconds"),
    }
