"""Text tasks: a table of texts and labels, and a Hugging Face model by name or folder."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError
from peerward.core.options import Count, Options, Positive
from peerward.tasks.base import DataOptions, Recipe, Samples, Source, Workload
from peerward.tasks.labels import Classes
from peerward.tasks.splits import data_path, groups_of, labels_of, sample, table_splits
from peerward.tasks.tables import Row
from peerward.tasks.text import PAD, TextTask

# Room after the longest text for a trigger phrase, so that it pushes nothing out.
_SPARE_TOKENS = 16
_SAFELY = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}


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

    def load(self, options: TextOptions, group_column: str | None) -> Workload:
        columns = [options.text_column, options.label_column]
        train, test = table_splits(data_path(options), columns, group_column)
        setting = options.classes or self.classes or None
        classes = Classes(setting, [row.cells[1] for row in train])
        labelled = sample(train, test, options)
        labels = [labels_of(rows, classes) for rows in labelled]
        tokenizer = _tokenizer(options.model)
        build = partial(_classifier, options, classes.count, tokenizer.pad_token_id)
        task = TextTask(build, tokenizer, classes.count, *_embedding_sizes(build()), classes.names)
        splits = [
            Samples(_tokenise(tokenizer, rows, options.max_tokens), indices)
            for rows, indices in zip(labelled, labels, strict=True)
        ]
        return Workload(task, splits[0], splits[1], groups_of(labelled[0]))


class Pubmed(TextSet):
    classes = ("background", "objective", "methods", "results", "conclusions")


def saved_classifier(folder: Path) -> Any:
    from transformers import AutoModelForSequenceClassification

    try:
        return AutoModelForSequenceClassification.from_pretrained(folder, **_SAFELY)
    except (OSError, ValueError, RuntimeError) as error:
        raise _unusable(str(folder), error) from None


def without_data(folder: Path) -> tuple[TextTask, Samples]:
    """A saved classifier's task, with a few plain sentences where a node would have its data."""
    tokenizer, model = _tokenizer(str(folder)), saved_classifier(folder)
    task = TextTask(
        partial(saved_classifier, folder),
        tokenizer,
        model.config.num_labels,
        *_embedding_sizes(model),
    )
    subjects = ("The report", "Our second visit", "Each of the four trials", "This morning's train")
    endings = ("took longer than planned.", "began in March.", "was a success.", "had no effect.")
    rows = [Row([f"{subject} {ending}"], folder) for subject in subjects for ending in endings]
    return task, Samples(_tokenise(tokenizer, rows, 32), torch.zeros(len(rows), dtype=torch.int64))


def _embedding_sizes(model: Any) -> tuple[int, float]:
    table = model.get_input_embeddings().weight.detach()
    return table.shape[1], float(table.norm(dim=1).median())


def _tokenizer(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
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
            options.model, num_labels=classes, pad_token_id=pad, **_SAFELY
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
    width = min(limit, max(map(len, encoded)) + _SPARE_TOKENS)
    return torch.tensor([ids + [PAD] * (width - len(ids)) for ids in encoded], dtype=torch.int32)
