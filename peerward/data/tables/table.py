"""A table as Arrow columns, which knows where in the user's files each row is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from peerward.core.errors import InputError, brief, listed
from peerward.data.options import Column


def column_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def flags(column: Any) -> np.ndarray:
    return np.asarray(column.fill_null(False).to_numpy(zero_copy_only=False))


class Coded(NamedTuple):
    """A column's different texts, as an Arrow array, and the place of each cell among them."""

    texts: Any
    codes: np.ndarray


class Cells:
    """One column. Only Parquet gives `data` another type than text."""

    def __init__(self, name: str, data: Any) -> None:
        self.name, self.data = name.strip(), data
        self._coded: Coded | None = None

    @property
    def is_plain(self) -> bool:
        """Whether its cells are texts, numbers or dates, and neither lists nor bytes."""
        return not pa.types.is_nested(self.data.type) and "binary" not in str(self.data.type)

    def coded(self) -> Coded:
        if self._coded is None:
            whole = pa.chunked_array(self.data.dictionary_encode(null_encoding="encode"))
            whole = whole.combine_chunks()
            texts = whole.dictionary.cast(pa.string()).fill_null("")
            self._coded = Coded(compute.utf8_trim_whitespace(texts), whole.indices.to_numpy())
        return self._coded

    def counts(self, rows: np.ndarray) -> Counter[str]:
        """How many of these rows hold each text."""
        texts, codes = self.coded()
        counts, found = np.bincount(codes[rows]), Counter[str]()
        held = np.flatnonzero(counts)
        for text, count in zip(texts.take(held).to_pylist(), counts[held].tolist(), strict=True):
            found[text] += count
        return found

    def mapped(self, function: Callable[[str], Any]) -> np.ndarray:
        """The function of each cell's text. It is called once for each different text."""
        texts, codes = self.coded()
        return np.array(list(map(function, texts.to_pylist())))[codes]


def text_cells(name: str, texts: Sequence[str | None]) -> Cells:
    return Cells(name, pa.chunked_array([pa.array(texts, pa.string())]))


@dataclass(frozen=True, eq=False)
class Table:
    """`rows` are the places of the rows that hold data. `where` says, for such a place, where a
    user would look for it. `lacking` has a file for each column that some file does not have."""

    path: Path
    columns: list[Cells]
    rows: np.ndarray
    where: Callable[[int], str]
    # Semicolons often go with a decimal comma, so 1.234 is in doubt there.
    point_is_usual: bool = True
    lacking: tuple[tuple[str, Path], ...] = ()

    def __post_init__(self) -> None:
        self._named: dict[Column, list[Cells]]
        object.__setattr__(self, "_named", defaultdict(list))
        for at, cells in enumerate(self.columns):
            self._named[at].append(cells)
            self._named[column_key(cells.name)].append(cells)

    def find(self, column: Column) -> Cells | None:
        found = self._named[column if isinstance(column, int) else column_key(column)]
        if found[1:]:
            raise InputError(f"{self.path} has more than one column {column!r}. Rename one.")
        return found[0] if found else None

    def column(self, column: Column) -> Cells:
        """One that every file must have."""
        cells = self.find(column)
        path = dict(self.lacking).get(column_key(cells.name)) if cells else self.path
        if cells is None or path:
            names = (brief(c.name) for c in self.columns if c is not cells)
            raise InputError(
                f"{path} has no column {column!r}. Its columns: {listed(names)}. Name the column "
                "in the settings or, if there is no header, give its position from 0, as in "
                "task.label_column: 1. If the columns are not told apart, set task.separator."
            )
        return cells


def joined(tables: Sequence[Table], may_lack: Callable[[Path], bool]) -> tuple[Table, Any]:
    """The tables end to end, and the row at which each begins. Columns are matched by name."""
    if len(tables) == 1:
        return tables[0], [0]
    sizes = [len(table.columns[0].data) if table.columns else 0 for table in tables]
    starts, keyed = np.cumsum([0, *sizes]), list(map(_by_name, tables))
    columns, lacking = [], []
    for key in dict.fromkeys(key for own in keyed for key in own):
        found = [own[key] for own in keyed if key in own]
        kinds = {cells.data.type for cells in found}
        kind = kinds.pop() if len(kinds) == 1 or not found[0].is_plain else pa.string()
        chunks: list[Any] = []
        for table, own, size in zip(tables, keyed, sizes, strict=True):
            chunks += own[key].data.cast(kind).chunks if key in own else [pa.nulls(size, kind)]
            lacking += [] if key in own or may_lack(table.path) else [(key[0], table.path)]
        columns.append(Cells(found[0].name, pa.chunked_array(chunks, kind)))

    def where(at: int) -> str:
        part = int(np.searchsorted(starts, at, side="right")) - 1
        return tables[part].where(at - starts[part])

    rows = [table.rows + start for table, start in zip(tables, starts, strict=False)]
    usual = all(table.point_is_usual for table in tables)
    return Table(tables[0].path, columns, np.concatenate(rows), where, usual, (*lacking,)), starts[
        :-1
    ]


def _by_name(table: Table) -> dict[tuple[str, int], Cells]:
    """Columns of one name are numbered."""
    seen, found = Counter[str](), {}
    for cells in table.columns:
        seen[key := column_key(cells.name)] += 1
        found[key, seen[key]] = cells
    return found
