"""Where defenders go, by kind of graph (active-auditing paper, section 5.3). Ties break by id."""

import math

import networkx as nx

from peerward.net.topology import grid_columns

# Exact ego betweenness is cubic in the size of a hub's neighbourhood. Past this many nodes only
# the nodes of highest degree are scored that way, and the rest follow in order of degree.
_SCORED = 100
_PIVOTS = 100


def place(graph: nx.Graph, kind: str, count: int, eligible: set[int]) -> list[int]:
    """Up to `count` of the eligible nodes."""
    count = min(count, len(eligible))
    if count in (0, len(eligible)):
        return sorted(eligible)[:count]
    if kind == "scale-free":
        return _by_centrality(graph, count, eligible)
    if kind == "grid":
        return _by_blocks(len(graph), count, eligible)
    return _by_coverage(graph, count, eligible, local=kind == "random-regular")


def _by_centrality(graph: nx.Graph, count: int, eligible: set[int]) -> list[int]:
    def score(node: int) -> float:
        ego = nx.ego_graph(graph, node, radius=2)
        pivots = _PIVOTS if len(ego) > _PIVOTS else None
        between = nx.betweenness_centrality(ego, k=pivots, seed=0)[node]
        return round(0.7 * between + 0.3 * graph.degree[node] / (len(ego) - 1), 9)

    by_degree = sorted(eligible, key=lambda node: (-graph.degree[node], node))
    ranked = sorted(by_degree[:_SCORED], key=lambda node: (-score(node), node))
    ranked += by_degree[_SCORED:]
    adding, spare = [], []
    covered: set[int] = set()
    for node in ranked:
        reach = {node, *graph[node]}
        if reach - covered:
            adding.append(node)
            covered |= reach
        else:
            spare.append(node)
    return (adding + spare)[:count]


def _by_coverage(graph: nx.Graph, count: int, eligible: set[int], local: bool) -> list[int]:
    """Greedy coverage. With `local`, each step takes every node that beats its neighbours."""
    uncovered, chosen = set(graph), list[int]()
    rank = {node: (-graph.degree[node] - 1, node) for node in eligible}
    while len(chosen) < count:
        winners = [min(rank.values())]
        if local and winners[0][0]:
            winners = sorted(
                own
                for node, own in rank.items()
                if own[0] and all(own < rank[other] for other in graph[node] if other in rank)
            )
        for lack, node in winners[: count - len(chosen)]:
            if rank[node][0] != lack:
                continue  # An earlier winner of this step covered part of its gain.
            chosen.append(node)
            del rank[node]
            for covered in uncovered & {node, *graph[node]}:
                uncovered.remove(covered)
                for other in rank.keys() & {covered, *graph[covered]}:
                    rank[other] = (rank[other][0] + 1, other)
    return chosen


def _by_blocks(nodes: int, count: int, eligible: set[int]) -> list[int]:
    columns = grid_columns(nodes)
    rows = math.ceil(nodes / columns)
    bands = min(count, max(1, round(math.sqrt(count * rows / columns))))
    free, chosen = set(eligible), []
    for band in range(bands):
        blocks = count // bands + (band < count % bands)
        for block in range(blocks):
            centre = ((band + 0.5) * rows / bands - 0.5, (block + 0.5) * columns / blocks - 0.5)
            _, node = min((round(math.dist(divmod(n, columns), centre), 9), n) for n in free)
            free.remove(node)
            chosen.append(node)
    return chosen
