"""CSV and TSV as people save them: finds the separator, and checks the quotes.

Arrow reads a regular file. It would join rows at a stray quote without a word, and cannot say on
which line a row is. So the standard library reads any other file, and counts lines for a message.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv as arrow_csv

from peerward.core.errors import InputError
from peerward.data.options import Column, DataOptions
from peerward.data.tables import grid
from peerward.data.tables.numbers import USUAL_EMPTY, matches
from peerward.data.tables.table import Cells, Table, column_key

_MAX_CELL, _ROWS_AT_ONCE = 16 << 20, 1000
_BYTES_AT_ONCE, _ARROW_BLOCK = 1 << 20, 4 << 20
# A text holds commas and spaces far more often than the others, so they come last where two fit.
_SEPARATORS = "\t;|, "
# Its point cannot be a separator of thousands.
_FRACTION = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d+([.,]\d+| \d{3})*\.?([eE][-+]?\d+)?\s*")
# A database's client draws a line under the header, and counts the rows at the end.
_NO_DATA = re.compile(r"(?=.*--)[-+:]+|\(\d+ rows?( affected)?\)")


class Delimited:
    """A space for a separator stands for any run of spaces and tabs."""

    def __init__(self, path: Path, options: DataOptions, wanted: Sequence[Column]):
        csv.field_size_limit(_MAX_CELL)
        self._path, self._options, self._wanted = path, options, wanted
        names, head = grid.names_wanted(wanted, options), list(islice(self._lines(), grid.HEAD))
        given = {"tab": "\t", "space": " "}.get(options.separator or "", options.separator)
        split = {s: [next(_split([line], s)) for line in head] for s in given or _SEPARATORS}
        self._separator = max(split, key=lambda each: _fit(split[each], each, names))
        rows = split[self._separator]
        self._top = grid.header_among(rows, names)[2]
        if self._separator == " " and not names and rows:
            self._top = list(map(len, rows)).index(_usual_width(rows)[0])
        self._is_quoted = options.quoted is not False
        self._is_regular = not self._is_quoted or self._has_regular_quotes()
        if options.quoted is None and not self._is_regular:
            self._check_quotes()
        first, *rest = [row for *_, row in islice(self._records(), grid.HEAD)] or [[]]
        self._head = rest
        self._is_regular &= not any(map(_is_no_data, rest))
        self._header, self._has_header = grid.header_of(first, names, options)
        # R writes no header above the rows' names.
        is_short = {grid.filled_width(row) for row in rest} == {len(first) + 1}
        if is_short and self._has_header and self._separator in "\t ":
            self._header.insert(0, "")

    def table(self, whole: bool, as_written: Collection[Column] | None) -> Table:
        types = {} if as_written is None else self._measurements(as_written)
        data = (types and self._by_arrow(types)) or self._by_arrow({}) or self._by_rows(whole)
        columns = [Cells(name, cells) for name, cells in zip(self._header, data, strict=True)]
        table = grid.table_of(self._path, columns, self._where, self._has_header, self._options)
        return replace(table, point_is_usual=self._separator != ";")

    def _where(self, at: int) -> str:
        line = next(islice(self._records(), self._has_header + int(at), None))[0]
        return f"{self._path}, line {line}"

    def _lines(self, first: int = 0) -> Iterator[str]:
        with self._path.open(encoding=self._options.encoding or "utf-8-sig") as file:
            yield from islice(file, first, None)

    def _records(self) -> Iterator[tuple[int, int, list[str]]]:
        """Each row, after its first line and its last. Arrow too passes over empty lines."""
        lines, begin = self._lines(self._top), self._top + 1
        reader = _split(lines, self._separator, self._is_quoted, strict=True)
        try:
            for row in reader:
                if row:
                    yield begin, self._top + reader.line_num, row
                begin = self._top + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._path}, line {begin}: {error}. Check the quotes there or, if they are part "
                "of the text, set task.quoted: false."
            ) from None

    def _has_regular_quotes(self) -> bool:
        """Whether each quote is around a whole cell that is on one line."""
        apart = rf"\r\n\x{{{ord(self._separator):x}}}"
        cell = rf'"(?:[^"\r\n]|"")*"|[^"{apart}]*'
        pattern = rf"\A(\xef\xbb\xbf)?(({cell})([{apart}]|\z))*\z"
        with self._path.open("rb") as file:
            while lines := file.read(_BYTES_AT_ONCE) + file.readline():
                if b'"' in lines and not matches(pa.array([lines], pa.large_binary()), pattern)[0]:
                    return False
        return True

    def _measurements(self, as_written: Collection[Column]) -> dict[str, Any]:
        """The columns whose first cells are plain fractions. Arrow converts those as it reads, and
        fails on a cell that is none."""
        keys = {each if isinstance(each, int) else column_key(each) for each in as_written}
        columns = zip(self._header, zip(*self._head, strict=False), strict=False)
        return {
            str(at): pa.float64()
            for at, (name, cells) in enumerate(columns)
            if not {at, column_key(name)} & keys and any(map(_FRACTION.fullmatch, cells))
        }

    def _by_arrow(self, types: dict[str, Any]) -> list[Any] | None:
        if not self._is_regular or self._separator == " " or not self._separator.isascii():
            return None
        names = [str(at) for at in range(len(self._header))]
        with suppress(pa.ArrowInvalid):
            return arrow_csv.read_csv(
                self._path,
                arrow_csv.ReadOptions(
                    encoding=self._options.encoding or "utf8",
                    block_size=_ARROW_BLOCK,
                    column_names=names,
                    skip_rows=self._top + self._has_header,
                ),
                arrow_csv.ParseOptions(
                    delimiter=self._separator, quote_char=self._is_quoted and '"'
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()) | types,
                    null_values=USUAL_EMPTY,
                ),
            ).columns[: len(names)]
        return None

    def _by_rows(self, whole: bool) -> list[Any]:
        """Rows may have empty cells past the header's, and may lack those that are not wanted."""
        keys, width = list(map(column_key, self._header)), len(self._header)
        wanted = {c if isinstance(c, int) else column_key(c) for c in self._wanted}
        places = [at + 1 for at, key in enumerate(keys) if {at, key} & wanted or (whole and key)]
        needed, chunks = max(places, default=0), [list[Any]() for _ in keys]
        records = islice(self._before_notes(needed), self._has_header, None)
        while some := list(islice(records, _ROWS_AT_ONCE)):
            for line, _, row in some:
                if _is_no_data(row):
                    row.clear()
                if (len(row) < needed and "".join(row).strip()) or "".join(row[width:]).strip():
                    raise InputError(
                        f"{self._path}, line {line} has {len(row)} cells and the first row has "
                        f"{width}. Complete or remove the row, quote text that holds "
                        f"{self._separator!r}, or set task.separator."
                    )
                row += [""] * (width - len(row))
            for at, chunk in enumerate(chunks):
                chunk.append(pa.array([row[at] for *_, row in some], pa.string()))
        return [pa.chunked_array(chunk, pa.string()) for chunk in chunks]

    def _before_notes(self, needed: int) -> Iterator[tuple[int, int, list[str]]]:
        """The records. Notes follow an empty line at the end, and are too short to be rows."""
        held, last = list[tuple[int, int, list[str]]](), self._top
        for record in self._records():
            begin, end, row = record
            is_note = 2 * len(row) <= needed and (bool(held) or begin > last + 1)
            held.append(record)
            if not is_note:
                yield from held
                held = []
            last = end

    def _check_quotes(self) -> None:
        """Tab-separated text is often written with no quoting, so a quote there may be plain text.
        In any table, two stray quotes can make one cell of the rows between them."""
        try:
            records = list(self._records())
        except InputError:
            self._is_quoted = self._separator != "\t"
            return
        width, lines = len(records[0][2]) if records else 0, list(self._lines())
        full = [row for begin, end, row in records if begin == end and len(row) == width]
        values = [set(column) - {""} for column in zip(*full, strict=True)]
        for begin, end, _ in (record for record in records if record[0] < record[1]):
            parts = [
                x.strip("\n").split(self._separator) for x in lines[begin - 1 : end] if x.strip()
            ]
            if self._separator == "\t" and {len(cells) for cells in parts} == {width}:
                self._is_quoted = False
                return
            # A text may hold separators, so columns are counted from both ends.
            places = range(-len(values), len(values)) if min(map(len, parts)) >= width else ()
            if any(all(cells[at] in values[at] for cells in parts) for at in places):
                raise InputError(
                    f"{self._path}, line {begin}: a quote opens here and closes on line {end}, but "
                    "these lines look like rows. If quotes are part of the text, set task.quoted: "
                    "false. If this is one cell, set task.quoted: true."
                )


def _split(lines: Iterable[str], separator: str, quoted: bool = True, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=strict
    )


def _is_no_data(row: Sequence[str]) -> bool:
    """Cell by cell, as a row of test results may hold nothing but + and -."""
    return any(row) and all(map(_NO_DATA.fullmatch, filter(None, map(str.strip, row))))


def _usual_width(rows: grid.Rows) -> tuple[int, int]:
    """Of the widths above 1, the commonest and its count."""
    widths = Counter(len(row) for row in rows if grid.filled_width(row) > 1)
    return widths.most_common(1)[0] if widths else (len(rows[0]), 0)


def _fit(rows: grid.Rows, separator: str, names: set[str]) -> tuple[float, ...]:
    """The best separator gives a header with the names, or else most rows one width. Sentences and
    titles fall apart at spaces too, so those count for less unless they part numbers."""
    if names or not rows:
        named, width, top = grid.header_among(rows, names)
        return named, separator != " " and width > 1, width, -top
    count, cells = _usual_width(rows)[1], [cell for row in rows for cell in row if cell.strip()]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    parts_numbers = 2 * count > len(rows) and numbers >= 0.8 * len(cells)
    return parts_numbers, count / 2 if separator == " " and not parts_numbers else count
