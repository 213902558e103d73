"""What a reader should notice in a run: refusals, scores, triggers, costs and ill health."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

from peerward.core.errors import listed
from peerward.runs.notices import notice
from peerward.runs.record import Record, mean, outcome

_EXPLODED = 5.0
_ONE_CLASS = 95.0
EDGES_SHOWN, COLUMNS_SHOWN, TRIGGERS_SHOWN = 300, 50, 120


def spans(numbers: list[int]) -> str:
    """1, 2, 3, 7 as '1–3, 7'."""
    runs = [
        [n for _, n in run]
        for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])
    ]
    return listed(f"{run[0]}–{run[-1]}" if run[1:] else run[0] for run in runs)


def curves(record: Record) -> dict[str, dict[int, list[float]]]:
    keys = ("accuracy", "attack_success")
    return _series(record, lambda score: {key.replace("_", " "): score.get(key) for key in keys})


def metric_curves(record: Record) -> dict[str, dict[int, list[float]]]:
    return _series(record, lambda score: score.get("metrics", {}))


def _series(
    record: Record, values_of: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, dict[int, list[float]]]:
    """By name and round, the value at each honest node."""
    series: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for node in record.honest:
        for number, score in node.scores.items():
            for name, value in values_of(score).items():
                if value is not None:
                    series[name][number].append(value)
    return {name: dict(sorted(rounds.items())) for name, rounds in series.items()}


def trust(record: Record) -> dict[str, Any]:
    """A row an edge, the most refused first. A column is a round or, if there are many, several."""
    last = max((node.rounds_done for node in record.honest), default=0)
    step = max(1, math.ceil(last / COLUMNS_SHOWN))
    columns = [list(range(at, min(at + step, last + 1))) for at in range(1, last + 1, step)]
    edges = []
    for node in record.honest:
        heard = {other: dict[int, Any]() for other in node.neighbours}
        for number in node.rounds:
            for other, verdict in node.verdicts(number).items():
                heard.setdefault(other, {})[number] = verdict
        edges += [(node.id, other, verdicts) for other, verdicts in heard.items()]
    edges.sort(key=lambda edge: -sum(outcome(found) == "refused" for found in edge[2].values()))
    rows = [
        {
            "node": node,
            "other": other,
            "hostile": other in record.nodes and record.nodes[other].role == "attacker",
            "cells": [_cell({n: verdicts[n] for n in each if n in verdicts}) for each in columns],
            **_cell(verdicts),
        }
        for node, other, verdicts in edges[:EDGES_SHOWN]
    ]
    hidden = max(0, len(edges) - EDGES_SHOWN)
    return {"columns": list(map(spans, columns)), "step": step, "rows": rows, "hidden": hidden}


def _cell(verdicts: dict[int, dict[str, Any]]) -> dict[str, Any]:
    reasons = defaultdict(list)
    for number, found in verdicts.items():
        if outcome(found) == "refused":
            reasons[found.get("reason", "refused")].append(number)
    return {
        "heard": len(verdicts),
        "refused": sum(map(len, reasons.values())),
        "blocked": sum(outcome(found) == "blocked" for found in verdicts.values()),
        "trust": mean(found.get("trust", found.get("weight")) for found in verdicts.values()),
        "reasons": [f"round {spans(numbers)}: {reason}" for reason, numbers in reasons.items()],
    }


def highest_scores(record: Record) -> dict[str, Any]:
    """For each edge, the highest score of each of ward's detectors, and the highest evidence. The
    edges with the highest scores come first."""
    edges: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for node in record.honest:
        for other, found in node.all_verdicts():
            scores = found.get("scores", {})
            # The scores of other rules, and of earlier releases, have no threshold of 1.
            if "evidence" not in scores:
                continue
            highest = edges[node.id, other]
            for name, value in scores.items():
                if name != "clipping" and value is not None:
                    highest[name] = max(value, highest.get(name, value))
    names = sorted({name for highest in edges.values() for name in highest} - {"evidence"})
    rows = sorted(edges.items(), key=lambda row: -max(row[1].values(), default=0))
    return {"names": [*names, "evidence"], "rows": rows[:EDGES_SHOWN]}


def notes(record: Record, kind: str) -> list[str]:
    """A line for each event of this kind, in the console's words. Nodes that say the same in one
    round share a line."""
    nodes: dict[tuple[int, str | None], dict[int, None]] = defaultdict(dict)
    events = (event for node in record.honest for event in node.others[kind])
    for event in sorted(events, key=lambda event: event.round):
        nodes[event.round, notice(event)][event.node] = None
    when = "After" if kind == "changed" else "In"
    return [f"{when} round {at}, node {listed(who)} {text}." for (at, text), who in nodes.items()]


def triggers(record: Record, at_site: bool) -> list[dict[str, Any]]:
    """Those that exposed an attacker come first. Only an experiment knows which did."""
    found: dict[str, dict[str, Any]] = {}
    events = [event for node in record.honest for event in node.others["trigger"]]
    for event in sorted(events, key=lambda event: event.round):
        entry = found.setdefault(event.data["name"], {**event.data, "round": event.round, "by": {}})
        entry["by"].setdefault(event.node, []).extend(event.data["convicted"])
    attackers = {node.id for node in record.nodes.values() if node.role == "attacker"}
    for entry in found.values():
        suspects = {other for others in entry["by"].values() for other in others}
        entry["real"] = None if at_site else bool(suspects & attackers)
    return sorted(found.values(), key=lambda entry: not entry["real"])


def costs(record: Record) -> tuple[dict[str, float], dict[str, int]]:
    """Seconds by phase and bytes by direction, summed over the nodes."""
    seconds, traffic = defaultdict[str, float](float), Counter[str]()
    for node in record.nodes.values():
        for data in node.rounds.values():
            for phase, spent in data["seconds"].items():
                seconds[phase] += spent
            traffic.update({way: data[f"bytes_{way}"] for way in ("sent", "received")})
    return dict(sorted(seconds.items(), key=lambda item: -item[1])), traffic


def health(record: Record) -> list[str]:
    troubles: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for node in record.honest:
        first = next((data["norm"] for data in node.rounds.values() if data["norm"]), 0)
        for number, data in node.rounds.items():
            if data["norm"] is None or data["norm"] > _EXPLODED * first > 0:
                troubles[f"Exploding norm (over {_EXPLODED:g} times the first round's)"][
                    node.id
                ].append(number)
        for number, score in node.scores.items():
            if (score["commonest_prediction"] or 0) >= _ONE_CLASS:
                troubles["One-class predictions"][node.id].append(number)
        for kind, text in (
            ("warning", "Warning: {text}"),
            ("missing", "Went on without node {sender} ({reason})"),
            ("dropped", "Dropped a message from {sender} ({reason})"),
        ):
            for event in node.others[kind]:
                troubles[text.format(**event.data)][node.id].append(event.round)
    lines = []
    for trouble, nodes in troubles.items():
        rounds = [number for numbers in nodes.values() for number in numbers]
        lines.append(f"{trouble}: node {listed(nodes)}, round {spans(rounds)}")
    return lines
