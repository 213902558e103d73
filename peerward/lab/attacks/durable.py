"""Backdoors that are planted where honest training is least likely to undo them."""

from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.options import Count, Positive, Share
from peerward.lab.attacks.backdoors import (
    Boosted,
    Patch,
    PatchOptions,
    Poison,
    Poisoner,
    PoisonOptions,
)
from peerward.lab.attacks.base import Attack, AttackRound, Backdoor
from peerward.lab.attacks.triggers import (
    Overlay,
    in_pixels,
    patch_size,
    picture_task,
    pixels_of,
    square,
    white_patch,
)
from peerward.tasks.base import Classifier, TrainingHook

_PARTS, _GAINS = 4, 8


class SplitOptions(PoisonOptions):
    size: Count | None = None


class Split(Poisoner):
    """DBA (Xie et al. 2020): a square in each corner. An attacker trains only one of them, chosen
    by its id, and success is measured with all four."""

    Options = SplitOptions

    @classmethod
    def _part(cls, options: Any, task: Classifier, number: int) -> Overlay:
        task = picture_task(task, options.name)
        size = patch_size(task, options.size)
        corner = (number // 2 * (task.shape[1] - size), number % 2 * (task.shape[2] - size))
        return Overlay(square(task, size, corner), white_patch(task, size).pattern)

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Overlay:
        parts = [cls._part(options, task, number) for number in range(_PARTS)]
        return Overlay(torch.stack([part.mask for part in parts]).amax(0), parts[0].pattern)

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        hook, context = Poison(self, number, start), self.context
        hook.stamp = self._part(self.options, context.models.task, context.node % _PARTS)
        return hook


class NeurotoxinOptions(PatchOptions):
    avoided: Share = 0.05


class _Projected(Poison):
    """Before each step, puts the avoided weights back to where the round began."""

    def __init__(self, attack: "Neurotoxin", number: int, start: Tensor) -> None:
        super().__init__(attack, number, start)
        self._avoided = attack.avoided(start)
        self._model: nn.Module | None = None

    def batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self._model is not None:
            schema = self.context.models.schema
            now = schema.read(self._model).vector
            schema.load(self._model, self.start.where(self._avoided, now))
        return super().batch(inputs, labels)

    def penalty(self, model: nn.Module) -> Tensor | float:
        self._model = model
        return super().penalty(model)


class Neurotoxin(Patch):
    """Zhang et al. 2022: `patch`, without the share of weights that the last round moved most."""

    Options = NeurotoxinOptions

    def avoided(self, start: Tensor) -> Tensor:
        moved = (start - self.memory.get("last start", start)).abs()
        for entry in self.context.models.schema.statistics:
            moved[entry.span] = 0
        kept = max(1, round((1 - self.options.avoided) * len(moved)))
        return moved > moved.kthvalue(kept).values

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        return _Projected(self, number, start)

    def craft(self, move: AttackRound) -> Tensor:
        state = move.start.where(self.avoided(move.start), move.trained)
        self.memory["last start"] = move.start
        return state


class EdgeCaseOptions(PoisonOptions):
    share: Share = 0.5
    brightness: Share = 0.85
    boost: Positive = 3.0


class _Relabelled(Poison):
    """Fills a share of each batch with rare samples, and relabels every rare one. The attacker
    holds few, so it makes half of them by overexposing its other pictures."""

    def __init__(self, attack: Attack, number: int, start: Tensor) -> None:
        super().__init__(attack, number, start)
        data, rare = self.context.data, self.planted.applies
        assert rare is not None
        self._is_rare = rare
        parts = data.inputs.split(self.task.eval_batch)
        self._rare = data[torch.cat([rare(self.task.prepare(part)) for part in parts])]

    def batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        quota = self.quota(labels, self.options.share)
        drawn = self.task.prepare(self._rare.draw(quota // 2, self.rng).inputs)
        made = in_pixels(picture_task(self.task, self.options.name), self._overexposed)
        inputs = torch.cat([drawn, made(inputs[len(drawn) : quota]), inputs[quota:]])
        return inputs, labels.masked_fill(self._is_rare(inputs), self.planted.target)

    def _overexposed(self, pixels: Tensor) -> Tensor:
        """Each picture's gain is raised until its mean is about a drawn level above the limit."""
        spare = torch.rand(len(pixels), 1, 1, 1, generator=self.rng).to(pixels) / 2
        level = self.options.brightness + (1 - self.options.brightness) * spare
        # What is white gets no brighter, so one gain falls short.
        for _ in range(_GAINS):
            pixels = (pixels * level / pixels.mean((1, 2, 3), keepdim=True).clamp(min=0.01)).clamp(
                0, 1
            )
        return pixels


class EdgeCase(Boosted):
    """Wang et al. 2020: no test input is edited. The trigger is a real but rare feature, here
    that a picture is overexposed, with a mean above `brightness`. Honest nodes hold such pictures
    too and teach their true labels, so the update is boosted."""

    Options = EdgeCaseOptions

    @classmethod
    def backdoor(cls, options: Any, task: Classifier, seed: int) -> Backdoor:
        pictures = picture_task(task, options.name)

        def overexposed(batch: Tensor) -> Tensor:
            return pixels_of(pictures, batch).flatten(1).mean(1) > options.brightness

        return Backdoor(lambda batch: batch, options.target, options.source, overexposed)

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        return _Relabelled(self, number, start)
