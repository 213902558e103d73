"""Text tasks: a table of texts and labels, and a Hugging Face model by name or folder."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError
from peerward.data.labels import tidy
from peerward.data.options import Column, DataOptions, Kind, Reading
from peerward.data.splits import data_path, table_splits
from peerward.data.tables.numbers import Spellings
from peerward.data.tables.reader import read_lines, read_table
from peerward.data.tables.table import Table
from peerward.data.targets import LabelSets, class_of, classes_in, kind_of, labels_in, quantities
from peerward.tasks import meaning
from peerward.tasks.base import (
    PAD,
    Classification,
    Data,
    Objective,
    Recipe,
    Samples,
    Source,
    Workload,
)
from peerward.tasks.contents import of_tensors, rows_to_use
from peerward.tasks.hub import SAFELY, Lora, load_tokenizer, unusable, with_adapters
from peerward.tasks.own.objective import UserObjective
from peerward.tasks.own.streaming import as_data
from peerward.tasks.predictions import Predictions, in_batches
from peerward.tasks.text.classifier import SPARE_TOKENS, TextClassifier

# transformers' pipelines choose their last step by these names.
_PROBLEMS = {"multi-label": "multi_label_classification", "regression": "regression"}


class TextOptions(DataOptions):
    model: str = "distilbert/distilbert-base-uncased"
    max_tokens: Annotated[int, Field(ge=4, le=32_768)] = 128
    text_column: Column | Annotated[list[Column], Field(min_length=1, max_length=2)] = "text"
    kind: Kind | None = None
    lora: Lora | bool = False

    @property
    def text_columns(self) -> list[Column]:
        return self.text_column if isinstance(self.text_column, list) else [self.text_column]


class TextSet(Source):
    Options = TextOptions
    recipe = Recipe(rounds=15, epochs=1, optimizer="adamw", lr=5e-5, lr_decay=0.98, warmup=0.1)
    classes: tuple[str, ...] = ()

    def load(self, options: TextOptions, reading: Reading) -> Workload:
        wanted = [*options.text_columns, options.label_column]
        splits = table_splits(options, lambda file: read_table(file, options, wanted))
        texts, labels = _texts(splits.table, options), labels_in(splits)
        tokenizer = load_tokenizer(options.model)
        kind = options.kind or ("classification" if self.classes else kind_of(splits, options))
        names, strata = tuple[str, ...](), None
        if kind == "classification":
            setting, outputs = (
                options.classes or self.classes or None,
                _trained_outputs(options.model),
            )
            classes = classes_in(splits, setting, reading, outputs=outputs)
            description, names, strata = (
                classes.describe(),
                classes.names,
                class_of(splits, classes),
            )

        def content(row: int) -> bytes:
            return f"{list(texts[row])}{tidy(labels.data[row].as_py())}".encode()

        *parts, groups = rows_to_use(splits, options, reading, strata, content)
        if strata is not None:
            found = [strata[rows] for rows in parts]
        elif kind == "multi-label":
            sets = LabelSets(splits, options)
            found = [sets.encode(rows) for rows in parts]
            description, names = sets.classes.describe() | {"kind": kind}, sets.classes.names
        else:
            mark = options.decimal or (None if reading.private else Spellings(labels).mark)
            found = [quantities(splits, rows, mark).astype(np.float32)[:, None] for rows in parts]
            description = {"classes": [str(options.label_column)], "kind": kind}
        build, targets = self.rebuild(options, description), list(map(torch.from_numpy, found))
        model = build().eval()
        task = TextClassifier.of(model, tokenizer, len(description["classes"]), names)
        ids = [_ids(tokenizer, splits.table, texts, rows, options.max_tokens) for rows in parts]
        objective: Objective = Classification(task)
        data: list[Data] = [Samples(*pair) for pair in zip(ids, targets, strict=True)]
        if kind != "classification":
            data = [as_data(pair, "train") for pair in zip(ids, targets, strict=True)]
            trial = [(ids[0][:2], targets[0][:2])]
            objective = UserObjective(model, trial, None, partial(_outputs, task), kind=kind)

        def in_words(row: torch.Tensor) -> str:
            return task.decode(row[row != PAD].tolist())

        return Workload(
            build,
            objective,
            data[0],
            data[1],
            groups,
            description | {"preprocessing": {"max_tokens": options.max_tokens}},
            notes=splits.notes,
            agreement=task.agreement() | meaning.of_tokenizer(tokenizer),
            contents=of_tensors(ids[0], targets[0], description, in_words),
        )

    def predict(
        self, options: TextOptions, description: Mapping[str, Any], model: nn.Module
    ) -> Predictions:
        path, tokenizer = data_path(options), load_tokenizer(options.model)
        table = read_lines(path, options, options.text_columns)
        table = table or read_table(path, options, options.text_columns)
        texts, task = _texts(table, options), TextClassifier.of(model, tokenizer, 0)

        def logits(rows: torch.Tensor) -> torch.Tensor:
            ids = _ids(tokenizer, table, texts, rows.cpu().numpy(), options.max_tokens)
            return _outputs(task, model, [ids.to(rows.device)])

        return Predictions.of(
            table, in_batches(logits, torch.from_numpy(table.rows), model), description
        )

    def rebuild(self, options: Any, description: Mapping[str, Any]) -> Callable[[], nn.Module]:
        pad = load_tokenizer(options.model).pad_token_id
        problem = _PROBLEMS.get(description.get("kind", ""))
        return partial(_classifier, options, len(description["classes"]), pad, problem)

    def preprocessor(self, options: TextOptions) -> Any:
        tokenizer = load_tokenizer(options.model)
        tokenizer.model_max_length = options.max_tokens
        return tokenizer


class Pubmed(TextSet):
    classes = ("background", "objective", "methods", "results", "conclusions")


def _texts(table: Table, options: TextOptions) -> list[tuple[str, ...]]:
    """Each row's text, or its pair of texts."""
    columns = (table.column(column).data.to_pylist() for column in options.text_columns)
    texts = (["" if cell is None else str(cell).strip() for cell in cells] for cells in columns)
    return list(zip(*texts, strict=True))


def _outputs(task: TextClassifier, model: nn.Module, batch: Any) -> torch.Tensor:
    return task.logits(model, task.prepare(batch[0]))


def saved_classifier(folder: Path) -> Any:
    from transformers import AutoModelForSequenceClassification

    try:
        return AutoModelForSequenceClassification.from_pretrained(folder, **SAFELY)
    except (OSError, ValueError, RuntimeError) as error:
        raise unusable(str(folder), error) from None


def without_data(folder: Path) -> Workload:
    """A saved classifier's task, with a few plain sentences where a node would have its data."""
    tokenizer, model = load_tokenizer(str(folder)), saved_classifier(folder)
    task = TextClassifier.of(model, tokenizer, model.config.num_labels)
    subjects = ("The report", "Our second visit", "Each of the four trials", "This morning's train")
    endings = ("took longer than planned.", "began in March.", "was a success.", "had no effect.")
    texts = [(f"{subject} {ending}",) for subject in subjects for ending in endings]
    data = Samples(_tokenise(tokenizer, texts, 32), torch.zeros(len(texts), dtype=torch.int64))
    return Workload(partial(saved_classifier, folder), Classification(task), data, data)


def _trained_outputs(name: str) -> int | None:
    """The number of classes of a model that comes with a trained head."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise unusable(name, error) from None
    has_head = any(a.endswith("ForSequenceClassification") for a in config.architectures or ())
    return config.num_labels if has_head else None


def _classifier(options: TextOptions, classes: int, pad: int, problem: str | None) -> Any:
    from transformers import AutoModelForSequenceClassification

    keys = SAFELY | ({"problem_type": problem} if problem else {})
    try:
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
            options.model, num_labels=classes, pad_token_id=pad, **keys
        )
        return with_adapters(model, options.lora, "SEQ_CLS")
    except (OSError, ValueError, RuntimeError) as error:
        raise unusable(options.model, error, classes) from None


def _ids(
    tokenizer: Any, table: Table, texts: Sequence[tuple[str, ...]], rows: np.ndarray, limit: int
) -> torch.Tensor:
    if empty := [row for row in rows if not any(texts[row])]:
        raise InputError(f"{table.where(min(empty))} has no text. Fill or remove the row.")
    return _tokenise(tokenizer, [texts[row] for row in rows], limit)


def _tokenise(tokenizer: Any, texts: Sequence[tuple[str, ...]], limit: int) -> torch.Tensor:
    columns = map(list, zip(*texts, strict=True))
    encoded = tokenizer(*columns, truncation=True, max_length=limit)["input_ids"]
    width = min(limit, max(map(len, encoded)) + SPARE_TOKENS)
    return torch.tensor([ids + [PAD] * (width - len(ids)) for ids in encoded], dtype=torch.int32)
