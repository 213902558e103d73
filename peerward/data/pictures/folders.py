"""Finds the splits, the classes and the pictures in a folder or a Parquet file."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from peerward.core.errors import InputError, listed
from peerward.data.labels import tidy
from peerward.data.options import Column, DataOptions
from peerward.data.pictures.decoding import is_picture
from peerward.data.splits import (
    Parts,
    Splits,
    data_path,
    is_litter,
    read_splits,
    split_of,
    table_files,
    table_splits,
    visible,
)
from peerward.data.tables.reader import read_table
from peerward.data.tables.table import Cells, Table, text_cells

_LAYOUT = "Put the pictures of each class in a folder of its own, as in train/cat/1.png."


def is_parquet(path: Path) -> bool:
    files = (file for files in table_files(path).values() for file in files)
    return any(file.suffix.lower() == ".parquet" for file in files)


def picture_splits(options: DataOptions, column: Column) -> tuple[Splits, list[Any]]:
    """The rows, and each one's picture: a path, or what the `column` of a Parquet file holds."""
    path = data_path(options)
    if is_parquet(path):
        splits = table_splits(options, lambda file: read_table(file, options, [column]))
        return splits, splits.table.column(column).data.to_pylist()
    if not path.is_dir():
        raise InputError(f"task.data {path} is neither a Parquet file nor a folder of pictures.")
    skipped = defaultdict[str, list[Path]](list)
    # A folder's name is no accident, whatever it is.
    plain = DataOptions(name=options.name, classes=["na", "n.a", "nan", "null", "?"])
    parts = _parts(_unwrapped(path))
    names = list[str]()
    splits = read_splits(
        parts, lambda each: _read(each, each in parts["train"], names, skipped), plain
    )
    for what, paths in skipped.items():
        splits.notes.extend([f"Skipped {len(paths):,} {what}: {listed(paths, 3)}."] * bool(paths))
    return splits, [
        Path(os.fsdecode(name)) for name in splits.table.column("file").data.to_pylist()
    ]


def table_of_files(root: Path, files: Sequence[Path], labels: Sequence[str] = ()) -> Table:
    """A name need not be UTF-8, so the column of files holds bytes."""
    names = pa.chunked_array([pa.array(map(os.fsencode, files), pa.binary())])
    columns = [Cells("file", names), *[text_cells("label", labels)] * bool(labels)]
    return Table(root, columns, np.arange(len(files)), lambda at: str(files[at]))


def pictures_in(folder: Path, others: list[Path]) -> list[Path]:
    """At any depth. The other files are added to `others`."""
    found: list[Path] = []
    for file in sorted(folder.rglob("*")):
        if not file.is_dir() and not any(map(is_litter, file.relative_to(folder).parts)):
            (found if is_picture(file) else others).append(file)
    return found


def _folders(root: Path) -> list[Path]:
    return [entry for entry in visible(root) if entry.is_dir()]


def _has_own_pictures(folder: Path) -> bool:
    return any(entry.is_file() and is_picture(entry) for entry in visible(folder))


def _unwrapped(root: Path) -> Path:
    """Unpacking an archive often puts its folders inside one more."""
    while len(inner := _folders(root)) == 1 and _folders(inner[0]):
        if _has_own_pictures(inner[0]) or inner[0].is_symlink():
            break
        root = inner[0]
    return root


def _parts(root: Path) -> Parts:
    """The folders of each split. With no training split, `root` itself holds the classes."""
    parts = defaultdict[str | None, list[Path]](list)
    for folder in _folders(root):
        parts[split_of(folder)].append(folder)
    train, others = parts["train"], parts[None]
    # A class may be called "train" too. It has no folders inside, and other classes beside it.
    if not any(map(_folders, train)):
        if train and not any(map(_has_own_pictures, others)):
            raise InputError(f"{train[0]} holds pictures but no classes. {_LAYOUT}")
        return {"train": [root]}
    for folders in (parts["train"], parts["test"]):
        if len({re.sub(r"[\W\d_]|part", "", folder.name.lower()) for folder in folders}) > 1:
            raise InputError(
                f"{root} has the folders {listed(folder.name for folder in folders)}. If they are "
                "parts of one split, number them, as in train1 and train2. Otherwise keep one."
            )
    return parts


def _read(split: Path, is_train: bool, names: list[str], skipped: dict[str, list[Path]]) -> Table:
    """`names` are the classes of the splits before it. Another letter case is another class only
    where the two folders are side by side."""
    root, files, labels = _unwrapped(split), list[Path](), list[str]()
    earlier = {tidy(name): name for name in names} | {name: name for name in names}
    for folder in _folders(root):
        pictures = pictures_in(folder, skipped["files that are no pictures"])
        files += pictures
        names.append(earlier.get(folder.name) or earlier.get(tidy(folder.name), folder.name))
        labels += [names[-1]] * len(pictures)
        skipped["folders that hold no picture"] += [] if pictures else [folder]
    loose = [entry for entry in visible(root) if entry.is_file()]
    if not is_train and not files:
        return table_of_files(root, list(filter(is_picture, loose)))
    if not files:
        raise InputError(f"{root} holds no Parquet file and no class of pictures. {_LAYOUT}")
    skipped["files that are in no class's folder"] += loose
    return table_of_files(root, files, labels)
