"""CSV and TSV as people save them: finds the separator and the header, and checks the quotes.

The standard library splits the lines. pyarrow's reader joins rows at a stray quote without a word,
and cannot say on which line a cell is.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError
from peerward.tasks.base import Column, DataOptions

_MAX_CELL = 16 << 20
_TITLE_ROWS = 50
_ROWS_COMPARED = 10_000
# A text holds commas far more often than the others, so a comma comes last where two fit.
_SEPARATORS = "\t;|,"


def column_key(name: str) -> str:
    return " ".join(name.split()).casefold()


class Delimited:
    """A table that has no header names its columns by their positions."""

    def __init__(
        self, path: Path, text: str, columns: Sequence[Column], options: DataOptions
    ) -> None:
        csv.field_size_limit(_MAX_CELL)
        self._path, self._lines = path, io.StringIO(text).readlines()
        names = {column_key(column) for column in columns if isinstance(column, str)}
        by_name = bool(names) and options.header is not False
        self._top, self.separator = self._find_header(names) if by_name else self._find_rows()
        self._quoting: Any = csv.QUOTE_NONE if options.quoted is False else csv.QUOTE_MINIMAL
        if options.quoted is None and '"' in text:
            self._check_quotes()
        first = next(self._records(), (0, []))[1]
        numbers = [str(at) for at in range(len(first))]
        # pandas writes the positions as a header when the columns have no names.
        self.has_header = by_name or first == numbers if options.header is None else options.header
        self.header = first if self.has_header else numbers

    def rows(self, needed: int) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with its line. It has at least `needed` cells."""
        width, repeated = len(self.header), self.has_header and self.header
        for line, row in islice(self._records(), self.has_header, None):
            if row == repeated:
                continue
            if len(row) < needed or "".join(row[width:]).strip():
                raise InputError(
                    f"{self._path}, line {line} has {len(row)} cells and the first row has "
                    f"{width}. Complete or remove the row, or quote text that holds "
                    f"{self.separator!r}."
                )
            yield line, row

    def _find_header(self, names: set[str]) -> tuple[int, str]:
        """It is the row, under whichever separator, that names the most wanted columns. Of two such
        rows, the narrower is a title."""
        *_, top, separator = max(
            (len(names & set(map(column_key, row))), filled_width(row), -number, number, separator)
            for separator in _SEPARATORS
            for number, line in enumerate([*self._lines[:_TITLE_ROWS], ""])
            for row in csv.reader([line], delimiter=separator, skipinitialspace=True)
        )
        return top, separator

    def _find_rows(self) -> tuple[int, str]:
        """The separator is the one that gives most lines one width. Titles have a single cell."""
        lines = self._lines[:_TITLE_ROWS]
        widths = {
            separator: [
                filled_width(next(csv.reader([line], delimiter=separator))) for line in lines
            ]
            for separator in _SEPARATORS
        }
        separator = max(
            _SEPARATORS,
            key=lambda each: max(Counter(w for w in widths[each] if w > 1).values(), default=0),
        )
        return next((at for at, width in enumerate(widths[separator]) if width > 1), 0), separator

    def _reader(self) -> Any:
        return csv.reader(
            islice(self._lines, self._top, None),
            delimiter=self.separator,
            skipinitialspace=True,
            strict=True,
            quoting=self._quoting,
        )

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        reader, line = self._reader(), self._top + 1
        try:
            for row in reader:
                if "".join(row).strip():
                    yield line, row
                line = self._top + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self._path}, line {line}: {error}. Check the quotes there or, if they are part "
                "of the text, set task.quoted: false."
            ) from None

    def _check_quotes(self) -> None:
        """Tab-separated text is often written with no quoting, so a quote there may be plain text.
        In any table, two stray quotes can make one cell of the rows between them."""
        reader, begin, spans, rows = self._reader(), self._top, [], list[list[str]]()
        try:
            for row in reader:
                end = self._top + reader.line_num
                if end - begin > 1:
                    spans.append((begin, end))
                elif row and len(rows) < _ROWS_COMPARED:
                    rows.append(row)
                begin = end
        except csv.Error:
            if self.separator == "\t":
                self._quoting = csv.QUOTE_NONE
            return
        width = len(rows[0]) if rows else 0
        full = [row for row in rows if len(row) == width]
        values = [set(column) - {""} for column in zip(*full, strict=True)]
        for begin, end in spans:
            lines = self._lines[begin:end]
            parts = [line.rstrip("\n").split(self.separator) for line in lines if line.strip()]
            if self.separator == "\t" and {len(cells) for cells in parts} == {width}:
                self._quoting = csv.QUOTE_NONE
                return
            if _look_like_rows(parts, values):
                raise InputError(
                    f"{self._path}, line {begin + 1}: a quote opens here and closes on line {end}, "
                    "but these lines look like rows. If quotes are part of the text, set "
                    "task.quoted: false. If this is one cell, set task.quoted: true."
                )


def filled_width(row: Sequence[str]) -> int:
    """The width of a row, less the empty cells that a spreadsheet adds at its end."""
    return max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)


def _look_like_rows(parts: list[list[str]], values: list[set[str]]) -> bool:
    """Whether each line has, in some column, a value that the column has in other rows. A text may
    hold separators, so columns are counted from both ends."""
    width = len(values)
    return all(len(cells) >= width for cells in parts) and any(
        all(cells[at] in values[at] for cells in parts) for at in range(-width, width)
    )
