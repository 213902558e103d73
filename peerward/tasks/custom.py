"""A user's own task: a function, named `module:name`, that returns `classifier(...)`."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import ConfigDict
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from peerward.core.errors import InputError
from peerward.core.options import call_with
from peerward.core.state import magnitude
from peerward.tasks.base import Samples, Source, TaskOptions, Workload
from peerward.tasks.images import ImageTask
from peerward.tasks.labels import Classes
from peerward.tasks.splits import sample

Data = tuple[Any, Any] | Dataset[Any] | DataLoader[Any]


def classifier(
    model: Callable[[], nn.Module],
    train: Data,
    test: Data,
    *,
    classes: int | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Workload:
    """A task from a function that builds the model, and data as the model takes it.

    Each split is an (inputs, labels) pair, a Dataset or a DataLoader, and is read once, into
    memory. The model maps a batch of float inputs to one logit a class.
    """
    if isinstance(model, nn.Module) or not callable(model):
        raise InputError("classifier() takes a function that builds the model, such as its class.")
    (inputs, labels), (test_inputs, test_labels) = _read(train, "train"), _read(test, "test")
    if inputs.shape[1:] != test_inputs.shape[1:]:
        raise InputError(
            f"Training inputs have shape {tuple(inputs.shape[1:])} and test inputs "
            f"{tuple(test_inputs.shape[1:])}. Give both the same."
        )
    known = Classes(classes, labels)
    # Triggers are drawn within the range of the data, as if its least value were black.
    low, high = (float(bound) for bound in torch.aminmax(inputs))
    span = high - low or 1.0
    task = ImageTask(
        model,
        tuple(inputs.shape[1:]),
        known.count,
        mean=(-low / span,),
        deviation=(1 / span,),
        criterion=loss,
        channels_last=False,  # It would break a model that calls `view`.
    )
    return Workload(
        task,
        Samples(inputs, known.encode(labels, lambda row: f"Training sample {row}")),
        Samples(test_inputs, known.encode(test_labels, lambda row: f"Test sample {row}")),
    )


def _read(data: Data, split: str) -> tuple[Tensor, list[Any]]:
    try:
        if isinstance(data, Dataset):
            data = DataLoader(data, batch_size=256)
        if isinstance(data, DataLoader):
            inputs, labels = (torch.cat(column) for column in zip(*data, strict=True))
        else:
            inputs, labels = (torch.as_tensor(column) for column in data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The {split} data is not pairs of an input and a label: {error}"
        ) from None
    if inputs.ndim < 2 or labels.ndim != 1 or len(inputs) != len(labels) or not len(labels):
        raise InputError(
            f"The {split} data has inputs of shape {tuple(inputs.shape)} and labels of shape "
            f"{tuple(labels.shape)}. Give one row of each for every sample."
        )
    inputs = inputs.detach().float()
    if not magnitude(inputs) < float("inf"):
        raise InputError(f"The {split} inputs hold NaN or infinity. Remove those samples.")
    return inputs, labels.tolist()


class CustomOptions(TaskOptions):
    model_config = ConfigDict(extra="allow")


class Custom(Source):
    Options = CustomOptions

    def __init__(self, factory: Callable[..., object]) -> None:
        self._factory = factory

    def load(self, options: CustomOptions, group_column: str | None) -> Workload:
        with torch.random.fork_rng(devices=[]):  # Every process must get the same samples.
            torch.default_generator.manual_seed(0)
            made = call_with(self._factory, options, "task")()
        if not isinstance(made, Workload):
            raise InputError(f"{options.name} must return peerward.classifier(...).")
        train, test = sample(range(len(made.train)), range(len(made.test)), options)
        return Workload(made.task, made.train[torch.tensor(train)], made.test[torch.tensor(test)])
