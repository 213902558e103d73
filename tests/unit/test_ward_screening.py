"""The tests that need no trigger, and whom they send to the search."""

from collections import Counter

import plugins
import pytest
import torch
from place_support import SHAPE, judged, larger_digits
from support import log, tiny

import peerward
from peerward.defences.ward import by_class, places, search_plan, turns
from peerward.defences.ward.charges import Charge, record_of
from peerward.defences.ward.contrast import Aim
from peerward.defences.ward.hearing import Case, Withheld
from peerward.defences.ward.image_search import ImageSearcher
from peerward.defences.ward.rare_classes import leeway
from peerward.defences.ward.slopes import Change
from peerward.defences.ward.trial import Trial

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture
def run(tmp_path):
    def summary(name, **changes):
        settings = tiny(task="digits", graph={"name": "complete", "nodes": 4}, defence="ward")
        return peerward.run(settings | changes, tmp_path / name, quiet=True)

    return summary


@pytest.fixture
def searches(monkeypatch):
    """Who made a wide search of whom. The searches themselves are left out."""
    made = []
    monkeypatch.setattr(
        Trial, "search", lambda _, node, __, by, aim: aim.mask or made.append((by, node))
    )
    return made


def pooled_digits():
    return larger_digits(pooled=True)


def verdicts(folder, node=0):
    return [event.data["neighbours"] for event in log(folder, node, "round")]


def level(*_):
    return by_class.ClassScores(torch.ones(10), 0.2, "", False)


def test_the_slope_test_refuses_a_backdoor_without_a_search(run, searches, tmp_path):
    attack = {"name": "stripes", "attackers": [3], "amplitude": 0.2}
    summary = run("run", attack=attack, training={"rounds": 3, "epochs": 3})
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    last = verdicts(tmp_path / "run")[-1]["3"]
    assert "class 7" in last["reason"] and last["scores"]["slope"] > 1


def test_the_slope_test_puts_a_turn_down_to_a_class_that_is_told_apart_better():
    rng, labels = torch.Generator().manual_seed(0), torch.arange(80) % 40
    across, noise = torch.randn(40, 500, generator=rng), torch.randn(80, 40, generator=rng)
    own, is_target = Change(torch.zeros(40), across, noise), torch.arange(40) == 7

    def guilt(separation, held=labels, level=0):
        logits = noise + separation * torch.outer(labels == 7, is_target) + level * is_target
        theirs = own._replace(across=across * (1 + 1.2 * is_target)[:, None], logits=logits)
        return judged(turns.scores(theirs, own, held, leeway(held.bincount()), [], {})).guilt

    assert guilt(0) > 1 > guilt(5)
    assert guilt(0, held=labels.masked_fill(labels == 7, 8)) < 0.75 * guilt(0)
    assert guilt(0, level=-3) < 0.75 * guilt(0)


def test_the_place_test_refuses_a_sticker_on_skewed_data(run, own_task, searches, monkeypatch):
    monkeypatch.setattr(turns, "scores", level)
    keys = {
        "task": own_task(larger_digits),
        "defence": {"name": "ward", "vaccine_share": 0},
        "attack": {"name": "patch", "attackers": [3]},
        "partition": {"name": "dirichlet", "alpha": 0.5},
        "training": {"rounds": 3, "epochs": 3},
    }
    summary = run("with", **keys)
    assert summary["hostile_refused"] > 70 and summary["honest_refused"] < 10
    monkeypatch.setattr(places, "scores", level)
    assert run("without", **keys)["hostile_refused"] < 20


def test_the_place_test_sets_aside_a_rich_class_and_the_subject_of_the_pictures():
    noise = torch.randn(2, 20, 32, 64, generator=torch.Generator().manual_seed(0))
    noise[:, :, :, 27] *= 4

    def charge(classes, place, factor, held=50, known=()):
        theirs = noise[0].clone()
        theirs[classes, :, place] *= factor
        changes = (Change(None, each.flatten(1), None) for each in (theirs, noise[1]))
        counts = torch.full((20,), 50).index_fill(0, torch.tensor(7), held)
        return judged(places.scores(*changes, SHAPE, leeway(counts), {}), known)

    assert charge(7, slice(None), 4).guilt < 0.5
    assert (found := charge(7, 63, 4)).guilt > 1 and found.target == 7
    assert charge(slice(None), 63, 2).blurred and not found.blurred
    assert charge(7, 63, 2.2, held=2).guilt < 1 < charge(7, 63, 2.2).guilt
    assert charge(7, 63, 1.9, known=[3]).guilt < 1 < charge(7, 63, 1.9, known=[7]).guilt


def test_a_class_that_the_node_lacks_is_judged_beside_its_other_neighbours():
    def guilty(*highs, lacks=7, untaught=()):
        rows = (torch.ones(20).index_fill(0, torch.tensor(7), high) for high in highs)
        scores = {
            node: level()._replace(values=row, witness=node not in untaught)
            for node, row in enumerate(rows)
        }
        found = by_class.charges(scores, torch.arange(20) == lacks, (), 0.02)
        return [charge.guilt > 1 for charge in found.values()]

    assert guilty(2.5, 2.3) == [False, False] and guilty(2.5, 2.3, lacks=3) == [True, True]
    assert guilty(2.5, 2.3, 1.1) == [True, True, False] and guilty(2.5) == [True]
    assert not any(guilty(2.5, 2.3, 1.1, untaught=[2])) and guilty(2.5, 2.3, untaught=[1])[0]


def test_honest_neighbours_are_searched_less_where_the_place_test_runs(run, own_task, searches):
    training = {"rounds": 4, "epochs": 2}
    run("pooled", task=own_task(pooled_digits), training=training)
    # Each of three neighbours is searched when it is new, and then in a quarter of the rounds.
    assert len(searches) == 4 * (3 + 2)
    searches.clear()
    run("places", task=own_task(larger_digits), training=training)
    assert len(searches) < 4 * 3


class Noisy(peerward.Attack):
    def craft(self, move):
        state, layer = move.trained.clone(), self.context.models.schema.floats[-4]
        update = (state - move.start)[layer.span].view(layer.shape)
        state[layer.span] += 8 * (update.flip(1) - update.roll(1, 1)).flatten()
        return state


def test_a_neighbour_whose_noise_could_hide_a_backdoor_is_searched(
    run, own_task, searches, monkeypatch
):
    monkeypatch.setattr(plugins, "Noisy", Noisy, raising=False)
    attack = {"name": "plugins:Noisy", "attackers": [3]}
    run("run", task=own_task(larger_digits), attack=attack, training={"rounds": 1, "epochs": 2})
    assert {(0, 3), (1, 3), (2, 3)} <= set(searches) and len(searches) < 7


def planned(slope, place=0.0, doubt=0.0, known=(), share=0.25, withheld=None):
    """The aims of the searches in 400 rounds, of four like neighbours. None is a wide search."""
    rng, case = torch.Generator().manual_seed(0), Case(None, 1, 1, withheld=withheld)
    record = record_of({}, 0) | {"doubt": doubt}
    screened = {"slope": Charge(slope, "", 7), "place": Charge(place, "", 2)}
    candidates = dict.fromkeys(range(4), search_plan.Candidate(case, record, screened, 0.0))
    plans = (search_plan.to_search(candidates, known, 2 + n, share, rng) for n in range(400))
    return Counter(aim if aim.mask else None for plan in plans for aim in plan.values())


def test_a_suspect_is_searched_for_what_the_test_suspects_and_the_rest_are_spot_checked():
    assert planned(0.8)[Aim(7, "faint")] == planned(0.6, 0.5)[Aim(2, "sticker")] == 400
    assert set(cleared := planned(0.6, 0.4)) == {None} and 30 < cleared[None] < 70
    assert not planned(0.8, share=0)
    assert set(planned(0.6, 0.5, withheld=Withheld(None, None, None))) == {None}


def test_an_aimed_search_convicts_a_neighbour_that_the_slope_test_only_suspects(
    run, monkeypatch, tmp_path
):
    charges, search = by_class.charges, Trial.search

    def unsure(*given):
        found = charges(*given).items()
        return {n: each._replace(guilt=min(each.guilt, 0.9), blurred=False) for n, each in found}

    monkeypatch.setattr(by_class, "charges", unsure)
    monkeypatch.setattr(places, "scores", level)
    monkeypatch.setattr(Trial, "search", lambda *given: given[-1].mask and search(*given))
    keys = {
        "attack": {"name": "stripes", "attackers": [3], "amplitude": 0.2},
        "training": {"rounds": 3, "epochs": 3},
    }
    summary = run("with", **keys)
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    assert log(tmp_path / "with", 0, "trigger")[0].data["target"] == 7
    monkeypatch.setattr(ImageSearcher, "_aimed", lambda *_: [])
    assert not run("without", **keys)["hostile_refused"]


def test_of_the_plainly_guilty_one_is_searched_for_each_target():
    assert planned(2) == {None: 400}
    assert not planned(2, known=[7]) and not planned(0.8, doubt=3)
