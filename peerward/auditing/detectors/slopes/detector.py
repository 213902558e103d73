"""The slope detector, which finds a classifier's backdoor without finding its trigger.

Honest training on a class lengthens its slope, and tells the class well from the others. A
backdoor has to turn the slope of its target toward features that do neither, and a sticker turns
it at one place in the picture. The suspect's other classes show how far honest training turns a
slope, so no honest neighbour is needed.
"""

import torch
from torch import Tensor
from torch.nn import functional

from peerward.auditing.calibration import running_mean, score_against
from peerward.auditing.comparison import MANY_CLASSES, SAMPLES, Comparison
from peerward.auditing.detector import Detector, Score
from peerward.auditing.detectors.slopes import reading
from peerward.auditing.detectors.slopes.layer import find_layer
from peerward.tasks.base import Samples

_MOST_CLASSES = 128  # Each costs a backward pass.
_MOST_FEATURES = 1024  # Sites' turns are compared in this many, which are drawn in secret.
_TURN = "features that do not belong there move it"
_PLACE = "one small place in a picture moves it"
# The noise of the two statistics, in units of the median class's. A real symbol has a place too.
_NOISES = {_TURN: 0.15, _PLACE: 0.22}
# An honest site that is rich in a class turns its slope too. So these shares of the slope's
# lengthening, and of the class's separation beyond the median class's, are put down to that.
_BY_LENGTH, _BY_SEPARATION = 0.5, 0.25
# Another class counts as honest only up to this many times the median, or a second backdoor could
# serve as a decoy.
_MOST_HONEST = 2.0
# Two honest models differ most in a class that one holds far more of. So a class counts for less
# by this much for each doubling of its distance from an even share, after the first.
_UNEVEN = 0.15
# A finer map is pooled to this many places on a side, each about the size of a sticker.
_SIDE = 8
# Training that turns the median class by under this share of its slope can plant next to nothing.
_LEAST_TURN = 0.1
BySuspect = dict[int, Tensor]


class Slopes(Detector):
    name = "slopes"

    def why_not(self, comparison: Comparison) -> str:
        classifier = comparison.models.classifier
        if classifier is None or not MANY_CLASSES <= classifier.classes <= _MOST_CLASSES:
            return f"it needs a classifier of {MANY_CLASSES} to {_MOST_CLASSES} classes"
        return "it needs a round of training" if comparison.start is None else ""

    def score(self, comparison: Comparison) -> dict[int, Score]:
        counts = comparison.data.labels.bincount(minlength=comparison.models.task.classes).cpu()
        statistics, knows = _statistics(comparison)
        scores: dict[int, Score] = {}
        for cause, latest in statistics.items():
            recent = {n: running_mean(self.state, f"{n}: {cause}", latest[n]) for n in latest}
            if cause == _PLACE:  # A sticker stays at one place, and noise does not.
                recent = {key: _over_median(values.amax(1)) for key, values in recent.items()}
            witnesses = [values.where(knows[key], torch.inf) for key, values in recent.items()]
            for key, values in recent.items():
                value, target = _odd_one(_allowed_for(values, counts, witnesses), comparison, cause)
                # To learn a class turns its slope, so a turn tells less where classes are lacking.
                value *= comparison.coverage if cause == _TURN else 1
                if key not in scores or not value <= scores[key].value:
                    scores[key] = Score(value, f"{cause} toward class {target}")
        return scores


def _statistics(comparison: Comparison) -> tuple[dict[str, BySuspect], BySuspect]:
    """This round's values for each cause, and the classes whose logits each suspect has raised.
    Slopes can be as large as a state, so they are held whole for one suspect at a time."""
    models, start = comparison.models, comparison.before
    if (layer := find_layer(models, start, comparison.data)) is None:
        return {}, {}
    name, map_shape = layer
    samples = next(comparison.batches(max(SAMPLES, models.task.classes)))
    own = reading.read(models, comparison.reference_model(), samples, name)
    before = reading.read(models, comparison.model_of(start), samples, name)
    if before is None or own is None:
        return {}, {}
    features = torch.randperm(own.slopes.shape[1], generator=comparison.rng)[:_MOST_FEATURES]
    turns, places, parts, knows = {}, {}, {}, {}
    for key, state in comparison.suspects.items():
        if (theirs := reading.read(models, comparison.model_of(state), samples, name)) is None:
            continue
        along, across = reading.change(before, own, theirs)
        parts[key], knows[key] = across[:, features], theirs.logits.mean(0).cpu() > 0
        # The steps of a slow or a converged site go mostly to its hardest class.
        turn, slope = (each.norm(dim=1).median() for each in (across, own.slopes))
        shortfall = (_LEAST_TURN * slope / turn).nan_to_num(1).clamp(min=1).cpu()
        turns[key] = _lessened(_unexplained(along, across, theirs.logits, samples), shortfall)
        if map_shape:
            places[key] = _lessened(_turns_by_place(across, map_shape), shortfall)
    others = [parts[key] for key in parts.keys() - comparison.distrusted]
    others.append(reading.change(before, own, own)[1][:, features])
    turns = {n: _lessened(turns[n], 1 / reading.share_left(parts[n], others)) for n in turns}
    return {_TURN: turns, _PLACE: places}, knows


def _unexplained(along: Tensor, across: Tensor, logits: Tensor, samples: Samples) -> Tensor:
    """By class, the turn that honest training does not explain, in units of the median class's."""
    lengths = across.norm(dim=1)
    turns = (lengths - _BY_LENGTH * along.relu()) / lengths.median()
    members = functional.one_hot(samples.labels, len(turns)).float()
    levels = logits.mean(0)
    separation = ((members * logits).sum(0) / members.sum(0) - levels) / logits.std(0).median()
    turns -= _BY_SEPARATION * (separation - separation.nanmedian()).nan_to_num(0).relu()
    # A class that the suspect lacks counts half. Its training has sunk that class's logit.
    return _lessened(turns.nan_to_num(0, 0, 0).relu(), 1 + (levels < -levels.std())).cpu()


def _turns_by_place(across: Tensor, shape: torch.Size) -> Tensor:
    """By class and place, the turn in units of that class's median place.

    Skewed data turns some classes more than others, and the subject of the pictures turns some
    places more than others. Both are divided out.
    """
    sizes = across.view(-1, *shape).abs().sum(1)
    grid = min(shape[1], _SIDE), min(shape[2], _SIDE)
    turns = _over_median(functional.adaptive_avg_pool2d(sizes, grid).flatten(1).cpu())
    # Training may never reach a blank place, where any turn would be many times the usual.
    usual = turns.median(0).values.clamp(min=_NOISES[_PLACE])
    return _over_median(turns / usual)


def _over_median(values: Tensor) -> Tensor:
    return (values / values.median(-1, keepdim=True).values).nan_to_num(0, None, 0)


def _lessened(values: Tensor, divisors: Tensor) -> Tensor:
    """The values, with each one's excess over the median class divided."""
    return torch.minimum(values, 1 + (values - 1) / divisors)


def _allowed_for(values: Tensor, counts: Tensor, witnesses: list[Tensor]) -> Tensor:
    """The values, lessened for the classes of which the node holds unusually few or many.

    Whoever knows a class that the node lacks looks like a backdoor toward it. So there a suspect
    answers only for half its excess over the lowest of the `witnesses` that know the class too.
    """
    usual = torch.stack([values, *witnesses]).amin(0)
    doublings = (counts / counts.float().mean()).log2().abs()
    lessened = _lessened(values, 1 + _UNEVEN * (doublings - 1).relu())
    return lessened.where(counts > 0, torch.minimum(values, 1 + (values - usual) / 2))


def _odd_one(values: Tensor, comparison: Comparison, cause: str) -> tuple[float, int]:
    """The score of the class with the highest value, and that class. Any class could have come
    first, so they share the false positive rate. A value under 1 is never a finding."""
    ranked, order = values.sort(descending=True, stable=True)
    highest, honest = float(ranked[0]), ranked[1:].clamp(max=_MOST_HONEST).tolist()
    rate = comparison.false_positive_rate / len(values)
    return min(score_against(highest, honest, rate, _NOISES[cause]), highest), int(order[0])
