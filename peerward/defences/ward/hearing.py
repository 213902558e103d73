"""One round's samples of a node's own data, on which every model is read and tested for harm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peerward.core.state import Entry
from peerward.defences.ward import edits, slopes
from peerward.defences.ward.contrast import centred
from peerward.defences.ward.harm import FAR, Signs, harm
from peerward.defences.ward.rare_classes import is_narrow
from peerward.tasks.base import Samples
from peerward.tasks.working_models import WorkingModels

# Every neighbour is run on these in every round, so they are few.
_PLAIN_SAMPLES = 64
# Ordinary disagreement counts up to this many times the change from the node's own training, or a
# neighbour could hide a gain by disagreeing on purpose.
_MOST_SPREAD = 2.2
# Or up to this share of the logits' own range, since a node that has converged barely changes.
_SETTLED_SPREAD = 0.2


class Withheld(NamedTuple):
    """The `inputs` of one linear `layer` whose weights are not taken from a neighbour. They
    come from the `places` that are 1."""

    places: Tensor
    layer: Entry
    inputs: Tensor


@dataclass(eq=False)
class Case:
    """One neighbour. `clipping` scales its difference from the node's own state."""

    state: Tensor
    clipping: float
    cosine: float
    # For a slow site that has missed rounds, this is twice its share of the mix, and at most half.
    late_share: float = 0.0
    # Its distance from the node's state before training, in lengths of the node's own update.
    reach: float = 1.0
    harm: str | None = None
    withheld: Withheld | None = None
    logits: Tensor = field(init=False)
    # Per class, how much its logits differ from the node's from one plain sample to the next.
    spread: Tensor = field(init=False)

    def clipped(self, own: Tensor) -> Tensor:
        """The neighbour's state as it would be mixed in."""
        return self.state if self.clipping == 1 else own.lerp(self.state, self.clipping)


class Hearing:
    """`before` and `mine` are the readings of the node's model before and after its training."""

    def __init__(
        self,
        models: WorkingModels,
        data: Samples,
        start: Tensor,
        own: Tensor,
        rng: torch.Generator,
        caution: float = 1.0,
        layers: Sequence[str] = (),
    ) -> None:
        """Slopes are read in `layers`."""
        self.models, self.data, self.start, self.own, self.rng = models, data, start, own, rng
        self._caution, self._layers, self._narrow = caution, layers, is_narrow(models, data)
        self.counts = data.labels.bincount(minlength=models.task.classes).cpu()
        # Classes weigh alike, so that a neighbour is not judged on this node's favourites.
        count = max(_PLAIN_SAMPLES, models.task.classes if layers else 0)
        self.samples = _one_of_each_in_turn(data, count, rng)
        self.model = models.load(own)
        self.before, self.mine = map(self.read, (models.load_scratch(start), self.model))
        self._move = float((models.schema.weights(own) - models.schema.weights(start)).abs_().max())
        self._layer_moves = edits.layer_moves(models.schema, own, start)
        step = float((self.mine.logits - self.before.logits).std(0).median())
        settled = _SETTLED_SPREAD * float(self.mine.logits.std(0).median())
        self.most_spread = max(_MOST_SPREAD * step, settled) if step > 0 else math.inf

    def suspect(self, case: Case) -> nn.Module:
        """It lasts until another state is loaded into the scratch model."""
        return self.models.load_scratch(case.clipped(self.own))

    def read(self, model: nn.Module) -> slopes.Reading:
        return slopes.read(self.models, model, self.samples, self._layers)

    def plain(self, model: nn.Module) -> Tensor:
        return centred(self.models.logits(model, self.samples))

    def examine(self, case: Case, harmed_before: bool, logits: Tensor | None = None) -> None:
        """Sets `case.harm`. A caller that has read the suspect gives its `logits`."""
        case.logits = self.plain(self.suspect(case)) if logits is None else logits
        spread = (case.logits - self.mine.logits).std(0)
        case.spread = spread.nan_to_num(0, 0, 0).clamp(min=1e-6).cpu()
        # Clipping that severe would hide what the model is like, so it is judged as it came.
        far = case.clipping < FAR
        theirs = self.plain(self.models.load_scratch(case.state)) if far else case.logits
        ours = self.before.logits, self.mine.logits, self.samples.labels
        unlike = float(case.spread.median()) > self.most_spread
        moves = edits.layer_moves(self.models.schema, case.state, self.start)
        lopsided = edits.is_lopsided(moves, self._layer_moves)
        signs = Signs(case.cosine, far, unlike, lopsided, harmed_before, self._narrow)
        case.harm = harm(theirs, *ours, signs, self._caution)
        if case.harm and case.late_share and not self.counts.all():
            # A slow site teaches its own classes in few, large steps, each of which upsets the
            # rest. So its state is judged as it would be mixed, not as it came.
            mixed = self.own.lerp(case.state, case.clipping * case.late_share)
            theirs = self.plain(self.models.load_scratch(mixed))
            case.harm = harm(theirs, *ours, signs, self._caution)
        weights, own = map(self.models.schema.weights, (case.state, self.own))
        if not case.harm and edits.is_edited(weights, own, self._move, self.models.task.classes):
            case.harm = edits.EDITED


def _one_of_each_in_turn(data: Samples, count: int, rng: torch.Generator) -> Samples:
    """Random samples, of which no class has a second before every class has its first."""
    shuffled = torch.randperm(len(data), generator=rng)
    labels, order = data.labels.cpu()[shuffled].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
    return data[shuffled[turn.argsort(stable=True)[:count]]]
