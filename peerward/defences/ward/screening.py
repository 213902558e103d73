"""Runs the tests that need no trigger. They are cheap, and tell the search whom to suspect."""

from collections.abc import Mapping
from typing import Any

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward import by_class, places, slopes, turns, withholding, words
from peerward.defences.ward.charges import Charge, known_targets, record_of
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.layers import Layers, find_layers
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.rare_classes import find_rare, is_narrow, leeway, little_known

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
    view: Round,
    cases: Mapping[int, Case],
    hearing: Hearing,
    layers: Layers,
    memory: dict[str, Any],
    options: WardOptions,
) -> Charges:
    """Examines each neighbour, and returns its charges by test. One that does harm has none.

    One pass through a model serves every test. Its slopes can be as large as a state, so they are
    held for one neighbour at a time.
    """
    if view.trained and "rare" not in memory:
        levels = [hearing.plain(hearing.suspect(case)).mean(0).cpu() for case in cases.values()]
        memory["rare"] = find_rare(hearing.counts, hearing.mine.logits.mean(0).cpu(), levels)
    labels, factors, rare = hearing.samples.labels, leeway(hearing.counts), memory.get("rare", [])
    own = slopes.changes(hearing.before, hearing.mine, hearing.mine)
    scores: dict[str, dict[int, by_class.ClassScores]] = {"slope": {}, "place": {}}
    for node, case in cases.items():
        record, reading = record_of(memory, node), hearing.read(hearing.suspect(case))
        hearing.examine(case, record["harmed"], reading.logits)
        theirs = {} if case.harm else slopes.changes(hearing.before, hearing.mine, reading)
        if (name := layers.second_last) and name in theirs:
            classes = labels, factors, rare
            scores["slope"][node] = turns.scores(theirs[name], own[name], *classes, record)
        if (name := layers.flattening) and name in theirs:
            how = layers.map_shape, factors
            scores["place"][node] = places.scores(theirs[name], own[name], *how, record)
    # A node whose own state is stale has nothing better to keep.
    if options.vaccine_share and view.counted:
        for node, each in scores["place"].items():
            cases[node].withheld = withholding.of(each, hearing, layers)
    few, known = little_known(hearing.counts), known_targets(memory)
    rate = options.false_positive_rate
    found = {test: by_class.charges(each, few, known, rate) for test, each in scores.items()}
    tried = {node: case for node, case in cases.items() if not case.harm}
    found["words"] = words.charges(hearing.models, hearing.data, view, tried, memory, rate)
    return {node: {test: of[node] for test, of in found.items() if node in of} for node in cases}
