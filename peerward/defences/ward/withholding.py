"""Keeps a sticker out of the mix where there is too little evidence to refuse its sender.

The place test often ranks a sticker's place first long before it could convict. An honest
neighbour has a first place too, so nobody is refused for it: the node only declines to learn from
each neighbour what its most suspect place means.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peerward.core.state import Entry
from peerward.defences.ward import calibration, places
from peerward.defences.ward.by_class import ClassScores
from peerward.defences.ward.hearing import Case, Hearing, Withheld
from peerward.defences.ward.layers import Layers, weight_of

# A sticker also reaches the places around its own, so a square with this side is withheld. Where
# that would be over half of the picture's side, it would cost too much accuracy.
_SIDE = 3


def of(scores: ClassScores, hearing: Hearing, layers: Layers) -> Withheld | None:
    """From one neighbour's place test. It is None if the layer's weights do not travel."""
    name = layers.flattening
    layer = weight_of(hearing.models, name)
    if name is None or layer is None or scores.peaks is None:
        return None
    if min(places.grid(layers.map_shape)) < 2 * _SIDE:
        return None
    return choose(scores.peaks, hearing.mine.slopes[name], layer, layers.map_shape)


def choose(peaks: Tensor, own_slopes: Tensor, layer: Entry, shape: torch.Size) -> Withheld:
    """`peaks` are the place test's, by class and place. `layer` reads a map of this `shape`."""
    # A backdoor on one class turns its source's slope as well as its target's.
    excess = peaks.topk(2, dim=0).values.mean(0) - 1
    # Real symbols stand out where the node's own model looks. Honest models drift apart if those
    # places are withheld, until they refuse each other, so only the less used half is chosen from.
    use = places.by_place(own_slopes, shape).mean(0)
    suspicion = (use <= use.median()) * excess / use.square()
    first = functional.one_hot(suspicion.nan_to_num(0, 0, 0).argmax(), len(suspicion))
    grid = places.grid(shape)
    square = functional.max_pool2d(first.float().view(1, 1, *grid), _SIDE, 1, _SIDE // 2)
    inputs = functional.interpolate(square, shape[1:])[0].expand(shape).flatten().nonzero()
    return Withheld(square.flatten(), layer, inputs.flatten().to(own_slopes.device))


def take_back(mixed: Tensor, case: Case, own: Tensor, weight: float) -> None:
    """Edits `mixed`, in which a neighbour has this `weight`, as if that neighbour had sent the
    node's `own` values for what is withheld."""
    if case.withheld:
        _, layer, inputs = case.withheld
        result, theirs, ours = (
            each[layer.span].view(layer.shape) for each in (mixed, case.state, own)
        )
        result[:, inputs] += weight * (ours[:, inputs] - theirs[:, inputs])


def remember(record: dict[str, Any], case: Case, taken: bool) -> None:
    """Notes the places that alone were not mixed, for which the place test has to allow."""
    if case.withheld:
        before = places.withheld_of_late(record)
        record["withheld"] = (case.withheld.places * taken).lerp(before, calibration.KEPT)
