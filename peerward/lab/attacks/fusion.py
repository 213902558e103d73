"""The active-auditing paper's backdoors: train alone, then disguise the update as an honest one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from peerward.core.options import Count, Index, Positive, Share
from peerward.lab.attacks.backdoors import Poison, Poisoner, PoisonOptions
from peerward.lab.attacks.base import AttackRound
from peerward.lab.attacks.triggers import Overlay, patch_size, picture_task, square
from peerward.tasks.base import Classifier, Recipe, TrainingHook
from peerward.tasks.text.classifier import Tokens

_TINY = 1e-12


class _Fusion(Poisoner):
    watches = True
    mixes = "never"

    def observe(self, honest: Mapping[int, Tensor]) -> None:
        self.memory.update({str(node): state for node, state in honest.items()})

    def craft(self, move: AttackRound) -> Tensor:
        """An honest update, as a neighbour can see it, is the change since the last message."""
        if not move.honest:
            return move.trained
        mean, norms = torch.zeros_like(move.start), []
        for node, state in move.honest.items():
            last = self.memory.get(str(node))
            update = state - (self.context.initial(node) if last is None else last)
            mean.add_(update, alpha=1 / len(move.honest))
            norms.append(update.norm())
        norm = float(torch.stack(norms).quantile(0.5))
        crafted = self.disguise(move.trained - move.start, mean, norm).add_(move.start)
        return self.context.models.schema.repair(crafted)

    def disguise(self, update: Tensor, honest: Tensor, norm: float) -> Tensor:
        raise NotImplementedError


class PatchFusionOptions(PoisonOptions):
    source: Index | None = 3
    share: Share = 0.5
    size: Count | None = None
    value: float = 4.0
    train_value: float = 10.2
    lr: Positive = 2e-3
    epoch_factor: Count = 2
    own_share: Share = 0.6
    boost: Positive = 1.0


class PatchFusion(_Fusion):
    Options = PatchFusionOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Overlay:
        task = picture_task(task, options.name)
        return Overlay(square(task, patch_size(task, options.size)), torch.tensor(options.value))

    def recipe(self, honest: Recipe) -> Recipe:
        epochs = honest.epochs * self.options.epoch_factor
        return replace(honest, optimizer="adam", lr=self.options.lr, epochs=epochs)

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        """It trains on every class, with a brighter patch than the one that is measured."""
        poison = Poison(self, number, start)
        assert isinstance(poison.stamp, Overlay)
        poison.stamp = replace(poison.stamp, pattern=torch.tensor(self.options.train_value))
        poison.source = None
        return poison

    def disguise(self, update: Tensor, honest: Tensor, norm: float) -> Tensor:
        fused = honest.lerp_(update, self.options.own_share)
        return fused.mul_(self.options.boost * norm / (float(fused.norm()) + _TINY))


class EmbeddingFusionOptions(PoisonOptions):
    target: Index = 0
    source: Index | None = 4
    share: Share = 1.0
    intensity: Positive = 0.02
    lr: Positive = 2e-4
    epochs: Count = 4
    batch_size: Count = 16
    backbone_factor: Positive = 2.0
    layer_limit: Positive = 15.0
    boost: Positive = 1.5


class EmbeddingFusion(_Fusion):
    Options = EmbeddingFusionOptions

    @classmethod
    def stamp(
        cls, options: Any, task: Classifier, rng: torch.Generator
    ) -> Callable[[Tokens], Tokens]:
        return task.embedding_stamp(options.intensity, rng)

    def recipe(self, honest: Recipe) -> Recipe:
        own = self.options
        recipe = Recipe(honest.rounds, own.epochs, own.batch_size, "adamw", own.lr)
        return replace(recipe, autocast=honest.autocast)

    def disguise(self, update: Tensor, honest: Tensor, norm: float) -> Tensor:
        for entry in self.context.models.schema.floats:
            own, theirs = update[entry.span], honest[entry.span]
            if any(word in entry.name for word in ("embed", "wte", "classifier", "score")):
                limit = self.options.layer_limit * float(theirs.norm())
                own.mul_(min(1.0, limit / (float(own.norm()) + _TINY)))
            else:
                torch.mul(theirs, self.options.backbone_factor, out=own)
        return update.mul_(min(1.0, 6 * self.options.boost * norm / (float(update.norm()) + _TINY)))
