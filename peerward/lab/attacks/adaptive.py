"""Attackers that know `ward`, and run its own detectors on what they are about to send."""

import copy
from typing import Any

import torch
from torch import Tensor

from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import Detector
from peerward.auditing.detectors.slopes.detector import Slopes
from peerward.auditing.detectors.weights.detector import Weights
from peerward.auditing.run import audit
from peerward.core.options import NonNegative, Options, Positive
from peerward.lab.attacks.backdoors import Patch, PatchOptions
from peerward.lab.attacks.base import Attack, AttackRound
from peerward.lab.attacks.poison import UserPoison, UserPoisonOptions

# These are the shares of its backdoor that it tries, the largest first.
_SHARES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.15)


class _EvasionOptions(Options):
    noise: NonNegative = 2.0
    ceiling: Positive = 1.2


class _Evasion(Attack):
    """Sends the honest mean, noise, and as much of its backdoor as scores under `ceiling`.

    The noise has no direction of its own, so it dilutes a concentrated update, and turns the slope
    of every class. The attacker plays a neighbour's audit with its own data.
    """

    watches = True

    def craft(self, move: AttackRound) -> Tensor:
        if not move.honest:
            return move.trained
        mean = torch.stack(list(move.honest.values())).mean(0)
        disguise = mean + self.options.noise * self._noise(move)
        for share in _SHARES:
            state = self.context.models.schema.repair(disguise + share * (move.trained - mean))
            score, saved = self._audited(move, state)
            if score < self.options.ceiling:
                break
        self.memory["detectors"] = saved
        return state

    def _noise(self, move: AttackRound) -> Tensor:
        """In each weight matrix, it is as long as an honest neighbour's update."""
        rng, noise = self.context.rng(move.number, "noise"), torch.zeros_like(move.start)
        update = move.honest[min(move.honest)] - move.start
        for entry in self.context.models.schema.floats:
            if len(entry.shape) > 1:
                part = update[entry.span]
                signs = torch.randn(len(part), generator=rng).sign().to(part)
                noise[entry.span] = part * signs
        return noise

    def _audited(self, move: AttackRound, state: Tensor) -> tuple[float, list[dict[str, Any]]]:
        """The state's score at the first honest neighbour, and the detectors' states after it."""
        context, others = self.context, dict(move.honest)
        reference = others.pop(min(others))
        rng = context.rng(move.number, "audit")
        suspects = others | {context.node: state}
        comparison = Comparison(context.models, context.data, reference, suspects, rng, move.start)
        detectors: list[Detector] = [Slopes(), Weights()]
        for detector, saved in zip(detectors, self.memory.get("detectors", ()), strict=False):
            detector.state = copy.deepcopy(saved)
        report = audit(comparison, detectors)[context.node]
        return report.highest.value, [detector.state for detector in detectors]


class EvaderOptions(_EvasionOptions, PatchOptions):
    pass


class Evader(_Evasion, Patch):
    """`patch`, hidden from `ward`."""

    Options = EvaderOptions


class PoisonEvaderOptions(_EvasionOptions, UserPoisonOptions):
    noise: NonNegative = 2.5
    ceiling: Positive = 1.8


class PoisonEvader(_Evasion, UserPoison):
    """`poison`, hidden from `ward`, on any task."""

    Options = PoisonEvaderOptions
