"""What a reader should notice in a run: trust, rejections, triggers, costs and ill health."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

from peerward.core.errors import listed
from peerward.runs.record import Record, mean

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
    edges.sort(key=lambda edge: -sum(bool(found.get("refused")) for found in edge[2].values()))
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
        if found.get("refused"):
            reasons[found.get("reason", "refused")].append(number)
    return {
        "heard": len(verdicts),
        "refused": sum(map(len, reasons.values())),
        "trust": mean(found.get("trust", found.get("weight")) for found in verdicts.values()),
        "reasons": [f"round {spans(numbers)}: {reason}" for reason, numbers in reasons.items()],
    }


def triggers(record: Record, at_site: bool) -> list[dict[str, Any]]:
    """Those that exposed an attacker come first. Only an experiment knows which did."""
    found: dict[str, dict[str, Any]] = {}
    events = [event for node in record.honest for event in node.others["trigger"]]
    for event in sorted(events, key=lambda event: event.round):
        entry = found.setdefault(event.data["name"], {**event.data, "round": event.round, "by": {}})
        entry["by"].setdefault(event.node, []).extend(event.data["convicted"])
    attackers = {node.id for node in record.nodes.values() if node.role == "attacker"}
    for entry in found.values():
        accused = {other for others in entry["by"].values() for other in others}
        entry["real"] = None if at_site else bool(accused & attackers)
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
