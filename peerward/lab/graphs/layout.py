"""A graph with its attackers and defender places, the same whichever rule runs on it."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass

import networkx as nx

from peerward.core.errors import InputError, listed
from peerward.core.seeds import derive
from peerward.lab.graphs.placement import place
from peerward.net.topology import GraphOptions, build

# Attackers are drawn around the topology-aware places of this share of nodes, whatever share and
# placement an experiment asks for, so that those are compared on one layout too.
REFERENCE_SHARE = 0.2
_GRAPH_DRAWS = 100
_ATTACKER_DRAWS = 100


@dataclass(frozen=True)
class Layout:
    graph: nx.Graph
    attackers: frozenset[int]
    places: frozenset[int]

    def neighbours(self, node: int) -> tuple[int, ...]:
        return tuple(sorted(self.graph[node]))


def eclipsed(graph: nx.Graph, node: int, attackers: Collection[int]) -> bool:
    """Whether attackers are at least half of the node's neighbours."""
    return sum(other in attackers for other in graph[node]) >= math.ceil(graph.degree[node] / 2)


def headcount(share: float, nodes: int) -> int:
    return max(1, math.floor(share * nodes + 0.5)) if share else 0


def lay_out(
    options: GraphOptions,
    attackers: float | list[int],
    defenders: float | list[int],
    placement: str,
    eclipse: bool,
    seed: int,
) -> Layout:
    for draw in range(_GRAPH_DRAWS if options.random else 1):
        graph = build(options, derive(seed, "graph", draw))
        if not nx.is_connected(graph):
            continue
        _check_ids(graph, {"attack.attackers": attackers, "defence.defenders": defenders})
        rng = random.Random(derive(seed, "attackers", draw))
        hostile = (
            set(attackers)
            if isinstance(attackers, list)
            else _draw_attackers(graph, options.name, attackers, defenders, eclipse, rng)
        )
        if hostile is None:
            continue
        if len(hostile) == len(graph):
            raise InputError("attack.attackers leaves no honest node. Lower it.")
        places = _defender_places(graph, options.name, defenders, placement, hostile, seed)
        return Layout(graph, frozenset(hostile), frozenset(places))
    raise InputError(
        f"No connected {options.name} graph of this size keeps attackers under half of every "
        "defender place's neighbours. Lower attack.attackers, list their ids, or set "
        "attack.eclipse: true."
    )


def _check_ids(graph: nx.Graph, settings: dict[str, float | list[int]]) -> None:
    for key, ids in settings.items():
        if isinstance(ids, list) and (outside := [node for node in ids if node not in graph]):
            raise InputError(
                f"{key} lists node {listed(outside)}, but ids run from 0 to {len(graph) - 1}."
            )


def _draw_attackers(
    graph: nx.Graph,
    kind: str,
    share: float,
    defenders: float | list[int],
    eclipse: bool,
    rng: random.Random,
) -> set[int] | None:
    count = headcount(share, len(graph))
    if count in (0, len(graph)):
        return set(range(count))
    reference = min(headcount(REFERENCE_SHARE, len(graph)), len(graph) - count)
    places = set(
        defenders if isinstance(defenders, list) else place(graph, kind, reference, set(graph))
    )
    outside = sorted(set(graph) - places)
    for _ in range(_ATTACKER_DRAWS):
        room = {node: math.ceil(graph.degree[node] / 2) - 1 for node in places}
        chosen: set[int] = set()
        for node in rng.sample(outside, len(outside)):
            guarded = [] if eclipse else [other for other in graph[node] if other in room]
            if all(room[other] for other in guarded):
                chosen.add(node)
                room.update({other: room[other] - 1 for other in guarded})
            if len(chosen) == count:
                return chosen
    return None


def _defender_places(
    graph: nx.Graph,
    kind: str,
    defenders: float | list[int],
    placement: str,
    attackers: set[int],
    seed: int,
) -> list[int]:
    if isinstance(defenders, list):
        if both := sorted(attackers & set(defenders)):
            raise InputError(f"Node {listed(both)} is listed as attacker and as defender.")
        return defenders
    honest = set(graph) - attackers
    count = min(headcount(defenders, len(graph)), len(honest))
    if placement == "topology":
        return place(graph, kind, count, honest)
    order = random.Random(derive(seed, "defenders")).sample(sorted(honest), len(honest))
    return sorted(order, key=lambda node: eclipsed(graph, node, attackers))[:count]
