"""The compact wire's arithmetic, and what it does with changes that are corrupt."""

import struct
import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import log, tiny
from torch import nn

import peerward
from peerward.core.refusal import Refused
from peerward.core.state import Schema
from peerward.net import quantiser
from peerward.net.copies import Copies
from peerward.net.messages import Form


def normal(size, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(size, np.float32))


def encoded(target, base):
    copy = torch.empty_like(base)
    return quantiser.encode(target, base, copy), copy


def decoded(change, base):
    quantiser.decode(memoryview(change), base, copy := torch.empty_like(base))
    return copy


@given(
    st.integers(1, 250_000),
    st.sampled_from([0, 1e-38, 1e-12, 1, 1e5]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.integers(1, 5),
)
def test_both_ends_get_the_same_bits_and_a_copy_never_moves_away(size, scale, dtype, tail):
    base = normal(size, 1).to(dtype)
    target = base + scale * normal(size).to(dtype) ** tail
    change, copy = encoded(target, base)
    assert torch.equal(decoded(change, base).view(torch.uint8), copy.view(torch.uint8))
    assert len(change) <= quantiser.largest_size(size)
    spacing = target.abs().nextafter(target.new_tensor(torch.inf)) - target.abs()
    assert ((target - copy).abs() <= (target - base).abs() + spacing).all()


def test_a_change_is_a_twentieth_of_the_state_and_later_ones_send_what_it_dropped():
    target, copy, errors = normal(300_000), torch.zeros(300_000), []
    for _ in range(4):
        change, copy = encoded(target, copy)
        errors.append(float(torch.std(target - copy)))
        assert len(change) < target.nbytes / 20
    assert all(after < 0.6 * before for before, after in pairwise([1, *errors]))


@given(st.data())
def test_a_damaged_change_is_refused_or_gives_a_state_of_the_right_size(data):
    base = normal(1000)
    change = bytearray(encoded(normal(1000, 1) ** 3, base)[0])
    change[data.draw(st.integers(0, len(change) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        assert decoded(change, base).shape == base.shape
    except Refused as refusal:
        assert refusal.reason == "corrupt"
    with pytest.raises(Refused, match="corrupt"):
        decoded(change[: data.draw(st.integers(0, 40))], base)


@pytest.mark.parametrize("count", [0, 1 << 40])
def test_a_change_that_unpacks_to_far_more_than_the_model_takes_no_memory(count):
    bomb = pyarrow.Codec("zstd").compress(bytes(1 << 26), asbytes=True)
    change = struct.pack("<fQQ", 1.0, len(bomb), count) + bomb + bomb
    tracemalloc.start()
    with pytest.raises(Refused, match="corrupt"):
        decoded(change, normal(10_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_running_statistics_go_exactly_and_a_lost_change_is_noticed():
    model = nn.Sequential(nn.Linear(50, 50), nn.BatchNorm1d(50))
    schema = Schema(model)
    first = schema.read(model).vector
    sender, receiver = Copies(schema, first, []), Copies(schema, first, [0])
    states = [first + torch.rand(len(first)) for _ in range(3)]
    one, _, three = map(sender.advance, states)
    copy = receiver.apply(0, Form.CHANGE, one.base, torch.tensor(one.payload))
    assert torch.equal(copy, one.copy) and not torch.equal(copy, states[0])
    assert all(torch.equal(copy[e.span], states[0][e.span]) for e in schema.statistics)
    with pytest.raises(Refused, match="another copy"):
        receiver.apply(0, Form.CHANGE, three.base, torch.tensor(three.payload))
    assert torch.equal(receiver.apply(0, Form.COPY, 0, torch.tensor(three.whole)), three.copy)


def test_a_run_learns_from_a_twentieth_of_the_bytes(tmp_path, no_reports):
    found = {}
    for wire in ("exact", "compact"):
        settings = tiny(task="digits", training={"rounds": 6}, network={"wire": wire})
        accuracy = peerward.run(settings, tmp_path / wire, quiet=True)["accuracy"]
        found[wire] = accuracy, sum(e.data["bytes_sent"] for e in log(tmp_path / wire, 0, "round"))
    assert found["compact"][0] > found["exact"][0] - 1
    assert 0 < found["compact"][1] < found["exact"][1] / 20
