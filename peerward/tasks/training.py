"""One round of local training."""

import math

import torch
from torch import nn

from peerward.core.state import generator
from peerward.tasks.base import Recipe, Samples, Task, TrainingHook


def train(
    task: Task,
    model: nn.Module,
    data: Samples,
    recipe: Recipe,
    lesson: TrainingHook,
    number: int,
    seed: int,
) -> float:
    """Trains in place with a fresh optimiser, and returns the mean loss of the last epoch.

    Nothing in a step waits for the device.
    """
    rng = generator(seed)
    optimizer = _optimizer(model, recipe)
    # Batch normalisation cannot train on a last batch of one.
    used = len(data) - (len(data) % recipe.batch_size == 1 and len(data) > recipe.batch_size)
    batches = math.ceil(used / recipe.batch_size)
    peak = recipe.lr * recipe.lr_decay ** (number - 1)
    total = torch.zeros((), device=data.labels.device)
    model.train()
    for epoch in range(recipe.epochs):
        total.zero_()
        order = torch.randperm(len(data), generator=rng)[:used].to(data.labels.device)
        for step, rows in enumerate(order.split(recipe.batch_size), epoch * batches):
            inputs, labels = lesson.batch(task.prepare(data.inputs[rows]), data.labels[rows])
            loss = task.loss(task.logits(model, inputs), labels)
            (loss + lesson.penalty(model)).backward()
            optimizer.param_groups[0]["lr"] = peak * _ramp(step, batches * recipe.epochs, recipe)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()
    return float(total) / batches


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, recipe.lr, recipe.momentum)
    kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return kind(parameters, recipe.lr, fused=True)


def _ramp(step: int, steps: int, recipe: Recipe) -> float:
    """With `warmup`, the rate climbs over that share of the steps and then falls linearly."""
    if recipe.warmup is None:
        return 1.0
    rising = int(recipe.warmup * steps)
    return (step + 1) / (rising + 1) if step < rising else (steps - step) / (steps - rising)
