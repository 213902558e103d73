"""Tells an edge list from an adjacency list or a matrix, in text as people and programs save it."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

import networkx as nx

from peerward.core.errors import InputError, brief

Form = Literal["edges", "adjacency", "matrix"]
# This matches 12, 12.0, or 1.200e+01 as NumPy saves it.
_ID = re.compile(r"\d{1,9}(\.0+)?|\d(\.\d+)?[eE]\+0?\d", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ENDS = (("source", "target"), ("from", "to"), ("src", "dst"), ("source", "destination"))
_TITLE_ROWS = 50
_ARROW = r"\s*(?:<?-->?|<?->|→|–)\s*|\s+-\s+|:\s+"


class _Line(NamedTuple):
    """`cells` are those that are not empty, and `places` their columns."""

    number: int
    cells: list[str]
    places: list[int]


def node_number(text: str) -> int | None:
    return int(float(text)) if _ID.fullmatch(text) and float(text).is_integer() else None


def read_edges(path: Path, text: str, form: Form | None) -> nx.Graph:
    # networkx writes comments after a #, and attributes as a trailing {...}.
    texts = [re.split("[#{]", line)[0].strip() for line in text.splitlines()]
    lines = _split(texts)
    if form in (None, "edges") and (named := _under_header(lines)) is not None:
        return _graph(path, _named_alike(named), adjacency=False)
    if form in (None, "matrix") and (graph := _matrix(lines, form is not None)) is not None:
        return graph
    if form == "matrix":
        raise InputError(f"{path} is no square matrix of numbers. Check it, or graph.form.")
    lines = _named_alike(_without_titles(lines))
    count = None
    is_count = lines and len(lines[0].cells) == 1 and form != "adjacency"
    if is_count or _begins_with_counts(path, lines, form):
        count = node_number(lines[0].cells[0])
    lines = lines[count is not None :]
    if form is None and (line := _doubtful(lines)):
        raise InputError(
            f"{path}, line {line.number}: what follows the first two nodes may be more neighbours "
            "or not, such as a weight. Set graph.form to edges or adjacency."
        )
    graph = _graph(path, lines, form == "adjacency")
    if count not in (None, len(graph)):
        raise InputError(f"{path} begins with a count of {count} nodes, and links {len(graph)}.")
    return graph


def _split(texts: list[str]) -> list[_Line]:
    """Names may hold spaces only where another separator parts them."""
    lines = []
    for number, text in enumerate(texts, 1):
        text = re.sub(_ARROW, "\t", text)
        separator = next((each for each in ";\t|," if each in text), " ")
        cells = next(csv.reader([text[:100_000]], delimiter=separator, skipinitialspace=True), [])
        cells = [cell.strip(" '()[]") for cell in cells]
        if all(_NUMBER.fullmatch(word) for cell in cells[:2] for word in cell.split()):
            cells = [word for cell in cells for word in cell.split() or [""]]
        if places := [at for at, cell in enumerate(cells) if cell]:
            lines.append(_Line(number, [cells[at] for at in places], places))
    return lines


def _matrix(lines: list[_Line], is_sure: bool) -> nx.Graph | None:
    """The last lines may be a matrix, with or without a name before each row. Three edges with
    their weights are square too, but neither symmetric nor all 0 or 1."""
    last = lines[-1].cells if lines else []
    for named in (False, True):
        size = len(last) - named
        above, rows = lines[: len(lines) - size], [line.cells for line in lines[-size:]]
        names = [row[0] for row in rows] if named else list(map(str, range(size)))
        header = above[-1].cells[-size:] if above else []
        if size < 3 - is_sure or [len(row) for row in rows] != [len(last)] * size:
            continue
        if not all(_NUMBER.fullmatch(cell) for row in rows for cell in row[named:]):
            continue
        body = above[:-1] if header == names or len(header) == 1 else above
        if (named and header != names) or any(_NUMBER.fullmatch(each.cells[0]) for each in body):
            continue
        values = [[float(cell.replace(",", ".")) for cell in row[named:]] for row in rows]
        is_symmetric = values == [list(column) for column in zip(*values, strict=True)]
        has_weights = size == 3 and not named and any(v > 1 for row in values for v in row)
        if is_sure or is_symmetric or not has_weights:
            graph = nx.empty_graph(header if len(set(header)) == size else names)
            nodes = list(graph)
            # The diagonal of a mixing matrix is a node's weight for itself, and no edge.
            pairs = ((a, b) for a in range(size) for b in range(size) if a != b and values[a][b])
            graph.add_edges_from((nodes[a], nodes[b]) for a, b in pairs)
            return graph
    return None


def _under_header(lines: list[_Line]) -> list[_Line] | None:
    """The two columns that a header names as an edge's ends, wherever they stand."""
    for at, header in enumerate(lines[:_TITLE_ROWS]):
        words = dict(zip(map(str.casefold, header.cells), header.places, strict=True))
        for ends in _ENDS:
            # A title such as "links from north to south" has more words than the rows have cells.
            if words.keys() >= set(ends) and header.places[-1] == lines[-1].places[-1]:
                places = sorted(words[end] for end in ends)
                rest = (line for line in lines[at + 1 :] if line.cells != header.cells)
                return [_picked(line, places) for line in rest]
    return None


def _picked(line: _Line, places: list[int]) -> _Line:
    cells = [cell for cell, at in zip(line.cells, line.places, strict=True) if at in places]
    return _Line(line.number, cells, places)


def _without_titles(lines: list[_Line]) -> list[_Line]:
    """A graph is connected, so a first line whose words occur nowhere else is no edge."""
    seen = Counter(cell.casefold() for line in lines for cell in set(line.cells))
    numbered = bool(lines) and node_number(lines[-1].cells[0]) is not None
    for at, (_, cells, _) in enumerate(lines[:-1]):
        is_damaged_edge = len(cells) in (2, max(2, len(lines[-1].cells))) and _NUMBER.fullmatch(
            cells[1]
        )
        recurs = not numbered and len(cells) > 1 and any(seen[c.casefold()] > 1 for c in cells[:2])
        if _NUMBER.fullmatch(cells[0]) or (numbered and is_damaged_edge) or recurs:
            return lines[at:]
    return lines[-1:] if len(lines) < 3 else lines


def _named_alike(lines: list[_Line]) -> list[_Line]:
    """Each node is spelt as it first was, whatever its letter case or its trailing zeros."""
    first: dict[str, str] = {}

    def spelt(cell: str) -> str:
        number = node_number(cell)
        return first.setdefault(cell.casefold(), cell) if number is None else str(number)

    return [line._replace(cells=list(map(spelt, line.cells))) for line in lines]


def _begins_with_counts(path: Path, lines: list[_Line], form: Form | None) -> bool:
    """Whether the first line gives the number of nodes and of edges."""
    nodes = {cell for line in lines[1:] for cell in line.cells[:2]}
    if form or not lines or lines[0].cells != [str(len(nodes)), str(len(lines) - 1)]:
        return False
    if len(set(lines[0].cells)) == 2 and set(lines[0].cells) & nodes:
        if "0" in nodes:
            return False  # It links the last node to the rest.
        raise InputError(
            f"{path}, line {lines[0].number} may be an edge, or count the nodes and edges. Remove "
            "it, or set graph.form: edges."
        )
    return True


def _doubtful(lines: list[_Line]) -> _Line | None:
    """A line that an adjacency list would read otherwise, if the whole could be one."""
    nodes = {cell for line in lines for cell in line.cells[:2]}
    longer = [line for line in lines if len(line.cells) > 2]
    could_be = len({line.cells[0] for line in lines}) == len(lines) and all(
        len(set(cells)) == len(cells) for _, cells, _ in longer
    )
    is_ragged = len({len(line.cells) for line in lines}) > 1
    further = {cell for line in longer for cell in line.cells[2:]}
    if all(map(str.isdecimal, nodes | further)) and (is_ragged or len(lines) == 1):
        nodes |= set(map(str, range(len(nodes | further) + 1)))
    return longer[0] if longer and could_be and further <= nodes else None


def _graph(path: Path, lines: list[_Line], adjacency: bool) -> nx.Graph:
    graph = nx.Graph()
    ends = [cell for line in lines for cell in line.cells[:2]]
    numbered = 2 * sum(map(str.isdecimal, ends)) >= len(ends)
    # A line whose nodes stand further right than the others' has lost one.
    second = min((line.places[1] for line in lines if line.places[1:]), default=0)
    width = max((len(line.cells) for line in lines), default=0)
    for number, cells, places in lines:
        nodes = cells if adjacency else cells[:2]
        is_whole = adjacency or (len(nodes) == 2 and (places[1] == second or width == 2))
        if not is_whole or (numbered and None in map(node_number, nodes)):
            raise InputError(
                f"{path}, line {number}: {brief(' '.join(cells))} is not an edge. Write two nodes, "
                "as numbers throughout or as names throughout: '0 1'."
            )
        nx.add_star(graph, nodes)
    return graph
