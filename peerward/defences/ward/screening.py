"""Runs the tests that need no trigger. They are cheap, and tell the search whom to suspect."""

from collections.abc import Mapping
from typing import Any

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward import places, slopes, turns, words
from peerward.defences.ward.charges import Charge, record_of
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.layers import Layers, find_layers
from peerward.defences.ward.rare_classes import is_narrow

# One class is compared with the others, which takes several. Each costs a backward pass.
_CLASSES = range(8, 129)
Charges = dict[int, dict[str, Charge]]


def layers_to_read(context: NodeContext, view: Round) -> Layers:
    models = context.models
    if models.task.classes not in _CLASSES:
        return Layers()
    layers = find_layers(models, view.start, context.data)
    return layers._replace(
        # A node that lacks many classes would misjudge how far each has turned, though not where.
        second_last=None if is_narrow(models, context.data) else layers.second_last,
        # Two finished models differ wherever their classes have real features.
        flattening=layers.flattening if view.trained else None,
    )


def screen(
    context: NodeContext,
    view: Round,
    cases: Mapping[int, Case],
    hearing: Hearing,
    memory: dict[str, Any],
    rate: float,
) -> Charges:
    """Each neighbour's charges by test. Those that do harm are not tested."""
    tried = {node: case for node, case in cases.items() if not case.harm}
    charges: Charges = {node: {} for node in cases}
    by_words = words.charges(context.models, context.data, view, tried, memory, rate)
    for node, charge in by_words.items():
        charges[node]["words"] = charge
    before, mine, layers = hearing.before, hearing.mine, hearing.layers
    own_slopes = slopes.change(layers.second_last, before, mine, mine)
    own_places = slopes.change(layers.flattening, before, mine, mine)
    labels, rare = hearing.samples.labels, memory.get("rare", [])
    for node, case in tried.items():
        record, found = record_of(memory, node), charges[node]
        if own_slopes and (theirs := slopes.change(layers.second_last, before, mine, case.reading)):
            found["slope"] = turns.charge(theirs, own_slopes, labels, rare, record, rate)
        if own_places and (theirs := slopes.change(layers.flattening, before, mine, case.reading)):
            found["place"] = places.charge(theirs, own_places, layers.map_shape, record, rate)
    return charges
