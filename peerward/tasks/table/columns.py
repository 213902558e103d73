"""Tells a table's numbers from its categories, and checks a table against a schema."""

import re
from collections.abc import Sequence

import numpy as np
from pyarrow import compute

from peerward.core.errors import InputError, brief, listed
from peerward.tasks.delimited import column_key
from peerward.tasks.labels import NO_VALUE, spelt_as_in, tidy
from peerward.tasks.numbers import Cells
from peerward.tasks.table import disclosure
from peerward.tasks.table.frames import Files, Frame
from peerward.tasks.table.options import TableOptions
from peerward.tasks.table.schema import Described, TableSchema, in_order
from peerward.tasks.targets import FEW_VALUES, kind_of, quantities

MAX_CATEGORIES = 200
# Where this share of a column is numbers, or dates, the rest are taken for mistakes.
_MOSTLY = 0.8
_IDENTIFIER = re.compile(r"(.*[ _.-])?(id|ID|Id)|.*[a-z](ID|Id)|(?i:index|unnamed: ?\d+)|__\w+__")
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?$"


class Columns:
    """Reads the columns of the rows in `frame`, whose decimal mark then holds for other rows. That
    of a `private` table is never taken from its rows."""

    def __init__(
        self, files: Files, frame: Frame, options: TableOptions, private: bool = False
    ) -> None:
        self._files, self._frame, self._options, self._private = files, frame, options, private
        marks = {c.decimal for c in frame.columns.values() if c.share >= _MOSTLY} - {None}
        self.decimal = options.decimal or (marks.pop() if len(marks) == 1 and not private else None)

    def numbers(self, frame: Frame, name: str, cells: Cells) -> np.ndarray:
        fix = (
            "Correct it, list it in task.missing, or list the column in task.categories or "
            "task.ignore."
        )
        usual = self._files.point_is_usual
        return cells.numbers(
            self.decimal, lambda at: f"{frame.where(at)}, {name!r}", fix, usual, self._private
        )

    def categories(self, cells: Cells) -> tuple[list[str], np.ndarray]:
        """The values, of which an empty one stands for no value, and the index of each cell's."""
        absent, coded = NO_VALUE | set(map(tidy, self._options.missing)), cells.distinct
        values = [tidy(value) for value in coded.dictionary.to_pylist()]
        return ["" if value in absent else value for value in values], coded.indices.to_numpy()

    def summary(self) -> TableSchema:
        names = sorted(self._frame.columns, key=column_key)
        return TableSchema(label=self._label(), columns=list(map(self._described, names)))

    def summary_to_send(self, least: int) -> TableSchema:
        """Without what may name a person, or what fewer than `least` rows hold."""
        whole, options = self.summary(), self._options
        label, rows = whole.label, self._files.splits.train
        if label.kind == "number":
            values = quantities(self._frame.rows, options, self.decimal).numpy()
            label = disclosure.without_lone_values(label, values, least)
        elif not options.classes:
            label = disclosure.without_rare(label, [tidy(row.cells[1]) for row in rows], least)
        return TableSchema(label=label, columns=[self._to_send(c, least) for c in whole.columns])

    def _to_send(self, column: Described, least: int) -> Described:
        name, cells = column.name, self._frame.columns[column.name]
        if column.kind == "number":
            return disclosure.without_lone_values(
                column, self.numbers(self._frame, name, cells), least
            )
        if column.kind != "category":
            return column
        values, codes = self.categories(cells)
        written = dict(zip(values, cells.distinct.dictionary.to_pylist(), strict=True))
        texts = [text for value, text in written.items() if value]
        if column_key(name) not in self._files.categories and disclosure.may_name_people(
            name, texts
        ):
            reason = "it may name people (if it does not, list it in task.categories)"
            return Described(name=name, kind="left out", reason=reason)
        return disclosure.without_rare(column, [values[code] for code in codes], least)

    def _label(self) -> Described:
        options, rows = self._options, self._files.splits.train
        name = str(options.label_column)
        kind = options.kind or kind_of(rows, options, counts_are_classes=False)
        if kind == "multi-label":
            raise InputError(
                f"{rows[0].where}: the label is a list. The task 'table' takes one class or one "
                "number a row. For several, write a peerward.Task with kind='multi-label'."
            )
        if kind == "regression":
            return _of_numbers(name, quantities(self._frame.rows, options, self.decimal).numpy())
        found = [row.cells[1] for row in rows]
        if isinstance(options.classes, int):
            found = list(range(options.classes))
        elif options.classes:
            found = spelt_as_in(found, options.classes)
        elif (cells := Cells.of(found)).share >= _MOSTLY and _has_strays(cells):
            at = int(cells.is_number.argmin())
            raise InputError(
                f"{rows[at].where}: the label {brief(found[at])} is not a number, as the rest are. "
                "Correct it, or list the classes in task.classes."
            )
        classes = in_order(map(tidy, found))
        return Described(name=name, kind="category", filled=len(rows), categories=classes)

    def _described(self, name: str) -> Described:
        cells = self._frame.columns[name]
        filled, is_chosen = int((~cells.empty).sum()), column_key(name) in self._files.categories
        if not filled:
            return Described(name=name, kind="empty", empty=len(cells.empty))
        if reason := "" if is_chosen else _why_left_out(name, cells):
            return Described(name=name, kind="left out", reason=reason)
        if not is_chosen and _is_numeric(cells):
            return _of_numbers(name, self.numbers(self._frame, name, cells))
        values = in_order(filter(None, self.categories(cells)[0]))
        empty = len(cells.empty) - filled
        return Described(name=name, kind="category", filled=filled, empty=empty, categories=values)

    def require_fit(self, schema: TableSchema) -> None:
        """Values are checked as they are encoded."""
        file, path = self._frame.rows[0].file, self._options.schema_file
        known = {column_key(column.name) for column in schema.columns}
        if absent := [c.name for c in schema.used if self._frame.find(c.name) is None]:
            raise InputError(
                f"{file} has no column {listed(map(repr, absent))}, which {path} lists. Its "
                f"columns: {listed(map(brief, self._frame.columns))}. Rename or add it."
            )
        for name, cells in self._frame.columns.items():
            if column_key(name) not in known and not _why_left_out(name, cells):
                raise InputError(
                    f"{file} has the column {name!r}, which {path} lacks. List it in task.ignore, "
                    "or make the schema again with this site's summary."
                )


def _of_numbers(name: str, values: np.ndarray) -> Described:
    known = np.sort(values[~np.isnan(values)]).clip(-1e100, 1e100)
    return Described(
        name=name,
        kind="number",
        filled=len(known),
        empty=len(values) - len(known),
        mean=float(known.mean()),
        deviation=float(known.std()) if known[0] < known[-1] else 0.0,
    )


def _has_strays(cells: Cells) -> bool:
    """Whether some word among the numbers occurs only once."""
    words = cells.distinct.indices.to_numpy()[~cells.is_number & ~cells.empty]
    return bool((np.unique(words, return_counts=True)[1] == 1).any())


def _is_numeric(cells: Cells) -> bool:
    """A few numbers beside a word that recurs, as in 0, 1, 2 and 3+, are categories."""
    has_many = len(cells.distinct.dictionary) > FEW_VALUES
    return cells.share == 1 or (cells.share >= _MOSTLY and (has_many or _has_strays(cells)))


def _why_left_out(name: str, cells: Cells) -> str:
    filled = int((~cells.empty).sum())
    distinct = len(compute.unique(cells.text.filter(~cells.empty)))
    if _IDENTIFIER.fullmatch(name) and distinct > filled / 2:
        return "it is an identifier"
    if _is_numeric(cells):
        return ""
    if compute.match_substring_regex(cells.text, _DATE).true_count >= _MOSTLY * filled > 0:
        return "it holds dates"
    if distinct > min(MAX_CATEGORIES, max(FEW_VALUES, filled / 2)):
        return "it has too many different texts for categories"
    return ""


def notes_on(schema: TableSchema) -> list[str]:
    def names(columns: Sequence[Described]) -> str:
        return listed((column.name for column in columns), 8)

    kinds = {
        "Numbers": [column for column in schema.used if column.kind == "number"],
        "Categories": [column for column in schema.used if column.kind == "category"],
        "With empty cells": [column for column in schema.used if column.empty],
    }
    notes = [f"{what} ({len(some)}): {names(some)}." for what, some in kinds.items() if some]
    used = {column.name for column in schema.used}
    unused = [column for column in schema.columns if column.name not in used]
    for reason in dict.fromkeys(map(_why_unused, unused)):
        some = [column for column in unused if _why_unused(column) == reason]
        notes.append(f"Left out, as {reason}: {names(some)}.")
    return notes


def _why_unused(column: Described) -> str:
    return column.reason or ("too few rows share a value" if column.withheld else "it is empty")
