"""The place that a node declines to learn from each neighbour."""

import pytest
import torch
from place_support import SHAPE, judged, larger_digits
from support import log, tiny
from torch import nn

import peerward
from peerward.core.state import Schema
from peerward.defences.ward import by_class, places, search_plan, withholding
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.slopes import Change

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture
def run(tmp_path, own_task, monkeypatch):
    """No test refuses anyone in these runs, and nothing is searched or unlearnt."""
    monkeypatch.setattr(by_class, "charges", lambda *_: {})
    monkeypatch.setattr(search_plan, "to_search", lambda *_: {})

    def summary(name, attack, rounds=5, **defence):
        settings = tiny(
            task=own_task(larger_digits),
            graph={"name": "complete", "nodes": 3},
            defence={"name": "ward", **defence},
            attack={"attackers": [2], **attack},
            training={"rounds": rounds, "epochs": 3},
        )
        return peerward.run(settings, tmp_path / name, quiet=True)

    return summary


def chosen(peaks, shape=SHAPE, looked_at=()):
    """`peaks` are by place, and one class has them."""
    count = places.grid(shape)[0] * places.grid(shape)[1]
    table, slopes = torch.ones(10, count), torch.ones(10, *shape)
    table[7, list(peaks)] = torch.tensor(list(peaks.values()))
    slopes.flatten(2)[:, :, list(looked_at)] *= 2
    (layer,) = Schema(nn.Linear(shape.numel(), 3, bias=False)).floats
    return withholding.choose(table, slopes.flatten(1), layer, shape)


def test_a_sticker_is_kept_out_although_its_sender_is_taken(run):
    attack = {"name": "patch", "size": 3}
    kept_out, mixed_in = run("with", attack), run("without", attack, vaccine_share=0)
    assert not kept_out["hostile_refused"]
    assert kept_out["attack_success"] < 5 and mixed_in["attack_success"] > 15
    assert kept_out["accuracy"] > mixed_in["accuracy"] - 2


def test_the_evaders_decoy_draws_the_withholding_to_another_place(run, monkeypatch):
    choose, corners = withholding.choose, []

    def noting(*given):
        withheld = choose(*given)
        corners.append(bool(withheld.places[0]))
        return withheld

    monkeypatch.setattr(withholding, "choose", noting)
    run("plain", {"name": "evader", "decoy": 0}, rounds=1)
    without = sum(corners)
    run("decoy", {"name": "evader", "decoy": 5}, rounds=1)
    assert without == 0 and sum(corners) == 2


def test_the_square_around_the_most_suspect_place_is_withheld_unless_the_model_looks_there():
    def square(*given, **keys):
        return chosen(*given, **keys).places.nonzero().flatten().tolist()

    assert square({27: 2.0, 63: 1.5}) == [18, 19, 20, 26, 27, 28, 34, 35, 36]
    assert square({27: 9.0, 63: 1.5}, looked_at=[27]) == [54, 55, 62, 63]


def test_nothing_is_withheld_of_a_small_map(tmp_path, monkeypatch):
    monkeypatch.setattr(withholding, "choose", None)
    settings = tiny(task="digits", defence="ward", training={"rounds": 1, "epochs": 1})
    peerward.run(settings, tmp_path, quiet=True)
    verdicts = log(tmp_path, 0, "round")[0].data["neighbours"].values()
    assert all("place" in verdict["scores"] for verdict in verdicts)


def test_only_the_withheld_inputs_of_a_finer_map_keep_the_nodes_own_weights():
    shape = torch.Size([8, 16, 24])
    own, theirs = torch.randn(2, 3 * shape.numel(), generator=torch.Generator().manual_seed(0))
    mixed, case = own.lerp(theirs, 0.3), Case(theirs, 1, 1, withheld=chosen({7: 2.0}, shape))
    withholding.take_back(mixed, case, own, 0.3)
    weights = torch.full((3, *shape), 0.3)
    weights[..., :4, -6:] = 0
    torch.testing.assert_close(mixed, own.lerp(theirs, weights.flatten()))


@pytest.mark.parametrize("taken", [True, False])
def test_the_place_test_allows_for_drift_only_where_a_taken_neighbour_was_withheld(taken):
    theirs, own = torch.randn(2, 20, 32, 64, generator=torch.Generator().manual_seed(0))
    theirs[:, :, 63] *= 3
    theirs[7, :, 63] *= 2.3
    record, changes = {}, (Change(None, each.flatten(1), None) for each in (theirs, own))
    for _ in range(8):
        withholding.remember(record, Case(None, 1, 1, withheld=chosen({63: 2.0})), taken)
    charge = judged(places.scores(*changes, SHAPE, torch.ones(20), record))
    assert (charge.guilt < 1) == (not charge.blurred) == taken
