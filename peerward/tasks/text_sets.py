"""Text tasks: a table of texts and labels, and a Hugging Face model by name or folder."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError
from peerward.core.options import Count, Options, Positive
from peerward.tasks import meaning
from peerward.tasks.base import (
    PAD,
    Classification,
    Column,
    Data,
    DataOptions,
    Kind,
    Objective,
    Recipe,
    Samples,
    Source,
    Workload,
)
from peerward.tasks.pretrained import SAFELY, quiet_transformers
from peerward.tasks.splits import (
    Splits,
    classes_of,
    content_of,
    groups_of,
    labels_of,
    sample,
    table_splits,
)
from peerward.tasks.streaming import as_data
from peerward.tasks.tables import Row
from peerward.tasks.targets import LabelSets, kind_of, quantities
from peerward.tasks.text import SPARE_TOKENS, TextClassifier
from peerward.tasks.user_objective import UserObjective

# transformers' pipelines choose their last step by these names.
_PROBLEMS = {"multi-label": "multi_label_classification", "regression": "regression"}


class Lora(Options):
    rank: Count = 8
    alpha: Positive = 16.0
    modules: list[str] | None = None
    # With one frozen A for all nodes, the mean of their Bs gives the mean of their products.
    freeze_a: bool = False


class TextOptions(DataOptions):
    model: str = "distilbert/distilbert-base-uncased"
    max_tokens: Annotated[int, Field(ge=4, le=32_768)] = 128
    text_column: Column | Annotated[list[Column], Field(min_length=1, max_length=2)] = "text"
    kind: Kind | None = None
    lora: Lora | bool = False


class TextSet(Source):
    Options = TextOptions
    recipe = Recipe(rounds=15, epochs=1, optimizer="adamw", lr=5e-5, lr_decay=0.98, warmup=0.1)
    classes: tuple[str, ...] = ()

    def load(
        self,
        options: TextOptions,
        group_column: str | None,
        renumber: bool = True,
        private: bool = False,
    ) -> Workload:
        splits = _read(options, group_column)
        tokenizer = load_tokenizer(options.model)
        setting = options.classes or self.classes or None
        kind = options.kind or (
            "classification" if self.classes else kind_of(splits.train, options)
        )
        labelled = sample(splits.train, splits.test, options, content_of if private else None)
        names: tuple[str, ...] = ()
        if kind == "classification":
            classes = classes_of(setting, splits, renumber, _trained_outputs(options.model))
            targets = [labels_of(rows, classes) for rows in labelled]
            description, names = classes.describe(), classes.names
        elif kind == "multi-label":
            sets = LabelSets(splits.train, options)
            targets = [sets.encode(rows) for rows in labelled]
            description, names = sets.classes.describe() | {"kind": kind}, sets.classes.names
        else:
            both = quantities([*labelled[0], *labelled[1]], options).float()
            targets = list(both.split([len(rows) for rows in labelled]))
            description = {"classes": [str(options.label_column)], "kind": kind}
        build = self.rebuild(options, description)
        model = build().eval()
        task = TextClassifier.of(model, tokenizer, len(description["classes"]), names)
        ids = [_tokenise(tokenizer, rows, options.max_tokens) for rows in labelled]
        objective: Objective = Classification(task)
        data: list[Data] = [Samples(*pair) for pair in zip(ids, targets, strict=True)]
        if kind != "classification":
            data = [as_data(pair, "train") for pair in zip(ids, targets, strict=True)]
            trial, outputs = [(ids[0][:2], targets[0][:2])], partial(_outputs, task)
            objective = UserObjective(model, trial, None, outputs, kind=kind)
        return Workload(
            build,
            objective,
            data[0],
            data[1],
            groups_of(labelled[0]),
            description | {"preprocessing": {"max_tokens": options.max_tokens}},
            notes=splits.notes,
            in_words=lambda row: task.decode(row[row != PAD].tolist()),
            agreement=task.agreement() | meaning.of_tokenizer(tokenizer),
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


def _read(options: TextOptions, group_column: str | None) -> Splits:
    """A row's input is the list of its texts, of which a pair has two."""
    texts = options.text_column if isinstance(options.text_column, list) else [options.text_column]
    splits = table_splits(options, [texts[0], options.label_column, *texts[1:]], group_column)

    def gathered(row: Row) -> Row:
        first, label, *rest = row.cells
        more = len(texts) - 1
        return Row([[first, *rest[:more]], label, *rest[more:]], row.file, row.place)

    return Splits([*map(gathered, splits.train)], [*map(gathered, splits.test)], splits.notes)


def _outputs(task: TextClassifier, model: nn.Module, batch: Any) -> torch.Tensor:
    return task.logits(model, task.prepare(batch[0]))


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
    rows = [Row([[f"{subject} {ending}"]], folder) for subject in subjects for ending in endings]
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


def _classifier(options: TextOptions, classes: int, pad: int, problem: str | None) -> Any:
    from transformers import AutoModelForSequenceClassification

    keys = SAFELY | ({"problem_type": problem} if problem else {})
    try:
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
            options.model, num_labels=classes, pad_token_id=pad, **keys
        )
        return with_adapters(model, options.lora, "SEQ_CLS")
    except (OSError, ValueError, RuntimeError) as error:
        raise _unusable(options.model, error, classes) from None


def with_adapters(model: nn.Module, setting: Lora | bool, task_type: str) -> Any:
    if setting is False:
        return model
    from peft import LoraConfig, get_peft_model

    lora = Lora() if setting is True else setting
    adapters = LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.modules or "all-linear",
        # Before 0.22, PEFT takes the first layer of DistilBERT's head for one of the body.
        exclude_modules=["pre_classifier"]
        if hasattr(model, "pre_classifier") and not lora.modules
        else None,
    )
    with _without_bitsandbytes():
        adapted = get_peft_model(model, adapters)
    for name, weight in adapted.named_parameters():
        if lora.freeze_a and ".lora_A." in name:
            weight.requires_grad_(False)
    return adapted


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """PEFT imports it wherever it is installed, and that starts CUDA, which the nodes that are
    forked later could then not use. No built-in task needs it."""
    from peft import import_utils

    is_hidden = sys.modules.setdefault("bitsandbytes", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["bitsandbytes"]
            import_utils.is_bnb_available.cache_clear()
            import_utils.is_bnb_4bit_available.cache_clear()


def _unusable(name: str, error: Exception, classes: int | None = None) -> InputError:
    cause = str(error).strip().splitlines()[0]
    if "mismatch" in cause:
        cause = f"its head was trained for another number of classes than this task's {classes}."
    return InputError(
        f"Cannot use task.model '{name}': {cause} Give a Hugging Face name, or a folder with "
        "a tokenizer and safetensors weights."
    )


def _tokenise(tokenizer: Any, rows: list[Row], limit: int) -> torch.Tensor:
    texts = [["" if cell is None else str(cell).strip() for cell in row.cells[0]] for row in rows]
    for row, parts in zip(rows, texts, strict=True):
        if not any(parts):
            raise InputError(f"{row.where} has no text. Fill or remove the row.")
    columns = map(list, zip(*texts, strict=True))
    encoded = tokenizer(*columns, truncation=True, max_length=limit)["input_ids"]
    width = min(limit, max(map(len, encoded)) + SPARE_TOKENS)
    return torch.tensor([ids + [PAD] * (width - len(ids)) for ids in encoded], dtype=torch.int32)
