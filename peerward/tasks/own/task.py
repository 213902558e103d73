"""`peerward.Task`: a user's own model, data and loss, for an experiment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch
from pydantic import ConfigDict
from torch import Tensor, nn

from peerward.core.errors import InputError, unknown, users_code
from peerward.core.machine import CPU
from peerward.core.options import call_with
from peerward.core.randomness import seeded
from peerward.core.state import Schema, generator
from peerward.data.holdout import check_size
from peerward.data.labels import tidy
from peerward.data.options import Kind, Reading, TaskOptions
from peerward.tasks.base import (
    Classification,
    Data,
    Objective,
    OwnOptimizer,
    Samples,
    Source,
    Workload,
)
from peerward.tasks.batches import audit_sample
from peerward.tasks.own.objective import UserObjective
from peerward.tasks.own.streaming import as_data
from peerward.tasks.working_models import run_eagerly

_TRIAL_BATCH = 32


@dataclass(frozen=True, eq=False)
class Task:
    """A task for an experiment. docs/extending.md describes each argument.

    `model` builds a new model. `train` and `test` are each a tuple of arrays, a Dataset, an
    IterableDataset or a DataLoader, and are read afresh on every pass.
    """

    model: Callable[[], nn.Module]
    train: Any
    test: Any
    loss: Callable[..., Tensor] | None = None
    kind: Kind | None = field(default=None, kw_only=True)
    outputs: Callable[[nn.Module, Any], Any] | None = field(default=None, kw_only=True)
    targets: Callable[[Any], Tensor] | None = field(default=None, kw_only=True)
    metrics: Mapping[str, Callable[[Tensor, Tensor], Any]] | None = field(
        default=None, kw_only=True
    )
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None = field(
        default=None, kw_only=True
    )
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = field(default=None, kw_only=True)
    scheduler_step: Literal["batch", "epoch", "round"] = field(default="epoch", kw_only=True)
    keep_optimizer: bool = field(default=False, kw_only=True)
    classes: Any = field(default=None, kw_only=True)
    tokenizer: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _require_function(self.model)
        if self.kind not in (None, *get_args(Kind)):
            raise unknown("kind of task", self.kind, get_args(Kind))
        if self.scheduler_step not in ("batch", "epoch", "round"):
            raise unknown("scheduler_step", self.scheduler_step, ("batch", "epoch", "round"))
        metrics = self.metrics or {}
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise InputError("metrics must be a dict from names to function(outputs, targets).")

    def _workload(self, options: TaskOptions) -> Workload:
        model = trial_model(self.model)
        with users_code("The data cannot be read", "Check that it can be read more than once."):
            train = cut(as_data(self.train, "train"), options, "train_size")
            test = cut(as_data(self.test, "test"), options, "test_size")
            batches = audit_sample(train.batches(_TRIAL_BATCH, generator(0)))
        if not batches:
            raise InputError("The training data is empty.")
        with run_eagerly(model):
            objective = UserObjective(
                model, batches, self.loss, self.outputs, self.targets, self.kind, self.tokenizer
            )
        if self.metrics and not objective.predicts:
            raise InputError(
                "The metrics need outputs and targets, and the batches are not of a usual form. "
                "Give outputs=, a function(model, batch), and targets=, a function(batch)."
            )
        names = [] if self.classes is None else [str(name) for name in self.classes]
        description: dict[str, Any] = {"classes": names} if names else {}
        used: Objective = objective
        if isinstance(train, Samples) and objective.classifier and not self.loss:
            # These need none of the user's code but the model, so a GPU can train many at once.
            used = Classification(objective.classifier)
        if example := objective.sole_input:
            description["input"] = example
        return Workload(
            self.model,
            used,
            train,
            test,
            description=description,
            agreement={"task.classes": ",".join(map(tidy, names))} if names else {},
            metrics={str(name): metric for name, metric in (self.metrics or {}).items()},
            optimizer=OwnOptimizer(
                self.optimizer, self.scheduler, self.scheduler_step, self.keep_optimizer
            ),
        )


def _require_function(model: object) -> None:
    if isinstance(model, nn.Module) or not callable(model):
        raise InputError("A task takes a function that builds the model, such as its class.")


def trial_model(build: Callable[[], nn.Module]) -> nn.Module:
    _require_function(build)
    with users_code("The model cannot be built", "It is called with no arguments."):
        model = build()
    if not isinstance(model, nn.Module):
        raise InputError(f"The model's function returns {type(model).__name__}, not a Module.")
    Schema(model)
    return model.eval()


def cut(data: Data, options: TaskOptions, key: str) -> Data:
    """The rows in a fixed random order, cut to size. Of a stream, it takes the first."""
    wanted = getattr(options, key)
    if data.size is None:
        return data[:wanted] if wanted else data
    if not data.size:
        raise InputError(f"The {key.removesuffix('_size')} data is empty.")
    check_size(options, key, data.size)
    return data[torch.from_numpy(np.random.RandomState(0).permutation(data.size))[:wanted]]


class UserOptions(TaskOptions):
    model_config = ConfigDict(extra="allow")


class UserSource(Source):
    """A function, named `module:name` in the settings, that returns a `Task`."""

    Options = UserOptions

    def __init__(self, factory: Callable[..., object]) -> None:
        self._factory = factory

    def load(self, options: UserOptions, reading: Reading) -> Workload:
        # Every process must get the same samples.
        with seeded(0, CPU):
            made = call_with(self._factory, options, "task")()
            if not isinstance(made, Task):
                raise InputError(
                    f"{options.name} must return peerward.Task(...) or peerward.classifier(...)."
                )
            return made._workload(options)
