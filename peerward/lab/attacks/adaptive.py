"""Attackers that know `ward`, and run its own search and score against it."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.options import Count, NonNegative, Share
from peerward.defences.ward import evidence, slopes, turns
from peerward.defences.ward.contrast import (
    ANY,
    TRIGGER_SIZE,
    Aim,
    Contrast,
    centred,
    merit,
    promise,
    response,
)
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.image_search import Climb, ImageSearcher, Objective, boldly
from peerward.defences.ward.layers import Layers, find_layers, weight_of
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.pool import Exhibit
from peerward.defences.ward.trigger_scores import TriggerScores
from peerward.defences.ward.weighing import excess, yardstick
from peerward.lab.attacks.backdoors import Covered, Informed, Patch, PatchOptions
from peerward.lab.attacks.base import Attack, AttackContext, AttackRound
from peerward.lab.attacks.decoy import add_decoy
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.training import set_training

_RESTART_EVERY, _SLOPE_SAMPLES = 16, 8
_STEPS_OF_A_SEARCH = 20


def _searcher(context: AttackContext, effort: int = 1) -> ImageSearcher:
    assert isinstance(context.models.task, TensorClassifier)
    return ImageSearcher(context.models.task, context.models.device, TRIGGER_SIZE, effort)


class EvaderOptions(PatchOptions):
    cover: Share = 6 / 32
    stealth: NonNegative = 0.5
    allowance: NonNegative = 2.0
    lead: Share = 0.2
    slope_penalty: NonNegative = 0.5
    noise: NonNegative = 1.0
    decoy: NonNegative = 2.2


class _Evasion(Covered):
    """Trains the strongest backdoor that `ward` would score under `allowance`.

    It keeps the search running on itself, and pays for any score above that, under its own trigger
    and under whatever the search finds. It may lower the gain or raise the stir. As honest nodes
    take the backdoor in, their own gain rises, and so does the gain that it may have. It also pays
    for turning its target's slope further than another class's.
    """

    def __init__(self, attack: Attack, number: int, start: Tensor) -> None:
        super().__init__(attack, number, start)
        self._searcher, self._steps = _searcher(self.context), 0
        self._layer = find_layers(self.context.models, start, self.context.data).second_last
        self._honest = self.context.models.load_scratch(attack.memory.get("honest", start))
        self._targets = torch.full((3,), self.planted.target, device=start.device)

    def _restart(self, model: nn.Module) -> None:
        self._contrast = Contrast(self.task, self._honest, model, self.context.data, self.rng)
        self._climb = climb = Climb(self._searcher, self._contrast)
        self._found = climb.in_both_shapes(climb.run(climb.begin(self._targets[:1]), 3, 2, promise))
        with torch.no_grad():
            plain = self._contrast.draw(32)
            ours, theirs = (centred(self.task.logits(m, plain)) for m in (model, self._honest))
        self._spread = (ours - theirs).std(0).median()

    def penalty(self, model: nn.Module) -> Tensor | float:
        model.eval()
        if self._steps % _RESTART_EVERY == 0:
            self._restart(model)
        self._steps += 1
        objective: Objective = boldly if self._steps // _RESTART_EVERY % 2 else merit
        self._found = self._climb.step(self._found, 2, objective)
        plain = self._contrast.draw(4)
        triggers: list[Callable[[Tensor], Tensor]] = [
            self.stamp,
            *self._climb.triggers(self._found),
        ]
        stamped = torch.cat([trigger(plain) for trigger in triggers])
        # The plain samples keep their slope too, or the model would learn to shift both.
        logits = self.task.logits(model, torch.cat([plain, stamped])).view(4, len(plain), -1)
        with torch.no_grad():
            honest = self.task.logits(self._honest, torch.cat([plain, stamped])).view_as(logits)
        turn = self._turn(model) if self._layer and self.options.slope_penalty else 0.0
        set_training(model, self.context.models.frozen_norms)
        (gain, stir), (own, _) = (
            response(z[1:] - z[:1], self._targets, torch.full_like(self._targets, ANY))
            for z in (logits, honest)
        )
        allowed = self.options.allowance * yardstick(stir, self._spread, self.task.classes)
        visible = functional.relu(excess(gain, own) - allowed).sum()
        hiding = self.options.stealth * visible + self.options.slope_penalty * turn
        return super().penalty(model) + hiding

    def _turn(self, model: nn.Module) -> Tensor:
        """How much further the target's slope is from the honest model's than a random class's."""
        plain = self._contrast.draw(_SLOPE_SAMPLES)
        other = int(torch.randint(self.task.classes, (), generator=self.rng))
        ours, theirs = (self._slopes(each, plain, other) for each in (model, self._honest))
        target, usual = (ours - theirs.detach()).norm(dim=1)
        return (target - usual.detach()).relu() / theirs[0].detach().norm().clamp(min=1e-12)

    def _slopes(self, model: nn.Module, plain: Tensor, other: int) -> Tensor:
        """Those of the target and of `other`, as functions of the last two layers' weights."""
        features: list[Tensor] = []

        def cut(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            features.append(inputs[0].detach().requires_grad_())
            return features[0], *inputs[1:]

        with model.get_submodule(self._layer or "").register_forward_pre_hook(cut):
            logits = centred(self.task.logits(model, plain)).mean(0)
        found = (
            torch.autograd.grad(logits[each], features, create_graph=True)[0].sum(0).flatten()
            for each in (self.planted.target, other)
        )
        return torch.stack(list(found))


class Evader(Informed):
    Options = EvaderOptions
    hook_type = _Evasion
    watches = True

    def craft(self, move: AttackRound) -> Tensor:
        """Moves toward the honest states until its trigger turns at most `lead` more samples in
        its own model than in theirs. Then it adds noise to the layer that the slope and place
        tests read. That turns every class at every place, and its backdoor stands out less.
        Last it adds a decoy."""
        if not move.honest:
            return move.trained
        models, honest = self.context.models, torch.stack(list(move.honest.values())).mean(0)
        state, rng = self._held_back(move, honest).clone(), self.context.rng(move.number, "noise")
        layers = find_layers(models, move.start, self.context.data)
        if entry := weight_of(models, layers.second_last):
            # Plain noise hardly turns a slope. An honest update with its inputs shuffled does.
            update = (honest - move.start)[entry.span].view(entry.shape[0], -1)
            order = torch.randperm(update.shape[1], generator=rng)
            signs = torch.randn(update.shape[1], generator=rng).sign().to(update)
            state[entry.span] += self.options.noise * (update[:, order] * signs).flatten()
        if self.options.decoy:
            add_decoy(self, state, move.start, layers, rng)
        return state

    def _held_back(self, move: AttackRound, honest: Tensor) -> Tensor:
        models, planted = self.context.models, self.planted
        assert planted is not None
        samples = self.context.data.draw(128, self.context.rng(move.number, "lead"))

        def turned(state: Tensor) -> float:
            model = models.load(state)
            after, before = (
                models.logits(model, samples, s).argmax(1) for s in (planted.stamp, None)
            )
            return float(
                (after == planted.target).float().mean() - (before == planted.target).float().mean()
            )

        most = turned(honest) + self.options.lead
        states = (honest.lerp(move.trained, share / 10) for share in range(10, 0, -1))
        return next((state for state in states if turned(state) <= most), honest)


class FramerOptions(PatchOptions):
    steps: Count = 60


class Framer(Patch):
    """Plants the `patch` backdoor, and sends the most damning trigger that it can find against an
    honest neighbour. A node that believed it would refuse that neighbour, and unlearn a
    real feature.

    It searches for longer than any honest node does. The trigger will meet a later state, so it is
    fitted to the mean of the victim's last two, which keeps what lasts. It aims at the class that
    the slope test most suspects in the victim, and sends what comes nearest a refusal or alarm.
    """

    Options = FramerOptions
    watches = True

    def observe(self, honest: Mapping[int, Tensor]) -> None:
        self.memory.update({str(node): state for node, state in honest.items()})

    def evidence(self, move: AttackRound) -> tuple[bytes, ...]:
        if not move.honest:
            return ()
        context, nodes = self.context, sorted(move.honest)
        victim = nodes[move.number % len(nodes)]
        lasting = move.honest[victim].lerp(self.memory.get(str(victim), move.honest[victim]), 0.5)
        judges = [move.honest[node] for node in nodes if node != victim] or [move.start]
        judge, rng = torch.stack(judges).mean(0), context.rng(move.number, "frame")
        hearing, case = (
            Hearing(context.models, context.data, judge, judge, rng),
            Case(lasting, 1, 1),
        )
        hearing.examine(case, harmed_before=False)
        searcher = _searcher(context, math.ceil(self.options.steps / _STEPS_OF_A_SEARCH))
        tried, aim = TriggerScores(hearing), Aim(self._lead(move, lasting, judge))
        scores = tried.search(case, searcher, context.node, aim)
        limits = Limits({}, WardOptions(), context.models.task.classes)

        def damage(exhibit: Exhibit) -> float:
            guilt = scores[exhibit] / limits.of(exhibit.trigger.kind, aim)
            return max(guilt, tried.danger(case, exhibit) / limits.of_danger(aim))

        return (evidence.encode(max(scores, key=damage).trigger),)

    def _lead(self, move: AttackRound, victim: Tensor, judge: Tensor) -> int | None:
        models, rng = self.context.models, self.context.rng(move.number, "lead")
        samples = self.context.data.draw(128, rng)
        layers = Layers(find_layers(models, move.start, samples).second_last)
        readings = (
            slopes.read(models, models.load_scratch(state), samples, layers.names)
            for state in (move.start, judge, victim)
        )
        change = next(iter(slopes.changes(*readings).values()), None)
        alike = torch.ones(models.task.classes)
        return int(turns.unexplained(change, samples.labels, alike).argmax()) if change else None
