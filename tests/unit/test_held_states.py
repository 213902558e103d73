"""States in the model's own dtype: mixing them, auditing them, and having room for them."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lone_sites import alone, cross_entropy, deliver, flat, lone_site, train
from safetensors.torch import load_file
from support import TESTS
from torch import nn
from user_models import X, Y, mlp

import peerward
from peerward.core.blocks import Room, weighted_sum
from peerward.core.registry import BUILT_IN

HALF = [torch.bfloat16, torch.float16]
BATCHES = list(zip(X.bfloat16().split(30), Y.split(30), strict=True))
seen = []


def held(peer, model):
    return peer.node.spec.models.read(model).vector


@given(st.sampled_from(HALF), st.integers(0, 1000), st.sampled_from([0.01, 1, -300]))
def test_a_step_at_one_site_of_eight_counts_an_eighth_and_equal_states_stay(dtype, seed, value):
    still = torch.full((300_000,), value, dtype=dtype)
    moved = still.nextafter(still.new_tensor(torch.inf))
    mixed = weighted_sum([moved, *[still] * 7], [1 / 8] * 8, Room(seed))
    assert float((mixed == moved).float().mean()) == pytest.approx(1 / 8, abs=0.01)
    assert ((mixed == moved) | (mixed == still)).all()
    assert torch.equal(weighted_sum([still] * 3, [1 / 3] * 3, Room(seed)), still)


@pytest.mark.parametrize("rule", sorted(set(BUILT_IN["defence"]) - {"oracle", "mab"}))
def test_every_rule_mixes_half_precision_as_it_does_the_same_values_in_float32(tmp_path, rule):
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        model, rng = mlp().bfloat16().to(dtype), torch.Generator().manual_seed(1)
        first = flat(model)
        states = (first + 0.02 * torch.randn(7, len(first), generator=rng)).bfloat16().to(dtype)
        site = lone_site(tmp_path / str(dtype), 6, defence={"name": rule, "on_unmet": "force"})
        batches = [(X.bfloat16().to(dtype), Y)]
        with peerward.join(model, site, audit=batches, loss=cross_entropy) as peer:
            peer.node.context.__dict__["secret"] = "the same"
            peer.node.schema.load(model, states[0])
            for sender in peer.neighbours:
                deliver(peer, states[sender], sender)
            peer.sync()
        results[dtype] = flat(model)
    torch.testing.assert_close(*results.values(), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("norm", [torch.bfloat16, torch.float32])
def test_one_small_step_at_one_site_of_four_is_not_rounded_away(tmp_path, norm):
    model = nn.Sequential(nn.Linear(200, 200, dtype=torch.bfloat16), nn.LayerNorm(200, dtype=norm))
    weight = model[0].weight.data
    before = weight.clone()
    with peerward.join(model, lone_site(tmp_path, 3, defence="mean")) as peer:
        for sender in peer.neighbours:
            deliver(peer, held(peer, model), sender)
        weight.copy_(weight.nextafter(weight.new_tensor(torch.inf)))
        peer.sync()
        assert torch.equal(held(peer, model), peer.node.state.vector)
    assert float((weight > before).float().mean()) == pytest.approx(1 / 4, abs=0.02)


def test_weights_of_eight_bits_are_refused_by_name(tmp_path):
    with pytest.raises(peerward.InputError, match=r"'weight' is in torch.float8_e4m3fn"):
        peerward.join(nn.Linear(2, 2).to(torch.float8_e4m3fn), alone(tmp_path))


def as_a_function(states):
    seen.append(states.dtype)
    return states.mean(0)


class AsAClass(peerward.Rule):
    def mix(self, view):
        seen.extend(each.dtype for each in (view.start, view.own, *view.inbox.values()))
        return peerward.Decision(torch.stack([view.own, *view.inbox.values()]).mean(0))


@pytest.mark.parametrize("rule", ["as_a_function", "AsAClass"])
def test_a_users_rule_gets_float32(tmp_path, monkeypatch, rule):
    monkeypatch.setattr("plugins.own_rule", globals()[rule], raising=False)
    model = mlp().bfloat16()
    seen.clear()
    with peerward.join(model, lone_site(tmp_path, defence="plugins:own_rule")) as peer:
        deliver(peer, -held(peer, model))
        peer.sync()
    assert set(seen) == {torch.float32} and not flat(model).any()


def test_a_model_that_edits_its_weights_as_it_runs_edits_no_state(tmp_path):
    model = nn.Sequential(nn.Embedding(20, 8, max_norm=1), nn.Linear(8, 3))
    batches, before = [(torch.arange(20), torch.arange(20) % 3)], flat(model)
    with peerward.join(model, lone_site(tmp_path), audit=batches, loss=cross_entropy) as peer:
        deliver(peer, theirs := held(peer, model))
        peer.sync()
    assert torch.equal(theirs, before) and torch.equal(flat(model), before)


def test_a_checkpoint_in_float32_of_a_bfloat16_model_opens(tmp_path):
    out = shutil.copytree(TESTS / "stored/a238d5c/bfloat16", tmp_path / "run")
    model = nn.Linear(8, 3).bfloat16()
    with peerward.join(model, alone(out)) as peer:
        saved = load_file(TESTS / "stored/a238d5c/bfloat16/nodes/0/model.safetensors")
        assert peer.rounds_done == 2 and torch.equal(model.weight, saved["weight"])
        train(model, torch.optim.SGD(model.parameters(), 0.1), BATCHES)
        trained = flat(model)
        peer.sync()
    assert torch.equal(flat(model), trained)


def test_join_says_what_it_needs_and_refuses_what_the_disk_cannot_hold(
    tmp_path, monkeypatch, capsys
):
    model = nn.Linear(1000, 500, bias=False).bfloat16()
    peerward.join(model, lone_site(tmp_path, 3, defence="mean")).close(finished=False)
    assert "5.0 MB of memory for 5 states of 1.0 MB, 6.0 MB of disk" in capsys.readouterr().err
    usage = shutil.disk_usage(tmp_path)._replace(free=5_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(peerward.InputError, match=r"only 5.0 MB of disk.*checkpoints: false"):
        peerward.join(model, lone_site(tmp_path / "new", defence="mean"))
    assert not (tmp_path / "new").exists()


def sync_with_a_greedy_test(tmp_path, monkeypatch, memory_stays_short):
    """The user's test asks for far more memory than there is, once it meets the neighbour."""
    has_met = []

    def greedy(own, suspect, batches):
        is_neighbours = bool((suspect[0].bias == 0).all())
        has_met.append(is_neighbours)
        is_short = any(has_met) if memory_stays_short else is_neighbours
        return torch.empty(1 << 60 if is_short else 1).numel() + torch.rand(())

    monkeypatch.setattr("plugins.own_test", greedy, raising=False)
    model, site = mlp().bfloat16(), lone_site(tmp_path, defence={"tests": ["plugins:own_test"]})
    peer = peerward.join(model, site, audit=BATCHES, loss=cross_entropy)
    try:
        train(model, torch.optim.SGD(model.parameters(), 0.1), BATCHES)
        deliver(peer, torch.zeros_like(held(peer, model)))
        return peer.sync()
    finally:
        peer.close(finished=False)


def test_running_out_of_memory_says_what_is_held_and_blames_nobody(tmp_path, monkeypatch):
    message = "ran out of memory.*No neighbour is at fault.*of memory for 3 states"
    with pytest.raises(peerward.RunError, match=message):
        sync_with_a_greedy_test(tmp_path, monkeypatch, memory_stays_short=True)


def test_weights_that_exhaust_a_users_test_are_refused_and_stop_nobody(tmp_path, monkeypatch):
    (verdict,) = sync_with_a_greedy_test(tmp_path, monkeypatch, memory_stays_short=False).values()
    assert verdict.refused and verdict.scores["plugins:own_test"] > 1
