"""The one table reader, for delimited text, workbooks, Parquet and JSON."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from peerward.core.errors import InputError, brief, listed
from peerward.core.files import read_text, reading
from peerward.data.options import Column, DataOptions
from peerward.data.tables.delimited import Delimited
from peerward.data.tables.grid import as_text
from peerward.data.tables.table import Cells, Table, column_key, text_cells
from peerward.data.tables.workbooks import WORKBOOKS, read_workbook

JSON = (".jsonl", ".ndjson", ".json")
# In a folder, a file of an earlier group is taken before one of a later group. Those of the last
# are often something else, such as a README.
SUFFIXES = (
    (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson"),
    (*WORKBOOKS, ".data", ".all-data", ".train", ".test", ".tra", ".tes", ".trn", ".tst"),
    (".txt", ".tab", ".dat", ".json"),
)
MAX_TEXT_BYTES = (2 << 30) - 1
_GAP = re.compile(r"\s*")


def read_table(
    path: Path,
    options: DataOptions,
    wanted: Sequence[Column],
    whole: bool = False,
    as_written: Collection[Column] | None = None,
) -> Table:
    """The header is the row that names the most `wanted` columns. A row may end after the last of
    those, unless the `whole` of it is needed. Where only some columns are needed `as_written`, the
    others may come as numbers, which is quicker."""
    suffix = path.suffix.lower()
    if suffix and not any(suffix in group for group in SUFFIXES):
        known = listed((*SUFFIXES[0], WORKBOOKS[0]))
        raise InputError(f"Cannot read the format of {path}. Save it as one of {known}, unpacked.")
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in WORKBOOKS:
        return read_workbook(path, options, wanted)
    with reading(path, MAX_TEXT_BYTES, options.encoding, "task.encoding"):
        if suffix in JSON:
            return _json(path, path.read_text(options.encoding or "utf-8-sig"), options)
        return Delimited(path, options, wanted).table(whole, as_written)


def read_lines(path: Path, options: DataOptions, wanted: Sequence[Column]) -> Table | None:
    """A .txt file with a text on each line, as the one `wanted` column. It is None for a table."""
    name, *others = wanted
    if path.suffix.lower() != ".txt" or others or options.separator or options.header:
        return None
    lines = read_text(path, MAX_TEXT_BYTES, options.encoding, "task.encoding").split("\n")
    rows = np.flatnonzero([bool(line.strip()) for line in lines])
    first = set(map(column_key, re.split(r"[\t;|,]", lines[rows[0]]))) if len(rows) else set()
    if column_key(str(name)) in first or (isinstance(name, int) and "\t" in "".join(lines)):
        return None
    columns = [text_cells("", lines)] * (name if isinstance(name, int) else 0)
    return Table(
        path, [*columns, text_cells(str(name), lines)], rows, lambda at: f"{path}, line {at + 1}"
    )


def _parquet(path: Path) -> Table:
    try:
        table = parquet.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    columns = [
        Cells(name, data.cast(data.type.value_type) if pa.types.is_dictionary(data.type) else data)
        for name, data in zip(table.column_names, table.columns, strict=True)
    ]
    return Table(path, columns, np.arange(table.num_rows), lambda at: f"{path}, row {at + 1}")


def _json(path: Path, text: str, options: DataOptions) -> Table:
    """A list or an object in a cell stays JSON text. Arrow's reader would need a key to have one
    type in every row, and would turn some texts into times."""
    places, records, names = list[str](), list[dict[str, Any]](), dict[str, str]()
    for place, record in _records(path, text):
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place} is not a JSON object. Write one object a line.")
        places.append(place)
        records.append({column_key(name): value for name, value in record.items()})
        if len(records[-1]) < len(record):
            raise InputError(f"{path}, {place} has a key twice, among {brief(list(record))}.")
        names |= {
            key: name for key, name in zip(records[-1], record, strict=True) if key not in names
        }
    columns = [
        text_cells(name, [as_text(record.get(key), options) for record in records])
        for key, name in names.items()
    ]
    return Table(path, columns, np.arange(len(places)), lambda at: f"{path}, {places[at]}")


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """The values of a file that holds one after another, or one list of them, with their places."""
    decoder, line, end = json.JSONDecoder(), 1, 0
    begin = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, begin = line + text.count("\n", begin, gap.end()), gap.end()
        try:
            value, after = decoder.raw_decode(text, begin)
        except (ValueError, RecursionError) as error:
            cause = f"line {line} is not a JSON object ({error})"
            raise InputError(f"{path}, {cause}. Write one object a line.") from None
        if isinstance(value, list) and not end:
            yield from ((f"item {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value
        end = after
