"""What delimited text and a workbook's sheet share: a title, a header, empty rows and notes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from peerward.core.errors import InputError, brief
from peerward.data.labels import tidy
from peerward.data.options import Column, DataOptions
from peerward.data.tables.table import Cells, Table, column_key, flags

# A header is looked for in this many rows.
HEAD = 50
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
Rows = Sequence[Sequence[str]]


def as_text(value: Any, options: DataOptions) -> str | None:
    """A cell that has a type of its own, as the text that would be read as the same."""
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        return text.replace(".", ",") if options.decimal == "comma" else text
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    # JSON can hold half of a character, which is no text.
    return None if value is None else str(value).encode(errors="replace").decode()


def filled_width(row: Sequence[str]) -> int:
    """The width of a row, less the empty cells that a spreadsheet adds at its end."""
    return max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)


def names_wanted(wanted: Sequence[Column], options: DataOptions) -> set[str]:
    """Those by which a header is found. With none, the table begins at its first row of cells."""
    names = {column_key(column) for column in wanted if isinstance(column, str)}
    return set() if options.header is False else names


def header_among(rows: Rows, names: set[str]) -> tuple[int, int, int]:
    """How many of the names the best row has, its width and its place. Of two rows that have as
    many, the narrower is a title. Without names, titles are told by their single cell."""
    fits = [(len(names & set(map(column_key, row))), filled_width(row)) for row in rows] or [(0, 0)]
    best = max(fits) if names else next((fit for fit in fits if fit[1] > 1), fits[0])
    return *best, fits.index(best)


def header_of(
    first: Sequence[str], names: set[str], options: DataOptions
) -> tuple[list[str], bool]:
    """The columns' names, and whether the `first` row gives them. Otherwise they are positions."""
    positions = [str(at) for at in range(len(first))]
    # pandas writes the positions as a header when the columns have no names.
    has_header = bool(names) or first == positions if options.header is None else options.header
    return list(first) if has_header else positions, has_header


def table_of(
    path: Path,
    columns: list[Cells],
    where: Callable[[int], str],
    has_header: bool,
    options: DataOptions,
) -> Table:
    """The table without its empty rows, and those that repeat its header."""
    size = len(columns[0].data) if columns else 0
    void = rows = np.arange(size)
    # Columns of numbers come first, as their empty cells are the quickest to find.
    for cells in sorted(columns, key=lambda cells: cells.data.type == pa.string()):
        data = cells.data if len(void) == size else cells.data.take(void)
        if data.type == pa.string():
            texts = compute.utf8_trim_whitespace(data).fill_null("")
            void = void[flags(compute.is_in(texts, pa.array(["", cells.name * has_header])))]
        else:
            void = void[flags(data.is_null())]
    table = Table(path, columns, np.delete(rows, void) if len(void) else rows, where)
    if not has_header and options.header is None and (labels := table.find(options.label_column)):
        _require_no_header(table, labels)
    return table


def _require_no_header(table: Table, labels: Cells) -> None:
    """A header that is read as a row has a word for a label, which no other row has."""
    first = (labels.data[table.rows[0]].as_py() or "").strip() if len(table.rows) > 1 else ""
    if first[:1].isalpha() and labels.counts(table.rows)[first] == 1:
        raise InputError(
            f"{table.where(table.rows[0])} may be a header, as no other row has the label "
            f"{brief(first)}. Set task.header to true or false."
        )


def without_notes(table: Table, label: Column) -> Table:
    """Notes follow an empty row at the end. None has a label, or fills half of its row."""
    labels, rows, end = table.find(label), table.rows, len(table.rows)
    named = [cells for cells in table.columns if cells.name]
    for at in range(len(rows) - 1, max(len(rows) - HEAD, 0), -1):
        filled = [cells for cells in named if cells.data[rows[at]].as_py() not in (None, "")]
        if labels in filled or 2 * len(filled) >= len(named):
            break
        if rows[at] > rows[at - 1] + 1:
            end = at
    return replace(table, rows=rows[:end])


def require_no_totals(table: Table) -> None:
    if len(table.rows) and (first := table.columns[0]).is_plain:
        word = str(first.data[table.rows[-1]].as_py()).strip()
        if tidy(word).rstrip(":") in _TOTALS and first.counts(table.rows)[word] == 1:
            where = table.where(table.rows[-1])
            raise InputError(f"{where} begins with {brief(word)}. Remove that row.")
