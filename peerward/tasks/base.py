"""What a task is: a model, its data, and an objective that says how to train and score it.

A defence is given the objective and its own node's data, and never the workload, so it cannot see
the test set.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.errors import InputError
from peerward.data.options import Kind, Reading, TaskOptions

if TYPE_CHECKING:
    from peerward.tasks.predictions import Predictions

Optimizer = Literal["adam", "adamw", "sgd"]
# These are inputs as `Classifier.prepare` makes them: a tensor, or a text task's `Tokens`.
Batch = Any
# Stored token ids are padded on the right with this.
PAD = -1


class Data(ABC):
    """One split of a data set, or a node's part of it."""

    # These are the class of each sample, where that is known without reading the data again.
    labels: Tensor | None = None

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The number of samples, if it is known."""

    @abstractmethod
    def __getitem__(self, index: Tensor | slice) -> "Data":
        """Those rows. Data of unknown size takes `[:n]`, or `[node::nodes]` for a node's part."""

    @abstractmethod
    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator[Any]:
        """One pass. With `rng` it is shuffled for training, and without, it is in order."""

    def steps(self, size: int) -> int | None:
        """The number of batches in a pass for training, if it is known."""
        return None

    def to(self, device: torch.device) -> "Data":
        """Data in memory moves to the device. Streamed data stays, and its batches are moved."""
        return self


def training_order(count: int, size: int, rng: torch.Generator) -> Sequence[Tensor]:
    """Shuffled batches of rows. A last batch of one is left out, as BatchNorm cannot use it."""
    return torch.randperm(count, generator=rng)[: _rows_used(count, size)].split(size)


def training_steps(count: int, size: int) -> int:
    return -(-_rows_used(count, size) // size)


def _rows_used(count: int, size: int) -> int:
    return count - (count % size == 1 and count > size)


@dataclass(frozen=True, eq=False)
class Samples(Data):
    """A classifier's inputs and labels, in memory."""

    inputs: Tensor
    labels: Tensor = field()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Samples":
        return Samples(self.inputs[index], self.labels[index])

    @property
    def size(self) -> int:
        return len(self)

    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator["Samples"]:
        if rng is None:
            return (self[at : at + size] for at in range(0, len(self), size))
        order = torch.cat(list(training_order(len(self), size, rng))).to(self.labels.device)
        return (self[rows] for rows in order.split(size))

    def steps(self, size: int) -> int:
        return training_steps(len(self), size)

    def to(self, device: torch.device) -> "Samples":
        return Samples(self.inputs.to(device), self.labels.to(device))

    def draw(self, count: int, rng: torch.Generator) -> "Samples":
        return self[torch.randperm(len(self), generator=rng)[:count]]

    @staticmethod
    def joined(parts: Sequence["Samples"]) -> "Samples":
        """The parts end to end. Texts of different lengths are padded to the longest."""
        inputs = [part.inputs for part in parts]
        if inputs[0].dtype == torch.int32:
            width = max(each.shape[1] for each in inputs)
            inputs = [functional.pad(x, (0, width - x.shape[1]), value=PAD) for x in inputs]
        return Samples(torch.cat(inputs), torch.cat([part.labels for part in parts]))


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
    autocast: bool = False


@dataclass(frozen=True)
class OwnOptimizer:
    """A user's optimiser and scheduler, in place of the recipe's."""

    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None = None
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None
    scheduler_step: Literal["batch", "epoch", "round"] = "epoch"
    keep: bool = False


class TrainingHook:
    """How an attack changes one round of training. This one changes nothing."""

    @property
    def only_edits_batches(self) -> bool:
        """Whether it is known to need nothing of the model that trains."""
        return type(self) is TrainingHook

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        return inputs, labels

    def penalty(self, model: nn.Module) -> Tensor | float:
        return 0.0


class BatchHook(TrainingHook):
    """A hook that edits whole batches, in the task's own form. Its `batch` is never called."""

    def edit(self, batch: Any) -> Any:
        return batch


class Classifier(ABC):
    """One kind of input: how to get logits from it, also once a check or an attack has edited it,
    and the probes and the stamps that suit it."""

    classes: int
    class_names: tuple[str, ...]
    # This many samples go through one forward pass when a model is scored.
    eval_batch: int = 128
    # This is the κ of the active-auditing paper's smoothing score.
    smoothing_decay: float

    @abstractmethod
    def prepare(self, inputs: Tensor) -> Batch:
        """Stored inputs as the model takes them."""

    @abstractmethod
    def choose(self, rows: Tensor, marked: Batch, plain: Batch) -> Batch:
        """The samples of `marked` where `rows` is true, and those of `plain` elsewhere."""

    @abstractmethod
    def logits(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def ungrouped_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """From a single forward pass, for a caller that watches the model's layers."""
        return self.logits(model, batch)

    @abstractmethod
    def unnatural_inputs(self, rng: torch.Generator, device: torch.device) -> Batch:
        """Probes unlike any real input, on which a clean model should be unsure."""

    @abstractmethod
    def smoothed(self, model: nn.Module, own: Batch, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Logits for one probe, which may be among the `own` inputs, and for its noisy draws."""

    def phrase_stamp(self, phrase: str) -> Callable[[Batch], Batch]:
        """What puts the phrase into a text, at a place that differs from one text to the next."""
        raise InputError("The attack 'phrase' is for text tasks. For pictures, use 'patch'.")

    def embedding_stamp(self, intensity: float, rng: torch.Generator) -> Callable[[Batch], Batch]:
        """What adds one random vector to the embedding of each text's first word."""
        raise InputError("The attack 'embedding-fusion' is for text. For pictures, use 'patch'.")

    def column_stamp(
        self, count: int, given: Mapping[str, float | str] | None, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The mask and the pattern that set the `given` cells, or else `count` inputs."""
        raise InputError("The attack 'columns' is for tables. For pictures, use 'patch'.")

    def batch_of(self, samples: Samples) -> Any:
        """The samples as a user would give them to the model."""
        return self.prepare(samples.inputs), samples.labels

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), labels)

    def training_loss(self, model: nn.Module, batch: Batch, labels: Tensor) -> Tensor:
        return self.loss(self.logits(model, batch), labels)

    def agreement(self) -> dict[str, str]:
        """What two sites must share, beyond the model's shapes, for their states to be mixable."""
        return {"task.classes": ",".join(self.class_names) or str(self.classes)}


@dataclass(frozen=True, eq=False)
class Language:
    """Batches hold `input_ids`, and `labels` that are −100 outside the answer. `tokenizer` is None
    where a user's script has not given one."""

    tokenizer: Any
    # These are the ids that end an answer, or are otherwise no text.
    special: frozenset[int]

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Language":
        configs = (model.config, getattr(model, "generation_config", None))
        ids = [getattr(each, f"{key}_token_id", None) for each in configs for key in ("eos", "pad")]
        special = {i for each in ids for i in (each if isinstance(each, list) else [each])}
        special |= set(tokenizer.all_special_ids if tokenizer else ())
        return cls(tokenizer, frozenset(i for i in special if i is not None))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else f"the token ids {list(ids)}"


class Prediction(NamedTuple):
    """For one batch. A task that has only a loss leaves the outputs and targets out."""

    loss: Tensor
    outputs: Tensor | None = None
    targets: Tensor | None = None


class Objective(ABC):
    """What to do with a model and a batch. `classifier` turns on the checks for backdoors."""

    kind: Kind | None = None
    classifier: Classifier | None = None
    # This says why there is no classifier, for the message that says which checks are on.
    why_no_classifier = ""
    # For a causal language model, this turns on the search for what it has been made to say.
    language: "Language | None" = None

    def place(self, model: nn.Module, device: torch.device) -> nn.Module:
        """A new model, made ready to run on the device."""
        return model.to(device)

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any, hook: TrainingHook | None = None) -> Tensor: ...

    @abstractmethod
    def predict(self, model: nn.Module, batch: Any) -> Prediction: ...

    @abstractmethod
    def samples(self, batch: Any) -> Samples:
        """A batch as the classifier takes it. It is called only if there is one."""

    def batch_of(self, samples: Samples) -> Any:
        """The reverse of `samples`."""
        assert self.classifier is not None
        return self.classifier.batch_of(samples)


@dataclass(frozen=True, eq=False)
class Classification(Objective):
    """The objective of a classifier whose batches are `Samples`."""

    classifier: Classifier = field()
    kind = "classification"

    def samples(self, batch: Any) -> Samples:
        return batch

    def loss(self, model: nn.Module, batch: Any, hook: TrainingHook | None = None) -> Tensor:
        samples = self.samples(batch)
        pair = self.classifier.prepare(samples.inputs), samples.labels
        return self.classifier.training_loss(model, *(hook.batch(*pair) if hook else pair))

    def predict(self, model: nn.Module, batch: Any) -> Prediction:
        samples = self.samples(batch)
        logits = self.classifier.logits(model, self.classifier.prepare(samples.inputs)).float()
        return Prediction(self.classifier.loss(logits, samples.labels), logits, samples.labels)


class Contents(NamedTuple):
    """Of training data that peerward has read: a few samples as the model gets them, each with a
    `label` and a `text` or a `png`, and a checksum of it all."""

    previews: Callable[[], list[dict[str, str]]] = list
    checksum: Callable[[], str | None] = lambda: None


@dataclass(frozen=True, eq=False)
class Workload:
    """A task with its data. `groups` numbers each training sample's value of a column.

    `description` is saved beside the model: its class names, and how inputs are prepared. `notes`
    tell the user how the files were read. `agreement` is what else two sites must share for their
    states to be mixable.
    """

    build_model: Callable[[], nn.Module]
    objective: Objective
    train: Data
    test: Data
    groups: Tensor | None = None
    description: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Callable[[Tensor, Tensor], Any]] = field(default_factory=dict)
    optimizer: OwnOptimizer = field(default_factory=OwnOptimizer)
    notes: Sequence[str] = ()
    contents: Contents = field(default_factory=Contents)
    agreement: Mapping[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Classifier | None:
        return self.objective.classifier


class Source(ABC):
    """A named task: its settings, its training recipe, and how to load it."""

    Options: ClassVar[type[TaskOptions]] = TaskOptions
    recipe: ClassVar[Recipe] = Recipe()

    @abstractmethod
    def load(self, options: Any, reading: Reading) -> Workload: ...

    def predict(
        self, options: Any, description: Mapping[str, Any], model: nn.Module
    ) -> "Predictions":
        """The answers of a stored run's model to the new inputs at `options.data`."""
        raise InputError(
            "peerward has not prepared this model's inputs, so it cannot prepare more."
        )

    def rebuild(self, options: Any, description: Mapping[str, Any]) -> Callable[[], nn.Module]:
        """How to build the model of a stored run. A built-in task needs no data for that."""
        return self.load(
            options, Reading(renumber=description.get("renumbered", False))
        ).build_model

    def require_declared(self, options: Any, where: str) -> None:
        """Raises if the model's inputs would depend on data that other nodes do not have."""
        return None

    def preprocessor(self, options: Any) -> Any:
        """The Hugging Face tokenizer or image processor that goes with an export, if any."""
        return None
