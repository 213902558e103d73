"""The keys of `task` that say how files are read, and what a run adds to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from peerward.core.options import Count, Index, Options, canonical
from peerward.data.public.cache import NAMES, cached

Kind = Literal["classification", "multi-label", "regression"]
# A column of a table is given by its name, or by its position from 0.
Column = str | Index


class TaskOptions(Options):
    name: str
    train_size: Count | None = None
    test_size: Count | None = None


class DataOptions(TaskOptions):
    data: Path | None = None
    # YAML reads a bare yes or no as a boolean.
    classes: Count | list[str | bool | int] | None = None
    label_column: Column = "label"
    group: bool | Column | None = None
    unlabelled: Literal["refuse", "skip"] = "refuse"
    header: bool | None = None
    quoted: bool | None = None
    separator: Annotated[str, Field(pattern=r'^(tab|space|[^"\w\r\n])$')] | None = None
    sheet: str | Index | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_the_cache(cls, raw: Any) -> Any:
        if not isinstance(raw, dict) or raw.get("data") is not None or raw.get("download"):
            return raw
        name = canonical(str(raw.get("name")))
        return raw | {"data": cached(name)} if name in NAMES else raw


class ColumnOptions(DataOptions):
    kind: Literal["classification", "regression"] | None = None
    ignore: list[Column] = Field(default_factory=list)
    categories: list[Column] = Field(default_factory=list)
    numbers: list[Column] = Field(default_factory=list)
    missing: list[str | int | float] = Field(default_factory=list)
    # By column, each new value with the values that it replaces. `label` names the label's column.
    recode: dict[str, dict[str, list[str | bool | int | float]]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """`partition` is the column that deals rows to nodes. Without `renumber`, a label that is a
    number stays the index of its class. With `private`, no row decides whether another is trained
    on, or how it is read. A run of an earlier release keeps its split and its columns, and
    `earlier` is then the description of its model."""

    partition: str | None = None
    renumber: bool = True
    private: bool = False
    earlier: Mapping[str, Any] | None = None
