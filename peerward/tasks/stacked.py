"""Trains several nodes' copies of a small classifier as one batch, which keeps a GPU busy.

The copies' tensors are stacked, and `torch.vmap` runs the model on each copy's own batch. Each copy
meets the batches that it would alone, in the same order, so the results agree to rounding.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from peerward.core.state import State, generator
from peerward.tasks.base import Classifier, Recipe, Samples, TrainingHook, training_order
from peerward.tasks.training import Optimiser, set_training
from peerward.tasks.working_models import WorkingModels


@dataclass(frozen=True, eq=False)
class Learner:
    """One node's round of training. `seed` gives the order of its batches."""

    state: State
    data: Samples
    hook: TrainingHook
    seed: int


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, task: Classifier) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with _AnyLayout():
            return self._task.training_loss(self.model, inputs, labels).mean()


class _AnyLayout(torch.overrides.TorchFunctionMode):
    """`vmap` refuses to lay a batch out as channels last, which changes no value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: value for key, value in (kwargs or {}).items() if key != "memory_format"}
        return func(*args, **keywords)


class _Stack:
    """The tensors of several states, each with one more dimension in front."""

    def __init__(self, models: WorkingModels, states: Sequence[State]) -> None:
        self._schema = schema = models.schema
        self._loss = _Loss(models.model, models.task)
        vectors = torch.stack([state.vector for state in states])
        extras = torch.stack([state.extras for state in states])
        self.parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        for entry in schema.floats:
            values = vectors[:, entry.span].reshape(len(states), *entry.shape).contiguous()
            if entry in schema.buffers:
                self._buffers[entry.name] = values
            else:
                self.parameters[entry.name] = nn.Parameter(values)
        for entry in schema.others:
            values = extras[:, entry.span].flatten().clone().view(entry.dtype)
            self._buffers[entry.name] = values.view(len(states), *entry.shape)

    def losses(self, rows: Tensor | None, inputs: Tensor, labels: Tensor) -> Tensor:
        """Of the copies in these rows, or of all. It updates their running statistics."""
        tensors = self.parameters | self._buffers
        if rows is not None:
            tensors = {name: tensor[rows] for name, tensor in tensors.items()}
        losses = vmap(self._loss_of_one, randomness="different")(tensors, inputs, labels)
        for name, buffer in self._buffers.items() if rows is not None else ():
            buffer[rows] = tensors[name]
        return losses

    def _loss_of_one(self, tensors: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        named = {f"model.{name}": tensor for name, tensor in tensors.items()}
        return functional_call(self._loss, named, (inputs, labels))

    def state(self, row: int) -> State:
        tensors = self.parameters | self._buffers
        return self._schema.read_tensors({name: each[row] for name, each in tensors.items()})


def train_stacked(
    models: WorkingModels, learners: Sequence[Learner], recipe: Recipe, number: int
) -> list[tuple[State, float]]:
    """Each learner's state after the round, and its last epoch's mean loss.

    All take their steps together, so that one optimiser serves. A state is read after its own last
    step, and what later steps do to that copy does not count.
    """
    stack, data = _Stack(models, [each.state for each in learners]), _joined(learners)
    optimiser = Optimiser(nn.ParameterList(stack.parameters.values()), recipe)
    optimiser.begin_round(number, None)
    set_training(models.model, models.frozen_norms)
    batches, states = _batches(learners, recipe), dict[int, State]()
    losses = torch.zeros(max(map(len, batches)), len(learners), device=models.device)
    for step in range(len(losses)):
        for group in _by_batch_size(batches, step):
            rows = None if len(group) == len(learners) else torch.tensor(group).to(models.device)
            chosen = torch.stack([batches[at][step] for at in group]).to(models.device)
            hooks = [learners[at].hook for at in group]
            found = stack.losses(rows, *_prepared(models.task, data, chosen, hooks))
            found.sum().backward()
            losses[step, slice(None) if rows is None else rows] = found.detach().to(losses)
        optimiser.step(losses[step])
        states |= {at: stack.state(at) for at, own in enumerate(batches) if len(own) == step + 1}
    last_epochs = (
        of_one[len(own) - len(own) // recipe.epochs : len(own)]
        for of_one, own in zip(losses.T.cpu(), batches, strict=True)
    )
    return [(states[at], float(each.mean())) for at, each in enumerate(last_epochs)]


def _joined(learners: Sequence[Learner]) -> Samples:
    return Samples.joined([each.data for each in learners])


def _batches(learners: Sequence[Learner], recipe: Recipe) -> list[list[Tensor]]:
    """Each learner's batches over all its epochs, as rows of the joined data."""
    batches, first = [], 0
    for learner in learners:
        count, rng = len(learner.data), generator(learner.seed)
        epochs = [training_order(count, recipe.batch_size, rng) for _ in range(recipe.epochs)]
        batches.append([rows + first for epoch in epochs for rows in epoch])
        first += count
    return batches


def _by_batch_size(batches: list[list[Tensor]], step: int) -> list[list[int]]:
    """The learners that take this step. Padding a short batch would change BatchNorm's result."""
    groups = defaultdict(list)
    for at, own in enumerate(batches):
        if step < len(own):
            groups[len(own[step])].append(at)
    return list(groups.values())


def _prepared(
    task: Classifier, data: Samples, chosen: Tensor, hooks: list[TrainingHook]
) -> tuple[Tensor, Tensor]:
    """Inputs and labels, with a row for each learner."""
    samples = data[chosen.flatten()]
    inputs = task.prepare(samples.inputs).unflatten(0, chosen.shape)
    labels = samples.labels.view(chosen.shape)
    for at, hook in enumerate(hooks):
        if type(hook) is not TrainingHook:
            inputs[at], labels[at] = hook.batch(inputs[at], labels[at])
    return inputs, labels
