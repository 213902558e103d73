"""Maps some of a column's values to others, as `task.recode` says."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from peerward.core.errors import InputError, brief, unknown
from peerward.core.settings import key_of
from peerward.tasks.delimited import column_key
from peerward.tasks.labels import tidy
from peerward.tasks.table.schema import Described, TableSchema, in_order

Recode = Mapping[str, Mapping[str, Sequence[object]]]


def mappings(recode: Recode, names: Sequence[str], label: int | None) -> dict[int, dict[str, str]]:
    """By the place of a column among `names`, each old value's new one."""
    places = {key_of(column_key(name)): at for at, name in enumerate(names)}
    if label is not None:
        places.setdefault("label", label)
    found: dict[int, dict[str, str]] = {}
    for name, groups in recode.items():
        if (at := places.get(key_of(column_key(name)))) is None:
            raise unknown("column in task.recode:", name, ["label", *names])
        mapping = found.setdefault(at, {})
        for new, old in ((new, old) for new, values in groups.items() for old in values):
            if mapping.setdefault(tidy(old), new) != new:
                raise InputError(f"task.recode lists {brief(old)} twice for {brief(name)}.")
    return found


def recoded_column(column: Any, mapping: Mapping[str, str]) -> Any:
    coded = column.cast(pa.large_string()).dictionary_encode()
    values = [mapping.get(tidy(value), value) for value in coded.dictionary.to_pylist()]
    return pa.array(values, pa.large_string()).take(coded.indices)


def recoded_summary(summary: TableSchema, recode: Recode) -> TableSchema:
    """The summary of a table that was read without `recode`, as if it had been read with it."""
    columns = [summary.label, *summary.columns]
    for at, mapping in mappings(recode, [column.name for column in columns], 0).items():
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
    values = [*mapping.values(), *(value for value in column.categories if value not in mapping)]
    return column.model_copy(update={"categories": in_order(map(tidy, values))})
