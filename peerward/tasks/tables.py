"""Columns from Parquet, CSV, TSV and JSON files."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError, brief, listed
from peerward.core.files import read_text
from peerward.tasks.base import Column, DataOptions
from peerward.tasks.delimited import Delimited, column_key

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
# Files with these endings are often something else, such as a README beside the data.
LOOSE_SUFFIXES = (".txt", ".tab", ".dat", ".data", ".json")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_TEXT_BYTES = 2 << 30
_DEFAULTS = DataOptions(name="")


@dataclass(frozen=True, slots=True)
class Row:
    """The wanted cells of one row, and where a user would look for it."""

    cells: Sequence[Any]
    file: Path
    place: str = ""

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}" if self.place else str(self.file)


def read_table(
    path: Path,
    columns: Sequence[Column],
    options: DataOptions = _DEFAULTS,
    optional: Collection[Column] = (),
) -> list[Row]:
    """An `optional` column that the table lacks gives cells of None."""
    if suffix_of(path) == ".parquet":
        return _parquet(path, columns, optional)
    if suffix_of(path) in JSON_SUFFIXES:
        rows = []
        for place, record in json_records(path, options):
            at = positions(f"{path}, {place}", list(record), columns, optional)
            rows.append(Row(_picked(list(record.values()), at), path, place))
        return rows
    table = Delimited(path, text_of(path, options), columns, options)
    at = positions(path, table.header, columns, optional)
    lines = table.rows(1 + max(each or 0 for each in at))
    rows = [Row(_picked(row, at), path, f"line {line}") for line, row in lines]
    if not table.has_header and options.header is None and options.label_column in columns:
        require_no_header(rows, columns.index(options.label_column))
    return rows


def suffix_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, *LOOSE_SUFFIXES, ""):
        raise InputError(
            f"Cannot read the format of {path}. Save it as one of {listed(SUFFIXES)}, unpacked."
        )
    return suffix


def text_of(path: Path, options: DataOptions) -> str:
    return read_text(path, MAX_TEXT_BYTES, options.encoding, "task.encoding")


def positions(
    where: object, header: Sequence[str], columns: Sequence[Column], optional: Collection[Column]
) -> list[int | None]:
    places, found = defaultdict[Column, list[int]](list), list[int | None]()
    for at, name in enumerate(header):
        places[at].append(at)
        places[column_key(name)].append(at)
    for column in columns:
        matches = places[column if isinstance(column, int) else column_key(column)]
        if len(matches) > 1 or not (matches or column in optional):
            raise InputError(
                f"{where} has {'more than one' if matches else 'no'} column {column!r}. Its "
                f"columns: {listed(map(brief, header))}. Name the column in the settings or, if "
                "there is no header, give its position from 0, as in task.label_column: 1."
            )
        found.append(matches[0] if matches else None)
    return found


def require_no_header(rows: Sequence[Row], label: int) -> None:
    """A header that is read as a row has a word for a label, which no other row has."""
    labels = [str(row.cells[label] or "").strip() for row in rows]
    if labels[1:] and labels[0] not in labels[1:] and labels[0][:1].isalpha():
        raise InputError(
            f"{rows[0].where} may be a header, as no other row has the label {brief(labels[0])}. "
            "Set task.header to true or false."
        )


def _picked(cells: Sequence[Any], places: Sequence[int | None]) -> list[Any]:
    return [None if at is None else cells[at] for at in places]


def read_parquet(
    path: Path, columns: Sequence[Column] | None = None, optional: Collection[Column] = ()
) -> tuple[Any, list[str | None]]:
    """An Arrow table, and the name in it of each wanted column. By default all are wanted."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
        header = file.schema_arrow.names
        names = _picked(header, positions(path, header, columns or header, optional))
        present = [name for name in dict.fromkeys(names) if name is not None]
        return file.read(present, use_threads=False), names
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _parquet(path: Path, columns: Sequence[Column], optional: Collection[Column]) -> list[Row]:
    table, names = read_parquet(path, columns, optional)
    absent = [None] * table.num_rows
    cells = zip(*(table[name].to_pylist() if name else absent for name in names), strict=True)
    return [Row(row, path, f"row {number}") for number, row in enumerate(cells, 1)]


def json_records(path: Path, options: DataOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a file that holds one a line, or one list of them, each with its place."""
    text = text_of(path, options)
    if text.lstrip().startswith("[") and isinstance(whole := _json(text), list):
        records = ((f"item {number}", record) for number, record in enumerate(whole, 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        records = ((f"line {number}", _json(line)) for number, line in lines if line.strip())
    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place} is not a JSON object. Write one object a line.")
        yield place, record


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
