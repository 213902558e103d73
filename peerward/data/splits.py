"""Finds the files of a data set's splits, and reads them as one table."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from peerward.core.errors import InputError, brief, listed
from peerward.data.labels import NO_VALUE, tidy
from peerward.data.options import DataOptions
from peerward.data.public.cache import cached
from peerward.data.tables.reader import JSON, SUFFIXES
from peerward.data.tables.table import Cells, Table, flags, joined

Parts = Mapping[str | None, list[Path]]
Reader = Callable[[Path], Table]
_SPLITS = {
    "train": r"train|training|\.tra$|\.trn$",
    "test": r"test|testing|\.tes$|\.tst$",
    "validation": r"val|valid|validation|dev|eval",
}
_PROSE = re.compile(r"read.?me|licen[cs]e|index|dataset_(info|dict)|state\.json", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Splits:
    """`train` and `test` are rows of the table. `notes` tell the user how it was read."""

    table: Table
    train: np.ndarray
    test: np.ndarray
    labels: Cells | None
    notes: list[str] = field(default_factory=list)


def data_path(options: DataOptions) -> Path:
    if options.data is None:
        raise InputError(f"The task '{options.name}' needs task.data, the path of its data.")
    if not options.data.exists() and options.data == cached(options.name):
        raise InputError(
            f"The task '{options.name}' has no data yet. Run `peerward data {options.name}`, or "
            "give your own copy in task.data."
        )
    if not options.data.exists():
        raise InputError(f"task.data {options.data} does not exist. Check the path.")
    return options.data


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less those that operating systems and editors leave."""
    return sorted(path for path in folder.iterdir() if not is_litter(path.name))


def is_litter(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "~$")) or name.lower() in ("thumbs.db", "desktop.ini")


def split_of(path: Path) -> str | None:
    words = [*re.split(r"[^a-z]+", path.name.lower()), path.suffix.lower()]
    named = (s for s, pattern in _SPLITS.items() if any(re.fullmatch(pattern, w) for w in words))
    return next(named, None)


def table_files(path: Path) -> Parts:
    """By split, the tables in a folder or, if it has none, in its split folders or only folder."""
    if not path.is_dir():
        return {"train": [path]}
    entries, parts = visible(path), dict[str | None, list[Path]]()
    folders = [entry for entry in entries if entry.is_dir() and not entry.is_symlink()]
    for suffixes in SUFFIXES:
        found = defaultdict[str | None, dict[str, Path]](dict)
        for file in (each for each in entries if each.suffix.lower() in suffixes):
            is_loose = suffixes is SUFFIXES[-1] and not split_of(file)
            if file.is_file() and not (is_loose and (parts or _PROSE.match(file.name))):
                # One table in two formats is read once.
                found[split_of(file)].setdefault(file.stem, file)
        is_sure = bool(parts) or bool(found.keys() - {None})
        parts = {split: list(files.values()) for split, files in found.items()} | parts
    below = defaultdict[str | None, list[Path]](list)
    for folder in () if is_sure else folders if len(folders) == 1 else filter(split_of, folders):
        for split, files in table_files(folder).items():
            for file in files:
                below[split_of(file) or split_of(folder) or split].append(file)
    parts = below or parts
    if sum(map(len, parts.values())) == 1:
        return {"train": next(iter(parts.values()))}
    if "train" not in parts and len(parts.get(None, ())) == 1:
        parts["train"] = parts.pop(None)
    return parts


def table_splits(options: DataOptions, read: Reader, labelled: bool = True) -> Splits:
    path = data_path(options)
    parts = table_files(path)
    if "train" not in parts:
        found = listed(file.name for files in parts.values() for file in files) or "none"
        raise InputError(
            f"{path} has no training table (found: {found}). Give task.data one file, or name the "
            "files train and test, such as train.csv."
        )
    return read_splits(parts, read, options, labelled)


def read_splits(parts: Parts, read: Reader, options: DataOptions, labelled: bool = True) -> Splits:
    """The validation split serves as the test set where no test row has a label."""
    names = {split: listed(path.name for path in paths) for split, paths in parts.items()}
    tables, notes = list(map(read, parts["train"])), [f"Training data: {names['train']}."]
    train = [_labelled(each, options, notes) if labelled else each.rows for each in tables]
    test = list[np.ndarray]()
    for split in filter(parts.get, ("test", "validation")):
        if test:
            notes.append(f"Not used, as there is a test set: {names[split]}.")
            continue
        found = list(map(read, parts[split]))
        kept = [_tested(each, tables, options) if labelled else each.rows for each in found]
        count, total = sum(map(len, kept)), sum(len(each.rows) for each in found)
        if count:
            tables, test = tables + found, kept
            notes.append(f"Test data: {names[split]}.")
        if count < total or not total:
            some = f"{total - count:,} of {total:,} samples"
            notes.append(f"Skipped {some} in {names[split]}: they have no label.")
    if parts.get(None):
        notes.append(f"Not used, as the name has neither 'train' nor 'test': {names[None]}.")
    # JSON may leave out a key that has no value.
    table, starts = joined(tables, may_lack=lambda path: path.suffix.lower() in JSON)
    rows = np.concatenate([each + at for each, at in zip(train + test, starts, strict=True)])
    labels = table.find(options.label_column) if labelled else None
    count = sum(map(len, train))
    return Splits(table, rows[:count], rows[count:], labels, notes)


def _among(labels: Cells, texts: frozenset[str] | set[str]) -> np.ndarray:
    """Whether each label is one of the texts."""
    if not labels.is_plain:
        return flags(labels.data.is_null())
    written, codes = labels.coded()
    spellings = pa.array([*texts, *(f"{text}." for text in texts)], pa.string())
    return flags(compute.is_in(compute.ascii_lower(written), spellings))[codes]


def _labelled(table: Table, options: DataOptions, notes: list[str]) -> np.ndarray:
    labels = table.column(options.label_column)
    classes = options.classes if isinstance(options.classes, list) else ()
    lacks = _among(labels, NO_VALUE - set(map(tidy, classes)))[table.rows]
    if not lacks.any():
        return table.rows
    first = table.rows[lacks.argmax()]
    if options.unlabelled == "refuse":
        raise InputError(
            f"{table.where(first)} has no label, only {brief(labels.data[first].as_py() or '')}. "
            "Label the row, set task.unlabelled: skip or, if that is a class, list it in "
            "task.classes."
        )
    notes.append(f"Skipped {lacks.sum():,} rows that have no label, such as {table.where(first)}.")
    return table.rows[~lacks]


def _tested(table: Table, trained: Sequence[Table], options: DataOptions) -> np.ndarray:
    """The test rows that have a label. Benchmarks write −1 for one that they keep secret."""
    if (labels := table.find(options.label_column)) is None:
        return table.rows[:0]
    classes = options.classes if isinstance(options.classes, list) else ()
    secret = NO_VALUE - set(map(tidy, classes))
    minus_one = {"-1", "-1.0"}
    if not any(_among(each.column(options.label_column), minus_one).any() for each in trained):
        secret |= minus_one
    return table.rows[~_among(labels, secret)[table.rows]]
