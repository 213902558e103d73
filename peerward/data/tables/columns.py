"""Decides what becomes of each column of a table, and describes those that are inputs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from peerward.core.errors import InputError, brief, listed
from peerward.data import targets
from peerward.data.labels import names_for, spelt_as_in
from peerward.data.options import ColumnOptions, Reading
from peerward.data.splits import Splits, table_splits
from peerward.data.tables import grid, people
from peerward.data.tables.numbers import matches, numbers
from peerward.data.tables.profiles import FEW_VALUES, Profile
from peerward.data.tables.reader import read_table
from peerward.data.tables.recoding import recoded
from peerward.data.tables.schema import Described, TableSchema, in_order
from peerward.data.tables.table import Cells, Table, column_key
from peerward.data.tables.values import Values, on_all_cores

MAX_CATEGORIES = 200
# A column all but gives the label if it leaves this share of the errors that chance makes.
_ALL_BUT = 0.1


def column_splits(options: ColumnOptions, reading: Reading) -> Splits:
    """The task's files as one table, with the values that `task.recode` gives."""
    named = [
        options.label_column,
        *options.categories,
        options.group or "",
        reading.partition or "",
    ]
    # In private, no row may decide how another is read, or what its hash is.
    needs_texts = reading.private or options.recode or options.decimal == "comma"

    def read(path: Path) -> Table:
        table = read_table(path, options, named[:1], True, None if needs_texts else named)
        table = recoded(grid.without_notes(table, options.label_column), options)
        grid.require_no_totals(table)
        return table

    splits = table_splits(options, read)
    if not len(splits.train):
        raise InputError(f"{options.data} has no rows.")
    return splits


class Columns:
    """The columns of a labelled table. `inputs` are those that the settings leave to be judged by
    their values, and `notes` say why the others are none."""

    def __init__(self, splits: Splits, options: ColumnOptions, reading: Reading) -> None:
        self._splits, self._options, table = splits, options, splits.table
        self._label = targets.labels_in(splits)
        self._chosen = {table.column(c) for c in (*options.categories, *options.numbers)}
        self.partition = table.column(reading.partition) if reading.partition else None
        settled = {self._label, self.partition, *self._chosen}
        with ThreadPoolExecutor(1) as beside:
            stated = beside.submit(people.stated_people, table, options, reading, settled)
            self.values = Values(table, splits.train, options, reading.private)
        kind = options.kind or targets.kind_of(splits, options, counts_are_classes=False)
        if kind == "multi-label" or not self._label.is_plain:
            raise InputError(
                f"{table.where(splits.train[0])}: the label is a list. The task 'table' takes one "
                "class or one number a row. For several, write a peerward.Task with "
                "kind='multi-label'."
            )
        self.has_classes = kind == "classification"
        self.people = self._identifier = stated.result()
        if not (self.people or reading.private or options.group is False):
            self._infer_people(settled)
        self.inputs, self.notes = self._inputs()

    def _infer_people(self, settled: set[Cells | None]) -> None:
        label = self.values.profiles[self._label]
        profiles = [p for cells, p in self.values.profiles.items() if cells not in settled]
        profiles = [p for p in profiles if p.distinct < p.filled and not p.holds_dates]
        if found := people.inferred_people(profiles, label, label.distinct * self.has_classes):
            self.people = found.cells
            self._identifier = found.cells if found.is_whole or not found.is_numeric else None

    def _inputs(self) -> tuple[list[Cells], list[str]]:
        table = self._splits.table
        ignored = {table.find(column) or table.column(column) for column in self._options.ignore}
        inputs, others = [], dict[str, list[str]]()
        for at, cells in enumerate(table.columns):
            profile = self.values.profiles.get(cells)
            reasons = {
                "task.ignore lists it": cells in ignored,
                "it has no name": not cells.name,
                "it holds lists or bytes": not profile
                or matches(profile.texts[:1], '^[[{]["{[]').any(),
                "it deals the rows to the nodes": cells is self.partition
                and cells not in self._chosen,
            }
            if cells is self._label or not (cells.name or (profile and profile.filled)):
                continue
            if reason := next((reason for reason, holds in reasons.items() if holds), ""):
                others.setdefault(reason, []).append(cells.name or f"column {at}")
            else:
                table.find(cells.name)  # It raises if another column has the name.
                inputs.append(cells)
        notes = [
            f"Left out, as {why}: {listed(names, len(names))}." for why, names in others.items()
        ]
        return sorted(inputs, key=lambda cells: column_key(cells.name)), notes

    def why_left_out(self, cells: Cells) -> str:
        profile = self.values.profiles[cells]
        if cells in self._chosen or not profile.filled:
            return ""
        if cells is not self._identifier and profile.holds_dates:
            return "it holds dates"
        if cells is self._identifier or people.is_identifier(profile):
            return "it is an identifier"
        most = min(MAX_CATEGORIES, max(FEW_VALUES, profile.filled / 2))
        has_too_many = profile.distinct > most and not profile.is_numeric
        return "it has too many different texts for categories" if has_too_many else ""

    def code_categories(self) -> None:
        """Does the part of `summary` that does not depend on its rows."""
        for cells in self.inputs:
            if not (self.values.profiles[cells].is_numeric or self.why_left_out(cells)):
                cells.coded()

    def summary(self, rows: np.ndarray, numbers: Callable[[Cells], np.ndarray]) -> TableSchema:
        """Of these rows. `numbers` gives a column's values."""
        rows = np.flatnonzero(np.bincount(rows))  # They are quicker to read in order.
        columns = on_all_cores(lambda cells: self._described(cells, rows, numbers), self.inputs)
        return TableSchema(label=self._described_label(rows), columns=columns)

    def _described(
        self, cells: Cells, rows: np.ndarray, numbers: Callable[[Cells], np.ndarray]
    ) -> Described:
        name, profile = cells.name, self.values.profiles[cells]
        if reason := self.why_left_out(cells):
            return Described(name=name, kind="left out", reason=reason)
        is_number = profile.is_numeric or cells in self._chosen
        if not profile.filled and len(rows) > len(profile.keys):
            is_number = Profile(cells, rows, self._options.missing).is_numeric
        if is_number and cells not in self.values.declared:
            return _of_numbers(name, numbers(cells).take(rows))
        counts = cells.counts(rows)
        names = self.values.categories(cells, counts)
        filled, categories = sum(counts[text] for text in names), in_order(names.values())
        if len(categories) > MAX_CATEGORIES and cells not in self._chosen:
            reason = "it has too many different texts for categories"
            return Described(name=name, kind="left out", reason=reason)
        return Described(
            name=name,
            kind="category" if filled else "empty",
            filled=filled,
            empty=len(rows) - filled,
            categories=categories,
        )

    def quantities(self, rows: np.ndarray) -> np.ndarray:
        return targets.quantities(self._splits, rows, self.values.mark(self._label))

    def _described_label(self, rows: np.ndarray) -> Described:
        name, classes = str(self._options.label_column), self._options.classes
        if not self.has_classes:
            return _of_numbers(name, self.quantities(rows))
        train = self._splits.train
        found = list(self._label.counts(train))
        if classes:
            found = spelt_as_in(found, range(classes) if isinstance(classes, int) else classes)
        elif self.values.profiles[self._label].has_strays:
            fix = "Correct it, or list the classes in task.classes."
            numbers(self._splits.table, self._label, train, self.values.mark(self._label), fix)
        names = in_order(names_for(found, declared=bool(classes)).values())
        return Described(name=name, kind="category", filled=len(train), categories=names)

    def require_fit(self, schema: TableSchema) -> None:
        """Values are checked as they are encoded."""
        known = {column_key(column.name) for column in schema.columns}
        for cells in self.inputs:
            if column_key(cells.name) not in known and not self.why_left_out(cells):
                raise InputError(
                    f"{self._splits.table.path} has the column {brief(cells.name)}, which the "
                    "schema lacks. List it in task.ignore, or make the schema again with this "
                    "site's summary."
                )

    def warnings(self, schema: TableSchema) -> list[str]:
        """Of the inputs that may give the label away."""
        label, found = self.values.profiles[self._label], []
        by_chance = people.neighbours(np.zeros(len(label.keys)), label, self.has_classes)[1].sum()
        # Rows that are in the order of their classes still differ where one class ends.
        unavoidable = (label.distinct - 1) * self.has_classes
        for column in schema.used:
            cells = self._splits.table.column(column.name)
            errors = people.neighbours(self.values.profiles[cells].keys, label, self.has_classes)[1]
            if max(errors.sum() - unavoidable, 0.5) < _ALL_BUT * (by_chance - unavoidable):
                found.append(
                    f"warning: {column.name!r} alone all but gives the label. If it is not known "
                    "when the model is used, list it in task.ignore."
                )
            if reason := self.why_left_out(cells):
                found.append(
                    f"warning: the schema has {column.name!r} as an input, though {reason}."
                )
        return found


def _of_numbers(name: str, values: np.ndarray) -> Described:
    """It overwrites the values: each new array of a million costs more than its arithmetic."""
    is_empty = np.isnan(values)
    known = values.compress(~is_empty) if is_empty.any() else values
    if not len(known):
        return Described(name=name, kind="empty", empty=len(values))
    mean, varies = float(known.clip(-1e100, 1e100, known).mean()), known.min() < known.max()
    squares = np.square(np.subtract(known, mean, out=known), out=known)
    return Described(
        name=name,
        kind="number",
        filled=len(known),
        empty=len(values) - len(known),
        mean=mean,
        deviation=float(np.sqrt(squares.mean())) if varies else 0.0,
    )
