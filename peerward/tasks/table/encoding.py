"""Turns a table's rows into a model's inputs, by a schema."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerward.core.errors import InputError, brief, listed, unknown
from peerward.tasks.delimited import column_key
from peerward.tasks.labels import tidy
from peerward.tasks.table.columns import Columns
from peerward.tasks.table.frames import Frame
from peerward.tasks.table.schema import Described, TableSchema
from peerward.tasks.tensors import TensorClassifier

# Numbers are clipped to this many deviations, so that one wild cell cannot outweigh its row.
CLIP = 5.0
MAX_VALUES = 1 << 31
_OFTEN = 0.1


class Encoding:
    """A number is standardised, and 0 where it is empty; a second input is then 1, in columns that
    have empty cells. A category sets one of its column's inputs to 1, and an empty cell none."""

    def __init__(self, schema: TableSchema) -> None:
        self.columns: list[tuple[Described, slice]] = []
        self.width = 0
        for column in schema.used:
            size = 1 + bool(column.empty) if column.kind == "number" else len(column.categories)
            self.columns.append((column, slice(self.width, self.width + size)))
            self.width += size

    @property
    def numbers(self) -> list[int]:
        """The inputs that hold numbers."""
        return [span.start for column, span in self.columns if column.kind == "number"]

    def encode(self, reader: Columns, frame: Frame, notes: list[str], strict: bool) -> Tensor:
        """With `strict`, a category that the schema lacks is an error, and otherwise empty."""
        if len(frame.rows) * self.width > MAX_VALUES:
            raise InputError(
                f"{len(frame.rows):,} rows of {self.width:,} inputs pass the limit of "
                f"{MAX_VALUES:,} values. Set task.train_size, or list columns in task.ignore."
            )
        inputs = np.zeros((len(frame.rows), self.width), np.float32)
        for column, span in self.columns:
            cells = frame.find(column.name)
            assert cells is not None
            if column.kind == "number":
                scaled = _scaled(column, reader.numbers(frame, column.name, cells))
                inputs[:, span.start] = np.nan_to_num(scaled.clip(-CLIP, CLIP))
                inputs[:, span.start + 1 : span.stop] = np.isnan(scaled)[:, None]
                if (share := (abs(scaled) > CLIP).mean()) > _OFTEN:
                    notes.append(
                        f"{share:.0%} of {column.name!r} in {frame.rows[0].file.name} is far from "
                        f"the usual {column.mean:.4g}, and is clipped. Check its unit."
                    )
                continue
            values, codes = reader.categories(cells)
            places = {value: at for at, value in enumerate(column.categories)} | {"": -1}
            found = np.array([places.get(value, -2) for value in values])[codes]
            inputs[np.flatnonzero(found >= 0), span.start + found[found >= 0]] = 1
            if (new := np.flatnonzero(found == -2)).size:
                place = f"{frame.where(new[0])}: {column.name!r}"
                # A summary leaves out what few rows hold, so the schema may rightly lack it.
                if strict and not column.withheld:
                    raise InputError(
                        f"{place} is {brief(values[codes[new[0]]])}, and the schema has only "
                        f"{listed(column.categories)}. Correct it, or make the schema again with "
                        "this site's summary."
                    )
                notes.append(f"Read {new.size:,} unknown categories as empty, such as {place}.")
        return torch.from_numpy(inputs)

    def cell(self, name: str, value: object) -> tuple[slice, Tensor]:
        """The inputs that one cell sets, and their values."""
        known = {column_key(column.name).replace("-", "_"): column for column, _ in self.columns}
        if (column := known.get(column_key(name).replace("-", "_"))) is None:
            raise unknown("column", name, (column.name for column in known.values()))
        span = next(span for each, span in self.columns if each is column)
        inputs = torch.zeros(span.stop - span.start)
        if column.kind == "category":
            if tidy(value) not in column.categories:
                raise unknown(f"category of {column.name}:", value, column.categories)
            inputs[column.categories.index(tidy(value))] = 1
        elif isinstance(value, int | float):
            inputs[0] = _scaled(column, np.array(value)).clip(-CLIP, CLIP).item()
        else:
            raise InputError(f"The column {column.name!r} holds numbers, not {brief(value)}.")
        return span, inputs

    def in_words(self, inputs: Tensor) -> str:
        cells = []
        for column, span in self.columns:
            own = inputs[span]
            if column.kind == "category":
                shown = column.categories[int(own.argmax())] if own.any() else "empty"
            else:
                shown = "empty" if own[1:].any() else f"{own[0]:+.2f} σ"
            cells.append(f"{column.name}: {shown}")
        return listed(cells)

    def describe(self) -> dict[str, Any]:
        """Enough to encode a row without peerward."""
        columns = [
            {"name": column.name, "categories": column.categories}
            if column.kind == "category"
            else {"name": column.name, "mean": column.mean, "std": column.deviation or 1.0}
            | {"marks_empty": bool(column.empty)}
            for column, _ in self.columns
        ]
        return {"columns": columns, "clip": CLIP}


def _scaled(column: Described, values: np.ndarray) -> np.ndarray:
    return (values - column.mean) / (column.deviation or 1.0)


@dataclass(frozen=True, eq=False)
class TableClassifier(TensorClassifier):
    """The range of its inputs comes from the encoding, and so is the same at every site."""

    encoding: Encoding = field(kw_only=True)

    @property
    def is_number(self) -> Tensor:
        return torch.isin(torch.arange(self.encoding.width), torch.tensor(self.encoding.numbers))

    @classmethod
    def of(cls, encoding: Encoding, count: int, names: tuple[str, ...]) -> "TableClassifier":
        mean, deviation = np.zeros(encoding.width), np.ones(encoding.width)
        mean[encoding.numbers], deviation[encoding.numbers] = 0.5, 0.5 / CLIP
        ranges = tuple(mean.tolist()), tuple(deviation.tolist())
        return cls((encoding.width,), count, *ranges, names, _forward, encoding=encoding)


def _forward(model: torch.nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs)
