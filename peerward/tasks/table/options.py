"""The settings of the task `table`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from peerward.core.options import Count
from peerward.tasks.base import Column, DataOptions


class TableOptions(DataOptions):
    kind: Literal["classification", "regression"] | None = None
    ignore: list[Column] = Field(default_factory=list)
    categories: list[Column] = Field(default_factory=list)
    missing: list[str | int | float] = Field(default_factory=list)
    # By column, each new value with the values that it replaces. `label` names the label's column.
    recode: dict[str, dict[str, list[str | int | float]]] = Field(default_factory=dict)
    hidden: Annotated[list[Count], Field(max_length=32)] = Field(default=[64, 64])
    # pydantic keeps the name `schema` for itself.
    schema_file: Path | None = None
