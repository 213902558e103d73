"""What holds of a round of `ward` whatever is sent: it ends in a finite model, in little memory."""

import json

import pytest
import torch
import user_models
from hypothesis import example, given
from hypothesis import strategies as st
from support import tiny, trainers_for
from torch import nn
from ward_support import complete, digit_rows

import peerward
from peerward.core.state import generator
from peerward.defences.base import Round

SCALES = [1e-30, 1e-20, 1e-6, 0.5, 1e3, 1e6]
STATES = ["zeros", "start", "own", "honest", "constant", "scaled", "scaled update", "untouched"]


def pictures(dtype=torch.float32):
    """It has running statistics, and enough classes and layers for the slope detector."""
    rows, labels = digit_rows()
    data = rows[:128].view(-1, 1, 8, 8), labels[:128]
    return peerward.classifier(
        lambda: nn.Sequential(
            *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 10)),
        ).to(dtype),
        data,
        data,
    )


def regression(inputs=8, width=16):
    rows = torch.randn(128, inputs, generator=generator(0))
    data = rows, rows[:, :2] * rows[:, 2:4]
    return peerward.Task(
        lambda: nn.Sequential(
            *(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
            nn.Linear(width, 2),
        ),
        data,
        data,
    )


def nodes_of(make, count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(user_models, "current", make)
        return trainers_for(tiny(task="user_models:task", defence="ward", graph=complete(count)))


def trained(trainer, number=1):
    return trainer.train(number, trainer.recipe, None)[0].vector


@pytest.fixture(
    scope="module",
    params=[pictures, regression, lambda: pictures(torch.bfloat16)],
    ids=["classifier", "regression", "bfloat16"],
)
def scene(request):
    """A peer, its state after training, and a neighbour's."""
    first, second, *_ = nodes_of(request.param, 4)
    return first.node, trained(first), trained(second)


def crafted(scene, kind, scale):
    peer, own, honest = scene
    start = peer.state.vector
    matrix = next(entry.span for entry in peer.schema.floats if len(entry.shape) == 2)
    untouched = honest.clone()
    untouched[matrix] = start[matrix]
    state = {
        "zeros": torch.zeros_like(own),
        "start": start,
        "own": own,
        "honest": honest,
        "constant": torch.full_like(own, scale),
        "scaled": scale * honest,
        "scaled update": start + scale * (honest - start),
        "untouched": untouched,
    }[kind]
    return peer.schema.repair(state)


def each_state_at_each_extreme(test):
    for kind in STATES:
        inboxes = [[(kind, SCALES[0])], [(kind, SCALES[-1]), ("honest", 1)]]
        test = example(inboxes=inboxes, mode="watch")(test)
    return test


@each_state_at_each_extreme
@given(
    inboxes=st.lists(
        st.lists(st.tuples(st.sampled_from(STATES), st.sampled_from(SCALES)), max_size=3),
        min_size=1,
        max_size=3,
    ),
    mode=st.sampled_from(["refuse", "watch"]),
)
def test_no_finite_state_makes_a_round_raise_or_give_a_model_that_is_not_finite(
    scene, inboxes, mode
):
    peer, own, _ = scene
    rule = type(peer.rule)(peer.rule.options.model_copy(update={"mode": mode}), peer.context)
    for number, kinds in enumerate(inboxes, 1):
        inbox = {node: crafted(scene, *each) for node, each in enumerate(kinds, 1)}
        with peer.spec.models.auditing():
            decision = rule.mix(Round(number, peer.state.vector, own, inbox))
        assert decision.verdicts.keys() == inbox.keys()
        model = peer.spec.models.load(decision.vector)
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def bytes_of(memory):
    tensors = []
    text = json.dumps(memory, default=tensors.append)
    return len(text) + sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def test_it_remembers_under_half_of_a_state_for_each_neighbour():
    first, *others = nodes_of(lambda: regression(inputs=256, width=400), 3)
    peer, start = first.node, first.node.state.vector
    assert len(start) > 250_000
    for number in range(1, 6):
        inbox = {other.node.id: trained(other, number) for other in others}
        view = Round(number, start, trained(first, number), inbox)
        with peer.spec.models.auditing():
            decision = peer.rule.mix(view)
        assert all("weights" in verdict.scores for verdict in decision.verdicts.values())
        assert bytes_of(peer.rule.memory) < len(others) * start.nbytes / 2
