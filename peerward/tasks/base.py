"""What a task is. A `Task` holds no data, so a rule that is given one cannot see the test set."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.options import Count, Options

Optimizer = Literal["adam", "adamw", "sgd"]
# A batch as `Task.prepare` makes it: a float tensor, or a text task's `Tokens`.
Batch = Any


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Samples":
        return Samples(self.inputs[index], self.labels[index])

    def to(self, device: torch.device) -> "Samples":
        return Samples(self.inputs.to(device), self.labels.to(device))

    def draw(self, count: int, rng: torch.Generator) -> "Samples":
        return self[torch.randperm(len(self), generator=rng)[:count]]


@dataclass(frozen=True)
class Recipe:
    rounds: int = 15
    epochs: int = 1
    batch_size: int = 32
    optimizer: Optimizer = "adam"
    lr: float = 1e-3
    momentum: float = 0.9
    lr_decay: float = 1.0
    warmup: float | None = None


class TrainingHook:
    """How a rule or an attack changes one round of training. This one changes nothing."""

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        return inputs, labels

    def penalty(self, model: nn.Module) -> Tensor | float:
        return 0.0


class Task(ABC):
    """A classifier, its loss, and how to probe it."""

    classes: int
    # The smoothing score's κ, and how many samples one forward pass takes when scoring.
    kappa: float
    eval_batch: int = 128

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model, drawn from torch's global generator."""

    @abstractmethod
    def prepare(self, inputs: Tensor) -> Batch:
        """Stored inputs as the model takes them."""

    @abstractmethod
    def choose(self, rows: Tensor, marked: Batch, plain: Batch) -> Batch:
        """The samples of `marked` where `rows` is true, and those of `plain` elsewhere."""

    @abstractmethod
    def logits(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    @abstractmethod
    def probes(self, rng: torch.Generator, device: torch.device) -> Batch:
        """Inputs unlike any real one, on which a clean model should be unsure."""

    @abstractmethod
    def smoothed(self, model: nn.Module, own: Batch, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Logits for one input, and for its noisy draws."""

    @abstractmethod
    def hidden(self, model: nn.Module, batch: Batch) -> Tensor:
        """Pre-activations of the last hidden layer, one row a sample."""

    @abstractmethod
    def agreement(self) -> dict[str, str]:
        """What two sites must share, beyond the model's shapes, for their states to be mixable."""


@dataclass(frozen=True, eq=False)
class Workload:
    """A task with its data. `groups` numbers each training sample's value of a column."""

    task: Task
    train: Samples
    test: Samples
    groups: Tensor | None = None


class TaskOptions(Options):
    name: str
    train_size: Count | None = None
    test_size: Count | None = None


class DataOptions(TaskOptions):
    data: Path | None = None
    classes: Count | list[str | int] | None = None
    label_column: str = "label"


class Source(ABC):
    """A named task: its settings, its training recipe, and how to load it."""

    Options: ClassVar[type[TaskOptions]] = TaskOptions
    recipe: ClassVar[Recipe] = Recipe()

    @abstractmethod
    def load(self, options: Any, group_column: str | None) -> Workload: ...
