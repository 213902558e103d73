"""Turns a table's rows into a model's inputs, by a schema."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from peerward.core.errors import InputError, brief, listed, unknown
from peerward.core.settings import key_of
from peerward.data.labels import finder, is_code
from peerward.data.tables.schema import Described
from peerward.data.tables.table import Cells, column_key
from peerward.data.tables.values import Values, on_all_cores
from peerward.tasks.tensors import TensorClassifier

# Numbers are clipped to this many deviations, so that one wild cell cannot outweigh its row.
CLIP = 5.0
MAX_INPUTS = 1 << 20
_OFTEN = 0.1


class Encoding:
    """A number is standardised, and 0 where it is empty; a second input is then 1, in columns that
    have empty cells. A category sets one of its column's inputs to 1, and an empty cell none.

    A row is stored with one value a column: its standardised number or the place of its category,
    or NaN. It becomes inputs a batch at a time, since categories make those many times as large.
    Stored rows have a third dimension of size 1, by which they are told from inputs.
    """

    def __init__(self, columns: Sequence[Described]) -> None:
        self.columns = columns
        sizes = [len(column.categories) or 1 + bool(column.empty) for column in columns]
        self.width = sum(sizes)
        if self.width > MAX_INPUTS:
            raise InputError(
                f"The columns make {self.width:,} inputs, past the limit of {MAX_INPUTS:,}. List "
                "some in task.ignore."
            )
        self._sizes = torch.tensor(sizes, dtype=torch.int64)
        self._starts = self._sizes.cumsum(0) - self._sizes
        self._is_number = torch.tensor(
            [not column.categories for column in columns], dtype=torch.bool
        )

    @classmethod
    def described_by(cls, preprocessing: Mapping[str, Any]) -> Self:
        """The reverse of `describe`."""
        return cls(
            [
                Described(name=each["name"], kind="category", categories=each["categories"])
                if "categories" in each
                else Described(
                    name=each["name"],
                    kind="number",
                    mean=each["mean"],
                    deviation=each["std"],
                    empty=each["marks_empty"],
                )
                for each in preprocessing["columns"]
            ]
        )

    def describe(self) -> dict[str, Any]:
        """Enough to encode a row without peerward."""
        columns = [
            {"name": column.name, "categories": column.categories}
            if column.categories
            else {"name": column.name, "mean": column.mean, "std": column.deviation or 1.0}
            | {"marks_empty": bool(column.empty)}
            for column in self.columns
        ]
        return {"columns": columns, "clip": CLIP}

    @property
    def numbers(self) -> Tensor:
        """The inputs that hold numbers."""
        return self._starts[self._is_number]

    def stored(
        self, values: Values, rows: np.ndarray, numbers: Callable[[Cells], np.ndarray], strict: int
    ) -> tuple[Tensor, list[str]]:
        """These rows, and notes on them. `numbers` gives a column's values. In the first
        `strict` rows a category that the schema lacks is an error, and in the others empty."""
        matrix = np.empty((len(self.columns), len(rows)), np.float32)

        def fill(at: int) -> list[str]:
            column, cells = self.columns[at], values.table.column(self.columns[at].name)
            if column.categories:
                matrix[at], notes = _places(column, values, cells, rows, strict)
                return notes
            scaled = numbers(cells) - column.mean
            scaled /= column.deviation or 1.0
            # Beyond the clipping, it only matters that a value is beyond it.
            scaled.clip(-2 * CLIP, 2 * CLIP, scaled).astype(np.float32).take(
                rows, out=matrix[at], mode="clip"
            )
            share = (
                np.count_nonzero(matrix[at] > CLIP) + np.count_nonzero(matrix[at] < -CLIP)
            ) / max(1, len(rows))
            far = f"{share:.0%} of {column.name!r} is far from the usual {column.mean:.4g}"
            return [f"{far}, and is clipped. Check its unit."] if share > _OFTEN else []

        notes = on_all_cores(fill, range(len(self.columns)))
        return torch.from_numpy(matrix.T[..., None]), [note for some in notes for note in some]

    def inputs(self, stored: Tensor) -> Tensor:
        stored = stored[..., 0]
        starts, sizes, is_number = (
            each.to(stored.device) for each in (self._starts, self._sizes, self._is_number)
        )
        is_empty, known = stored.isnan(), stored.nan_to_num(0)
        is_marked = is_empty & is_number & (sizes > 1)
        places = starts + torch.where(is_number, is_marked.long(), known.long())
        values = torch.where(is_number & ~is_empty, known.clamp(-CLIP, CLIP), is_marked | ~is_empty)
        inputs = stored.new_zeros((len(stored), self.width), dtype=torch.float32)
        return inputs.scatter_(1, places, values.float())

    def cells(self, given: Mapping[str, float | str]) -> tuple[Tensor, Tensor]:
        """Which inputs these cells set, and all the inputs of a row that has them."""
        places = {key_of(column_key(column.name)): at for at, column in enumerate(self.columns)}
        row = torch.full((len(self.columns),), torch.nan)
        for name, value in given.items():
            if (at := places.get(key_of(column_key(name)))) is None:
                raise unknown("column", name, (column.name for column in self.columns))
            column = self.columns[at]
            if column.categories:
                row[at] = _finder(column)(str(value))
                if row[at] < 0:
                    raise unknown(f"category of {column.name}:", value, column.categories)
            elif isinstance(value, str):
                raise InputError(f"The column {column.name!r} holds numbers, not {brief(value)}.")
            else:
                row[at] = (value - column.mean) / (column.deviation or 1.0)
        return (~row.isnan()).repeat_interleave(self._sizes).float(), self.inputs(
            row[None, :, None]
        )[0]

    def in_words(self, row: Tensor) -> str:
        """A stored row."""

        def shown(column: Described, value: float) -> str:
            if np.isnan(value):
                return "empty"
            return column.categories[int(value)] if column.categories else f"{value:+.2f} σ"

        pairs = zip(self.columns, row.flatten().tolist(), strict=True)
        return listed(f"{column.name}: {shown(column, value)}" for column, value in pairs)


def _finder(column: Described) -> Callable[[str], int]:
    return finder({category: at for at, category in enumerate(column.categories)})


def _places(
    column: Described, values: Values, cells: Cells, rows: np.ndarray, strict: int
) -> tuple[np.ndarray, list[str]]:
    """The place of each row's category, or NaN, and notes."""
    find, (texts, codes), notes = _finder(column), cells.coded(), []
    texts = texts.to_pylist()
    places = np.array(
        [np.nan if find(t) < 0 and values.is_empty(cells, t) else find(t) for t in texts]
    )
    if code := next(
        (t for t in texts if is_code(t) and find(t) >= 0 and t not in column.categories), ""
    ):
        notes.append(f"{column.name!r}: {code} is read as {int(code)}, which the schema has.")
    found = places.astype(np.float32)[codes][rows]
    if (new := np.flatnonzero(found < 0)).size:
        # A summary leaves out what few rows hold, so the schema may rightly lack it.
        is_error = new[0] < strict and not column.withheld
        first = rows[new[new < strict] if is_error else new].min()
        place = f"{values.table.where(first)}: {column.name!r}"
        if is_error:
            raise InputError(
                f"{place} is {brief(texts[codes[first]])}, and the schema has only "
                f"{listed(column.categories)}. Map it with task.recode, or make the schema again "
                "with this site's summary."
            )
        notes.append(f"Read {new.size:,} unknown categories as empty, such as {place}.")
        found[new] = np.nan
    return found, notes


@dataclass(frozen=True, eq=False)
class TableClassifier(TensorClassifier):
    """The range of its inputs comes from the encoding, and so is the same at every site."""

    encoding: Encoding = field(kw_only=True)

    @classmethod
    def of(cls, encoding: Encoding, count: int, names: tuple[str, ...]) -> "TableClassifier":
        mean, deviation = np.zeros(encoding.width), np.ones(encoding.width)
        numbers = encoding.numbers.tolist()
        mean[numbers], deviation[numbers] = 0.5, 0.5 / CLIP
        ranges = tuple(mean.tolist()), tuple(deviation.tolist())
        return cls((encoding.width,), count, *ranges, names, _forward, encoding=encoding)

    @property
    def is_number(self) -> Tensor:
        return torch.isin(torch.arange(self.encoding.width), self.encoding.numbers)

    def prepare(self, inputs: Tensor) -> Tensor:
        return self.encoding.inputs(inputs) if inputs.ndim == 3 else inputs.clone()

    def column_stamp(
        self, count: int, given: Mapping[str, float | str] | None, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        return self.encoding.cells(given) if given else super().column_stamp(count, given, rng)


def _forward(model: torch.nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs)
