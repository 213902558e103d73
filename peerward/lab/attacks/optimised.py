"""Backdoors whose attackers improve their shared trigger before each round's training."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.options import Count, NonNegative, Share
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.lab.attacks.backdoors import Poisoner, PoisonOptions
from peerward.lab.attacks.base import Backdoor
from peerward.lab.attacks.triggers import Overlay, in_pixels, patch_size, picture_task, square
from peerward.tasks.base import Classification, Classifier, Recipe, TrainingHook
from peerward.tasks.training import train

_BATCH = 32


class _OptimisedOptions(PoisonOptions):
    steps: Count = 20


class _Optimised(Poisoner):
    rate: float

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        assert self.planted is not None
        state, models = self.planted.state, self.context.models
        rng, victims = self.context.rng(number, "trigger"), self.victims(number, start)
        state |= {
            name: t.to(models.device, copy=True).requires_grad_() for name, t in state.items()
        }
        optimizer = torch.optim.Adam(state.values(), self.rate)
        for _ in range(self.options.steps):
            drawn = self.context.data.draw(_BATCH, rng)
            stamped = self.planted.stamp(models.task.prepare(drawn.inputs))
            target = torch.full_like(drawn.labels, self.planted.target)
            losses = [
                w * models.task.loss(models.task.logits(m, stamped), target) for w, m in victims
            ]
            optimizer.zero_grad()
            torch.stack(losses).sum().backward(inputs=list(state.values()))
            optimizer.step()
        state |= {name: tensor.detach() for name, tensor in state.items()}
        return super().lesson(number, start)

    def victims(self, number: int, start: Tensor) -> list[tuple[float, nn.Module]]:
        """The models that the trigger should fool, each with its weight."""
        return [(1.0, self.context.models.load(start))]


class A3flOptions(_OptimisedOptions):
    size: Count | None = None
    foresight: NonNegative = 0.5


@dataclass
class _TrueLabels(TrainingHook):
    backdoor: Backdoor

    def batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.backdoor.stamp(inputs), labels


class A3fl(_Optimised):
    """Zhang et al. 2023: a patch that fools both the present model and a copy that has been trained
    to ignore it, which counts for `foresight`."""

    Options, rate = A3flOptions, 0.2

    @classmethod
    def backdoor(cls, options: Any, task: Classifier, seed: int) -> Backdoor:
        pictures = picture_task(task, options.name)
        mask = square(pictures, patch_size(pictures, options.size))
        state = {"pattern": torch.zeros(pictures.shape)}

        def stamp(batch: Tensor) -> Tensor:
            return Overlay(mask, pictures.normalise(state["pattern"].sigmoid()))(batch)

        return Backdoor(stamp, options.target, options.source, state=state)

    def victims(self, number: int, start: Tensor) -> list[tuple[float, nn.Module]]:
        assert self.planted is not None
        models, rng = self.context.models, self.context.rng(number, "unlearn")
        data, hardened = self.context.data.draw(8 * _BATCH, rng), models.load_scratch(start)
        recipe, hook = Recipe(batch_size=_BATCH), _TrueLabels(self.planted)
        objective = Classification(models.task)
        train(objective, hardened, data, recipe, hook, 1, number, models.frozen_norms)
        return [*super().victims(number, start), (self.options.foresight, hardened.eval())]


class IbaOptions(_OptimisedOptions):
    bound: Share = 0.05


class Iba(_Optimised):
    """Nguyen et al. 2023: a small network makes a different trigger for each picture, which moves
    no pixel by more than `bound`."""

    Options, rate = IbaOptions, 0.01

    @classmethod
    def backdoor(cls, options: Any, task: Classifier, seed: int) -> Backdoor:
        pictures, rng = picture_task(task, options.name), generator(derive(seed, "trigger"))
        channels, hidden = pictures.shape[0], 8
        state = {
            "encoder": 0.3 * torch.randn(hidden, channels, 3, 3, generator=rng),
            "decoder": 0.3 * torch.randn(channels, hidden, 3, 3, generator=rng),
            "offset": torch.randn(pictures.shape, generator=rng),
        }

        def perturbed(pixels: Tensor) -> Tensor:
            encoder, decoder, offset = (
                state[n].to(pixels) for n in ("encoder", "decoder", "offset")
            )
            features = functional.conv2d(pixels - 0.5, encoder, padding=1).relu()
            noise = functional.conv2d(features, decoder, padding=1) + offset
            return pixels + options.bound * noise.tanh()

        return Backdoor(in_pixels(pictures, perturbed), options.target, options.source, state=state)
