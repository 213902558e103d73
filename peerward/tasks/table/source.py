"""Loads a table, and builds the small network that learns it."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import xxhash
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.errors import InputError
from peerward.tasks.base import Classification, Data, Objective, Recipe, Samples, Source, Workload
from peerward.tasks.labels import Classes
from peerward.tasks.splits import groups_of, labels_of, sample
from peerward.tasks.streaming import as_data
from peerward.tasks.table import disclosure
from peerward.tasks.table.columns import Columns, notes_on
from peerward.tasks.table.encoding import Encoding, TableClassifier
from peerward.tasks.table.frames import Files
from peerward.tasks.table.options import TableOptions
from peerward.tasks.table.schema import TableSchema, read_schema
from peerward.tasks.targets import quantities
from peerward.tasks.user_objective import UserObjective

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


class Table(Source):
    Options = TableOptions
    recipe = Recipe(rounds=20, epochs=2, optimizer="adamw", lr=2e-3, lr_decay=0.9)

    def load(
        self,
        options: TableOptions,
        group_column: str | None,
        renumber: bool = True,
        private: bool = False,
    ) -> Workload:
        files = Files(options, group_column)
        rows = sample(
            files.splits.train, files.splits.test, options, files.content_of if private else None
        )
        frames = [files.frame(each) for each in rows]
        reader = Columns(files, frames[0], options, private)
        schema = read_schema(options.schema_file) if options.schema_file else reader.summary()
        reader.require_fit(schema)
        encoding, notes = Encoding(schema), files.splits.notes + notes_on(schema)
        if not encoding.width:
            raise InputError(f"{rows[0][0].file} has no column to learn from. {notes[-1]}")
        inputs = [encoding.encode(reader, frame, notes, frame is frames[0]) for frame in frames]
        description: dict[str, Any] = {
            "input": {"shape": [encoding.width], "dtype": "torch.float32"},
            "preprocessing": encoding.describe(),
        }
        label, data = schema.label, list[Data]()
        if label.kind == "empty":
            raise InputError(
                f"{options.schema_file} has no scale for the label, as every site withheld its few "
                "values. Make the summaries again, with a lower --min-rows."
            )
        objective: Objective
        if label.kind == "category":
            named = options.classes if isinstance(options.classes, list) else label.categories
            classes = Classes(named, label.categories)
            description |= classes.describe()
            data += [
                Samples(x, labels_of(each, classes)) for x, each in zip(inputs, rows, strict=True)
            ]
            objective = Classification(TableClassifier.of(encoding, classes.count, classes.names))
        else:
            description["target"] = {"mean": label.mean, "std": label.deviation or 1.0}
            targets = [quantities(each, options, reader.decimal).float() for each in rows]
            data += [as_data(pair, "train") for pair in zip(inputs, targets, strict=True)]
            model, trial = self.rebuild(options, description)(), (inputs[0][:2], targets[0][:2])
            objective = UserObjective(model, [trial], _scaled_error, kind="regression")
        return Workload(
            self.rebuild(options, description),
            objective,
            data[0],
            data[1],
            groups_of(rows[0]),
            description,
            notes=notes,
            in_words=encoding.in_words,
            agreement=_agreement(description),
        )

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


def summarise(
    options: TableOptions, least: int = disclosure.MIN_ROWS
) -> tuple[TableSchema, list[str]]:
    """What a site may send of its training rows, and notes on how they were read. A value is in it
    only if `least` rows hold it."""
    files = Files(options, None)
    if not files.splits.train:
        raise InputError(f"{options.data} has no rows.")
    schema = Columns(files, files.frame(files.splits.train), options).summary_to_send(least)
    sent = disclosure.notes_on(schema.label, schema.columns, least)
    return schema, files.splits.notes + notes_on(schema) + sent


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
