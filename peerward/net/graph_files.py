"""A user's graph: an edge list or GraphML."""

import re
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from peerward.core.errors import InputError, brief, listed
from peerward.core.files import read_text

MAX_NODES = 10_000
MAX_EDGES = 1_000_000
_MAX_BYTES = 64 << 20
# 12, 12.0, or 1.200e+01 as NumPy saves it.
_ID = re.compile(r"\d{1,9}(\.0+)?|\d(\.\d+)?[eE]\+0?\d", re.ASCII)


def read_graph(path: Path) -> nx.Graph:
    text = read_text(path, _MAX_BYTES)
    graph = _graphml(path, text) if text.lstrip().startswith("<") else _edge_list(path, text)
    if not graph.number_of_edges():
        raise InputError(f"{path} has no edges. Write one a line, as two node ids: '0 1'.")
    if len(graph) > MAX_NODES or graph.number_of_edges() > MAX_EDGES:
        raise InputError(f"{path} is past the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges.")
    if loops := sorted(nx.nodes_with_selfloops(graph)):
        raise InputError(f"{path} links node {listed(loops)} to itself. Remove that edge.")
    if absent := sorted(set(range(len(graph))) - set(graph)):
        raise InputError(
            f"{path} has no node {listed(absent)}. Node ids count from 0 and leave no gaps."
        )
    return graph


def _edge_list(path: Path, text: str) -> nx.Graph:
    graph = nx.Graph()
    for number, line in enumerate(text.splitlines(), 1):
        # networkx writes attributes as a trailing {...}.
        cells = re.findall(r"[^\s,;|\"']+", re.split("[#{]", line)[0])
        ids = [bool(_ID.fullmatch(cell)) for cell in cells[:2]]
        damaged_edge = len(cells) == 2 and ids[1]
        if not cells or not (graph or ids[0] or damaged_edge):
            continue  # An empty row, or a title or header above the first edge.
        # A third whole number could be a weight or another neighbour. Other columns are ignored.
        if ids != [True, True] or any(cell.isdigit() for cell in cells[2:3]):
            raise InputError(
                f"{path}, line {number}: {brief(line)} is not an edge. Write two node ids, "
                "counted from 0: '0 1'."
            )
        graph.add_edge(int(float(cells[0])), int(float(cells[1])))
    return graph


def _graphml(path: Path, text: str) -> nx.Graph:
    """Numeric ids are kept; other names are numbered in the order of the file."""
    try:
        graph = nx.Graph(nx.parse_graphml(text.lstrip()))
    except (ParseError, nx.NetworkXError, ValueError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is not valid GraphML: {error}.") from None
    if all(_ID.fullmatch(name) for name in graph):
        return nx.relabel_nodes(graph, lambda name: int(float(name)))
    return nx.convert_node_labels_to_integers(graph)
