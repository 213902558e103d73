"""What a column of labels holds: one class a row, several classes, or a quantity."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerward.core.errors import InputError, brief
from peerward.tasks.base import DataOptions, Kind
from peerward.tasks.labels import Classes, tidy
from peerward.tasks.tables import Row

# Grades and ratings have no more values than this.
FEW_VALUES = 20


def kind_of(rows: Sequence[Row], options: DataOptions, counts_are_classes: bool = True) -> Kind:
    """Many whole numbers are classes of texts or pictures, but in a table they are a quantity."""
    labels = [row.cells[1] for row in rows]
    if any(isinstance(label, list) for label in labels) or all(map(_is_list, labels)):
        return "multi-label"
    values = list(dict.fromkeys(map(tidy, labels)))
    is_few = len(values) <= max(2, min(FEW_VALUES, len(rows) // 2))
    if options.classes or is_few or sum(_has_digit(value) for value in values) < len(values) / 2:
        return "classification"
    if all(map(str.isdecimal, values)):
        if counts_are_classes:
            return "classification"
        if max(map(int, values)) <= len(values):
            raise InputError(
                f"The labels in {rows[0].file} count up to {max(map(int, values))}, so they may be "
                "classes or a quantity. Set task.kind to classification or regression."
            )
        return "regression"
    from peerward.tasks.numbers import Cells

    cells = Cells.of(values)
    whole = sum(value.lstrip("-").isdecimal() for value in values)
    is_quantity = cells.is_number.sum() > whole * counts_are_classes and cells.share > 0.5
    return "regression" if is_quantity else "classification"


def require_classes(rows: Sequence[Row], options: DataOptions) -> None:
    if rows and rows[0].place and (kind := kind_of(rows, options)) != "classification":
        raise InputError(
            f"{rows[0].where}: labels such as {brief(rows[0].cells[1])} are for {kind}, and this "
            "task takes one class a row. List the classes in task.classes, or write a "
            f"peerward.Task with kind='{kind}'."
        )


def quantities(rows: Sequence[Row], options: DataOptions, decimal: str | None = None) -> Tensor:
    """A column of targets. `decimal` is the mark that the rest of the table has."""
    from peerward.tasks.numbers import Cells

    fix = "Correct the label, or set task.kind: classification."
    cells = Cells.of([row.cells[1] for row in rows])
    values = cells.numbers(options.decimal or decimal, lambda at: rows[at].where, fix)
    if np.isnan(values).any():
        raise InputError(f"{rows[int(np.isnan(values).argmax())].where} has no label. {fix}")
    return torch.from_numpy(values[:, None])


class LabelSets:
    """A row's labels are a list, a text that names several, or a 0 or 1 for every class."""

    def __init__(self, rows: Sequence[Row], options: DataOptions) -> None:
        lists = [_items(row.cells[1]) for row in rows]
        found = [item for items in lists for item in items]
        lengths = set(map(len, lists))
        self._are_flags = (
            len(lengths) == 1 and min(lengths) > 1 and set(map(tidy, found)) <= {"0", "1"}
        )
        setting = options.classes or (min(lengths) if self._are_flags else None)
        self.classes = Classes(setting, found)

    def encode(self, rows: Sequence[Row]) -> Tensor:
        targets = torch.zeros(len(rows), self.classes.count)
        for target, row in zip(targets, rows, strict=True):
            items = _items(row.cells[1])
            if self._are_flags:
                items = [at for at, flag in enumerate(items) if tidy(flag) == "1"]
            target[self.classes.encode(items, lambda _, row=row: row.where)] = 1  # type: ignore[misc]
        return targets


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _is_list(label: Any) -> bool:
    """pandas writes a list into a CSV cell as Python shows it."""
    return isinstance(label, str) and bool(
        re.fullmatch(r"\[((['\"]|\d+[, \]]).*|\])", label.strip())
    )


def _items(label: Any) -> list[Any]:
    if isinstance(label, list):
        return label
    parts = (part.strip(" '\"") for part in re.split(r"[,;|]", str(label).strip("[] ")))
    return [part for part in parts if part]
