"""Finds a data set's training and test rows, and takes fair samples of them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from peerward.core.errors import InputError, listed
from peerward.tasks.base import DataOptions, TaskOptions
from peerward.tasks.labels import Classes, tidy
from peerward.tasks.tables import SUFFIXES, Row, read_table

T = TypeVar("T")
_HELD_OUT = 0.2


def data_path(options: DataOptions) -> Path:
    if options.data is None:
        raise InputError(f"The task '{options.name}' needs task.data, the path of its data.")
    if not options.data.exists():
        raise InputError(f"task.data {options.data} does not exist. Check the path.")
    return options.data


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less those that operating systems and editors leave."""
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "~$")))


def split_of(path: Path) -> str | None:
    words = set(re.split(r"[^a-z]+", path.stem.lower()))
    if words & {"train", "training"}:
        return "train"
    return "test" if words & {"test", "testing"} else None


def table_files(path: Path) -> list[Path]:
    return [p for p in visible(path) if p.suffix.lower() in SUFFIXES] if path.is_dir() else [path]


def table_splits(
    path: Path, columns: list[str], group_column: str | None, optional: bool = False
) -> tuple[list[Row], list[Row]]:
    """Rows of the files named train* and test*, or of the one file there is."""
    files = table_files(path)
    train = files if len(files) == 1 else [file for file in files if split_of(file) == "train"]
    if not train:
        raise InputError(
            f"{path} has no training table (found: {listed(f.name for f in files) or 'none'}). "
            "Name the files train and test, such as train.csv."
        )
    test = [file for file in files if file not in train and split_of(file) == "test"]
    wanted = columns + ([group_column] if group_column else [])
    return (
        [row for file in train for row in read_table(file, wanted, optional)],
        [row for file in test for row in read_table(file, columns, optional)],
    )


def sample(train: Sequence[T], test: Sequence[T], options: TaskOptions) -> tuple[list[T], list[T]]:
    """Both splits in a fixed random order, cut to size. With no test rows, a fifth is held out."""

    def shuffled(rows: Sequence[T]) -> list[T]:
        return [rows[i] for i in np.random.RandomState(0).permutation(len(rows))]

    train, test = shuffled(train), shuffled(test)
    if not test:
        held = round(len(train) * _HELD_OUT)
        train, test = train[held:], train[:held]
    if not train or not test:
        raise InputError(f"The data of '{options.name}' has too few rows to train and test on.")
    for key, rows in (("train_size", train), ("test_size", test)):
        check_size(options, key, len(rows))
    return train[: options.train_size], test[: options.test_size]


def check_size(options: TaskOptions, key: str, size: int) -> None:
    if (getattr(options, key) or 0) > size:
        raise InputError(f"task.{key} is {getattr(options, key):,} but there are {size:,} samples.")


def classes_of(
    setting: int | Sequence[str | int] | None,
    train: Sequence[Row],
    test: Sequence[Row],
    renumber: bool,
    outputs: int | None = None,
) -> Classes:
    found, tested = ([row.cells[1] for row in rows] for rows in (train, test))
    return Classes(setting, found, tested, renumber=renumber, outputs=outputs)


def labels_of(rows: Sequence[Row], classes: Classes) -> Tensor:
    return classes.encode([row.cells[1] for row in rows], lambda i: rows[i].where)


def groups_of(rows: Sequence[Row]) -> Tensor | None:
    if len(rows[0].cells) < 3:
        return None
    return torch.from_numpy(np.unique([tidy(row.cells[2]) for row in rows], return_inverse=True)[1])
