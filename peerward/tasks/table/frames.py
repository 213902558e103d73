"""A table's files as Arrow columns, which hold a million rows in little memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from peerward.core.errors import InputError, brief
from peerward.tasks.base import Column
from peerward.tasks.delimited import Delimited, column_key, filled_width
from peerward.tasks.labels import tidy
from peerward.tasks.numbers import Cells
from peerward.tasks.splits import Splits, file_splits
from peerward.tasks.table.options import TableOptions
from peerward.tasks.table.recoding import mappings, recoded_column
from peerward.tasks.tables import (
    JSON_SUFFIXES,
    Row,
    json_records,
    positions,
    read_parquet,
    require_no_header,
    suffix_of,
    text_of,
)

# Rows that are let go this soon never make the garbage collector walk the whole heap.
_CHUNK = 250
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")


@dataclass(frozen=True, eq=False)
class Frame:
    """Rows of a table. `columns` has all but the label, under the names in its first file."""

    rows: Sequence[Row]
    columns: dict[str, Cells]

    def where(self, at: int) -> str:
        return self.rows[at].where

    def find(self, name: str) -> Cells | None:
        return self._by_key.get(column_key(name))

    @cached_property
    def _by_key(self) -> dict[str, Cells]:
        return {column_key(name): cells for name, cells in self.columns.items()}


class Files:
    """Reads the task's files. A row's input is its number among the rows of all of them."""

    def __init__(self, options: TableOptions, group_column: str | None) -> None:
        self._options, self._group = options, group_column
        self._parts: list[tuple[int, dict[str, Any]]] = []
        self._names: dict[str, str] = {}
        # Semicolons often go with a decimal comma, so 1.234 is in doubt there.
        self.point_is_usual = True
        self.categories: set[str] = set()
        self.splits: Splits = file_splits(options, self._read)

    def frame(self, rows: Sequence[Row]) -> Frame:
        order = np.fromiter((row.cells[0] for row in rows), np.int64, len(rows))
        missing, columns = [str(each) for each in self._options.missing], {}
        for key, name in self._names.items():
            parts = [part.get(key, pa.nulls(count)) for count, part in self._parts]
            if len({part.type for part in parts}) > 1:
                parts = [part.cast(pa.large_string()) for part in parts]
            columns[name] = Cells(pa.concat_arrays(parts).take(order), missing)
        return Frame(rows, columns)

    def content_of(self, row: Row) -> bytes:
        """Its cells and its label."""
        return f"{self._texts[row.cells[0]]}\x1f{tidy(row.cells[1])}".encode(errors="replace")

    @cached_property
    def _texts(self) -> list[str]:
        texts = []
        for count, part in self._parts:
            columns = [column.to_pylist() for column in part.values()] or [[None] * count]
            texts += ["\x1f".join(map(str, cells)) for cells in zip(*columns, strict=True)]
        return texts

    def _read(self, path: Path, is_train: bool) -> list[Row]:
        options = self._options
        names, columns, places = self._columns(path)
        wanted: list[Column] = [options.label_column]
        wanted += [self._group] if self._group and is_train else []
        apart = positions(path, names, wanted, () if is_train else wanted)
        for at, mapping in mappings(options.recode, names, apart[0]).items():
            columns[at] = recoded_column(columns[at], mapping)
        ignored = positions(path, names, options.ignore, options.ignore if self._parts else ())
        chosen = positions(path, names, options.categories, ())
        self.categories |= {column_key(names[at]) for at in chosen if at is not None}
        # The column that deals rows to nodes is no input, unless it is listed as a category.
        unused = {apart[0], *ignored, *(at for at in apart[1:] if at not in chosen)}
        kept = {
            name.strip(): column
            for at, (name, column) in enumerate(zip(names, columns, strict=True))
            if at not in unused and name.strip() and not pa.types.is_nested(column.type)
        }
        positions(path, names, list(kept), ())
        if not self._parts:
            self._names = {column_key(name): name for name in kept}
        elif suffix_of(path) not in JSON_SUFFIXES:
            positions(path, names, list(self._names.values()), ())
        first = sum(count for count, _ in self._parts)
        self._parts.append((len(places), {column_key(name): c for name, c in kept.items()}))
        _require_no_totals(path, columns, places)
        labels = [[None] * len(places) if at is None else columns[at].to_pylist() for at in apart]
        cells = zip(range(first, first + len(places)), *labels, strict=True)
        return [Row(row, path, place) for row, place in zip(cells, places, strict=True)]

    def _columns(self, path: Path) -> tuple[list[str], list[Any], list[str]]:
        """The header, each column, and the place of each row."""
        options = self._options
        if suffix_of(path) == ".parquet":
            table, _ = read_parquet(path)
            places = [f"row {number}" for number in range(1, table.num_rows + 1)]
            return table.column_names, list(map(_plain, table.columns)), places
        if suffix_of(path) in JSON_SUFFIXES:
            records = list(json_records(path, options))
            names = list(dict.fromkeys(name for _, record in records for name in record))
            texts = ([_text(record.get(name)) for _, record in records] for name in names)
            return names, [pa.array(t, pa.large_string()) for t in texts], [p for p, _ in records]
        text = Delimited(path, text_of(path, options), [options.label_column], options)
        self.point_is_usual &= text.separator != ";"
        (label,) = positions(path, text.header, [options.label_column], [options.label_column])
        width = filled_width(text.header) or 1
        chunks, places = [list[Any]() for _ in range(width)], []
        for some in _chunks(text.rows(width if label is not None else 0)):
            places += [f"line {line}" for line, _ in some]
            for chunk, cells in zip(chunks, zip_longest(*(row for _, row in some)), strict=False):
                chunk.append(pa.array(cells, pa.large_string()))
        columns = [pa.chunked_array(chunk, pa.large_string()).combine_chunks() for chunk in chunks]
        if not text.has_header and options.header is None and label is not None:
            labels = zip(columns[label].to_pylist(), places, strict=True)
            require_no_header([Row([cell], path, place) for cell, place in labels], 0)
        return text.header[:width], columns, places


def _chunks(rows: Iterator[tuple[int, list[str]]]) -> Iterator[list[tuple[int, list[str]]]]:
    while some := list(islice(rows, _CHUNK)):
        yield some


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _plain(column: Any) -> Any:
    column = column.combine_chunks()
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return pa.nulls(len(column)) if is_bytes else column


def _require_no_totals(path: Path, columns: list[Any], places: list[str]) -> None:
    word = columns[0][-1].as_py() if columns and places else None
    if tidy(word).rstrip(":") in _TOTALS and columns[0].to_pylist().count(word) == 1:
        raise InputError(f"{path}, {places[-1]} begins with {brief(word)}. Remove that row.")
