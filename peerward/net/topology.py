"""Graphs by name, with nodes numbered from 0."""

import math
import random
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import networkx as nx
from pydantic import Field, model_validator

from peerward.core.errors import InputError, listed
from peerward.core.options import Count, Options
from peerward.data.graphs.files import MAX_EDGES, MAX_NODES, read_graph
from peerward.data.graphs.text import Form


class GraphOptions(Options):
    name: Literal["scale-free", "random-regular", "grid", "ring", "complete", "file"] = "scale-free"
    nodes: Annotated[int, Field(ge=2, le=MAX_NODES)] | None = None
    degree: Count = 4
    links: Count = 2
    path: Path | None = None
    form: Form | None = None

    @model_validator(mode="after")
    def _path_goes_with_file(self) -> Self:
        if (self.name == "file") != (self.path is not None):
            raise ValueError("'name: file' and 'path' go together")
        return self

    @property
    def random(self) -> bool:
        return self.name in ("scale-free", "random-regular")


def build(options: GraphOptions, seed: int) -> nx.Graph:
    """The graph. A random one may come out in pieces; the caller draws again."""
    if options.path is not None:
        return _from_file(options.path, options.nodes, options.form)
    n = options.nodes or 20
    edges = {"complete": n * (n - 1) // 2, "random-regular": n * options.degree // 2}
    if edges.get(options.name, n * min(options.links, n)) > MAX_EDGES:
        raise InputError(f"This graph has more than {MAX_EDGES:,} edges. Use fewer nodes.")
    if options.name == "scale-free":
        if options.links >= n:
            raise InputError(f"graph.links ({options.links}) must be below graph.nodes ({n}).")
        return nx.barabasi_albert_graph(n, options.links, seed=seed)
    if options.name == "random-regular":
        if options.degree >= n or n * options.degree % 2 or (options.degree == 1 and n > 2):
            raise InputError(
                f"No connected graph has {n} nodes of degree {options.degree}. graph.degree must "
                "be from 2 to graph.nodes − 1, and their product even."
            )
        return _random_regular(options.degree, n, seed)
    if options.name == "grid":
        columns = grid_columns(n)
        graph = nx.empty_graph(n)
        graph.add_edges_from((i, i + 1) for i in range(n - 1) if (i + 1) % columns)
        graph.add_edges_from((i, i + columns) for i in range(n - columns))
        return graph
    return nx.cycle_graph(n) if options.name == "ring" else nx.complete_graph(n)


class _LimitedRandom(random.Random):
    """It stops a search that has shuffled this many items, which takes about a second."""

    left = 3_000_000

    def shuffle(self, items: Any) -> None:  # type: ignore[override]
        self.left -= len(items)
        if self.left < 0:
            raise TimeoutError
        super().shuffle(items)


def _random_regular(degree: int, nodes: int, seed: int) -> nx.Graph:
    """networkx starts over at each dead end, and for a dense graph may never get through. The
    complement of a sparse graph then serves. It is only the fallback, so that a seed still gives
    the graph of a stored run."""
    if 2 * degree < nodes:
        return nx.random_regular_graph(degree, nodes, seed=seed)
    try:
        return nx.random_regular_graph(degree, nodes, seed=_LimitedRandom(seed))
    except TimeoutError:
        return nx.complement(nx.random_regular_graph(nodes - 1 - degree, nodes, seed=seed))


def grid_columns(nodes: int) -> int:
    """Width of the near-square grid. Nodes fill it row by row; the last row may be short."""
    rows = next(r for r in range(math.isqrt(nodes), 0, -1) if nodes % r == 0)
    return nodes // rows if nodes // rows <= 2 * rows else math.isqrt(nodes - 1) + 1


def _from_file(path: Path, nodes: int | None, form: Form | None) -> nx.Graph:
    graph = read_graph(path, form)
    if nodes is not None and nodes != len(graph):
        raise InputError(f"{path} has {len(graph)} nodes but graph.nodes is {nodes}. Remove it.")
    apart = set(graph) - nx.node_connected_component(graph, 0)
    if apart:
        first, *others = (graph.nodes[node].get("name", node) for node in (0, *sorted(apart)))
        raise InputError(
            f"The graph in {path} is not connected: no path leads from node {first} to "
            f"{listed(others)}. Add an edge or, if that is a title, put a # before it."
        )
    return graph
