"""What a summary of a table leaves out before it is sent to other sites.

A value that few rows hold can point to a person, and a column of names or codes does so outright.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from peerward.core.errors import listed
from peerward.data.labels import names_for
from peerward.data.options import ColumnOptions, Reading
from peerward.data.tables.columns import Columns, column_splits
from peerward.data.tables.profiles import FEW_VALUES, words_of
from peerward.data.tables.schema import Described, TableSchema, fates
from peerward.data.targets import labels_in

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


def summarise(options: ColumnOptions, least: int = MIN_ROWS) -> tuple[TableSchema, list[str]]:
    """What a site may send of its training rows, and notes on how they were read. A value is in it
    only if `least` rows hold it."""
    splits = column_splits(options, Reading())
    columns, rows = Columns(splits, options, Reading()), splits.train
    values = columns.values
    whole = columns.summary(rows, lambda cells: values.numbers(cells, rows))

    def to_send(column: Described) -> Described:
        cells = splits.table.column(column.name) if column.kind != "left out" else None
        if cells is None or column.kind == "empty":
            return column
        if column.kind == "number":
            return _without_lone_values(column, values.numbers(cells, rows)[rows], least)
        names = values.categories(cells, cells.counts(rows))
        written = {name: text for text, name in names.items()}.values()
        if cells not in values.declared and _may_name_people(column.name, written):
            reason = "it may name people (if it does not, list it in task.categories)"
            return Described(name=column.name, kind="left out", reason=reason)
        return _without_rare(column, cells.counts(rows), names, least)

    label = whole.label
    if label.kind == "number":
        label = _without_lone_values(label, columns.quantities(rows), least)
    elif not options.classes:
        counts = labels_in(splits).counts(rows)
        label = _without_rare(label, counts, names_for(counts), least)
    schema = TableSchema(label=label, columns=list(map(to_send, whole.columns)))
    notes = [*splits.notes, *fates(schema), *columns.notes, *columns.warnings(schema)]
    return schema, notes + _notes_on(label, schema.columns, least)


def _may_name_people(header: str, values: Collection[str]) -> bool:
    """From a column's name, and its different texts as they are written."""
    are_answers = {value.casefold() for value in values} <= _ANSWERS
    if _HEADER_OF_PEOPLE.fullmatch(words_of(header)) and not are_answers:
        return True
    likely = sum(_looks_like_a_person(value) for value in values)
    return len(values) > FEW_VALUES or likely > max(_FEW_NAMES, len(values) / 2)


def _looks_like_a_person(value: str) -> bool:
    has_capitals = all(word[:1].isupper() for word in value.split())
    return bool(_VALUE_OF_A_PERSON.fullmatch(value)) and (has_capitals or " " not in value)


def _without_rare(
    column: Described, rows: Mapping[str, int], names: Mapping[str, str], least: int
) -> Described:
    """A column of categories, less those that fewer than `least` rows hold. `rows` counts each
    text, and `names` has its category."""
    counts = Counter[str]()
    for text, name in names.items():
        counts[name] += rows[text]
    common = [category for category in column.categories if counts[category] >= least]
    withheld = len(column.categories) - len(common)
    return column.model_copy(update={"categories": common, "withheld": withheld})


def _without_lone_values(column: Described, values: np.ndarray, least: int) -> Described:
    """A column of numbers. Where few rows differ from the rest, its mean would give those away."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    others = column.filled - int(counts.max())
    if others >= least or (not others and column.filled >= least):
        return column
    if counts.max() < least:
        return Described(name=column.name, kind="empty", empty=len(values), withheld=column.filled)
    usual = float(distinct[counts.argmax()].clip(-1e100, 1e100))
    return column.model_copy(update={"mean": usual, "deviation": 0.0, "withheld": others})


def _notes_on(label: Described, columns: Sequence[Described], least: int) -> list[str]:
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
