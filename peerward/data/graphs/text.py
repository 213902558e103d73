"""Tells an edge list from an adjacency list or a matrix, in text as people and programs save it."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np

from peerward.core.errors import InputError, brief

Form = Literal["edges", "adjacency", "matrix"]
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ENDS = (("source", "target"), ("from", "to"), ("src", "dst"), ("source", "destination"))
_ARROW = r"\s*(?:<?-->?|<?->|→|–)\s*|\s+-\s+|:\s+"
# A spreadsheet's error, such as #N/A, begins no comment.
_COMMENT = r"\{|#(?!N/A|[A-Z/0]+[!?])"
_OF_GRAPHS = re.compile(
    r"node|site|vert|peer|edge|link|graph|net|neighbo|hospital|topolog|^[uvij]$", re.I
)


class _Line(NamedTuple):
    """Its cells may be empty, but for the last."""

    number: int
    separator: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))


def node_number(text: str) -> int | None:
    """Of 12, 12.0, or 1.200e+01 as NumPy saves it."""
    is_id = re.fullmatch(r"\d{1,9}(\.0+)?|\d(\.\d+)?[eE]\+0?\d", text, re.ASCII)
    return int(float(text)) if is_id and float(text).is_integer() else None


def read_edges(path: Path, text: str, form: Form | None) -> nx.Graph:
    lines = [line for each in enumerate(text.splitlines(), 1) if (line := _split(*each)).filled]
    if form in (None, "edges") and (named := _under_header(lines)) is not None:
        return _graph(path, named, "edges")
    if form in (None, "matrix") and (graph := _matrix(path, lines, form)) is not None:
        return graph
    if form == "matrix":
        raise InputError(f"{path} is no square matrix of numbers. Check it, or graph.form.")
    lines = _without_titles(lines)
    count = _count_of_nodes(path, lines, form)
    graph = _graph(path, lines[count is not None :], form)
    if count not in (None, len(graph)):
        raise InputError(f"{path} begins with a count of {count} nodes, and links {len(graph)}.")
    return graph


def _split(number: int, text: str) -> _Line:
    """Names may hold spaces only where another separator parts them. networkx writes comments after
    a #, and attributes as a trailing {...}."""
    text = re.sub(_ARROW, "\t", re.split(_COMMENT, text[:100_000])[0].strip())
    separator = next((each for each in ";\t|," if each in text), " ")
    row = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    cells = [cell.strip(" '()[]") for cell in row]
    if all(_NUMBER.fullmatch(word) for cell in cells[:2] for word in cell.split()):
        cells = [word for cell in cells for word in cell.split() or [""]]
    return _Line(
        number, separator, cells[: max((n for n, c in enumerate(cells, 1) if c), default=0)]
    )


def _under_header(lines: list[_Line]) -> list[_Line] | None:
    """The two columns that a header names as an edge's ends, wherever they stand. A title such as
    "links from north to south" has more words than the rows have cells."""
    for at, header in enumerate(lines[:50]):
        words = [cell.casefold() for cell in header.cells]
        ends = next((pair for pair in _ENDS if set(pair) <= set(words)), None)
        if ends and len(words) == len(lines[-1].cells):
            places = sorted(map(words.index, ends))
            rest = (line for line in lines[at + 1 :] if line.cells != header.cells)
            return [
                x._replace(cells=[c for n, c in enumerate(x.cells) if n in places]) for x in rest
            ]
    return None


def _matrix(path: Path, lines: list[_Line], form: Form | None) -> nx.Graph | None:
    """The last lines may be a matrix, with or without a name before each row."""
    for named in (False, True):
        size = len(lines[-1].filled) - named if lines else 0
        above, rows = lines[: len(lines) - size], [line.filled for line in lines[-size:]]
        names = [row[0] for row in rows] if named else list(map(str, range(size)))
        header = above[-1].filled[-size:] if above else []
        body = above[:-1] if header == names or len(header) == 1 else above
        numbers = [cell for row in rows for cell in row[named:] if _NUMBER.fullmatch(cell)]
        is_square = [len(row) - named for row in rows] == [size] * size and len(numbers) == size**2
        if size < 3 - bool(form) or not is_square or (named and header != names):
            continue
        if any(_NUMBER.fullmatch(line.filled[0]) for line in body):
            continue
        values = np.array([float(cell.replace(",", ".")) for cell in numbers]).reshape(size, size)
        # As many edges as each has cells are square too, with their weights and other attributes.
        ends = values[:, :2]
        may_be_edges = ends.max() > 1 and not (ends % 1).any() and np.diff(ends).all()
        if may_be_edges and not (form or named or (values == values.T).all()):
            if values.diagonal().any():
                return None
            raise InputError(f"{path} may be a matrix or edges. Set graph.form to one of those.")
        # The diagonal of a mixing matrix is a node's weight for itself, and no edge.
        np.fill_diagonal(values, 0)
        graph = nx.from_numpy_array((values != 0) | (values.T != 0), edge_attr=None)
        return nx.relabel_nodes(
            graph, dict(enumerate(header if len(set(header)) == size else names))
        )
    return None


def _without_titles(lines: list[_Line]) -> list[_Line]:
    """A title's words occur nowhere else. Among named nodes it must also look unlike an edge, or an
    edge that is cut off from the rest would be lost."""
    seen = Counter(cell.casefold() for line in lines for cell in set(line.filled))
    for at, (line, last) in enumerate((each, lines[-1]) for each in lines[:-1]):
        cells = line.filled
        is_as_wide = len(cells) in (2, max(2, len(last.filled)))
        if node_number(last.filled[0]) is not None:
            is_edge = is_as_wide and bool(_NUMBER.fullmatch(cells[1]))
        else:
            words = {found.casefold() for cell in cells for found in _OF_GRAPHS.findall(cell)}
            is_header = any(word not in " ".join(last.cells).casefold() for word in words)
            is_header |= any(map(_NUMBER.fullmatch, last.filled[2:3])) != any(
                map(_NUMBER.fullmatch, cells[2:3])
            )
            is_alike = len(cells) == len(last.filled) and line.separator == last.separator
            recurs = len(cells) > 1 and any(seen[cell.casefold()] > 1 for cell in cells[:2])
            is_edge = recurs or (is_alike and not is_header)
        if is_edge or _NUMBER.fullmatch(cells[0]):
            return lines[at:]
    return lines[-1:] if len(lines) < 3 else lines


def _count_of_nodes(path: Path, lines: list[_Line], form: Form | None) -> int | None:
    """What a first line gives, alone or with the number of edges."""
    first = [node_number(cell) for cell in lines[0].filled] if lines else []
    if len(first) == 1 and form != "adjacency":
        return first[0]
    nodes = {_key(cell) for line in lines[1:] for cell in line.filled[:2]}
    if form or first != [len(nodes), len(lines) - 1]:
        return None
    if first[0] == first[1] or not set(first) & nodes:
        return first[0]
    if 0 in nodes:
        return None  # It links the last node to the rest.
    raise InputError(
        f"{path}, line {lines[0].number} may be an edge, or count the nodes and edges. Remove it, "
        "or set graph.form: edges."
    )


def _key(cell: str) -> str | int:
    """A node is one whatever its letter case or its trailing zeros."""
    return cell.casefold() if (number := node_number(cell)) is None else number


def _require_no_doubt(path: Path, lines: list[_Line]) -> None:
    """Raises if the whole could be an adjacency list, and that would be another graph."""
    rows = [list(map(_key, line.filled)) for line in lines]
    nodes, further = (
        {cell for row in rows for cell in row[at]} for at in (slice(2), slice(2, None))
    )
    is_ragged = len(rows) == 1 or len(set(map(len, rows))) > 1
    if is_ragged and all(isinstance(node, int) for node in nodes | further):
        nodes |= set(range(len(nodes | further) + 1))
    could_be = len({row[0] for row in rows}) == len(rows) and all(
        len(set(r)) == len(r) for r in rows if r[2:]
    )
    if further and could_be and further <= nodes:
        number = next(line.number for line in lines if line.filled[2:])
        raise InputError(
            f"{path}, line {number}: what follows the first two nodes may be more neighbours or "
            "not, such as a weight. Set graph.form to edges or adjacency."
        )


def _graph(path: Path, lines: list[_Line], form: Form | None) -> nx.Graph:
    if form is None:
        _require_no_doubt(path, lines)
    graph, names = nx.Graph(), dict[str | int, str]()
    ends = [_key(cell) for line in lines for cell in line.filled[:2]]
    are_numbers = 2 * sum(isinstance(end, int) for end in ends) >= len(ends)
    # Among weights, a line with more empty cells than the others has lost a node.
    has_weights = any(line.filled[2:] for line in lines)
    gaps = min((line.cells.count("") for line in lines), default=0)
    for line in lines:
        nodes = line.filled if form == "adjacency" else line.filled[:2]
        has_lost = len(nodes) < 2 or (has_weights and "" in line.cells[gaps : gaps + 2])
        if (has_lost and form != "adjacency") or (are_numbers and None in map(node_number, nodes)):
            raise InputError(
                f"{path}, line {line.number}: {brief(' '.join(line.filled))} is not an edge. Write "
                "two nodes, as numbers throughout or as names throughout: '0 1'."
            )
        nx.add_star(graph, [names.setdefault(_key(node), node) for node in nodes])
    return graph
