"""One round of local training."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.autocast import mixed_precision
from peerward.core.errors import InputError
from peerward.core.state import generator
from peerward.tasks.base import BatchHook, Data, Objective, OwnOptimizer, Recipe, TrainingHook
from peerward.tasks.batches import length_of, to_device


class Optimiser:
    """An optimiser with its learning rate: the recipe's, or a user's own with their scheduler."""

    def __init__(self, model: nn.Module, recipe: Recipe, own: OwnOptimizer | None = None) -> None:
        self._recipe, self._own = recipe, own or OwnOptimizer()
        self._model = model
        self._masters: list[tuple[Tensor, Tensor]] = []
        self._optimizer = self._own.optimizer(model) if self._own.optimizer else self._built_in()
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise InputError("optimizer must be a function(model) that returns a torch optimiser.")
        self._scheduler = self._own.scheduler and self._own.scheduler(self._optimizer)
        if self._own.optimizer:
            # An optimiser whose step needs a closure raises here, before any training.
            inspect.signature(type(self._optimizer).step).bind(self._optimizer)

    def _built_in(self) -> torch.optim.Optimizer:
        """Half precision loses small updates and Adam's second moment, so the optimiser works on
        float32 copies of such parameters."""
        parameters: list[Tensor] = []
        for parameter in filter(lambda p: p.requires_grad, self._model.parameters()):
            if parameter.element_size() < 4:
                self._masters.append((parameter, parameter.detach().float()))
            parameters.append(self._masters[-1][1] if parameter.element_size() < 4 else parameter)
        recipe = self._recipe
        if recipe.optimizer == "sgd":
            return torch.optim.SGD(parameters, recipe.lr, recipe.momentum)
        kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        return kind(parameters, recipe.lr, fused=True)

    def begin_round(self, number: int, steps: int | None) -> None:
        if steps is None and self._recipe.warmup is not None:
            raise InputError(
                "training.warmup needs the number of batches, which this data does not give. "
                "Remove it, or give the task a scheduler."
            )
        self._peak = self._recipe.lr * self._recipe.lr_decay ** (number - 1)
        self._step, self._steps = 0, (steps or 0) * self._recipe.epochs
        for parameter, master in self._masters:
            master.copy_(parameter.detach())

    @torch.no_grad()
    def step(self, loss: Tensor) -> None:
        if not (self._own.optimizer or self._scheduler):
            self._optimizer.param_groups[0]["lr"] = self._peak * self._ramp()
        for parameter, master in self._masters:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        self._optimizer.step()
        for parameter, master in self._masters:
            parameter.copy_(master)
        # A user's optimiser may hold only some of the parameters.
        (self._model if self._masters or self._own.optimizer else self._optimizer).zero_grad()
        self._step += 1
        self.end_of("batch", loss)

    def end_of(self, period: str, loss: Tensor) -> None:
        if self._scheduler and period == self._own.scheduler_step:
            on_plateau = isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            self._scheduler.step(*[float(loss)] * on_plateau)

    def _ramp(self) -> float:
        """With `warmup`, the rate climbs over that share of the steps and then falls linearly."""
        if self._recipe.warmup is None:
            return 1.0
        step, steps = self._step, self._steps
        rising = int(self._recipe.warmup * steps)
        return (step + 1) / (rising + 1) if step < rising else (steps - step) / (steps - rising)

    def parts(self) -> dict[str, Any]:
        """What must be checkpointed for the optimiser to be kept across a resume."""
        scheduler = {"scheduler": self._scheduler} if self._scheduler else {}
        return {"optimizer": self._optimizer, **scheduler}


def train(
    objective: Objective,
    model: nn.Module,
    data: Data,
    recipe: Recipe,
    hook: TrainingHook,
    number: int,
    seed: int,
    frozen_norms: Collection[str] = (),
    optimiser: Optimiser | None = None,
) -> float:
    """Trains in place, by default with a fresh optimiser. Returns the last epoch's mean loss."""
    rng, device = generator(seed), next(model.parameters()).device
    optimiser = optimiser or Optimiser(model, recipe)
    optimiser.begin_round(number, data.steps(recipe.batch_size))
    set_training(model, frozen_norms)
    for _ in range(recipe.epochs):
        total, steps = torch.zeros((), device=device), 0
        for batch in data.batches(recipe.batch_size, rng):
            statistics = _statistics_for_one(model) if length_of(batch) == 1 else ExitStack()
            with statistics, mixed_precision(device, recipe.autocast):
                loss = _loss(objective, model, to_device(batch, device), hook).mean()
            # A loss may be a constant on some batches, as a survival loss is without an event.
            if (whole := loss + hook.penalty(model)).requires_grad:
                whole.backward()
            optimiser.step(loss.detach())
            total, steps = total + loss.detach(), steps + 1
        if not steps:
            raise InputError(
                "A pass over a node's training data gave no batch. Use fewer nodes or a smaller "
                "batch, and check that the data can be read more than once."
            )
        optimiser.end_of("epoch", total / steps)
    optimiser.end_of("round", total / steps)
    return float(total) / steps


def _loss(objective: Objective, model: nn.Module, batch: Any, hook: TrainingHook) -> Tensor:
    if isinstance(hook, BatchHook):
        return objective.loss(model, hook.edit(batch))
    return objective.loss(model, batch, hook)


def set_training(model: nn.Module, frozen_norms: Collection[str]) -> None:
    """SyncBatchNorm stays in evaluation mode too, as it would wait for ranks that are not here."""
    model.train()
    for name, module in model.named_modules():
        if name in frozen_norms or isinstance(module, nn.SyncBatchNorm):
            module.eval()


@contextmanager
def _statistics_for_one(model: nn.Module) -> Iterator[None]:
    """One value a channel has no variance, so BatchNorm uses its running statistics for it."""

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0][0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                stack.callback(module.train)
                stack.enter_context(module.register_forward_pre_hook(choose_mode))
        yield
