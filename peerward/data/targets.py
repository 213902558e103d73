"""What a column of labels holds: one class a row, several classes, or a quantity."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from peerward.core.errors import InputError
from peerward.data.labels import Classes, tidy
from peerward.data.options import DataOptions, Kind, Reading
from peerward.data.splits import Splits
from peerward.data.tables.numbers import Spellings, numbers
from peerward.data.tables.profiles import FEW_VALUES, sample_of
from peerward.data.tables.table import Cells

# pandas writes a list into a CSV cell as Python shows it.
_LIST = re.compile(r"\[((['\"]|\d+[, \]]).*|\])")


def labels_in(splits: Splits) -> Cells:
    assert splits.labels is not None
    return splits.labels


def kind_of(splits: Splits, options: DataOptions, counts_are_classes: bool = True) -> Kind:
    """Many whole numbers are classes of texts or pictures, but in a table they are a quantity."""
    if not labels_in(splits).is_plain:
        return "multi-label"
    sample = Cells("", labels_in(splits).data.take(sample_of(splits.train)))
    texts = sample.coded().texts.to_pylist()
    if texts and sum(bool(_LIST.fullmatch(text)) for text in texts) > len(texts) / 2:
        return "multi-label"
    values, spellings = set(map(tidy, texts)), Spellings(sample)
    is_few = len(values) <= max(2, min(FEW_VALUES, len(splits.train) // 2))
    if options.classes or is_few or spellings.is_number.mean() <= 0.5:
        return "classification"
    whole = [int(value) for value in values if value.removeprefix("-").isdecimal()]
    if counts_are_classes:
        numeric = set(map(tidy, spellings.texts.filter(spellings.is_number).to_pylist()))
        return "regression" if len(numeric) > len(whole) else "classification"
    if len(whole) == len(values) and min(whole) >= 0 and max(whole) <= len(values):
        raise InputError(
            f"The labels in {splits.table.path} count up to {max(whole)}, so they may be classes "
            "or a quantity. Set task.kind to classification or regression."
        )
    return "regression"


def classes_in(
    splits: Splits, setting: int | Sequence[str | int] | None, reading: Reading, **keys: Any
) -> Classes:
    """`keys` are further arguments of `Classes`."""
    found, tested = (labels_in(splits).counts(rows) for rows in (splits.train, splits.test))
    classes = Classes(setting, found, tested, reading.renumber, **keys)
    stored = (reading.earlier or {}).get("classes", ())
    # An earlier release took some codes for one class that are two today.
    return Classes(stored, found) if 1 < len(stored) < classes.count else classes


def class_of(splits: Splits, classes: Classes) -> np.ndarray:
    """For each row of the table. It raises for an unknown label in either split."""
    labels, rows = labels_in(splits), np.concatenate([splits.train, splits.test])
    found = labels.mapped(classes.find).astype(np.int64)
    if (wrong := rows[found[rows] < 0]).size:
        raise classes.unknown(splits.table.where(wrong[0]), labels.data[wrong[0]].as_py())
    return found


def quantities(splits: Splits, rows: np.ndarray, mark: str | None) -> np.ndarray:
    fix = "Correct the label, or set task.kind: classification."
    values = numbers(splits.table, labels_in(splits), rows, mark, fix)[rows]
    if (empty := rows[np.isnan(values)]).size:
        raise InputError(f"{splits.table.where(empty.min())} has no label. {fix}")
    return values


class LabelSets:
    """A row's labels are a list, a text that names several, or a 0 or 1 for every class."""

    def __init__(self, splits: Splits, options: DataOptions) -> None:
        self._where, self._lists = (
            splits.table.where,
            [*map(_items, labels_in(splits).data.to_pylist())],
        )
        found = Counter(item for row in splits.train for item in self._lists[row])
        lengths = {len(self._lists[row]) for row in splits.train}
        is_binary = set(map(tidy, found)) <= {"0", "1"}
        self._are_flags = len(lengths) == 1 and min(lengths) > 1 and is_binary
        self.classes = Classes(
            options.classes or (min(lengths) if self._are_flags else None), found
        )

    def encode(self, rows: np.ndarray) -> np.ndarray:
        targets = np.zeros((len(rows), self.classes.count), np.float32)
        for target, row in zip(targets, rows, strict=True):
            items = self._lists[row]
            if self._are_flags:
                items = [str(at) for at, flag in enumerate(items) if tidy(flag) == "1"]
            for item in items:
                if self.classes.find(item) < 0:
                    raise self.classes.unknown(self._where(row), item)
                target[self.classes.find(item)] = 1
        return targets


def _items(label: Any) -> list[str]:
    with suppress(ValueError, TypeError, RecursionError):
        label = json.loads(label) if label[:1] == "[" else label
    if isinstance(label, list):
        return [str(item).strip() for item in label]
    parts = (part.strip(" '\"") for part in re.split(r"[,;|]", str(label).strip("[] ")))
    return [part for part in parts if part]
