"""`peerward.classifier`: the short way to make a task, for inputs with one label each."""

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
from peerward.tasks.base import Classification, Data, Samples, TaskOptions, Workload
from peerward.tasks.batches import target_key
from peerward.tasks.labels import MAX_CLASSES, Classes
from peerward.tasks.outputs import as_logits, main_output
from peerward.tasks.streaming import Rows, Stream, as_data
from peerward.tasks.tensors import TensorClassifier, extremes_of
from peerward.tasks.user_task import Task, cut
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
    return _Classifier(model, train, test, loss, classes=classes)


class _Classifier(Task):
    def _workload(self, options: TaskOptions, renumber: bool) -> Workload:
        model = self._trial_model()
        train, test = _Split.read(self.train, "train"), _Split.read(self.test, "test")
        shape = tuple(train.example.shape[1:])
        if shape != test.example.shape[1:]:
            raise InputError(
                f"Training inputs have shape {shape} and test inputs "
                f"{tuple(test.example.shape[1:])}. Give both the same."
            )
        with run_eagerly(model), torch.no_grad():
            dtype, outputs = _try_inputs(model, train.example)
            example = train.example.to(dtype)
            criterion = self.loss and _fitted(self.loss, model, example)
        setting = self.classes
        if setting is not None:
            setting = int(setting) if _is_count(setting) else list(setting)
        found = [train.values[code] for code in train.codes[:100_000].tolist()] + train.values
        known = Classes(setting, found, test.values, outputs=outputs)
        task = TensorClassifier.within(
            train.extremes,
            shape,
            known.count,
            class_names=known.names,
            forward=_forward,
            criterion=criterion,
        )
        return Workload(
            self.model,
            Classification(task, partial(_samples, known, dtype)),
            cut(train.labelled(known, dtype, "Training"), options, "train_size"),
            cut(test.labelled(known, dtype, "Test"), options, "test_size"),
            description=known.describe() | {"input": {"shape": shape, "dtype": str(dtype)}},
        )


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


def _samples(known: Classes, dtype: torch.dtype, batch: Any) -> Samples:
    inputs, labels = _columns(batch, "streamed")
    return Samples(inputs.to(dtype), known.encode(labels, lambda _: "A batch").to(inputs.device))


@dataclass(frozen=True, eq=False)
class _Split:
    """What one pass over a split has shown. Sample i has the label `values[codes[i]]`."""

    data: Rows | Stream | Tensor
    example: Tensor
    values: list[Any]
    codes: Tensor
    extremes: Tensor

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
        extremes = None
        for inputs, labels in parts:
            if example is None:
                example = inputs[[0, -1]].clone()
            extremes = extremes_of(inputs, extremes)
            if not extremes.isfinite().all():
                raise InputError(f"The {split} inputs hold NaN or infinity. Remove those samples.")
            codes.extend(index.setdefault(label, len(index)) for label in labels)
            fraction = next((v for v in labels if isinstance(v, float) and v % 1 > 0), None)
            if len(index) > MAX_CLASSES or (fraction is not None and len(index) > _SCAN_BATCH):
                raise InputError(
                    f"The {split} labels take over {len(index) - 1:,} values, such as "
                    f"{labels[0]!r}. For regression, use peerward.Task."
                )
        if example is None or extremes is None:
            raise InputError(f"The {split} data is empty.")
        return cls(data, example, list(index), torch.frombuffer(codes, dtype=torch.int32), extremes)

    def labelled(self, known: Classes, dtype: torch.dtype, name: str) -> Data:
        def where(code: int) -> str:
            return f"{name} sample {int((self.codes == code).nonzero()[0])}"

        labels = known.encode(self.values, where)[self.codes]
        if isinstance(self.data, Tensor):
            return Samples(self.data.to(dtype), labels)
        if self.data.loader.batch_sampler is None:
            # Each row of such a loader is a whole batch, so it has no one label.
            return self.data
        if isinstance(self.data, Stream):
            return replace(self.data, positions=torch.arange(len(labels)), labels=labels)
        return replace(self.data, labels=labels)
