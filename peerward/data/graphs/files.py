"""A user's graph: an edge list, an adjacency list or matrix, GraphML or GML."""

import re
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from peerward.core.errors import InputError, listed
from peerward.core.files import read_text
from peerward.data.graphs.text import Form, node_number, read_edges

MAX_NODES = 10_000
MAX_EDGES = 1_000_000
_MAX_BYTES = 64 << 20


def read_graph(path: Path, form: Form | None = None) -> nx.Graph:
    """Its nodes count from 0. Where the file calls them otherwise, each has a `name`."""
    text = read_text(path, _MAX_BYTES).lstrip("\ufeff")
    if text.lstrip().startswith("<") or re.search(r"^[^\S\n]*graph\s*\[", text, re.MULTILINE):
        graph = _marked_up(path, text.lstrip())
    else:
        graph = read_edges(path, text, form or ("adjacency" if path.suffix == ".adjlist" else None))
    if not graph.number_of_edges():
        raise InputError(f"{path} has no edges. Write one a line, as two nodes: '0 1'.")
    if len(graph) > MAX_NODES or graph.number_of_edges() > MAX_EDGES:
        raise InputError(f"{path} is past the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges.")
    if loops := list(nx.nodes_with_selfloops(graph)):
        raise InputError(f"{path} links node {listed(loops)} to itself. Remove that edge.")
    return _numbered(path, graph)


def _numbered(path: Path, graph: nx.Graph) -> nx.Graph:
    """Numbers keep their order, and names take the order of the file."""
    numbers = {node: node_number(str(node)) for node in graph}
    if None in numbers.values() or len(set(numbers.values())) < len(graph):
        return nx.convert_node_labels_to_integers(graph, label_attribute="name")
    graph = nx.relabel_nodes(graph, numbers)
    if 0 not in graph:
        return nx.convert_node_labels_to_integers(graph, ordering="sorted", label_attribute="name")
    if absent := sorted(set(range(len(graph))) - set(graph)):
        raise InputError(f"{path} has no node {listed(absent)}. Ids from 0 must leave no gaps.")
    return graph


def _marked_up(path: Path, text: str) -> nx.Graph:
    kind, parse = ("GraphML", nx.parse_graphml) if text[0] == "<" else ("GML", nx.parse_gml)
    try:
        found = parse(text)
    except (ParseError, nx.NetworkXError, ValueError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is not valid {kind}: {error}.") from None
    graph = nx.Graph(found)
    for _, attributes in graph.nodes(data=True):
        attributes.clear()
    return graph
