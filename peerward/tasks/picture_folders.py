"""Finds the splits, the classes and the pictures in a folder."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from peerward.core.errors import InputError, listed
from peerward.tasks.base import Column, DataOptions
from peerward.tasks.labels import tidy
from peerward.tasks.pictures import is_picture
from peerward.tasks.splits import (
    Splits,
    data_path,
    is_litter,
    read_splits,
    split_of,
    table_files,
    table_splits,
    visible,
)
from peerward.tasks.tables import Row

_LAYOUT = "Put the pictures of each class in a folder of its own, as in train/cat/1.png."


def picture_splits(options: DataOptions, columns: list[Column], group_column: str | None) -> Splits:
    path = data_path(options)
    if any(file.suffix.lower() == ".parquet" for file in table_files(path)):
        return table_splits(options, columns, group_column)
    if not path.is_dir():
        raise InputError(f"task.data {path} is neither a Parquet file nor a folder of pictures.")
    if group_column:
        raise InputError(f"The folder {path} has no column '{group_column}' to partition by.")
    reader = _Reader()
    splits = read_splits(_parts(_unwrapped(path)), reader.read, options, labelled=True)
    return replace(splits, notes=splits.notes + reader.notes(), keep_case=reader.keep_case)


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


def _parts(root: Path) -> dict[str | None, list[Path]]:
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


class _Reader:
    def __init__(self) -> None:
        self.keep_case = False
        self._skipped = defaultdict[str, list[Path]](list)

    def read(self, split: Path, is_train: bool) -> list[Row]:
        root, rows = _unwrapped(split), list[Row]()
        for folder in _folders(root):
            pictures = self._pictures(folder)
            rows += [Row((file, folder.name), file) for file in pictures]
            if not pictures:
                self._skipped["folders that hold no picture"].append(folder)
        names = {row.cells[1] for row in rows}
        self.keep_case |= len(set(map(tidy, names))) < len({tidy(n, True) for n in names})
        loose = [entry for entry in visible(root) if entry.is_file()]
        if not is_train and not rows:
            return [Row((file, None), file) for file in loose if is_picture(file)]
        if not rows:
            raise InputError(f"{root} holds no Parquet file and no class of pictures. {_LAYOUT}")
        self._skipped["files that are in no class's folder"] += loose
        return rows

    def _pictures(self, folder: Path) -> list[Path]:
        found: list[Path] = []
        for file in sorted(folder.rglob("*")):
            if file.is_dir() or any(map(is_litter, file.relative_to(folder).parts)):
                continue
            (found if is_picture(file) else self._skipped["files that are no pictures"]).append(
                file
            )
        return found

    def notes(self) -> list[str]:
        return [
            f"Skipped {len(paths):,} {what}: {listed(paths, 3)}."
            for what, paths in self._skipped.items()
            if paths
        ]
