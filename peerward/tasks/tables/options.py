"""The settings of the task `table`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from peerward.core.options import Count
from peerward.data.options import ColumnOptions


class TableOptions(ColumnOptions):
    hidden: Annotated[list[Count], Field(max_length=32)] = Field(default=[64, 64])
    # pydantic keeps the name `schema` for itself.
    schema_file: Path | None = None
