"""`peerward.classifier`: the short way to make a task, for inputs with one label each."""

import copy
import numbers
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from peerward.core.errors import InputError, users_code
from peerward.data.labels import MAX_CLASSES, Classes, tidy
from peerward.tasks.base import Data, Samples
from peerward.tasks.batches import target_key
from peerward.tasks.outputs import as_logits, main_output
from peerward.tasks.own.streaming import Rows, Stream, as_data
from peerward.tasks.own.task import Task, trial_model
from peerward.tasks.working_models import run_eagerly

Criterion = Callable[[Any, Tensor], Tensor]
_SCAN_BATCH = 64


def classifier(
    model: Callable[[], nn.Module],
    train: Any,
    test: Any,
    *,
    classes: int | Sequence[str | int] | None = None,
    loss: Criterion | None = None,
) -> Task:
    """A task from a function that builds the model, and data as the model takes it.

    Each split is an (inputs, labels) pair, a Dataset or a DataLoader. Labels are numbers or
    names. The model gives one logit a class, or a single logit for two classes, and `loss` takes
    its output and the labels.
    """
    trial, splits = trial_model(model), [_Split.read(train, "train"), _Split.read(test, "test")]
    shapes = [tuple(split.example.shape[1:]) for split in splits]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"Training inputs have shape {shapes[0]} and test inputs {shapes[1]}. Give both one."
        )
    with run_eagerly(trial), torch.no_grad():
        dtype, outputs = _try_inputs(trial, splits[0].example)
        criterion = loss and _fitted(loss, trial, splits[0].example.to(dtype))
    if classes is not None:
        classes = int(classes) if _is_count(classes) else list(classes)  # type: ignore[arg-type]
    known = Classes(classes, splits[0].counts(), splits[1].counts(), outputs=outputs)
    if known.count != outputs:
        raise InputError(
            f"The model does not fit the task: it gives {outputs} logits for {known.count} "
            "classes. Give it one output a class, or set the task's classes."
        )
    return Task(
        model,
        splits[0].labelled(known, dtype, "Training"),
        splits[1].labelled(known, dtype, "Test"),
        criterion and partial(_loss, criterion),
        kind="classification",
        outputs=_outputs,
        classes=known.describe()["classes"],
    )


def _outputs(model: nn.Module, batch: Any) -> Tensor:
    """A model that calls `squeeze()` would lose the batch dimension of a single sample."""
    inputs = batch[0]
    doubled = torch.cat([inputs, inputs]) if len(inputs) == 1 else inputs
    return as_logits(_forward(model, doubled), len(doubled))[: len(inputs)]


def _loss(criterion: Criterion, model: nn.Module, batch: Any) -> Tensor:
    inputs, labels = (torch.cat([each, each]) for each in batch) if len(batch[0]) == 1 else batch
    return criterion(_forward(model, inputs), labels)


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def _forward(model: nn.Module, inputs: Tensor) -> Any:
    if inputs.is_floating_point():
        inputs = inputs.to(next(model.parameters()).dtype)
    return model(inputs)


def _try_inputs(model: nn.Module, example: Tensor) -> tuple[torch.dtype, int]:
    """The dtype in which inputs are stored, and the model's number of classes.

    Whole numbers become floats, unless the model looks them up, as an embedding does.
    """
    dtypes = [torch.float32] + [torch.int64] * (not example.is_floating_point())
    shape = "×".join(map(str, example.shape[1:])) or "one value"
    with users_code(f"The model does not fit the task's inputs of {shape}", "Change either."):
        for dtype in dtypes:
            try:
                return dtype, as_logits(_forward(model, example.to(dtype)), len(example)).shape[-1]
            except (RuntimeError, TypeError, IndexError):
                if dtype == dtypes[-1]:
                    raise
    raise AssertionError("the last dtype returns or raises")


def _fitted(loss: Criterion, model: nn.Module, example: Tensor) -> Criterion:
    """The user's loss, given the output and the labels in the first form that it accepts."""

    def like_output(output: Any, labels: Tensor) -> Tensor:
        logits = main_output(output)
        return loss(logits, labels.to(logits.dtype).view_as(logits))

    forms: list[Criterion] = [loss, lambda out, labels: loss(main_output(out), labels), like_output]
    output = _forward(model.train(), example)
    failures = []
    for form in forms:
        try:
            form(output, torch.zeros(len(example), dtype=torch.int64))
            return form
        except Exception as error:
            failures.append(error)
    with users_code("The loss fails", "It is called as loss(logits, labels)."):
        raise failures[0]


def _columns(batch: Any, split: str) -> tuple[Tensor, list[Any]]:
    """The inputs of a batch or of a whole split, and a plain list of its labels."""
    key = target_key(batch)
    if isinstance(batch, Mapping):
        others = [v for k, v in batch.items() if k != key and isinstance(v, Tensor)]
        inputs = max(others, key=torch.numel, default=None)
    else:
        inputs = None if key is None else batch[0]
    if key is None or inputs is None:
        raise InputError(
            f"The {split} data is not pairs of an input and a label. Use peerward.Task for others."
        )
    inputs = inputs.detach() if isinstance(inputs, Tensor) else torch.tensor(np.asarray(inputs))
    labels = batch[key] if isinstance(batch[key], Tensor) else np.asarray(batch[key])
    if inputs.is_complex():
        raise InputError(
            f"The {split} inputs are complex. Give torch.view_as_real(inputs), or use "
            "peerward.Task, which passes batches on as they are."
        )
    if not inputs.ndim or np.prod(labels.shape) != len(inputs):
        raise InputError(
            f"The {split} data has inputs of shape {tuple(inputs.shape)} and labels of shape "
            f"{tuple(labels.shape)}. Give one label a sample, or use peerward.Task for several."
        )
    return inputs, labels.reshape(-1).tolist()


def _pair(collate: Callable[[Any], Any], known: Classes, dtype: torch.dtype, rows: Any) -> Any:
    """A batch of a user's loader, as inputs and the indices of their classes."""
    inputs, labels = _columns(collate(rows), "streamed")
    return inputs.to(dtype), _indices(known, labels, lambda _: "A batch")


def _indices(known: Classes, labels: Sequence[Any], where: Callable[[int], str]) -> Tensor:
    found = [known.find(str(label).strip()) for label in labels]
    if -1 in found:
        raise known.unknown(where(found.index(-1)), labels[found.index(-1)])
    return torch.tensor(found, dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class _Split:
    """What one pass over a split has shown. Sample i has the label `values[codes[i]]`."""

    data: Rows | Stream | Tensor
    example: Tensor
    values: list[Any]
    codes: Tensor

    @classmethod
    def read(cls, source: Any, split: str) -> "_Split":
        with users_code(f"The {split} data cannot be read", "Give pairs of an input and a label."):
            if isinstance(source, Dataset | DataLoader) or len(source) != 2:
                data = as_data(source, split, own_batch_size=False)
                assert isinstance(data, Rows | Stream)
                parts = (_columns(b, split) for b in data.every_row().batches(_SCAN_BATCH))
                return cls._scan(data, parts, split)
            inputs, labels = _columns(source, split)
            return cls._scan(inputs, iter([(inputs, labels)] * bool(labels)), split)

    @classmethod
    def _scan(
        cls, data: Rows | Stream | Tensor, parts: Iterator[tuple[Tensor, list[Any]]], split: str
    ) -> "_Split":
        index: dict[Any, int] = {}
        codes, example = array("i"), None
        for inputs, labels in parts:
            if example is None:
                example = inputs[[0, -1]].clone()
            if not inputs.isfinite().all():
                raise InputError(f"The {split} inputs hold NaN or infinity. Remove those samples.")
            codes.extend(index.setdefault(label, len(index)) for label in labels)
            fraction = next((v for v in labels if isinstance(v, float) and v % 1 > 0), None)
            if len(index) > MAX_CLASSES or (fraction is not None and len(index) > _SCAN_BATCH):
                raise InputError(
                    f"The {split} labels take over {len(index) - 1:,} values, such as "
                    f"{labels[0]!r}. For regression, use peerward.Task."
                )
        if example is None:
            raise InputError(f"The {split} data is empty.")
        return cls(data, example, list(index), torch.frombuffer(codes, dtype=torch.int32))

    def counts(self) -> dict[str, int]:
        pairs = zip(self.values, self.codes.bincount().tolist(), strict=True)
        return {str(value).strip(): count for value, count in pairs if tidy(value)}

    def labelled(self, known: Classes, dtype: torch.dtype, name: str) -> Data:
        def where(code: int) -> str:
            return f"{name} sample {int((self.codes == code).nonzero()[0])}"

        labels = _indices(known, self.values, where)[self.codes]
        if isinstance(self.data, Tensor):
            return Samples(self.data.to(dtype), labels)
        loader = copy.copy(self.data.loader)
        loader.collate_fn = partial(_pair, loader.collate_fn, known, dtype)
        data = replace(self.data, loader=loader)
        if loader.batch_sampler is None:
            # Each row of such a loader is a whole batch, so it has no one label.
            return data
        if isinstance(data, Stream):
            return replace(data, positions=torch.arange(len(labels)), labels=labels)
        return replace(data, labels=labels)
