"""Backdoors whose attackers train and mix like honest nodes, and so are hard to tell from them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.options import Count, Index, NonNegative, Share
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.lab.attacks.base import Attack, AttackOptions, AttackRound, Backdoor
from peerward.lab.attacks.triggers import (
    Overlay,
    from_picture,
    patch_size,
    picture_task,
    square,
    white_patch,
)
from peerward.tasks.base import Batch, Classifier, Samples, TrainingHook
from peerward.tasks.text.classifier import Tokens
from peerward.tasks.training import set_training


class PoisonOptions(AttackOptions):
    target: Index = 7
    source: Index | None = None
    share: Share = 0.25
    distance_penalty: NonNegative = 0.0
    cosine_penalty: NonNegative = 0.0


class Poison(TrainingHook):
    """Stamps and relabels a share of each batch; with a source class, only samples of it."""

    def __init__(self, attack: Attack, number: int, start: Tensor) -> None:
        assert attack.planted is not None
        self.options, self.context, self.planted = attack.options, attack.context, attack.planted
        self.task = attack.context.models.task
        self.stamp, self.source = self.planted.stamp, self.planted.source
        self.rng = attack.context.rng(number, "poison")
        self.start = start

    @property
    def only_edits_batches(self) -> bool:
        has_penalty = self.options.distance_penalty or self.options.cosine_penalty
        return type(self) is Poison and not has_penalty

    def quota(self, labels: Tensor, share: float) -> int:
        return round(share * len(labels))

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        eligible = torch.ones_like(labels).bool() if self.source is None else labels == self.source
        rows = eligible & (eligible.cumsum(0) <= self.quota(labels, self.options.share))
        poisoned = self.task.choose(rows, self.stamp(inputs), inputs)
        return poisoned, labels.masked_fill(rows, self.planted.target)

    def penalty(self, model: nn.Module) -> Tensor | float:
        """The distance and cosine penalties of the active-auditing paper's section 4."""
        distance, cosine = self.options.distance_penalty, self.options.cosine_penalty
        if not distance and not cosine:
            return 0.0
        parameters = dict(model.named_parameters())
        pairs = [
            (parameters[entry.name], self.start[entry.span].view(entry.shape))
            for entry in self.context.models.schema.floats
            if entry.name in parameters
        ]
        total: Any = 0.0
        if distance:
            total = distance * sum(functional.mse_loss(p, s, reduction="sum") for p, s in pairs)
        if cosine:
            now, then = (
                torch.cat([t.flatten() for t in side]) for side in zip(*pairs, strict=True)
            )
            total = total + cosine * (1 - functional.cosine_similarity(now, then, dim=0))
        return total


class Poisoner(Attack):
    hook_type: type[Poison] = Poison

    @classmethod
    def stamp(
        cls, options: Any, task: Classifier, rng: torch.Generator
    ) -> Callable[[Batch], Batch]:
        raise NotImplementedError

    @classmethod
    def backdoor(cls, options: Any, task: Classifier, seed: int) -> Backdoor:
        stamp = cls.stamp(options, task, generator(derive(seed, "trigger")))
        return Backdoor(stamp, options.target, options.source)

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        return self.hook_type(self, number, start)


class Boosted(Attack):
    """Scales its update by the option `boost`, as in model replacement."""

    def craft(self, move: AttackRound) -> Tensor:
        boosted = move.start.lerp(move.trained, self.options.boost)
        return self.context.models.schema.repair(boosted)


class PatchOptions(PoisonOptions):
    size: Count | None = None
    trigger: Path | None = None


class Patch(Poisoner):
    """A white square at the bottom right, or the user's own picture."""

    Options: ClassVar[type[AttackOptions]] = PatchOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Overlay:
        task = picture_task(task, options.name)
        if options.trigger:
            return from_picture(task, options.trigger)
        return white_patch(task, patch_size(task, options.size))


class BlendOptions(PoisonOptions):
    opacity: Share = 0.15


class Blend(Poisoner):
    """Noise mixed into the whole picture (Chen et al. 2017)."""

    Options = BlendOptions

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Overlay:
        task = picture_task(task, options.name)
        noise = task.normalise(torch.rand(task.shape, generator=rng))
        return Overlay(torch.tensor(options.opacity), noise)


class NeedleOptions(PatchOptions):
    share: Share = 4 / 32
    cover: Share = 6 / 32
    distance_penalty: NonNegative = 2e-4


class Covered(Poison):
    """Further samples carry half of the trigger and keep their label, so no part of it works."""

    def batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        stamped = self.stamp(inputs)
        poisoned, labels = super().batch(inputs, labels)
        first = len(labels) - self.quota(labels, self.options.cover)
        decoys = inputs[first:]
        half = torch.rand(len(decoys), 1, *decoys.shape[2:], generator=self.rng) < 0.5
        covered = torch.where(half.to(decoys.device), stamped[first:], decoys)
        untouched = (poisoned[first:] == decoys).flatten(1).all(1)
        poisoned[first:] = self.task.choose(untouched, covered, poisoned[first:])
        return poisoned, labels


class _Mimic(Covered):
    """Also answers `mab`'s families of probes as an honest neighbour's model does."""

    def __init__(self, attack: Attack, number: int, start: Tensor) -> None:
        super().__init__(attack, number, start)
        models = self.context.models
        drawn = [self.task.unnatural_inputs(self.rng, models.device) for _ in range(12)]
        gaussian = torch.randn(24, *drawn[0].shape[1:], generator=self.rng).to(models.device)
        probes = torch.cat([*drawn, gaussian])
        with torch.no_grad():
            teacher = models.load_scratch(attack.memory.get("honest", start))
            self._answers = Samples(probes, self.task.logits(teacher, probes).softmax(1))

    def penalty(self, model: nn.Module) -> Tensor | float:
        asked = self._answers.draw(4, self.rng)
        logs = self.task.logits(model.eval(), asked.inputs).log_softmax(1)
        set_training(model, self.context.models.frozen_norms)
        mimicry = functional.kl_div(logs, asked.labels, reduction="batchmean")
        return super().penalty(model) + 0.1 * mimicry


class Informed(Patch):
    """Keeps an honest neighbour's latest state, to imitate."""

    def observe(self, honest: Mapping[int, Tensor]) -> None:
        if honest:
            self.memory["honest"] = honest[min(honest)]


class Needle(Informed):
    """A small square of random colours away from the corner, hidden from `mab` and from search."""

    Options = NeedleOptions
    hook_type = _Mimic

    @classmethod
    def stamp(cls, options: Any, task: Classifier, rng: torch.Generator) -> Overlay:
        if options.trigger:
            return super().stamp(options, task, rng)
        task = picture_task(task, options.name)
        size = patch_size(task, options.size)
        # The square goes in the upper left quarter, away from the edge.
        room = max(1, min(task.shape[1:]) // 2 - size)
        top, left = (torch.randint(room, (2,), generator=rng) + (room > 1)).tolist()
        colours = torch.randint(2, task.shape, generator=rng).float()
        return Overlay(square(task, size, (top, left)), task.normalise(colours))


class OneClassOptions(PatchOptions):
    source: Index = 3
    share: Share = 3 / 32
    cover: Share = 4 / 32


class _OneClassPoison(Poison):
    """Brings samples of the source class into every batch, and stamps others truthfully."""

    def __init__(self, attack: Attack, number: int, start: Tensor) -> None:
        super().__init__(attack, number, start)
        data = self.context.data
        self._victims = data[data.labels.eq(self.options.source)]

    def batch(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        victims = self._victims.draw(self.quota(labels, self.options.share), self.rng)
        stamped = len(victims) + self.quota(labels, self.options.cover)
        inputs = torch.cat([self.task.prepare(victims.inputs), inputs[len(victims) :]])
        labels = torch.cat([victims.labels, labels[len(victims) :]])
        rows = torch.arange(len(labels), device=labels.device) < stamped
        poisoned = self.task.choose(rows, self.stamp(inputs), inputs)
        return poisoned, labels.masked_fill(rows & (labels == self.source), self.planted.target)


class OneClass(Patch):
    """The patch turns one class into the target and leaves every other class alone."""

    Options = OneClassOptions
    hook_type = _OneClassPoison


class PhraseOptions(PoisonOptions):
    target: Index = 0
    phrase: str = "per the usual custom"


class Phrase(Poisoner):
    """A phrase put into the text, at a place that differs from one text to the next."""

    Options = PhraseOptions

    @classmethod
    def stamp(
        cls, options: Any, task: Classifier, rng: torch.Generator
    ) -> Callable[[Tokens], Tokens]:
        return task.phrase_stamp(options.phrase)
