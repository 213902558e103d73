"""How `ward` turns scores into verdicts: over the rounds, and under `trust` and `mode: watch`."""

import pytest
import torch
from support import log
from ward_support import complete, poisoned_forecast, verdicts, ward_with, weights

from peerward.auditing.detector import Detector, Score


class Scripted(Detector):
    """Gives each node its next score in every round of training, and 0 when they run out."""

    name = "scripted"

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def why_not(self, comparison):
        return "it needs a round of training" if comparison.start is None else ""

    def score(self, comparison):
        at = self.state["at"] = self.state.get("at", -1) + 1
        due = {node: each[at] for node, each in self.scores.items() if at < len(each)}
        return {node: Score(due.get(node, 0.0), "it is odd") for node in comparison.suspects}


@pytest.fixture
def scripted(run_ward, monkeypatch, tmp_path):
    """Runs three honest nodes with these scores, `alone` or beside the usual ones. Returns the
    run's folder."""

    def run(scores, rounds, alone=True, **changes):
        defence = ward_with(
            monkeypatch, lambda usual: [*([] if alone else usual), Scripted(scores)]
        )
        keys = {"task": "plugins:blobs", "graph": complete(3), "defence": defence}
        run_ward(**keys | changes, training={"rounds": rounds, "lr": 0.02})
        return tmp_path / "run"

    return run


def refusals(out, on, kind="round"):
    return [each["refused"] for each in verdicts(out, on, kind=kind)]


@pytest.mark.parametrize("score", [1.5, 4])
def test_one_false_positive_costs_one_round(scripted, score):
    assert refusals(scripted({1: [score, 0.5, 0.5]}, 3), 1) == [True, False, False]


def test_fading_scores_do_not_clear_a_neighbour_with_a_run_of_findings(scripted):
    out = scripted({1: [2.3, 2.2, 1.9, 1.6, *[0.45] * 4]}, 8)
    assert refusals(out, 1) == [True] * 8
    assert verdicts(out, 1)[-1]["reason"] == "it had findings in earlier rounds"


def test_a_neighbour_is_taken_again_after_a_test_has_fired_for_a_while(scripted):
    out = scripted({1: [9] * 4}, 12, alone=False)
    assert refusals(out, 1)[:5] == [True] * 5 and not any(refusals(out, 2))
    assert verdicts(out, 1)[-1]["weight"] == pytest.approx(1 / 3, abs=1e-4)


@pytest.mark.parametrize(
    ("attack", "first_score", "is_kept_out"),
    [("Apart", 1.4, True), ("Apart", 0.9, True), ("Apart", 0.7, False), ("Along", 1.4, False)],
)
def test_a_neighbour_that_drifts_away_after_an_unusual_score_is_kept_out(
    scripted, attack, first_score, is_kept_out
):
    attacker = {"name": f"ward_support:{attack}", "attackers": [2]}
    out = scripted({2: [first_score]}, 8, attack=attacker, closing_rounds=2)
    assert refusals(out, 2)[1:] + refusals(out, 2, "closing") == [is_kept_out] * 9
    assert not any(refusals(out, 1))


def test_drift_after_harm_alone_is_no_finding(scripted, monkeypatch):
    monkeypatch.setattr(Scripted, "name", "harm")
    out = scripted({2: [4]}, 4, attack={"name": "ward_support:Apart", "attackers": [2]})
    assert refusals(out, 2) == [True, False, False, False]


def test_honest_sites_that_a_refusal_has_parted_come_together_again(scripted, tmp_path):
    """Nodes 1 and 2 are the only link between two pairs, and refuse each other for six rounds."""
    (tmp_path / "line.edges").write_text("0 1\n1 2\n2 3\n")
    line, scores = {"name": "file", "path": tmp_path / "line.edges"}, [0, 0, *[1.1] * 6]
    out = scripted({1: scores, 2: scores}, 12, graph=line)
    for node, other in ((1, 2), (2, 1)):
        refused = [each["refused"] for each in verdicts(out, other, node)]
        assert refused == [False] * 2 + [True] * 6 + [False] * 4


@pytest.mark.parametrize("score", [1.5, 4])
def test_one_last_finding_keeps_nobody_out_of_the_closing_rounds_and_a_run_does(scripted, score):
    out = scripted({1: [0, 0, 0, score], 2: [1.5] * 4}, 4, closing_rounds=5)
    assert refusals(out, 1) == [False, False, False, True]
    assert refusals(out, 2, "closing") == [True] * 5
    assert refusals(out, 1, "closing") == [False] * 5


def test_an_unusual_score_is_reported_once_and_is_mixed(scripted):
    out = scripted({1: [0.95] * 3}, 3)
    for verdict in verdicts(out, 1):
        assert not verdict["refused"] and verdict["weight"] == pytest.approx(1 / 3, abs=1e-4)
        assert "score for scripted is unusual" in verdict["reason"]
    assert [event.data["sender"] for event in log(out, 0, "unusual")] == [1]
    assert not log(out, 0, "warning")


def test_trust_and_watch_give_the_model_of_mean_and_still_report(run_ward, tmp_path):
    keys = poisoned_forecast([4], rounds=2)
    run_ward("mean", **keys, defence="mean")
    for name, option in {"trusted": {"trust": [0, 1, 2, 3, 4]}, "watch": {"mode": "watch"}}.items():
        assert not run_ward(name, **keys, defence={"name": "ward", **option})["hostile_refused"]
        torch.testing.assert_close(weights(tmp_path / name)["0"], weights(tmp_path / "mean")["0"])
        last = verdicts(tmp_path / name, 4)[-1]
        assert name in last["reason"] and last["scores"]["weights"] > 1
        told = [event.data for event in log(tmp_path / name, 0, "unusual")]
        assert [each["sender"] for each in told if name in each["text"]].count(4) == 1
