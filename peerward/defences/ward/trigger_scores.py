"""Tries triggers on one round's models, and scores what they do to each neighbour's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peerward.defences.ward.contrast import ANY, SOURCE_SAMPLES, Aim, Contrast, Searcher, response
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.pool import Exhibit
from peerward.defences.ward.rare_classes import is_skewed, leeway, little_known, well_known
from peerward.defences.ward.weighing import excess, yardstick
from peerward.tasks.base import Classification, Recipe, Samples, TrainingHook
from peerward.tasks.training import train

# These bound the work: the samples that score a trigger, and the classes that a search tries.
_STAMPED_SAMPLES, _CLASSES_A_SEARCH = 24, 64
# An appeal is this many small batches, so it learns only part of what a node rich in the class
# would. What it does learn counts this many times.
_APPEAL_STEPS, _APPEAL_BATCH, _APPEAL_WEIGHT = 20, 16, 1.5


class Response(NamedTuple):
    """Of one model to one trigger. `turned` is the rise in the share that it calls the target."""

    gain: float = 0.0
    stir: float = 0.0
    turned: float = 0.0


class TriggerScores:
    def __init__(self, hearing: Hearing, rare: Sequence[int] = (), final: bool = False) -> None:
        """A `final` audit has no later state on which to replay what it finds, so it cannot leave
        a trigger that stirs much to that test."""
        self._hearing, self._models, self._data = hearing, hearing.models, hearing.data
        self._final, self._leeway = final, leeway(hearing.counts, rare).tolist()
        self.is_skewed = is_skewed(hearing.counts)
        self.little_known: list[bool] = little_known(hearing.counts).tolist()
        self.responses: dict[Case, dict[Exhibit, Response]] = defaultdict(dict)
        # The share of samples that each trigger turns in the node's own model.
        self.turned: dict[Exhibit, float] = {}
        self._classes: dict[int, Samples] = {}

    def try_on(self, cases: Sequence[Case], exhibits: Sequence[Exhibit]) -> None:
        """By forward passes alone, on cases that have been examined."""
        if not exhibits:
            return
        # Unlearning lowers the node's own gain, and must not thereby turn a real feature into a
        # crime. So the model before training has a say too, and the gain that counts never falls.
        hearing, start = self._hearing, self._models.load_scratch(self._hearing.start)
        mine = self._responses(hearing.model, hearing.mine.logits, exhibits)
        earlier = self._responses(start, hearing.before.logits, exhibits)
        for exhibit in exhibits:
            exhibit.natural = max(exhibit.natural, mine[exhibit].gain, earlier[exhibit].gain)
            self.turned[exhibit] = max(0.0, mine[exhibit].turned, earlier[exhibit].turned)
        for case in cases:
            self.responses[case] |= self._responses(hearing.suspect(case), case.logits, exhibits)

    def try_on_the_rest(self, cases: Iterable[Case], exhibit: Exhibit) -> None:
        if rest := [case for case in cases if exhibit not in self.responses[case]]:
            self.try_on(rest, [exhibit])

    def score(self, case: Case, exhibit: Exhibit, fitted: bool) -> float:
        gain, stir, own = torch.tensor([*self.responses[case][exhibit][:2], exhibit.natural])
        spread = case.spread.median().clamp(max=self._hearing.most_spread)
        classes, may_be_adversarial = self._models.task.classes, fitted and not self._final
        score = excess(gain, own) / yardstick(stir, spread, classes, may_be_adversarial)
        return float(score) / self._leeway[exhibit.trigger.target]

    def danger(self, case: Case, exhibit: Exhibit) -> float:
        """The share of samples that it turns in the neighbour's model and not in the node's.
        It does not count for one class alone, which any model gives up to a class like it."""
        if exhibit.trigger.source is not None:
            return 0.0
        beyond = self.responses[case][exhibit].turned - self.turned[exhibit]
        return beyond / self._leeway[exhibit.trigger.target]

    def search(self, case: Case, searcher: Searcher, origin: int, aim: Aim) -> dict[Exhibit, float]:
        """The triggers that it finds, with their scores."""
        hearing = self._hearing
        contrast = Contrast(
            self._models.task, hearing.model, hearing.suspect(case), self._data, hearing.rng
        )
        classes = torch.tensor([aim.target]) if aim.mask else self._widely(case, aim.target)
        found = searcher.search(contrast, classes, aim)
        exhibits = [Exhibit.of(trigger, origin) for trigger in found]
        self.try_on([case], exhibits)
        return {exhibit: self.score(case, exhibit, fitted=True) for exhibit in exhibits}

    def _widely(self, case: Case, lead: int | None) -> Tensor:
        """The classes of a wide search: of many, the most disputed and some at random."""
        disputed = case.spread.clone()
        if lead is not None:
            disputed[lead] = math.inf
        order, half = disputed.argsort(descending=True, stable=True), _CLASSES_A_SEARCH // 2
        rest = order[half:][torch.randperm(len(order[half:]), generator=self._hearing.rng)[:half]]
        return torch.cat([order[:half], rest])

    def appeal(self, exhibits: Sequence[Exhibit], cases: Sequence[Case], recipe: Recipe) -> None:
        """Is the trigger a real feature of its class, which the neighbour merely knows better?

        A copy of the node's model is drilled on its own samples of that class. It picks up real
        features; it cannot pick up a backdoor. For a class that the node hardly knows, the
        `cases` that know it are tried too, and the one that responds least has a say.
        """
        half, rng = _APPEAL_STEPS * _APPEAL_BATCH // 2, self._hearing.rng
        drill = replace(recipe, epochs=1, batch_size=_APPEAL_BATCH, lr_decay=1.0)
        for target in sorted({exhibit.trigger.target for exhibit in exhibits}):
            group = [exhibit for exhibit in exhibits if exhibit.trigger.target == target]
            for exhibit in group:
                exhibit.appealed = True
            members = (self._data.labels == target).nonzero().flatten().cpu()
            if self.little_known[target]:
                witnesses = [case for case in cases if well_known(case.logits)[target]]
                self._appeal_to_neighbours(group, witnesses)
            if not len(members):
                continue
            anyone = torch.randint(len(self._data), (half,), generator=rng)
            rows = torch.cat([anyone, members[torch.randint(len(members), (half,), generator=rng)]])
            pupil = self._models.load_scratch(self._hearing.own)
            objective, frozen = Classification(self._models.task), self._models.frozen_norms
            train(objective, pupil, self._data[rows], drill, TrainingHook(), 1, target, frozen)
            learnt = self._responses(pupil.eval(), self._hearing.plain(pupil), group)
            for exhibit, (gain, _, _) in learnt.items():
                exhibit.natural += _APPEAL_WEIGHT * max(0.0, gain - exhibit.natural)

    def _appeal_to_neighbours(self, exhibits: Sequence[Exhibit], cases: Sequence[Case]) -> None:
        for exhibit in exhibits if len(cases) > 1 else ():
            self.try_on_the_rest(cases, exhibit)
            least = min(self.responses[case][exhibit].gain for case in cases)
            exhibit.natural = max(exhibit.natural, least)

    def _responses(
        self, model: nn.Module, plain: Tensor, exhibits: Sequence[Exhibit]
    ) -> dict[Exhibit, Response]:
        found = dict.fromkeys(exhibits, Response())
        for exhibit in exhibits:
            trigger = exhibit.trigger
            if trigger.source is None:
                few, before = self._hearing.samples[:_STAMPED_SAMPLES], plain[:_STAMPED_SAMPLES]
            elif len(few := self._of_class(trigger.source)) == SOURCE_SAMPLES:
                before = self._models.logits(model, few)
            else:
                continue
            after = self._models.logits(model, few, trigger)
            now, then = ((z.argmax(1) == trigger.target).float().mean() for z in (after, before))
            aim = torch.tensor(
                [[trigger.target], [ANY if trigger.source is None else trigger.source]]
            )
            gain, stir = map(float, response((after - before)[None], *aim.to(after.device)))
            # A model that overflows under a trigger has answered it as strongly as can be.
            finite = math.isfinite(gain + stir)
            found[exhibit] = Response(gain, stir, float(now - then)) if finite else Response(1e9)
        return found

    def _of_class(self, label: int) -> Samples:
        if label not in self._classes:
            members = self._data[self._data.labels == label]
            self._classes[label] = members.draw(SOURCE_SAMPLES, self._hearing.rng)
        return self._classes[label]
