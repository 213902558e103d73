"""Finds a data set's training and test rows, and takes fair samples of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from peerward.core.errors import InputError, brief, listed
from peerward.tasks.base import Column, DataOptions, TaskOptions
from peerward.tasks.labels import NO_VALUE, Classes, tidy
from peerward.tasks.tables import LOOSE_SUFFIXES, SUFFIXES, Row, read_table

T = TypeVar("T")
# This reads a file or a folder, and is told whether it is for training.
Reader = Callable[[Path, bool], list[Row]]
_HELD_OUT = 0.2
_SPLITS = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"val", "valid", "validation", "dev", "eval"},
}


def data_path(options: DataOptions) -> Path:
    if options.data is None:
        raise InputError(f"The task '{options.name}' needs task.data, the path of its data.")
    if not options.data.exists():
        raise InputError(f"task.data {options.data} does not exist. Check the path.")
    return options.data


@dataclass(frozen=True)
class Splits:
    """A row's first cell is its input, the second its label, and a further one its group."""

    train: list[Row]
    test: list[Row]
    notes: list[str] = field(default_factory=list)
    # This is set where two class folders differ only in their letter case.
    keep_case: bool = False


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less those that operating systems and editors leave."""
    return sorted(path for path in folder.iterdir() if not is_litter(path.name))


def is_litter(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "~$")) or name.lower() in ("thumbs.db", "desktop.ini")


def split_of(path: Path) -> str | None:
    words = set(re.split(r"[^a-z]+", path.stem.lower()))
    return next((split for split, names in _SPLITS.items() if words & names), None)


def table_files(path: Path) -> list[Path]:
    """The tables in a folder or, if it has none, in its split folders or its only folder."""
    if not path.is_dir():
        return [path]
    entries = visible(path)
    sure = [entry for entry in entries if entry.suffix.lower() in SUFFIXES]
    loose = [entry for entry in entries if entry.suffix.lower() in LOOSE_SUFFIXES]
    folders = [entry for entry in entries if entry.is_dir()]
    below = folders if len(folders) == 1 else filter(split_of, folders)
    return (
        sure
        or [file for file in loose if split_of(file)]
        or [file for folder in below if not folder.is_symlink() for file in table_files(folder)]
        or loose
    )


def table_splits(
    options: DataOptions, columns: list[Column], group_column: str | None, labelled: bool = True
) -> Splits:
    """Without `labelled`, no column is a label and the table may lack any of them."""

    def read(file: Path, is_train: bool) -> list[Row]:
        wanted = columns + ([group_column] if group_column and is_train else [])
        optional = wanted if not labelled else () if is_train else [options.label_column]
        return read_table(file, wanted, options, optional)

    return file_splits(options, read, labelled)


def file_splits(options: DataOptions, read: Reader, labelled: bool = True) -> Splits:
    """Rows of the files named for their splits, or of the one file there is."""
    path, parts = data_path(options), defaultdict[str | None, list[Path]](list)
    files = table_files(path)
    for file in files:
        named = split_of(file) or (None if file.parent == path else split_of(file.parent))
        parts["train" if len(files) == 1 else named].append(file)
    if not parts["train"]:
        raise InputError(
            f"{path} has no training table (found: {listed(f.name for f in files) or 'none'}). "
            "Name the files train and test, such as train.csv."
        )
    return read_splits(parts, read, options, labelled)


def read_splits(
    parts: Mapping[str | None, list[Path]], read: Reader, options: DataOptions, labelled: bool
) -> Splits:
    """The validation split serves as the test set where no test row has a label."""

    def names(split: str | None) -> str:
        return listed(path.name for path in parts[split])

    train = [row for path in parts["train"] for row in read(path, True)]
    notes, test = [f"Training data: {names('train')}."], list[Row]()
    if labelled:
        train = _labelled(train, options, notes)
    for split in filter(parts.get, ("test", "validation")):
        if test:
            notes.append(f"Not used, as there is a test set: {names(split)}.")
            continue
        rows = [row for path in parts[split] for row in read(path, False)]
        # Benchmarks write −1 for a label that they keep secret.
        secret = ({"-1", "-1.0"} | NO_VALUE) - {tidy(row.cells[1]) for row in train}
        test = [row for row in rows if not labelled or tidy(row.cells[1]) not in secret]
        if test:
            notes.append(f"Test data: {names(split)}.")
        if len(test) < len(rows) or not rows:
            count = f"{len(rows) - len(test):,} of {len(rows):,} samples"
            notes.append(f"Skipped {count} in {names(split)}: they have no label.")
    if parts.get(None):
        notes.append(f"Not used, as the name has neither 'train' nor 'test': {names(None)}.")
    if not test:
        notes.append("Test data: a fifth of the training data, held out.")
    return Splits(train, test, notes)


def _labelled(rows: list[Row], options: DataOptions, notes: list[str]) -> list[Row]:
    absent = NO_VALUE - set(map(tidy, options.classes if isinstance(options.classes, list) else ()))
    # A folder's name is no accident, whatever it is.
    lacks = [bool(row.place) and tidy(row.cells[1]) in absent for row in rows]
    if any(lacks):
        first = rows[lacks.index(True)]
        if options.unlabelled == "refuse":
            raise InputError(
                f"{first.where} has no label, only {brief(first.cells[1] or '')}. Label the row, "
                "set task.unlabelled: skip or, if that is a class, list it in task.classes."
            )
        notes.append(f"Skipped {sum(lacks):,} rows that have no label, such as {first.where}.")
    return [row for row, lacking in zip(rows, lacks, strict=True) if not lacking]


def sample(
    train: Sequence[T],
    test: Sequence[T],
    options: TaskOptions,
    content: Callable[[T], bytes] | None = None,
) -> tuple[list[T], list[T]]:
    """Both splits in a fixed random order, cut to size. With no test rows, a fifth is held out.

    With `content`, each row is placed by a hash of its own, so that no row moves another.
    """

    def shuffled(rows: Sequence[T]) -> list[T]:
        return [rows[i] for i in np.random.RandomState(0).permutation(len(rows))]

    if content:
        draws = _draws(map(content, train))
        order, held = draws.argsort(), int((draws < _HELD_OUT).sum())
        train, test = [train[at] for at in order], shuffled(test)
    else:
        train, test, held = shuffled(train), shuffled(test), round(len(train) * _HELD_OUT)
    if not test:
        train, test = train[held:], train[:held]
    if not train or not test:
        raise InputError(f"The data of '{options.name}' has too few rows to train and test on.")
    for key, rows in (("train_size", train), ("test_size", test)):
        check_size(options, key, len(rows))
    return train[: options.train_size], test[: options.test_size]


def _draws(contents: Iterable[bytes]) -> np.ndarray:
    """A number from 0 to 1 for each row. Equal rows are numbered, or they would all go one way."""
    seen, draws = Counter[int](), []
    for content in contents:
        seen[digest := xxhash.xxh3_64_intdigest(content)] += 1
        draws.append(xxhash.xxh3_64_intdigest(content, seed=seen[digest]) / 2**64)
    return np.array(draws)


def content_of(row: Row) -> bytes:
    """Its text or picture, and its label."""
    given = row.cells[0]
    if isinstance(given, dict):
        given = given.get("bytes")
    elif isinstance(given, Path):
        with suppress(OSError):  # The picture's reader names what is wrong with the file.
            given = given.read_bytes()
    data = (
        bytes(given)
        if isinstance(given, bytes | np.ndarray)
        else str(given).encode(errors="replace")
    )
    return data + tidy(row.cells[1]).encode(errors="replace")


def check_size(options: TaskOptions, key: str, size: int) -> None:
    if (getattr(options, key) or 0) > size:
        raise InputError(f"task.{key} is {getattr(options, key):,} but there are {size:,} samples.")


def classes_of(
    setting: int | Sequence[str | int] | None,
    splits: Splits,
    renumber: bool,
    outputs: int | None = None,
) -> Classes:
    found, tested = ([row.cells[1] for row in rows] for rows in (splits.train, splits.test))
    return Classes(setting, found, tested, renumber, outputs, splits.keep_case)


def labels_of(rows: Sequence[Row], classes: Classes) -> Tensor:
    return classes.encode([row.cells[1] for row in rows], lambda i: rows[i].where)


def groups_of(rows: Sequence[Row]) -> Tensor | None:
    if len(rows[0].cells) < 3:
        return None
    return torch.from_numpy(
        np.unique([tidy(row.cells[-1]) for row in rows], return_inverse=True)[1]
    )
