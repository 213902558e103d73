"""Named columns from Parquet, CSV, TSV and JSONL files."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError, brief, listed
from peerward.core.files import read_text

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
MAX_TEXT_BYTES = 2 << 30
_MAX_CELL = 16 << 20
_TITLE_ROWS = 50


@dataclass(frozen=True, slots=True)
class Row:
    """The wanted cells of one row, and where a user would look for it."""

    cells: Sequence[Any]
    file: Path
    place: str = ""

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}" if self.place else str(self.file)


def read_table(path: Path, columns: Sequence[str], optional: bool = False) -> list[Row]:
    """With `optional`, a column that the table lacks gives cells of None."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. Use one of {listed(SUFFIXES)}.")
    if suffix == ".parquet":
        return _parquet(path, columns, optional)
    text = read_text(path, MAX_TEXT_BYTES)
    read = _delimited if suffix in (".csv", ".tsv") else _json_lines
    return list(read(path, text, columns, optional))


def _key(name: str) -> str:
    return name.strip().casefold()


def _positions(
    where: object, header: Sequence[str], columns: Sequence[str], optional: bool
) -> list[int | None]:
    keys = [_key(name) for name in header]
    for column in columns:
        if keys.count(_key(column)) not in (1, 1 - optional):
            problem = "more than one" if _key(column) in keys else "no"
            raise InputError(
                f"{where} has {problem} column '{column}'. Its columns: "
                f"{listed(map(brief, header))}. Rename one, or name the column in the settings."
            )
    return [keys.index(_key(column)) if _key(column) in keys else None for column in columns]


def _picked(cells: Sequence[Any], positions: Sequence[int | None]) -> list[Any]:
    return [None if at is None else cells[at] for at in positions]


def _parquet(path: Path, columns: Sequence[str], optional: bool) -> list[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
        header = file.schema_arrow.names
        names = _picked(header, _positions(path, header, columns, optional))
        table = file.read([name for name in dict.fromkeys(names) if name], use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    absent = [None] * file.metadata.num_rows
    cells = zip(*(table[name].to_pylist() if name else absent for name in names), strict=True)
    return [Row(row, path, f"row {number}") for number, row in enumerate(cells, 1)]


def _delimited(path: Path, text: str, columns: Sequence[str], optional: bool) -> Iterator[Row]:
    csv.field_size_limit(_MAX_CELL)
    wanted = {_key(column) for column in columns}
    # The header is the row, under whichever separator, that names the most wanted columns.
    _, _, _, skip, separator = max(
        (len(wanted & set(map(_key, row))), -number, len(row), number, separator)
        for separator in ",;\t|"
        for number, line in enumerate([*islice(io.StringIO(text), _TITLE_ROWS), ""])
        for row in csv.reader([line], delimiter=separator, skipinitialspace=True)
    )
    lines = islice(io.StringIO(text), skip, None)
    # Tab-separated text is often written with no quoting, so a quote there may be plain text.
    plain = separator == "\t" and not _quoted_well(text)
    quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting
    )
    try:
        header = next(reader, [])
        positions = _positions(path, header, columns, optional)
        last = max(at or 0 for at in positions)
        for row in reader:
            place = f"line {skip + reader.line_num}"
            if not any(cell.strip() for cell in row) or row == header:
                continue
            if len(row) <= last or any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{path}, {place} has {len(row)} cells and the header has {len(header)}. "
                    f"Complete or remove the row, or quote text that holds {separator!r}."
                )
            yield Row(_picked(row, positions), path, place)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skip + reader.line_num}: {error}. Check the quotes there and above."
        ) from None


def _quoted_well(text: str) -> bool:
    try:
        for _ in csv.reader(io.StringIO(text), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _json_lines(path: Path, text: str, columns: Sequence[str], optional: bool) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{where} is not a JSON object. Write one object a line.")
        positions = _positions(where, list(record), columns, optional)
        yield Row(_picked(list(record.values()), positions), path, f"line {number}")
