"""Runs the tests that need no trigger. They are cheap, and tell the search whom to suspect."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward import places, slopes, turns, words
from peerward.defences.ward.charges import Charge, record_of
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.rare_classes import is_narrow
from peerward.tasks.base import Samples

# One class is compared with the others, which takes several. Each costs a backward pass.
_CLASSES = range(8, 129)
_SAMPLES = 64
Charges = dict[int, dict[str, Charge]]


def screen(
    context: NodeContext,
    view: Round,
    cases: Mapping[int, Case],
    memory: dict[str, Any],
    rate: float,
) -> Charges:
    """Each neighbour's charges by test. Those that do harm are not tested."""
    tried = {node: case for node, case in cases.items() if not case.harm}
    charges: Charges = {node: {} for node in cases}
    by_words = words.charges(context.models, context.data, view, tried, memory, rate)
    for node, charge in by_words.items():
        charges[node]["words"] = charge
    if tried and context.models.task.classes in _CLASSES:
        for node, found in _by_slopes(context, view, tried, memory, rate).items():
            charges[node] |= found
    return charges


def _by_slopes(
    context: NodeContext,
    view: Round,
    cases: Mapping[int, Case],
    memory: dict[str, Any],
    rate: float,
) -> Charges:
    models = context.models
    count = max(_SAMPLES, models.task.classes)
    samples = _one_of_each_in_turn(context.data, count, context.rng(view.number, "slopes"))
    # A node that lacks many classes would misjudge how far each has turned, though not where.
    narrow = is_narrow(models, context.data)
    layer = None if narrow else slopes.second_last_layer(models, view.start, samples)
    # Two finished models differ wherever their classes have real features.
    grid = places.feature_map(models, view.start, samples) if view.trained else None
    # In most networks the two tests read the same layer.
    in_layer = cache(partial(slopes.changes_from, models, samples, start=view.start, own=view.own))
    names, rare = dict.fromkeys(filter(None, (layer, grid and grid.name))), memory.get("rare", [])
    charges: Charges = {node: {} for node in cases}
    for node, case in cases.items():
        record, state = record_of(memory, node), case.clipped(view.own)
        pairs = {name: (in_layer(name)(state), in_layer(name)(view.own)) for name in names}
        read = {name: (theirs, own) for name, (theirs, own) in pairs.items() if theirs and own}
        if layer in read:
            charges[node]["slope"] = turns.charge(*read[layer], samples.labels, rare, record, rate)
        if grid and grid.name in read:
            charges[node]["place"] = places.charge(*read[grid.name], grid.shape, record, rate)
    return charges


def _one_of_each_in_turn(data: Samples, count: int, rng: torch.Generator) -> Samples:
    """Random samples, of which no class has a second before every class has its first."""
    shuffled = torch.randperm(len(data), generator=rng)
    labels, order = data.labels.cpu()[shuffled].sort(stable=True)
    turn = torch.empty_like(order)
    turn[order] = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
    return data[shuffled[turn.argsort(stable=True)[:count]]]
