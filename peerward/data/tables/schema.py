"""What each column of a table holds. One site's summary is a schema, and so is a merge of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from peerward.core.errors import InputError, listed
from peerward.core.files import read_text
from peerward.data.tables.table import column_key

MAX_BYTES = 16 << 20
# Sites' means that lie this many deviations apart suggest other units.
_FAR = 3.0


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Described(_Stored):
    """A column. `filled` and `empty` count its cells, and `reason` says why it is left out.
    `withheld` counts the values that too few rows hold for a site to have sent them."""

    name: str
    kind: Literal["number", "category", "empty", "left out"]
    filled: Annotated[int, Field(ge=0, le=10**15)] = 0
    empty: Annotated[int, Field(ge=0, le=10**15)] = 0
    mean: Annotated[float, Field(ge=-1e100, le=1e100)] = 0.0
    deviation: Annotated[float, Field(ge=0, le=1e100)] = 0.0
    categories: list[str] = Field(default_factory=list)
    reason: str = ""
    withheld: Annotated[int, Field(ge=0, le=10**15)] = 0

    @property
    def is_used(self) -> bool:
        return self.kind == "number" or bool(self.categories)


class TableSchema(_Stored):
    format: Literal[1] = 1
    label: Described
    columns: list[Described]

    @property
    def used(self) -> list[Described]:
        return [column for column in self.columns if column.is_used]


def read_schema(path: Path) -> TableSchema:
    try:
        return TableSchema.model_validate_json(read_text(path, MAX_BYTES))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(
            f"{path} is not a schema of format 1 ({'.'.join(map(str, error['loc'])) or 'JSON'}: "
            f"{error['msg']}). Write it with `peerward columns` or `peerward schema`."
        ) from None


def in_order(values: Iterable[str]) -> list[str]:
    """Sorted without repeats, and with 2 before 10."""
    return sorted(set(values), key=lambda text: (len(text) * text.isdecimal(), text))


def merge(summaries: Mapping[str, TableSchema]) -> tuple[TableSchema, list[str]]:
    """The schema of all the sites' rows together, and warnings. The keys name the sites."""
    found = {
        site: {column_key(column.name): column for column in summary.columns}
        for site, summary in summaries.items()
    }
    merged, warnings = [], []
    for key in sorted({key for columns in found.values() for key in columns}):
        parts = {site: columns[key] for site, columns in found.items() if key in columns}
        fix = "Map one to the other with task.recode, or list it in task.categories at every site."
        column = _merged(parts, fix)
        if column.kind != "left out" and len(parts) < len(found):
            raise InputError(
                f"The column {column.name!r} is in {listed(parts)} and not in "
                f"{listed(site for site in found if site not in parts)}. Give it one name at every "
                "site, or list it in task.ignore."
            )
        merged.append(column)
        warnings += _far_apart(parts) + _spelt_apart(parts)
    labels = {site: summary.label for site, summary in summaries.items()}
    label = _merged(labels, "Set task.kind at every site.")
    warnings += _far_apart(labels) + _spelt_apart(labels, is_label=True)
    return TableSchema(label=label, columns=merged), warnings


def _merged(parts: Mapping[str, Described], fix: str) -> Described:
    name = min(part.name for part in parts.values())
    sites = {part.kind: site for site, part in parts.items()}
    if "left out" in sites:
        return Described(name=name, kind="left out", reason=parts[sites["left out"]].reason)
    if "number" in sites and "category" in sites:
        raise InputError(
            f"The column {name!r} holds numbers in {sites['number']} and categories in "
            f"{sites['category']}, such as {listed(parts[sites['category']].categories, 4)}. {fix}"
        )
    each = list(parts.values())
    filled = sum(part.filled for part in each)
    mean = math.fsum(part.filled * part.mean for part in each) / max(1, filled)
    squares = math.fsum(p.filled * (p.deviation**2 + (p.mean - mean) ** 2) for p in each)
    return Described(
        name=name,
        kind=next((kind for kind in sites if kind != "empty"), "empty"),
        filled=filled,
        empty=sum(part.empty for part in each),
        mean=mean,
        deviation=math.sqrt(squares / max(1, filled)),
        categories=in_order(value for part in each for value in part.categories),
        withheld=sum(part.withheld for part in each),
    )


def _far_apart(parts: Mapping[str, Described]) -> list[str]:
    numbers = {site: part for site, part in parts.items() if part.kind == "number"}
    if not numbers:
        return []
    centre = median(part.mean for part in numbers.values())
    spread = sorted(part.deviation for part in numbers.values())[(len(numbers) - 1) // 2]
    return [
        f"The column {part.name!r} has a mean of {part.mean:.4g} in {site}, and of {centre:.4g} at "
        "a typical site. Check its unit."
        for site, part in numbers.items()
        if spread and abs(part.mean - centre) > _FAR * spread
    ]


def _spelt_apart(parts: Mapping[str, Described], is_label: bool = False) -> list[str]:
    """Two sites that share no category may write the same ones differently. For a label that is an
    error where each has two, or where only one has numbers."""
    found = {frozenset(part.categories): site for site, part in parts.items() if part.categories}
    for one, other in combinations(found, 2):
        numbered = {all(text.lstrip("-").isdecimal() for text in each) for each in (one, other)}
        if one & other or (len(numbered) == 1 and min(len(one), len(other)) < 2):
            continue
        text = (
            f"The {'label' if is_label else 'column'} {parts[found[one]].name!r} is "
            f"{listed(in_order(one), 4)} in {found[one]}, and {listed(in_order(other), 4)} in "
            f"{found[other]}. If those mean the same, map them with task.recode."
        )
        if is_label and (len(numbered) > 1 or len(one) == len(other) == 2):
            raise InputError(f"{text} If not, list all the classes in task.classes at every site.")
        return [text]
    return []


def fates(schema: TableSchema) -> list[str]:
    """What becomes of every column, in a few lines."""

    def names(columns: Sequence[Described]) -> str:
        return listed((column.name for column in columns), len(columns))

    used, unused = schema.used, dict[str, list[Described]]()
    kinds = {
        "Numbers": [column for column in used if column.kind == "number"],
        "Categories": [column for column in used if column.kind == "category"],
        "With empty cells": [column for column in used if column.empty],
    }
    notes = [f"{what} ({len(some)}): {names(some)}." for what, some in kinds.items() if some]
    for column in (each for each in schema.columns if not each.is_used):
        other = "too few rows share a value" if column.withheld else "it is empty"
        unused.setdefault(column.reason or other, []).append(column)
    notes += [f"Left out, as {reason}: {names(some)}." for reason, some in unused.items()]
    if any(column.reason for column in schema.columns):
        notes.append("To keep a column as an input, list it in task.numbers or task.categories.")
    return notes
