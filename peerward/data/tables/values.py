"""Reads a table's cells as numbers and categories, with one decimal mark for each column."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from peerward.core.machine import cores
from peerward.data.labels import NO_VALUE, is_code, names_for, tidy
from peerward.data.options import ColumnOptions
from peerward.data.tables.numbers import numbers
from peerward.data.tables.profiles import Profile, sample_of
from peerward.data.tables.table import Cells, Table

_FIX = (
    "Correct it, give it a value in task.recode, list it in task.missing, or list the column in "
    "task.categories or task.ignore."
)
T = TypeVar("T")
U = TypeVar("U")


def on_all_cores(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Arrow and NumPy let other threads run while they work on a column."""
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(work, items))


class Values:
    """A table's cells. A column's decimal mark is the one that is
    set, or else its own, or else the other columns'. In `private`, no cell has a say."""

    def __init__(self, table: Table, rows: np.ndarray, options: ColumnOptions, private: bool):
        self.table, self._options = table, options
        sample, plain = sample_of(rows), [cells for cells in table.columns if cells.is_plain]
        found = on_all_cores(lambda cells: Profile(cells, sample, options.missing), plain)
        self.profiles = dict(zip(plain, found, strict=True))
        self._marks = {} if private else {p.cells: p.mark for p in found if p.mark}
        shown = set(self._marks.values())
        self._usual = shown.pop() if len(shown) == 1 else None
        self.declared = {table.find(column) for column in options.categories}

    def mark(self, cells: Cells) -> str | None:
        return self._options.decimal or self._marks.get(cells) or self._usual

    def numbers(self, cells: Cells, rows: np.ndarray) -> np.ndarray:
        return numbers(self.table, cells, rows, self.mark(cells), _FIX, self._options.missing)

    def is_empty(self, cells: Cells, text: str) -> bool:
        """Among categories that the user has declared, NA may be one."""
        marks = {""} if cells in self.declared else NO_VALUE
        return tidy(text) in marks or tidy(text) in map(tidy, self._options.missing)

    def categories(self, cells: Cells, found: Iterable[str]) -> dict[str, str]:
        """The category of each text that is `found`. A code keeps its zeros, as another site may
        have the same without them."""
        texts = [text for text in found if not self.is_empty(cells, text)]
        names = names_for(texts, cells in self.declared)
        return {text: text if is_code(text) else name for text, name in names.items()}
