"""Text tasks: a table of texts and labels, and a Hugging Face model by name or folder."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError
from peerward.core.options import Count, Options, Positive
from peerward.tasks.base import PAD, Classification, DataOptions, Recipe, Samples, Source, Workload
from peerward.tasks.pretrained import SAFELY, quiet_transformers
from peerward.tasks.splits import classes_of, data_path, groups_of, labels_of, sample, table_splits
from peerward.tasks.tables import Row
from peerward.tasks.text import SPARE_TOKENS, TextClassifier


class Lora(Options):
    rank: Count = 8
    alpha: Positive = 16.0
    modules: list[str] | None = None


class TextOptions(DataOptions):
    model: str = "distilbert/distilbert-base-uncased"
    max_tokens: Annotated[int, Field(ge=4, le=32_768)] = 128
    text_column: str = "text"
    lora: Lora | bool = False


class TextSet(Source):
    Options = TextOptions
    recipe = Recipe(rounds=15, epochs=1, optimizer="adamw", lr=5e-5, lr_decay=0.98, warmup=0.1)
    classes: tuple[str, ...] = ()

    def load(
        self, options: TextOptions, group_column: str | None, renumber: bool = True
    ) -> Workload:
        columns = [options.text_column, options.label_column]
        train, test = table_splits(data_path(options), columns, group_column)
        tokenizer = load_tokenizer(options.model)
        setting = options.classes or self.classes or None
        classes = classes_of(setting, train, test, renumber, _trained_outputs(options.model))
        labelled = sample(train, test, options)
        labels = [labels_of(rows, classes) for rows in labelled]
        build = partial(_classifier, options, classes.count, tokenizer.pad_token_id)
        task = TextClassifier.of(build(), tokenizer, classes.count, classes.names)
        splits = [
            Samples(_tokenise(tokenizer, rows, options.max_tokens), indices)
            for rows, indices in zip(labelled, labels, strict=True)
        ]
        description = classes.describe() | {"preprocessing": {"max_tokens": options.max_tokens}}
        return Workload(
            build, Classification(task), splits[0], splits[1], groups_of(labelled[0]), description
        )

    def rebuild(self, options: Any, description: Mapping[str, Any]) -> Callable[[], nn.Module]:
        pad = load_tokenizer(options.model).pad_token_id
        return partial(_classifier, options, len(description["classes"]), pad)

    def preprocessor(self, options: TextOptions) -> Any:
        tokenizer = load_tokenizer(options.model)
        tokenizer.model_max_length = options.max_tokens
        return tokenizer


class Pubmed(TextSet):
    classes = ("background", "objective", "methods", "results", "conclusions")


def saved_classifier(folder: Path) -> Any:
    from transformers import AutoModelForSequenceClassification

    try:
        return AutoModelForSequenceClassification.from_pretrained(folder, **SAFELY)
    except (OSError, ValueError, RuntimeError) as error:
        raise _unusable(str(folder), error) from None


def without_data(folder: Path) -> Workload:
    """A saved classifier's task, with a few plain sentences where a node would have its data."""
    tokenizer, model = load_tokenizer(str(folder)), saved_classifier(folder)
    task = TextClassifier.of(model, tokenizer, model.config.num_labels)
    subjects = ("The report", "Our second visit", "Each of the four trials", "This morning's train")
    endings = ("took longer than planned.", "began in March.", "was a success.", "had no effect.")
    rows = [Row([f"{subject} {ending}"], folder) for subject in subjects for ending in endings]
    data = Samples(_tokenise(tokenizer, rows, 32), torch.zeros(len(rows), dtype=torch.int64))
    return Workload(partial(saved_classifier, folder), Classification(task), data, data)


def _trained_outputs(name: str) -> int | None:
    """The number of classes of a model that comes with a trained head."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _unusable(name, error) from None
    has_head = any(a.endswith("ForSequenceClassification") for a in config.architectures or ())
    return config.num_labels if has_head else None


def load_tokenizer(name: str) -> Any:
    transformers = quiet_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _unusable(name, error) from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _classifier(options: TextOptions, classes: int, pad: int) -> Any:
    from transformers import AutoModelForSequenceClassification

    try:
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
            options.model, num_labels=classes, pad_token_id=pad, **SAFELY
        )
        if options.lora is False:
            return model
        from peft import LoraConfig, get_peft_model

        lora = Lora() if options.lora is True else options.lora
        adapters = LoraConfig(
            task_type="SEQ_CLS",
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=lora.modules or "all-linear",
        )
        return get_peft_model(model, adapters)
    except (OSError, ValueError, RuntimeError) as error:
        raise _unusable(options.model, error, classes) from None


def _unusable(name: str, error: Exception, classes: int | None = None) -> InputError:
    cause = str(error).strip().splitlines()[0]
    if "mismatch" in cause:
        cause = f"its head was trained for another number of classes than this task's {classes}."
    return InputError(
        f"Cannot use task.model '{name}': {cause} Give a Hugging Face name, or a folder with "
        "a tokenizer and safetensors weights."
    )


def _tokenise(tokenizer: Any, rows: list[Row], limit: int) -> torch.Tensor:
    texts = ["" if row.cells[0] is None else str(row.cells[0]).strip() for row in rows]
    if "" in texts:
        raise InputError(f"{rows[texts.index('')].where} has no text. Fill or remove the row.")
    encoded = tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
    width = min(limit, max(map(len, encoded)) + SPARE_TOKENS)
    return torch.tensor([ids + [PAD] * (width - len(ids)) for ids in encoded], dtype=torch.int32)
