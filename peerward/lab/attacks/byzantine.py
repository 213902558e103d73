"""Attacks on accuracy. Updates are taken from the attacker's state at the start of the round.

`variant: swb` is an attack as the code of the SWB-DM paper's authors defines it.
"""

from statistics import NormalDist, fmean
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from peerward.core.errors import InputError
from peerward.core.options import Index, Positive
from peerward.lab.attacks.base import Attack, AttackContext, AttackOptions, AttackRound, Backdoor
from peerward.tasks.base import Batch, Recipe, TrainingHook

Variant = Literal["standard", "swb"]
# The SWB-DM paper's ALIE takes no quantile below this one, at which z is -3.09.
_LOWEST_QUANTILE = 1e-3


class _Byzantine(Attack):
    mixes = "rule"

    def moved(self, move: AttackRound, update: Tensor, scale: float) -> Tensor:
        """A negative variance would get the state refused before any rule saw it."""
        return self.context.models.schema.repair(move.start.add(update, alpha=scale))


class _Flipped(TrainingHook):
    def __init__(self, classes: int) -> None:
        self._classes = classes

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        return inputs, self._classes - 1 - labels


class LabelFlip(_Byzantine):
    needs_classes = True

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        return _Flipped(self.context.models.task.classes)


class SignFlipOptions(AttackOptions):
    scale: Positive = 1.0


class SignFlip(_Byzantine):
    Options = SignFlipOptions

    def craft(self, move: AttackRound) -> Tensor | None:
        return self.moved(move, move.trained - move.start, -self.options.scale)


class LoudOptions(AttackOptions):
    scale: Positive = 10.0


class GaussianOptions(LoudOptions):
    variant: Variant = "standard"


class Gaussian(_Byzantine):
    """Noise in place of the update, `scale` times as long. Under `swb` each tensor's noise is as
    long as that tensor's update, and `scale` is not used."""

    Options = GaussianOptions

    def craft(self, move: AttackRound) -> Tensor:
        noise = torch.randn(len(move.start), generator=self.context.rng(move.number, "noise"))
        noise, update = noise.to(move.start), move.trained - move.start
        if self.options.variant == "standard":
            return self.moved(move, noise, float(self.options.scale * update.norm() / noise.norm()))
        for entry in self.context.models.schema.floats:
            noise[entry.span] *= update[entry.span].square().mean().sqrt()
        return self.moved(move, noise, 1)


class StaleBomb(SignFlip):
    """One reversed and magnified update, then silence, so that caches keep it."""

    Options = LoudOptions  # type: ignore[assignment]

    def recipe(self, honest: Recipe) -> Recipe | None:
        return None if self.memory else honest

    def craft(self, move: AttackRound) -> Tensor | None:
        if self.memory:
            return None
        self.memory["sent"] = move.number
        return super().craft(move)


class _Watcher(_Byzantine):
    """Builds its state from honest ones, and so has no need to train."""

    watches = True

    def recipe(self, honest: Recipe) -> None:
        return None

    def honest_mean(self, move: AttackRound) -> Tensor:
        """Of the updates; zero in a round when no honest neighbour sends."""
        mean = torch.zeros_like(move.start)
        for state in move.honest.values():
            mean.add_(state - move.start, alpha=1 / len(move.honest))
        return mean


class AlieOptions(AttackOptions):
    z: float | None = None
    variant: Variant = "standard"


class Alie(_Watcher):
    """Baruch et al. 2019: the honest mean, less z deviations in each coordinate. Under `swb`, z
    is negative, and grows in size with the share of attackers among the round's senders."""

    Options = AlieOptions

    def craft(self, move: AttackRound) -> Tensor:
        mean, honest = self.honest_mean(move), len(move.honest)
        if honest < 2:
            return self.moved(move, mean, 1)
        hostile = move.senders - honest
        if self.options.variant == "swb":
            freedom = honest
            quantile = max(_LOWEST_QUANTILE, (move.senders / 2 - hostile) / honest)
        else:
            freedom = honest - 1
            # This gives the largest z that leaves enough honest inputs beyond it for a majority.
            supporters = max(1, move.senders // 2 + 1 - hostile)
            quantile = max(0.5, (honest - supporters) / honest)
        variance = torch.zeros_like(mean)
        for state in move.honest.values():
            variance.add_((state - move.start - mean).square_(), alpha=1 / freedom)
        z = NormalDist().inv_cdf(quantile) if self.options.z is None else self.options.z
        return self.moved(move, mean.sub_(variance.sqrt_(), alpha=z), 1)


class IpmOptions(AttackOptions):
    scale: Positive = 2.0
    variant: Variant = "standard"


class Ipm(_Watcher):
    """Xie et al. 2020: the honest mean update, reversed and scaled. Under `swb` it is as long as
    an honest update is on average, and `scale` is not used."""

    Options = IpmOptions

    def craft(self, move: AttackRound) -> Tensor:
        mean, scale = self.honest_mean(move), self.options.scale
        if self.options.variant == "swb" and mean.any():
            length = fmean(float((state - move.start).norm()) for state in move.honest.values())
            scale = length / float(mean.norm())
        return self.moved(move, mean, -scale)


class LogitShiftOptions(AttackOptions):
    classes: list[Index] = Field([0], min_length=1)
    shift: float = 8.0


class LogitShift(Attack):
    """Trains honestly, and adds `shift` to the logits of some classes through the last bias."""

    Options = LogitShiftOptions
    needs_classes = True

    def __init__(self, options: Any, context: AttackContext, backdoor: Backdoor | None) -> None:
        super().__init__(options, context, backdoor)
        count, entries = context.models.task.classes, context.models.schema.floats
        biases = [e for e in entries if e.name.endswith("bias") and tuple(e.shape) == (count,)]
        if not biases or max(options.classes) >= count:
            raise InputError(
                f"'logit-shift' needs a model with a bias for each of its {count} classes, and "
                "attack.classes among them."
            )
        self._places = [biases[-1].span.start + label for label in options.classes]

    def craft(self, move: AttackRound) -> Tensor:
        state = move.trained.clone()
        state[self._places] += self.options.shift
        return state


class FreeRider(Attack):
    """A harmless control. It never trains, and sends back what it last mixed."""

    def recipe(self, honest: Recipe) -> None:
        return None
