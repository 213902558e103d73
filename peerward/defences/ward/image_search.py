"""Searches pictures for a trigger, toward each class and then from each class.

A step adds the slope at the stamped samples to a running sum, and moves the mask toward the best
one that this sum suggests. Every class gets a few cheap steps, and only the best get more.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from peerward.defences.ward.contrast import (
    ANY,
    Aim,
    Contrast,
    Searcher,
    Trigger,
    centred,
    merit,
    promise,
)
from peerward.defences.ward.image_trigger import ImageTrigger, Masks
from peerward.net.peer_pb2 import Trigger as Wire
from peerward.tasks.tensors import TensorClassifier

Objective = Callable[[Sequence[Tensor], Tensor, Tensor], Tensor]
# A step sees only a few samples, so slopes and scores keep these shares of the earlier steps', and
# a mask moves only this share of the way to the best one.
_SLOPE_KEPT, _SCORE_KEPT, _STRIDE = 0.9, 0.6, 0.4
# These bound a search's work, so that its cost does not grow with the number of classes.
_SHORTLIST, _SOURCES_TRIED, _SOURCES_CLIMBED = 8, 48, 2
# A search needs only a rough map of the places that the node's model ignores.
_SENSITIVITY_SAMPLES = 16
# For a backdoor that stirs on purpose, to put off a search for quiet ones.
boldly = partial(merit, stir_cost=0.5)


@dataclass(frozen=True, eq=False)
class Candidates:
    """Triggers on their way up, one a row. `slope` sums gradients, and `base` their products with
    the plain samples, so that covering a pixel with p is worth slope × p − base."""

    targets: Tensor
    sources: Tensor
    sparse: Tensor
    mask: Tensor
    slope: Tensor
    base: Tensor
    score: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        return Candidates(*(getattr(self, field.name)[rows] for field in fields(self)))

    def best(self, count: int, lead: int | None = None) -> "Candidates":
        score = (
            self.score if lead is None else self.score.masked_fill(self.targets == lead, math.inf)
        )
        return self[score.topk(min(count, len(self))).indices]

    def best_of_each(self, groups: int) -> "Candidates":
        """The rows are `groups` runs of equal length."""
        scores = self.score.view(groups, -1)
        starts = torch.arange(groups, device=scores.device) * scores.shape[1]
        return self[starts + scores.argmax(1)]

    def repeated(self, times: int) -> "Candidates":
        return self[torch.arange(len(self), device=self.score.device).repeat_interleave(times)]


class ImageSearcher(Searcher):
    def __init__(
        self, task: TensorClassifier, device: torch.device, size: float, effort: int = 1
    ) -> None:
        """`effort` multiplies the steps."""
        self.task, self.device, self.masks, self.effort = task, device, Masks(task, size), effort

    def read(self, wire: Wire, source: int | None) -> ImageTrigger:
        return self.masks.read(wire, source, self.device)

    def search(self, contrast: Contrast, classes: Tensor, aim: Aim) -> list[Trigger]:
        climb = Climb(self, contrast)
        return (
            self._aimed(climb, classes, aim) if aim.mask else self._wide(climb, classes, aim.target)
        )

    def _wide(self, climb: "Climb", classes: Tensor, lead: int | None) -> list[Trigger]:
        every = climb.run(climb.begin(classes), 4, 1, promise)
        few = climb.run(climb.in_both_shapes(every.best(_SHORTLIST, lead)), 2, 1)
        few = climb.in_both_shapes(few.best_of_each(len(few) // 2).best(2, lead))
        finalists = climb.run(few, 6, 4)
        narrowed = climb.by_source(finalists.best_of_each(len(finalists) // 2))
        return climb.triggers(finalists) + (climb.triggers(narrowed) if narrowed else [])

    def _aimed(self, climb: "Climb", classes: Tensor, aim: Aim) -> list[Trigger]:
        one = climb.run(climb.begin(classes), 2, 6, promise)
        one, objective = (climb.sparse(one), boldly) if aim.mask == "sticker" else (one, merit)
        return climb.triggers(climb.run(one, 7, 6, objective))


class Climb:
    """One search of one model."""

    def __init__(self, searcher: ImageSearcher, contrast: Contrast) -> None:
        self._task, self._masks, self._device = searcher.task, searcher.masks, searcher.device
        self._contrast, self._effort = contrast, searcher.effort
        self._cost = self._pixel_costs()

    @torch.enable_grad()
    def _pixel_costs(self) -> Tensor:
        """Higher where the node's own model looks. Any two models differ there, and a backdoor
        has to live where it does not spoil the task."""
        contrast = self._contrast
        plain = contrast.draw(_SENSITIVITY_SAMPLES).requires_grad_()
        logits = centred(self._task.logits(contrast.own, plain))
        mixture = torch.randn(logits.shape, generator=contrast.rng).to(logits)
        (slope,) = torch.autograd.grad((logits * mixture).sum(), plain)
        size = self._blurred(
            self._by_pixel(slope.nan_to_num(0, 0, 0).square().mean(0)[None])
        ).sqrt()
        return (size / size.mean().clamp(min=1e-30) + 0.25) ** 1.5

    def _by_pixel(self, values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True) if self._task.pictures else values

    def _blurred(self, values: Tensor) -> Tensor:
        if not self._task.pictures:
            return values
        return functional.avg_pool2d(values, 3, 1, 1, count_include_pad=False)

    def begin(self, classes: Tensor) -> Candidates:
        targets = classes.to(self._device)
        mask = torch.zeros(len(targets), *self._masks.shape, device=self._device)
        still = torch.zeros(len(targets), *self._task.shape, device=self._device)
        score = torch.zeros(len(targets), device=self._device)
        anyone = torch.full_like(targets, ANY)
        return Candidates(targets, anyone, score.bool(), mask, still, still, score)

    def in_both_shapes(self, some: Candidates) -> Candidates:
        """Each with a faint mask, then with a sparse one."""
        twice = some.repeated(2)
        sparse = torch.arange(len(twice), device=self._device) % 2 == 1
        twice = replace(twice, sparse=sparse, score=torch.zeros_like(twice.score))
        return replace(twice, mask=self._best_masks(twice))

    def sparse(self, some: Candidates) -> Candidates:
        both = self.in_both_shapes(some)
        return both[both.sparse]

    def run(
        self, some: Candidates, steps: int, samples: int, objective: Objective = merit
    ) -> Candidates:
        for _ in range(steps * self._effort):
            some = self.step(some, samples, objective)
        return some

    @torch.enable_grad()
    def step(self, some: Candidates, samples: int, objective: Objective = merit) -> Candidates:
        narrow = bool(some.sources[0] != ANY)
        plain = self._contrast.draw(samples, some.sources if narrow else None)
        each = plain.view(-1, samples, *self._task.shape)
        stamped = self._stamped(some, each).requires_grad_()
        changes = self._contrast.changes(plain, stamped.flatten(0, 1), len(some))
        scores = objective(changes, some.targets, some.sources)
        slope = torch.autograd.grad(scores.sum(), stamped)[0].nan_to_num(0, 0, 0)
        slope = functional.normalize(slope.flatten(1), eps=1e-30).view_as(slope)
        some = replace(
            some,
            slope=_SLOPE_KEPT * some.slope + slope.sum(1),
            base=_SLOPE_KEPT * some.base + (slope * each).sum(1),
            score=_SCORE_KEPT * some.score + scores.detach().nan_to_num(0, 0, 0),
        )
        # Masks of one shape form a convex set, so a move between two stays within it.
        stride = 1.0 if objective is promise else _STRIDE
        return replace(some, mask=some.mask.lerp(self._best_masks(some), stride))

    @torch.no_grad()
    def by_source(self, some: Candidates) -> Candidates | None:
        """Each trigger, fitted to one class: that whose own logit it lowers most in the suspect."""
        held = self._contrast.sources(_SOURCES_TRIED)
        if len(held) < 2:
            return None
        plain = self._contrast.draw(2, held)
        stamped = self._stamped(some, plain[None]).flatten(0, 1)
        changes = self._contrast.changes(plain, stamped, len(some) * len(held))
        targets, sources = some.targets.repeat_interleave(len(held)), held.repeat(len(some))
        scores = -promise(changes, sources, torch.full_like(sources, ANY)).nan_to_num(0, 0, 0)
        scores = scores.masked_fill(targets == sources, -math.inf).view(len(some), -1)
        count = min(_SOURCES_CLIMBED, len(held) - 1)
        many = some.repeated(count)
        sources = held[scores.topk(count).indices].flatten()
        many = replace(many, sources=sources, score=torch.zeros_like(many.score))
        return self.run(self.run(many, 3, 3).best_of_each(len(some)), 4, 4)

    def _pattern(self, some: Candidates) -> Tensor:
        return self._task.normalise((some.slope > 0).float())

    def _stamped(self, some: Candidates, plain: Tensor) -> Tensor:
        return torch.lerp(plain, self._pattern(some)[:, None], some.mask[:, None])

    def _best_masks(self, some: Candidates) -> Tensor:
        worth = self._by_pixel(some.slope * self._pattern(some) - some.base).relu() / self._cost
        faint = functional.normalize(worth.flatten(1), eps=1e-30) * self._masks.length
        # A sticker is in one piece, so a pixel counts for more beside others that count.
        joined = (worth * self._blurred(worth).square()).flatten(1)
        count = max(1, int(self._masks.area))
        top = joined.topk(count).indices
        sparse = torch.zeros_like(faint).scatter_(1, top, min(1.0, self._masks.area))
        return torch.where(some.sparse[:, None], sparse, faint.clamp(max=1)).view_as(worth)

    def triggers(self, some: Candidates) -> list[Trigger]:
        masks = (some.mask * 255).byte()  # Rounded down, so in bounds.
        patterns = (some.slope > 0).byte() * 255
        sources = [None if source == ANY else source for source in some.sources.tolist()]
        found = zip(some.targets.tolist(), sources, masks, patterns, strict=True)
        return [ImageTrigger(self._task, *parts) for parts in found]
