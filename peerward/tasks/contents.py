"""What the built-in tasks make of their rows, beside inputs and targets."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerward.core.errors import listed
from peerward.core.state import checksum
from peerward.data.holdout import hold_out
from peerward.data.labels import names_for, tidy
from peerward.data.options import DataOptions, Reading
from peerward.data.pictures.decoding import thumbnail
from peerward.data.splits import Splits
from peerward.data.tables.people import stated_people
from peerward.data.tables.table import Cells
from peerward.data.targets import labels_in
from peerward.tasks.base import Contents

SAMPLES_SHOWN, LONGEST_TEXT = 6, 600
_LARGEST_SIDE, _AT_ONCE = 128, 4096


def strata_of(splits: Splits) -> np.ndarray:
    """A number for each row's class, before the classes are known."""
    names = names_for(labels_in(splits).coded().texts.to_pylist())
    places = {name: at for at, name in enumerate(sorted(set(names.values())))}
    return labels_in(splits).mapped(lambda text: places[names[text]]).astype(np.int64)


def groups_of(column: Cells | None, rows: np.ndarray) -> Tensor | None:
    """A number for each row's value in the column that deals rows to nodes."""
    if column is None:
        return None
    return torch.from_numpy(np.unique(column.mapped(tidy)[rows], return_inverse=True)[1])


def rows_to_use(
    splits: Splits,
    options: DataOptions,
    reading: Reading,
    strata: np.ndarray | None,
    content: Callable[[int], bytes] | None = None,
) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
    """The training rows, the test rows and the training rows' groups, for a task whose inputs are
    texts or pictures."""
    table = splits.table
    partition = table.find(reading.partition) if reading.partition else None
    if reading.partition and partition is None:
        table.column(reading.partition)
    people = stated_people(table, options, reading, {splits.labels, partition})
    train, test = hold_out(splits, options, reading, strata, people, content)
    return train, test, groups_of(partition, train)


def of_tensors(
    inputs: Tensor,
    targets: Tensor,
    description: Mapping[str, Any],
    in_words: Callable[[Tensor], str] | None = None,
) -> Contents:
    """Inputs are pictures, unless `in_words` shows one as text."""

    def label(target: Tensor) -> str:
        if "target" in description or description.get("kind") == "regression":
            return f"{float(target):.6g}"
        chosen = target.nonzero().flatten() if target.ndim else [target]
        return listed(description["classes"][int(at)] for at in chosen)

    def shown(each: Tensor) -> dict[str, str]:
        if in_words:
            return {"text": in_words(each)[:LONGEST_TEXT]}
        return {"png": thumbnail(each, _LARGEST_SIDE)}

    pairs = list(zip(inputs[:SAMPLES_SHOWN], targets[:SAMPLES_SHOWN], strict=True))
    return Contents(
        previews=lambda: [shown(each) | {"label": label(target)} for each, target in pairs],
        checksum=lambda: checksum([*inputs.split(_AT_ONCE), targets]),
    )
