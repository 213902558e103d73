"""What a reader should notice in a run: trust, rejections, triggers, costs and ill health."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

from peerward.core.errors import listed
from peerward.runs.record import Record

_EXPLODED = 5.0
_ONE_CLASS = 95.0
EDGES_SHOWN, ROUNDS_SHOWN, TRIGGERS_SHOWN = 300, 50, 120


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
    """A row an edge, those with rejections first; a column a round, thinned if there are many."""
    rounds = list(range(record.rounds, 0, -max(1, math.ceil(record.rounds / ROUNDS_SHOWN))))[::-1]
    rows = []
    for node in record.honest:
        verdicts = {number: node.verdicts(number) for number in node.rounds}
        for other in node.neighbours:
            reasons = defaultdict(list)
            for number, found in verdicts.items():
                if found.get(other, {}).get("refused"):
                    reasons[found[other].get("reason", "refused")].append(number)
            rows.append(
                {
                    "node": node.id,
                    "other": other,
                    "hostile": other in record.nodes and record.nodes[other].role == "attacker",
                    "cells": [verdicts.get(number, {}).get(other) for number in rounds],
                    "reasons": [(spans(numbers), reason) for reason, numbers in reasons.items()],
                }
            )
    rows.sort(key=lambda row: not row["reasons"])
    return {"rounds": rounds, "rows": rows[:EDGES_SHOWN], "hidden": max(0, len(rows) - EDGES_SHOWN)}


def triggers(record: Record) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    events = [event for node in record.honest for event in node.others["trigger"]]
    for event in sorted(events, key=lambda event: event.round):
        entry = found.setdefault(event.data["name"], {**event.data, "round": event.round, "by": {}})
        entry["by"].setdefault(event.node, []).extend(event.data["convicted"])
    return list(found.values())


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
    if unfinished := [node.id for node in record.nodes.values() if not node.done]:
        lines.insert(0, f"Did not finish: node {listed(unfinished)}")
    return lines
