"""Holds out a test set that shares no person with training, and has its share of each class."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from peerward.core.errors import InputError
from peerward.data.options import DataOptions, Reading, TaskOptions
from peerward.data.splits import Splits
from peerward.data.tables.people import person_of
from peerward.data.tables.table import Cells

_HELD_OUT = 0.2


def hold_out(
    splits: Splits,
    options: DataOptions,
    reading: Reading,
    classes: np.ndarray | None = None,
    people: Cells | None = None,
    content: Callable[[int], bytes] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The training and the test rows, in a fixed random order and cut to size. Without test rows,
    a fifth is held out. `classes` numbers each row's class, and `people` tells whose it is.

    In private, each row is placed by a hash of its own person or `content`, and moves no other.
    """
    order = _shuffled(len(splits.train))
    train, test = splits.train[order], splits.test[_shuffled(len(splits.test))]
    how = "a fifth of the training data, held out"
    if reading.earlier is not None:
        classes = people = None
    if reading.private and content:
        draws = _draws(map(content, splits.train))
        train, held = splits.train[draws.argsort()], np.sort(draws) < _HELD_OUT
        if people:
            own = people.mapped(lambda text: _draw(text.lower().encode()) if text else np.nan)[
                train
            ]
            held = np.where(np.isnan(own), held, own < _HELD_OUT)
    elif classes is None and people is None:
        held = np.arange(len(train)) < round(len(train) * _HELD_OUT)
    else:
        # In the order of the file, a large table is quicker to read.
        classes = np.zeros(len(train), int) if classes is None else classes[splits.train]
        owners = person_of(people)[splits.train] if people else _places_in(order)
        held = _by_class(classes, owners)[order]
    if len(test):
        splits.notes.extend(_shared(people, train, test) if people else ())
    else:
        train, test = train.compress(~held), train.compress(held)
        together = f". Rows with one {people.name!r} stay together (task.group)" if people else ""
        splits.notes.append(f"Test data: {how}{together}.")
    if not len(train) or not len(test):
        fix = f" Each value of {people.name!r} counts once; see task.group." if people else ""
        raise InputError(
            f"The data of '{options.name}' has too few rows to train and test on.{fix}"
        )
    check_size(options, "train_size", len(train))
    check_size(options, "test_size", len(test))
    return train[: options.train_size], test[: options.test_size]


def check_size(options: TaskOptions, key: str, size: int) -> None:
    if (getattr(options, key) or 0) > size:
        raise InputError(f"task.{key} is {getattr(options, key):,} but there are {size:,} samples.")


def _shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)


def _places_in(order: np.ndarray) -> np.ndarray:
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def _by_class(classes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Whether each row is held out: those of a fifth of each class's owners, and of one at least
    where a class has two. An owner counts for the rarest class that it has."""
    if not len(classes):
        return np.zeros(0, bool)
    rarity = np.bincount(classes).argsort(kind="stable").argsort()
    count = len(rarity)
    # NumPy sorts small integers in linear time.
    strata = np.full(owners.max() + 1, count, np.min_scalar_type(count))
    np.minimum.at(strata, owners, rarity.astype(strata.dtype)[classes])
    sizes = np.bincount(strata, minlength=count + 1)[:count]
    quotas = np.diff(np.round(np.cumsum([0, *sizes]) * _HELD_OUT))
    quotas = np.where(sizes > 1, quotas.clip(1, sizes - 1), 0)
    order = strata.argsort(kind="stable")[: sizes.sum()]
    is_held = np.zeros(len(strata), bool)
    is_held[order] = np.arange(len(order)) < np.repeat(np.cumsum(sizes) - sizes + quotas, sizes)
    return is_held[owners]


def _shared(people: Cells, train: np.ndarray, test: np.ndarray) -> list[str]:
    """The user's own split stands, so it is only pointed out."""
    owners = person_of(people)
    if not (count := np.isin(owners[test], owners[train]).sum()):
        return []
    return [
        f"warning: {count:,} of {len(test):,} test rows have a {people.name!r} that is in the "
        "training data too, so the scores may be too high. Give task.data one file to have them "
        "kept apart."
    ]


def _draw(content: bytes, seed: int = 0) -> float:
    return xxhash.xxh3_64_intdigest(content, seed=seed) / 2**64


def _draws(contents: Iterable[bytes]) -> np.ndarray:
    """A number from 0 to 1 for each row. Equal rows are numbered, or they would all go one way."""
    seen, draws = Counter[float](), []
    for content in contents:
        seen[digest := _draw(content)] += 1
        draws.append(_draw(content, seen[digest]))
    return np.array(draws)
