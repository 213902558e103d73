"""What a summary of a table leaves out before it is sent to other sites.

A value that few rows hold can point to a person, and a column of names or codes does so outright.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from peerward.core.errors import listed
from peerward.tasks.table.schema import Described
from peerward.tasks.targets import FEW_VALUES

# A value leaves a site only if this many rows hold it, as is usual for published tables.
MIN_ROWS = 5
_PEOPLE = (
    "patient|subject|participant|person|individual|doctor|physician|surgeon|nurse|clinician|"
    "provider|customer|client|employee|student|user|owner|author|member|donor|contact"
)
_HEADER_OF_PEOPLE = re.compile(
    rf"(.* )?(({_PEOPLE})s?( ?(name|id|no|nr|number|code|key|ref|initials))?"
    r"|(first|last|full|given|family|middle|sur|fore|user|nick|vor|nach) ?name"
    r"|e ?mail|phone|telephone|address|mrn|ssn|initials)|name|nom|nombre|id"
)
# Two or more words with capitals, an address for mail, or a code that ends in a number.
_VALUE_OF_A_PERSON = re.compile(
    r"([^\W\d_][\w.'-]*,? )+[^\W\d_][\w.'-]*|\S+@\S+|[^\W\d_]+[ _#-]?\d{2,}"
)
# Real categories look like that too, such as North East, but a column seldom has more of them.
_FEW_NAMES = 6
_ANSWERS = {"yes", "no", "y", "n", "true", "false"}


def may_name_people(header: str, values: Collection[str]) -> bool:
    """From a column's name, and its different texts as they are written."""
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header))).casefold()
    if (
        _HEADER_OF_PEOPLE.fullmatch(words)
        and not {value.casefold() for value in values} <= _ANSWERS
    ):
        return True
    likely = sum(_looks_like_a_person(value) for value in values)
    return len(values) > FEW_VALUES or likely > max(_FEW_NAMES, len(values) / 2)


def _looks_like_a_person(value: str) -> bool:
    has_capitals = all(word[:1].isupper() for word in value.split())
    return bool(_VALUE_OF_A_PERSON.fullmatch(value)) and (has_capitals or " " not in value)


def without_rare(column: Described, values: Sequence[str], least: int) -> Described:
    """A column of categories, less those that fewer than `least` of its `values` hold."""
    counts = Counter(values)
    common = [category for category in column.categories if counts[category] >= least]
    withheld = len(column.categories) - len(common)
    return column.model_copy(update={"categories": common, "withheld": withheld})


def without_lone_values(column: Described, values: np.ndarray, least: int) -> Described:
    """A column of numbers. Where few rows differ from the rest, its mean would give those away."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    others = column.filled - int(counts.max())
    if others >= least or (not others and column.filled >= least):
        return column
    if counts.max() < least:
        return Described(name=column.name, kind="empty", empty=len(values), withheld=column.filled)
    usual = float(distinct[counts.argmax()].clip(-1e100, 1e100))
    return column.model_copy(update={"mean": usual, "deviation": 0.0, "withheld": others})


def notes_on(label: Described, columns: Sequence[Described], least: int) -> list[str]:
    """What the summary says in words, so that its sender can check it, and what it withholds."""
    notes = [
        f"It lists, of {column.name!r}: {listed(map(repr, column.categories), 200)}."
        for column in (label, *columns)
        if column.categories
    ]
    if names := [column.name for column in columns if column.withheld]:
        notes.append(
            f"Withheld, as under {least} rows hold them (--min-rows): values of "
            f"{listed(names, 200)}."
        )
    if label.withheld:
        notes.append(
            f"Withheld, as under {least} rows hold them: {label.withheld} of the labels. Unless "
            "another site's summary has those, list the classes in task.classes at every site."
        )
    return notes
