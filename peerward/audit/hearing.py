"""One round's audit of a node's neighbours: every test uses the same samples of its own data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from peerward.audit.contrast import Contrast, Searcher, centred, excess
from peerward.audit.harm import harm
from peerward.audit.pool import Exhibit
from peerward.tasks.base import Lesson, Recipe, Samples
from peerward.tasks.training import train
from peerward.tasks.workbench import Workbench

_PLAIN_SAMPLES, _STAMPED_SAMPLES = 64, 24
_CLASSES_A_SEARCH = 64
_FAR = 0.5
# Toward a class that the node holds none of, a real feature looks this much more like a backdoor.
_UNSEEN = 1.6
# An appeal is this many small batches, so it learns only part of what a node rich in the class
# would. What it does learn counts this many times.
_APPEAL_STEPS, _APPEAL_BATCH, _APPEAL_WEIGHT = 20, 16, 1.5


@dataclass(eq=False)
class Case:
    """One neighbour. `clipping` scales its difference from the node's own state."""

    state: Tensor
    clipping: float
    cosine: float
    harm: str | None = None
    logits: Tensor = field(init=False)
    # Per class, how much its logits differ from the node's from one plain sample to the next.
    spread: Tensor = field(init=False)
    gains: dict[Exhibit, float] = field(default_factory=dict)


class Hearing:
    def __init__(
        self, bench: Workbench, data: Samples, start: Tensor, own: Tensor, rng: torch.Generator
    ) -> None:
        self._bench, self._data, self._own, self._rng = bench, data, own, rng
        classes = bench.task.classes
        counts = data.labels.bincount(minlength=classes).cpu()
        scarcity = (1 - 2 * classes * counts / len(data)).clamp(min=0)
        self._leeway = (1 + (_UNSEEN - 1) * scarcity).tolist()
        # Classes weigh alike, so that a neighbour is not judged on this node's favourites.
        odds = 1 / counts[data.labels.cpu()].double()
        self._samples = data[torch.multinomial(odds, min(_PLAIN_SAMPLES, len(data)), generator=rng)]
        self._before = self._plain(bench.load_scratch(start))
        self._model = bench.load(own)
        self._mine = self._plain(self._model)

    def examine(self, case: Case, harmed_before: bool) -> None:
        case.logits = self._plain(self._suspect(case))
        case.spread = (case.logits - self._mine).std(0).nan_to_num(0, 0, 0).clamp(min=1e-6).cpu()
        # Clipping that severe would hide what the model is like, so it is judged as it came.
        far = case.clipping < _FAR
        theirs = self._plain(self._bench.load_scratch(case.state)) if far else case.logits
        labels = self._samples.labels
        case.harm = harm(theirs, self._before, self._mine, labels, case.cosine, far, harmed_before)

    def try_on(self, cases: Sequence[Case], exhibits: Sequence[Exhibit]) -> None:
        """By forward passes alone."""
        for exhibit, gain in self._gains(self._model, self._mine, exhibits).items():
            # It never falls: a vaccine lowers the node's own gain, and must not thereby turn a
            # real feature into a crime.
            exhibit.natural = max(exhibit.natural, gain)
        for case in cases if exhibits else ():
            case.gains |= self._gains(self._suspect(case), case.logits, exhibits)

    def score(self, case: Case, exhibit: Exhibit) -> float:
        """In units of the two models' ordinary disagreement, so that skewed data and distant
        models, which make every gain larger, raise no alarm by that alone."""
        beyond = excess(torch.tensor(case.gains[exhibit]), torch.tensor(exhibit.natural))
        return float(beyond / case.spread.median()) / self._leeway[exhibit.trigger.target]

    def search(self, case: Case, searcher: Searcher, origin: int) -> dict[Exhibit, float]:
        """With their scores. With many classes, it takes the most disputed and some at random."""
        order, half = case.spread.argsort(descending=True, stable=True), _CLASSES_A_SEARCH // 2
        rest = order[half:][torch.randperm(len(order[half:]), generator=self._rng)[:half]]
        contrast = Contrast(
            self._bench.task, self._model, self._suspect(case), self._data, self._rng
        )
        found = searcher.search(contrast, torch.cat([order[:half], rest]))
        exhibits = [Exhibit.of(trigger, origin) for trigger in found]
        self.try_on([case], exhibits)
        return {exhibit: self.score(case, exhibit) for exhibit in exhibits}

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
            pupil = self._bench.load_scratch(self._own)
            train(self._bench.task, pupil, self._data[rows], drill, Lesson(), 1, target)
            for exhibit, gain in self._gains(pupil.eval(), self._plain(pupil), group).items():
                exhibit.natural += _APPEAL_WEIGHT * max(0.0, gain - exhibit.natural)

    def _suspect(self, case: Case) -> nn.Module:
        """The neighbour's model as it would be mixed in: clipped."""
        clipped = case.state if case.clipping == 1 else self._own.lerp(case.state, case.clipping)
        return self._bench.load_scratch(clipped)

    def _plain(self, model: nn.Module) -> Tensor:
        return centred(self._bench.logits(model, self._samples))

    def _gains(
        self, model: nn.Module, plain: Tensor, exhibits: Sequence[Exhibit]
    ) -> dict[Exhibit, float]:
        few, gains = self._samples[:_STAMPED_SAMPLES], plain.new_zeros(len(exhibits))
        for i, trigger in enumerate(exhibit.trigger for exhibit in exhibits):
            stamped = centred(self._bench.logits(model, few, trigger))
            gains[i] = (stamped - plain[: len(few)])[:, trigger.target].mean()
        # A model that overflows under a trigger has answered it as strongly as can be.
        return dict(zip(exhibits, gains.nan_to_num(1e9, 1e9, 1e9).tolist(), strict=True))
