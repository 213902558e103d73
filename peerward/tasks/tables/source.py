"""Loads a table, and builds the small network that learns it."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from peerward.core.errors import InputError
from peerward.data.holdout import hold_out
from peerward.data.labels import Classes
from peerward.data.options import Reading
from peerward.data.splits import Splits
from peerward.data.tables.columns import Columns, column_splits
from peerward.data.tables.reader import read_table
from peerward.data.tables.recoding import recoded
from peerward.data.tables.schema import Described, TableSchema, fates, read_schema
from peerward.data.tables.table import Cells, Table, text_cells
from peerward.data.tables.values import Values
from peerward.data.targets import class_of, labels_in
from peerward.tasks.base import Classification, Data, Objective, Recipe, Samples, Source, Workload
from peerward.tasks.contents import groups_of, of_tensors, strata_of
from peerward.tasks.own.objective import UserObjective
from peerward.tasks.own.streaming import as_data
from peerward.tasks.predictions import Predictions, in_batches
from peerward.tasks.tables.encoding import Encoding, TableClassifier
from peerward.tasks.tables.options import TableOptions

_NAMED_COLUMNS = 100


class Mlp(nn.Module):
    """`mean` and `std` put a regression's output into the unit of its labels."""

    def __init__(self, widths: Sequence[int], mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.mean, self.std = mean, std

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.layers[-1](x) * self.std + self.mean


class TableSource(Source):
    Options = TableOptions
    recipe = Recipe(rounds=20, epochs=2, optimizer="adamw", lr=2e-3, lr_decay=0.9)

    def load(self, options: TableOptions, reading: Reading) -> Workload:
        splits = column_splits(options, reading)
        columns, notes = Columns(splits, options, reading), splits.notes
        with ThreadPoolExecutor(1) as beside:
            beside.submit(columns.code_categories)
            strata = strata_of(splits) if columns.has_classes else None
            content = _contents(splits, columns) if reading.private else None
            train, test = hold_out(splits, options, reading, strata, columns.people, content)
        rows, count = np.concatenate([train, test]), len(train)
        numbers = _numbers_of(columns.values, rows)
        if options.schema_file:
            schema = read_schema(options.schema_file)
            if reading.earlier is None:
                columns.require_fit(schema)
        elif reading.earlier:
            schema = _schema_in(reading.earlier)
        else:
            schema = columns.summary(train, numbers)
        notes += fates(schema) + columns.notes
        encoding = Encoding(schema.used)
        if not encoding.width:
            raise InputError(" ".join([f"{options.data} has no column to learn from.", *notes[2:]]))
        stored, remarks = encoding.stored(columns.values, rows, numbers, strict=count)
        notes += remarks + columns.warnings(schema)
        description: dict[str, Any] = {
            "input": {"shape": [encoding.width], "dtype": "torch.float32"},
            "preprocessing": encoding.describe() | {"width": len(splits.table.columns)},
        }
        label, data = schema.label, list[Data]()
        if label.kind == "empty":
            raise InputError(
                f"{options.schema_file} has no scale for the label, as every site withheld its few "
                "values. Make the summaries again, with a lower --min-rows."
            )
        objective: Objective
        parts = slice(count), slice(count, None)
        if label.kind == "category":
            named = options.classes if isinstance(options.classes, list) else label.categories
            classes = Classes(named, dict.fromkeys(label.categories, 1))
            description |= classes.describe()
            targets = torch.from_numpy(class_of(splits, classes)[rows])
            data += [Samples(stored[part], targets[part]) for part in parts]
            objective = Classification(TableClassifier.of(encoding, classes.count, classes.names))
        else:
            description["target"] = {"mean": label.mean, "std": label.deviation or 1.0}
            targets = torch.from_numpy(columns.quantities(rows)).float()[:, None]
            sets = (_EncodedRows(encoding, stored[part], targets[part]) for part in parts)
            data += [as_data(DataLoader(s, collate_fn=tuple), "train", False) for s in sets]
            model, trial = self.rebuild(options, description)(), next(data[0].batches(2))
            objective = UserObjective(model, [trial], _scaled_error, kind="regression")
        return Workload(
            self.rebuild(options, description),
            objective,
            data[0],
            data[1],
            groups_of(columns.partition, train),
            description,
            notes=notes,
            agreement=_agreement(description),
            contents=of_tensors(stored[:count], targets[:count], description, encoding.in_words),
        )

    def predict(
        self, options: TableOptions, description: Mapping[str, Any], model: nn.Module
    ) -> Predictions:
        assert options.data is not None
        encoding = Encoding.described_by(description["preprocessing"])
        by_position = isinstance(options.label_column, int) and not options.header
        wanted = [] if by_position else [column.name for column in encoding.columns]
        given = read_table(options.data, options, wanted, whole=True)
        table = _with_place_for_label(given, options, description) if by_position else given
        values = Values(recoded(table, options), table.rows, options, private=False)
        numbers = partial(values.numbers, rows=table.rows)
        stored, notes = encoding.stored(values, table.rows, numbers, strict=0)
        outputs = in_batches(lambda some: model(encoding.inputs(some)), stored, model)
        return Predictions.of(given, outputs, description, notes)

    def rebuild(self, options: Any, description: Mapping[str, Any]) -> Callable[[], nn.Module]:
        outputs = len(description.get("classes", ())) or 1
        widths = [*description["input"]["shape"], *options.hidden, outputs]
        return partial(Mlp, widths, **description.get("target", {}))

    def require_declared(self, options: TableOptions, where: str) -> None:
        if not options.schema_file:
            raise InputError(
                f"{where}, a table needs task.schema_file, so that its encoding does not depend on "
                "one node's rows. Run `peerward columns` at each site, and `peerward schema` on "
                "what they write."
            )


class _EncodedRows(Dataset[Any]):
    def __init__(self, encoding: Encoding, stored: Tensor, targets: Tensor) -> None:
        self._encoding, self._stored, self._targets = encoding, stored, targets

    def __len__(self) -> int:
        return len(self._targets)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        return self._encoding.inputs(self._stored[rows]), self._targets[rows]


def _numbers_of(values: Values, rows: np.ndarray) -> Callable[[Cells], np.ndarray]:
    """Texts are parsed once. Numbers are quicker to convert again than to find new memory for."""
    convert = partial(values.numbers, rows=rows)
    parse = cache(convert)
    return lambda cells: parse(cells) if cells.data.type == "string" else convert(cells)


def _contents(splits: Splits, columns: Columns) -> Callable[[int], bytes]:
    """What gives a row's cells and its label, for its hash."""
    cells = [each.data.to_pylist() for each in (*columns.inputs, labels_in(splits))]
    return lambda row: "\x1f".join(str(each[row]) for each in cells).encode()


def _schema_in(description: Mapping[str, Any]) -> TableSchema:
    """That of a stored model."""
    if target := description.get("target"):
        label = Described(name="", kind="number", mean=target["mean"], deviation=target["std"])
    else:
        label = Described(name="", kind="category", categories=description["classes"])
    columns = Encoding.described_by(description["preprocessing"]).columns
    return TableSchema(label=label, columns=list(columns))


def _with_place_for_label(
    table: Table, options: TableOptions, description: Mapping[str, Any]
) -> Table:
    """Without a header, the columns after a label that is left out would have other positions."""
    columns, width = list(table.columns), description["preprocessing"]["width"]
    if len(columns) == width - 1:
        columns.insert(int(options.label_column), text_cells("", [None] * len(columns[0].data)))
    if len(columns) != width:
        raise InputError(
            f"{table.path} has {len(columns)} columns and no header, and the model's table had "
            f"{width}. Give the same columns, with the label or without."
        )
    return replace(table, columns=[Cells(str(at), each.data) for at, each in enumerate(columns)])


def _scaled_error(model: Any, batch: Any) -> Tensor:
    """As a share of the labels' variance, so that their unit does not change training."""
    return functional.mse_loss(model(batch[0]) / model.std, batch[1] / model.std)


def _agreement(description: Mapping[str, Any]) -> dict[str, str]:
    """The names tell two sites which column differs. Past the first ones, a hash stands for all."""
    columns = description["preprocessing"]["columns"]
    whole = json.dumps([columns, description.get("target")])
    return {
        "task.columns": ", ".join(column["name"] for column in columns),
        **{f"task.column {c['name'][:40]!a}": json.dumps(c) for c in columns[:_NAMED_COLUMNS]},
        "task.schema_file": xxhash.xxh3_64_hexdigest(whole.encode()),
    }
