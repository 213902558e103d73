"""Maps some of a column's values to others, as `task.recode` says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from peerward.core.errors import InputError, brief, unknown
from peerward.core.settings import key_of
from peerward.data.labels import YES_AND_NO, is_code, names_for, tidy
from peerward.data.options import ColumnOptions
from peerward.data.tables.schema import Described, TableSchema, in_order
from peerward.data.tables.table import Cells, Table, column_key

Recode = Mapping[str, Mapping[str, Sequence[object]]]


def _mappings(recode: Recode, names: Sequence[str], label: int | None) -> dict[int, dict[str, str]]:
    """By the place of a column among `names`, each old value's new one. Where there is no `label`,
    as in new rows, a column that is missing may be that."""
    places = {key_of(column_key(name)): at for at, name in enumerate(names)}
    if label is not None:
        places.setdefault("label", label)
    found: dict[int, dict[str, str]] = {}
    for name, groups in recode.items():
        if (at := places.get(key_of(column_key(name)))) is None:
            if label is None:
                continue
            raise unknown("column in task.recode:", name, ["label", *names])
        mapping = found.setdefault(at, {})
        for new, old in ((new, old) for new, values in groups.items() for old in values):
            # YAML reads yes, true and on alike.
            spellings = [pair[not old] for pair in YES_AND_NO] if isinstance(old, bool) else [old]
            if {mapping.setdefault(_key(str(each)), new) for each in spellings} != {new}:
                raise InputError(f"task.recode lists {brief(old)} twice for {brief(name)}.")
    return found


def _key(text: str) -> str:
    return text if is_code(text) else tidy(text)


def recoded(table: Table, options: ColumnOptions) -> Table:
    columns, label = list(table.columns), table.find(options.label_column)
    names = [cells.name for cells in columns]
    place = columns.index(label) if label else None
    for at, mapping in _mappings(options.recode, names, place).items():
        texts, codes = columns[at].coded()
        values = pa.array(
            [mapping.get(_key(text), text) for text in texts.to_pylist()], pa.string()
        )
        columns[at] = Cells(names[at], pa.chunked_array([values.take(codes)]))
    return replace(table, columns=columns)


def recoded_summary(summary: TableSchema, recode: Recode) -> TableSchema:
    """The summary of a table that was read without `recode`, as if it had been read with it."""
    columns = [summary.label, *summary.columns]
    for at, mapping in _mappings(recode, [column.name for column in columns], 0).items():
        columns[at] = _recoded(columns[at], mapping)
    return TableSchema(label=columns[0], columns=columns[1:])


def _recoded(column: Described, mapping: Mapping[str, str]) -> Described:
    if column.kind == "number":
        raise InputError(
            f"task.recode names {brief(column.name)}, which a site's card has as numbers. Have the "
            "sites make their cards again, with --set task.categories=[…] for that column, or with "
            "--set task.kind=classification for the label."
        )
    if column.kind != "category":
        return column
    kept = [value for value in column.categories if _key(value) not in mapping]
    values = [*names_for(mapping.values()).values(), *kept]
    return column.model_copy(update={"categories": in_order(values)})
