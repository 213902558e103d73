"""Finds a table's identifiers, and the column that tells whose each row is."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

from peerward.data.labels import NO_VALUE
from peerward.data.options import DataOptions, Reading
from peerward.data.tables.numbers import matches
from peerward.data.tables.profiles import FEW_VALUES, MOSTLY, Profile, words_of
from peerward.data.tables.table import Cells, Table, flags

_PEOPLE = (
    "patient(en)?|subject|participant|person|individual|respondent|customer|client|member|user|"
    "student|employee|donor"
)
_ID_OF_A_PERSON = re.compile(
    rf"(.* )?(({_PEOPLE}|pat|pt|u?subj|case|nhs|medical record|account|policy) ?"
    r"(id|no|nr|nbr|num|number|nummer|key|ref|name|identifier|uid|uuid)|mrn|ssn|pid)"
)
_PERSON = re.compile(rf"{_PEOPLE}|(full )?name")
_ID = re.compile(r"(.* )?(id|uid|uuid|guid)|index( level \d)?|unnamed \d+")
_OPAQUE = r"(?i)^([0-9a-f-]{8,}|\S+@\S+)$"
_SERIAL = re.compile(r"(\D+)(\d{1,18})")
_NUMBERED = re.compile(r"(.* )?(no|nr|nbr|num|number|nummer)")
# Whole numbers of one width are identifiers from this size on: under any header, and under one
# that calls them a number.
_LONG, _LONG_IF_NUMBERED = 1_000_000, 10_000
# With fewer people than this, a fifth cannot be held out.
_FEWEST_PEOPLE = 5
# Rows of one person may differ in label this share of how often two people's do. That is looked
# for in a few rows of each, and only where chance would give enough pairs that differ.
_SELDOM, _ROWS_OF_EACH, _ENOUGH = 0.15, 5, 20


def is_identifier(profile: Profile) -> bool:
    """By its header, or by the form or the order of its values."""
    if profile.share == 1 and not profile.is_whole:
        return False
    is_many = profile.distinct > min(FEW_VALUES, profile.filled / 2)
    if _names_people(profile) or (is_many and _ID.fullmatch(words_of(profile.name))):
        return True
    if profile.distinct <= FEW_VALUES:
        return False
    if profile.is_whole:
        least = _LONG_IF_NUMBERED if _NUMBERED.fullmatch(words_of(profile.name)) else _LONG
        return _is_running(profile.known) or _is_of_one_width(profile.known, least)
    return _has_few_rows_each(profile) and _looks_like_keys(profile)


def _names_people(profile: Profile) -> bool:
    """A bare word may be something else, as a `subject` is at school."""
    words = words_of(profile.name)
    if profile.distinct < _FEWEST_PEOPLE or not _PERSON.fullmatch(words):
        return profile.distinct >= _FEWEST_PEOPLE and bool(_ID_OF_A_PERSON.fullmatch(words))
    return profile.distinct > FEW_VALUES or bool(matches(profile.texts, r"\d").all())


def _is_running(values: np.ndarray) -> bool:
    """A measured number that often has the next value in the sample has ties too. A running number
    has none, or goes one way down the file, by steps of 1 from its start if it repeats."""
    gaps, steps = np.diff(np.sort(values)), np.diff(values)
    is_sorted = (steps >= 0).all() or (steps <= 0).all()
    if gaps.all():
        return bool(is_sorted or (gaps == 1).sum() >= _ENOUGH)
    return bool(is_sorted and np.median(gaps[gaps > 0]) == 1 and values.min() % 1000 <= 1)


def _is_of_one_width(values: np.ndarray, least: int) -> bool:
    """As record and card numbers are. Amounts that large differ in width, or are rounded."""
    widths = {len(f"{value:.0f}") for value in (values.min(), values.max())}
    return len(widths) == 1 and values.min() >= least and (values % 10 == 0).mean() < 0.5


def _has_few_rows_each(profile: Profile) -> bool:
    return profile.filled <= FEW_VALUES * profile.distinct


def _looks_like_keys(profile: Profile) -> bool:
    """Hashes, mail addresses, or one prefix before a long or a running number."""
    if matches(profile.texts, _OPAQUE).mean() >= MOSTLY:
        return True
    found = list(map(_SERIAL.fullmatch, profile.texts[:1000].to_pylist()))
    serials = [match for match in found if match]
    if len(serials) < MOSTLY * len(found) or len({each[1].casefold() for each in serials}) > 1:
        return False
    numbers = [int(each[2]) for each in serials]
    return max(len(each[2]) for each in serials) > 2 or np.ptp(numbers) < 2 * len(numbers)


def stated_people(
    table: Table, options: DataOptions, reading: Reading, settled: Collection[Cells | None]
) -> Cells | None:
    """The column that `task.group` names, or else one whose header says that it numbers people.
    Those that are `settled` have another use."""
    if isinstance(options.group, str) or type(options.group) is int:
        return table.column(options.group)
    for cells in () if options.group is False else table.columns:
        is_named = cells.is_plain and _ID_OF_A_PERSON.fullmatch(words_of(cells.name))
        if not is_named or cells in settled:
            continue
        count = len(cells.coded().texts)
        if reading.private or _FEWEST_PEOPLE <= count < len(table.rows):
            return cells
    return None


def inferred_people(profiles: Sequence[Profile], label: Profile, classes: int) -> Profile | None:
    """Of the columns whose values repeat, the one that most plainly tells people apart. One with
    hardly more values than there are `classes` may be another name for the label."""
    least = max(_FEWEST_PEOPLE, 2 * classes)
    repeating = [each for each in profiles if least <= each.distinct < each.filled]
    identifiers = list(filter(is_identifier, repeating))
    named = list(filter(_names_people, identifiers))
    if named:
        return named[0]
    sharing = [each for each in repeating if _shares_labels(each, label, bool(classes))]
    # A visit's number lies within a patient's, so the coarser of two identifiers is the safe one.
    both = [each for each in sharing if each in identifiers]
    if both or (identifiers and not sharing):
        return min(both or identifiers, key=lambda each: each.distinct)
    # What is measured once for each person serves too, but two people may have one value.
    return max(
        sharing, key=lambda each: (each.distinct, not each.share or each.is_whole), default=None
    )


def _shares_labels(profile: Profile, label: Profile, are_classes: bool) -> bool:
    """Whether rows with one value have one label, though rows with the next value do not. Next
    values of a real measurement say much the same."""
    if profile.distinct > FEW_VALUES:
        may_be = profile.share == 1 or _has_few_rows_each(profile) or _looks_like_keys(profile)
    else:
        may_be = profile.share < 1 and _looks_like_keys(profile)
    # One value in a large share of the rows, such as 0 for no gain, is no person's.
    commonest = np.unique(profile.keys, return_counts=True, equal_nan=False)[1].max()
    if not may_be or commonest > profile.filled / _FEWEST_PEOPLE:
        return False
    # Texts have no order, and a file that is sorted by its label must not give them one.
    keys = profile.keys if profile.share == 1 else np.sin(1e3 * profile.keys)
    keys, gaps = neighbours(keys, label, are_classes)
    is_same = keys[1:] == keys[:-1]
    is_next = keys[1:] > keys[:-1]
    is_first = np.searchsorted(keys, keys[1:]) + _ROWS_OF_EACH > np.arange(1, len(keys))
    # Only the values that repeat say how the labels of two people differ.
    is_next &= np.append(is_same[1:], False)
    if not is_next.any() or not is_same.any():
        return False
    by_chance = gaps[is_next].mean() * (is_same & is_first).sum()
    is_sure = by_chance >= _ENOUGH and gaps[is_next].sum() >= _FEWEST_PEOPLE
    return bool(is_sure and gaps[is_same & is_first].sum() <= _SELDOM * by_chance)


def neighbours(
    keys: np.ndarray, label: Profile, are_classes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The keys in order, with ties at random, and how far each row's label is from the next's: 0 or
    1 for classes, and for quantities in ranks, of which two at random are about 1 apart."""
    order = np.random.default_rng(0).permutation(len(keys))
    order = order[keys[order].argsort(kind="stable")]
    labels = np.nan_to_num(label.keys[order], nan=-1)
    if are_classes:
        return keys[order], (labels[1:] != labels[:-1]).astype(float)
    ranks = np.searchsorted(np.sort(labels), labels)
    return keys[order], 3 * np.abs(np.diff(ranks)) / len(ranks)


def person_of(cells: Cells) -> np.ndarray:
    """A number for each row's person, in a fixed random order. A row with none gets its own."""
    texts, codes = cells.coded()
    names = compute.utf8_lower(texts)
    is_empty = flags(compute.is_in(names, pa.array(NO_VALUE)))
    numbers = names.dictionary_encode().indices.to_numpy()
    nameless = np.flatnonzero(is_empty[codes])
    order = np.random.RandomState(0).permutation(len(texts) + len(nameless)).astype(np.int32)
    people = order[numbers][codes]
    people[nameless] = order[len(texts) :]
    return people
