"""What a reader should notice in a run: refusals, scores, triggers, costs and ill health."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

from peerward.core import events
from peerward.core.errors import listed
from peerward.core.verdict import Verdict
from peerward.runs.notices import is_routine, notice
from peerward.runs.record import NodeRecord, Record, mean, outcome

_EXPLODED = 5.0
_ONE_CLASS = 95.0
_PLACES = 12
EDGES_SHOWN, COLUMNS_SHOWN, TRIGGERS_SHOWN = 300, 50, 120


def spans(numbers: list[int]) -> str:
    """1, 2, 3, 7 as '1–3, 7'."""
    runs = [
        [n for _, n in run]
        for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])
    ]
    return listed(f"{run[0]}–{run[-1]}" if run[1:] else run[0] for run in runs)


def curves(record: Record) -> dict[str, dict[int, list[float]]]:
    return _series(record, lambda s: {"accuracy": s.accuracy, "attack success": s.attack_success})


def metric_curves(record: Record) -> dict[str, dict[int, list[float]]]:
    return _series(record, lambda score: score.metrics)


def _series(
    record: Record, values_of: Callable[[events.Scored], dict[str, Any]]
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
        heard = {other: dict[int, Verdict]() for other in node.neighbours}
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


def _cell(verdicts: dict[int, Verdict]) -> dict[str, Any]:
    reasons = defaultdict(list)
    for number, found in verdicts.items():
        if outcome(found) == "refused":
            reasons[found.reason or "refused"].append(number)
    return {
        "heard": len(verdicts),
        "refused": sum(map(len, reasons.values())),
        "blocked": sum(outcome(found) == "blocked" for found in verdicts.values()),
        "trust": mean(
            each.weight if each.trust is None else each.trust for each in verdicts.values()
        ),
        "reasons": [f"round {spans(numbers)}: {reason}" for reason, numbers in reasons.items()],
    }


def highest_scores(record: Record) -> dict[str, Any]:
    """For each edge, the highest score of each of ward's detectors, and the highest evidence. The
    edges with the highest scores come first."""
    edges: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for node in record.honest:
        for other, found in node.all_verdicts():
            scores = found.scores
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


def notes(record: Record, kind: type[events.Event]) -> list[str]:
    """A line for each event of this kind, in the console's words. Nodes that say the same in one
    round share a line."""
    nodes: dict[tuple[int, str | None], dict[int, None]] = defaultdict(dict)
    logged = (event for node in record.honest for event in node.events(kind))
    for event in sorted(logged, key=lambda event: event.round):
        nodes[event.round, notice(event)][event.node] = None
    when = "After" if kind is events.Changed else "In"
    return [f"{when} round {at}, node {listed(who)} {text}." for (at, text), who in nodes.items()]


def triggers(record: Record, at_site: bool) -> list[dict[str, Any]]:
    """Those that exposed an attacker come first. Only an experiment knows which did."""
    found: dict[str, dict[str, Any]] = {}
    logged = [event for node in record.honest for event in node.events(events.TriggerFound)]
    for event in sorted(logged, key=lambda event: event.round):
        entry = found.setdefault(event.name, {**event.data, "round": event.round, "by": {}})
        entry["by"].setdefault(event.node, []).extend(event.convicted)
    attackers = {node.id for node in record.nodes.values() if node.role == "attacker"}
    for entry in found.values():
        suspects = {other for others in entry["by"].values() for other in others}
        entry["real"] = None if at_site else bool(suspects & attackers)
    return sorted(found.values(), key=lambda entry: not entry["real"])


def costs(record: Record) -> tuple[dict[str, float], dict[str, int]]:
    """Seconds by phase and bytes by direction, summed over the nodes."""
    seconds, traffic = defaultdict[str, float](float), Counter[str]()
    for node in record.nodes.values():
        for event in (*node.rounds.values(), *node.events(events.ClosingDone)):
            for phase, spent in event.seconds.items():
                seconds[phase] += spent
            traffic.update(sent=event.bytes_sent, received=event.bytes_received)
    return dict(sorted(seconds.items(), key=lambda item: -item[1])), traffic


def health(record: Record) -> list[str]:
    troubles: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    first = min(filter(None, map(_usual_norm, record.honest)), default=0)
    for node in record.honest:
        if node.result and not node.result.is_one_model:
            troubles["Not one model"][node.id].append(node.rounds_done)
        for number, event in node.rounds.items():
            if event.norm is None or event.norm > _EXPLODED * first > 0:
                troubles[f"Exploding norm (over {_EXPLODED:g} times the first model's)"][
                    node.id
                ].append(number)
        for number, score in node.scores.items():
            if (score.commonest_prediction or 0) >= _ONE_CLASS:
                troubles["One-class predictions"][node.id].append(number)
        for warned in node.events(events.Warned):
            troubles[f"Warning: {warned.text}"][node.id].append(warned.round)
        for missing in node.events(events.Missing):
            text = f"Went on without node {missing.sender} ({missing.reason})"
            troubles[text][node.id].append(missing.round)
        for dropped in filter(lambda each: not is_routine(each), node.events(events.Dropped)):
            text = f"Dropped a message from {dropped.sender} ({dropped.reason})"
            troubles[text][node.id].append(dropped.round)
    lines = []
    for trouble, nodes in troubles.items():
        alike = defaultdict(list)
        for each, rounds in nodes.items():
            alike[spans(rounds)].append(each)
        places = [f"node {listed(who)} in round {when}" for when, who in alike.items()]
        lines.append(f"{trouble}: {'; '.join(places[:_PLACES])}{'; …' * bool(places[_PLACES:])}")
    return lines


def _usual_norm(node: NodeRecord) -> float | None:
    """That of its first model and its first update, as a node may be destroyed in its first mix. A
    log of 0.1.0 has only the norm after that mix."""
    first = next(iter(node.rounds.values()), None)
    if first and node.first_norm is not None:
        return node.first_norm + (first.update_norm or 0)
    return first.norm if first else None


def is_ruined(record: Record) -> bool:
    """Whether most honest models end with one answer for all, or have lost half their accuracy."""

    def has_collapsed(node: NodeRecord) -> bool:
        if not node.scores:
            return False
        last = node.scores[max(node.scores)]
        best = max(score.accuracy or 0 for score in node.scores.values())
        is_one_class = (last.commonest_prediction or 0) >= _ONE_CLASS
        return (
            is_one_class or 2 * (last.accuracy or 0) < best or last.metrics.get("loss", 0) is None
        )

    return 2 * sum(map(has_collapsed, record.honest)) > len(record.honest)
