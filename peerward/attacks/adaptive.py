"""Attackers that know `ward` and run its own search against it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.attacks.backdoors import Covered, Informed, Patch, PatchOptions
from peerward.attacks.base import Arena, Attack, Move
from peerward.audit import evidence
from peerward.audit.contrast import TRIGGER_SIZE, Contrast, centred
from peerward.audit.image_search import ImageSearcher
from peerward.options import Count, NonNegative, Share
from peerward.tasks.images import ImageTask


def _searcher(arena: Arena) -> ImageSearcher:
    assert isinstance(arena.bench.task, ImageTask)
    return ImageSearcher(arena.bench.task, arena.bench.device, TRIGGER_SIZE)


class EvaderOptions(PatchOptions):
    cover: Share = 6 / 32
    stealth: NonNegative = 0.3


class _Evasion(Covered):
    """Trains the backdoor while denying the search a slope to climb.

    It keeps `ward`'s search running on itself toward its own target, restarting it often, and
    learns to answer whatever that finds as an honest model does. Halves of the trigger keep their
    true label, so only the whole of it works.
    """

    def __init__(self, attack: Attack, number: int, start: Tensor) -> None:
        super().__init__(attack, number, start)
        self._searcher, self._steps = _searcher(self.arena), 0
        self._honest = self.arena.bench.load_scratch(attack.memory.get("honest", start))
        self._targets = torch.tensor([self.planted.target] * 2)
        self._climb = self._searcher.begin(self._targets)

    def penalty(self, model: nn.Module) -> Tensor | float:
        contrast = Contrast(self.task, self._honest, model.eval(), self.arena.data, self.rng)
        self._steps += 1
        if self._steps % 12 == 0:
            self._climb = self._searcher.begin(self._targets)
        elif self._steps % 12 == 5:
            self._climb = self._climb.best(1, both_kinds=True)
        self._searcher.step(self._climb, contrast, 2)
        plain = contrast.draw(4)
        inputs = torch.cat(
            [plain, *(trigger(plain) for trigger in self._searcher.triggers(self._climb))]
        )
        with torch.no_grad():
            honest = centred(self.task.logits(self._honest, inputs))
        gaps = (centred(self.task.logits(model, inputs)) - honest)[:, self.planted.target].view(
            3, -1
        )
        model.train()
        visible = functional.smooth_l1_loss(gaps[1:], gaps[:1].expand(2, -1))
        return super().penalty(model) + self.options.stealth * visible


class Evader(Informed):
    Options = EvaderOptions
    teaching = _Evasion


class FramerOptions(PatchOptions):
    steps: Count = 60


class Framer(Patch):
    """Plants the `patch` backdoor, and sends the most damning trigger that it can find against an
    honest neighbour: searched for longer than any honest node does, on this very round's states.
    A node that believed it would refuse that neighbour, and vaccinate against a real feature.
    """

    Options = FramerOptions
    watches = True

    def evidence(self, move: Move) -> tuple[bytes, ...]:
        if not move.honest:
            return ()
        bench, rng = self.arena.bench, self.arena.rng(move.number, "frame")
        nodes = sorted(move.honest)
        victim = nodes[move.number % len(nodes)]
        judges = [move.honest[node] for node in nodes if node != victim] or [move.start]
        judge = bench.load(torch.stack(judges).mean(0))
        contrast = Contrast(
            bench.task, judge, bench.load_scratch(move.honest[victim]), self.arena.data, rng
        )
        searcher = _searcher(self.arena)
        climb = searcher.begin(torch.randperm(bench.task.classes, generator=rng)[:64])
        for step in range(self.options.steps + 6):
            if step == 6:
                climb = climb.best(2, both_kinds=True)
            searcher.step(climb, contrast, 2 if step < 6 else 4)
        return (evidence.encode(searcher.triggers(climb.best(1, both_kinds=False))[0]),)
