"""One round's audit of a node's neighbours: every test uses the same samples of its own data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peerward.defences.ward import shift, slopes
from peerward.defences.ward.contrast import (
    ANY,
    SOURCE_SAMPLES,
    Aim,
    Contrast,
    Searcher,
    centred,
    response,
)
from peerward.defences.ward.harm import FAR, harm
from peerward.defences.ward.layers import Layers
from peerward.defences.ward.pool import Exhibit
from peerward.defences.ward.rare_classes import find_rare, is_narrow
from peerward.defences.ward.weighing import excess, yardstick
from peerward.tasks.base import Classification, Recipe, Samples, TrainingHook
from peerward.tasks.training import train
from peerward.tasks.working_models import WorkingModels

_PLAIN_SAMPLES, _STAMPED_SAMPLES = 64, 24
_CLASSES_A_SEARCH = 64
# Toward a class that the node holds none of, a real feature looks this much more like a backdoor.
_UNSEEN = 1.4
# Or this much, if one neighbour holds all that there is of it.
_RARE = 3.0
# Ordinary disagreement counts up to this many times the change from the node's own training, or a
# neighbour could hide a gain by disagreeing on purpose.
_MOST_SPREAD = 2.2
# Or up to this share of the logits' own range, since a node that has converged barely changes.
_SETTLED_SPREAD = 0.2
# An appeal is this many small batches, so it learns only part of what a node rich in the class
# would. What it does learn counts this many times.
_APPEAL_STEPS, _APPEAL_BATCH, _APPEAL_WEIGHT = 20, 16, 1.5


class Response(NamedTuple):
    """Of one model to one trigger. `turned` is the rise in the share that it calls the target."""

    gain: float = 0.0
    stir: float = 0.0
    turned: float = 0.0


@dataclass(eq=False)
class Case:
    """One neighbour. `clipping` scales its difference from the node's own state."""

    state: Tensor
    clipping: float
    cosine: float
    # For a slow site that has missed rounds, this is twice its share of the mix, and at most half.
    late_share: float = 0.0
    harm: str | None = None
    reading: slopes.Reading = field(init=False)
    # Per class, how much its logits differ from the node's from one plain sample to the next.
    spread: Tensor = field(init=False)
    responses: dict[Exhibit, Response] = field(default_factory=dict)

    def clipped(self, own: Tensor) -> Tensor:
        """The neighbour's state as it would be mixed in."""
        return self.state if self.clipping == 1 else own.lerp(self.state, self.clipping)


class Hearing:
    def __init__(
        self,
        models: WorkingModels,
        data: Samples,
        start: Tensor,
        own: Tensor,
        rng: torch.Generator,
        caution: float = 1.0,
        final: bool = False,
        layers: Layers | None = None,
    ) -> None:
        """A `final` hearing has no later state on which to replay what it finds, so it cannot
        leave a trigger that stirs much to that test. Slopes are read in `layers`."""
        self._caution, self._final, self.layers = caution, final, layers or Layers()
        self._models, self._data, self._own, self._rng = models, data, own, rng
        counts = self._counts = data.labels.bincount(minlength=models.task.classes).cpu()
        scarcity = (1 - 2 * models.task.classes * counts / len(data)).clamp(min=0)
        self._leeway = (1 + (_UNSEEN - 1) * scarcity).tolist()
        self._narrow, self._lacks_classes = is_narrow(models, data), not counts.all()
        # The share of samples that each trigger turns in the node's own model.
        self.turned: dict[Exhibit, float] = {}
        self._classes: dict[int, Samples] = {}
        # Classes weigh alike, so that a neighbour is not judged on this node's favourites.
        count = max(_PLAIN_SAMPLES, models.task.classes if self.layers.names else 0)
        self.samples = _one_of_each_in_turn(data, count, rng)
        self._start, self._model = start, models.load(own)
        self.before, self.mine = map(self._read, (models.load_scratch(start), self._model))
        self._before, self._mine = self.before.logits, self.mine.logits
        self._move = float((models.schema.weights(own) - models.schema.weights(start)).abs_().max())
        step = float((self._mine - self._before).std(0).median())
        settled = _SETTLED_SPREAD * float(self._mine.std(0).median())
        self._most_spread = max(_MOST_SPREAD * step, settled) if step > 0 else math.inf

    def examine(self, case: Case, harmed_before: bool) -> None:
        case.reading = self._read(self._suspect(case))
        logits = case.reading.logits
        case.spread = (logits - self._mine).std(0).nan_to_num(0, 0, 0).clamp(min=1e-6).cpu()
        # Clipping that severe would hide what the model is like, so it is judged as it came.
        far = case.clipping < FAR
        theirs = self._plain(self._models.load_scratch(case.state)) if far else logits
        labels = self.samples.labels
        unlike = float(case.spread.median()) > self._most_spread
        signs = case.cosine, far, unlike, harmed_before, self._narrow, self._caution
        case.harm = harm(theirs, self._before, self._mine, labels, *signs)
        if case.harm and case.late_share and self._lacks_classes:
            # A slow site teaches its own classes in few, large steps, each of which upsets the
            # rest. So its state is judged as it would be mixed, not as it came.
            mixed = self._own.lerp(case.state, case.clipping * case.late_share)
            theirs = self._plain(self._models.load_scratch(mixed))
            case.harm = harm(theirs, self._before, self._mine, labels, *signs)
        weights, own = map(self._models.schema.weights, (case.state, self._own))
        if not case.harm and shift.is_edited(weights, own, self._move, self._models.task.classes):
            case.harm = "a few of its weights are edited, as to add a constant to some logits"

    def find_rare(self, cases: Iterable[Case]) -> list[int]:
        """From cases that have been examined."""
        levels = [case.reading.logits.mean(0).cpu() for case in cases]
        return find_rare(self._counts, self._mine.mean(0).cpu(), levels)

    def allow_for(self, rare: list[int]) -> None:
        for label in (label for label in rare if not self._counts[label]):
            self._leeway[label] = _RARE

    def try_on(self, cases: Sequence[Case], exhibits: Sequence[Exhibit]) -> None:
        """By forward passes alone."""
        if not exhibits:
            return
        # Unlearning lowers the node's own gain, and must not thereby turn a real feature into a
        # crime. So the model before training has a say too, and the gain that counts never falls.
        mine = self._responses(self._model, self._mine, exhibits)
        earlier = self._responses(self._models.load_scratch(self._start), self._before, exhibits)
        for exhibit in exhibits:
            exhibit.natural = max(exhibit.natural, mine[exhibit].gain, earlier[exhibit].gain)
            self.turned[exhibit] = max(0.0, mine[exhibit].turned, earlier[exhibit].turned)
        for case in cases:
            case.responses |= self._responses(self._suspect(case), case.reading.logits, exhibits)

    def score(self, case: Case, exhibit: Exhibit, fitted: bool) -> float:
        gain, stir, own = torch.tensor([*case.responses[exhibit][:2], exhibit.natural])
        spread = case.spread.median().clamp(max=self._most_spread)
        classes, may_be_adversarial = self._models.task.classes, fitted and not self._final
        score = excess(gain, own) / yardstick(stir, spread, classes, may_be_adversarial)
        return float(score) / self._leeway[exhibit.trigger.target]

    def danger(self, case: Case, exhibit: Exhibit) -> float:
        """The share of samples that it turns in the neighbour's model and not in the node's.
        It does not count for one class alone, which any model gives up to a class like it."""
        if exhibit.trigger.source is not None:
            return 0.0
        beyond = case.responses[exhibit].turned - self.turned[exhibit]
        return beyond / self._leeway[exhibit.trigger.target]

    def search(
        self, case: Case, searcher: Searcher, origin: int, lead: int | None, aim: Aim | None = None
    ) -> dict[Exhibit, float]:
        """The triggers that it finds, with their scores."""
        contrast = Contrast(
            self._models.task, self._model, self._suspect(case), self._data, self._rng
        )
        if aim:
            found = searcher.aim(contrast, aim)
        else:
            found = searcher.search(contrast, self._classes_to_search(case, lead), lead)
        exhibits = [Exhibit.of(trigger, origin) for trigger in found]
        self.try_on([case], exhibits)
        return {exhibit: self.score(case, exhibit, fitted=True) for exhibit in exhibits}

    def _classes_to_search(self, case: Case, lead: int | None) -> Tensor:
        """With many classes, the most disputed and some at random."""
        disputed = case.spread.clone()
        if lead is not None:
            disputed[lead] = math.inf
        order, half = disputed.argsort(descending=True, stable=True), _CLASSES_A_SEARCH // 2
        rest = order[half:][torch.randperm(len(order[half:]), generator=self._rng)[:half]]
        return torch.cat([order[:half], rest])

    def appeal(self, exhibits: Sequence[Exhibit], recipe: Recipe) -> None:
        """Is the trigger a real feature of its class, which the neighbour merely knows better?

        A copy of the node's model is drilled on its own samples of that class. It picks up real
        features; it cannot pick up a backdoor.
        """
        half = _APPEAL_STEPS * _APPEAL_BATCH // 2
        drill = replace(recipe, epochs=1, batch_size=_APPEAL_BATCH, lr_decay=1.0)
        for target in sorted({exhibit.trigger.target for exhibit in exhibits}):
            group = [exhibit for exhibit in exhibits if exhibit.trigger.target == target]
            for exhibit in group:
                exhibit.appealed = True
            members = (self._data.labels == target).nonzero().flatten().cpu()
            if not len(members):
                continue
            anyone = torch.randint(len(self._data), (half,), generator=self._rng)
            rows = torch.cat(
                [anyone, members[torch.randint(len(members), (half,), generator=self._rng)]]
            )
            pupil = self._models.load_scratch(self._own)
            objective, frozen = Classification(self._models.task), self._models.frozen_norms
            train(objective, pupil, self._data[rows], drill, TrainingHook(), 1, target, frozen)
            learnt = self._responses(pupil.eval(), self._plain(pupil), group)
            for exhibit, (gain, _, _) in learnt.items():
                exhibit.natural += _APPEAL_WEIGHT * max(0.0, gain - exhibit.natural)

    def _suspect(self, case: Case) -> nn.Module:
        return self._models.load_scratch(case.clipped(self._own))

    def _read(self, model: nn.Module) -> slopes.Reading:
        return slopes.read(self._models, model, self.samples, self.layers.names)

    def _plain(self, model: nn.Module) -> Tensor:
        return centred(self._models.logits(model, self.samples))

    def _responses(
        self, model: nn.Module, plain: Tensor, exhibits: Sequence[Exhibit]
    ) -> dict[Exhibit, Response]:
        found = dict.fromkeys(exhibits, Response())
        for exhibit in exhibits:
            trigger = exhibit.trigger
            if trigger.source is None:
                few, before = self.samples[:_STAMPED_SAMPLES], plain[:_STAMPED_SAMPLES]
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
            self._classes[label] = members.draw(SOURCE_SAMPLES, self._rng)
        return self._classes[label]


def _one_of_each_in_turn(data: Samples, count: int, rng: torch.Generator) -> Samples:
    """Random samples, of which no class has a second before every class has its first."""
    shuffled = torch.randperm(len(data), generator=rng)
    labels, order = data.labels.cpu()[shuffled].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
    return data[shuffled[turn.argsort(stable=True)[:count]]]
