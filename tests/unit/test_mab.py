import math

import pytest
import torch
from scipy import stats
from support import log, tiny

import peerward
from peerward.core.state import generator
from peerward.defences.mab import bandit
from peerward.defences.mab.rule import Mab, MabOptions
from peerward.defences.mab.scores import anomalies, probe_scores
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload

pytestmark = pytest.mark.usefixtures("no_reports")


def test_scores_follow_their_definitions():
    workload = load_workload(load({"task": "digits"}))
    task, data, model = workload.task, workload.train[:16], workload.build_model()
    seen = []
    model.fc1.register_forward_hook(lambda _layer, _inputs, output: seen.append(output))
    with torch.no_grad():
        model.fc2.weight.zero_(), model.fc2.bias.copy_(torch.tensor([0.55, *[0.05] * 9]).log())
        model(task.prepare(data.inputs))
    scores = probe_scores(task, model, data, 0)
    assert scores["kurtosis"] == pytest.approx(
        stats.kurtosis(seen[0], axis=1, fisher=False).mean(), rel=1e-4
    )
    assert scores["entropy"] == pytest.approx(
        0.55 * (1 - stats.entropy([0.55, *[0.05] * 9], base=10))
    )
    assert scores["smoothing"] == pytest.approx(1)
    torch.nn.init.normal_(model.fc2.weight)
    assert probe_scores(task, model, data, 0)["smoothing"] < 0.5
    assert (
        probe_scores(task, model, data, 0)
        == probe_scores(task, model, data, 0)
        != probe_scores(task, model, data, 1)
    )


def test_robust_z_in_both_variants():
    scores = {
        n: {"entropy": 0.2, "smoothing": s, "kurtosis": 3.0} for n, s in enumerate([0.9, 0.92, 0.5])
    }
    assert anomalies(scores) == pytest.approx({0: 0, 1: 0.6745 * 0.4, 2: 0.6745 * 8})
    assert anomalies(scores, literal=True) == pytest.approx({0: 0, 1: 1, 2: 20})
    scores[3] = {**scores[0], "kurtosis": math.nan}
    assert anomalies(scores) == pytest.approx({0: 0, 1: 0.6745 * 0.4, 2: 0.6745 * 8, 3: math.inf})


def test_the_bandit_takes_the_unvisited_first_and_then_the_neglected():
    trust = dict.fromkeys(range(3), 0.5)
    assert all(
        bandit.choose(trust, {0: 1, 1: 0, 2: 1}, 1, 0.5, generator(s)) == [1] for s in range(20)
    )
    picks = [
        bandit.choose(trust, {0: 5, 1: 0.05, 2: 5}, 1, 0.5, generator(s))[0] for s in range(400)
    ]
    bounds = [0.5 + 0.5 * math.sqrt(2 * math.log(10.05) / visits) for visits in (5, 0.05, 5)]
    assert picks.count(1) / 400 == pytest.approx(bounds[1] / sum(bounds), abs=0.07)


def test_an_ordinary_node_leans_on_its_defenders():
    def weights(*defenders):
        return Mab.nominal(MabOptions(), 0, (1, 2, 3), frozenset(defenders))

    assert weights(1) == pytest.approx({0: 0.5, 1: 0.45, 2: 0.025, 3: 0.025})
    assert weights(1, 2, 3) == pytest.approx({0: 0.5, 1: 1 / 6, 2: 1 / 6, 3: 1 / 6})
    assert weights() == dict.fromkeys(range(4), 0.25)


@pytest.mark.parametrize(("variant", "audited", "drawn"), [("code", 5, 4), ("text", 6, 5)])
def test_counts_and_trust(tmp_path, variant, audited, drawn):
    defence = {"name": "mab", "defenders": [0], "variant": variant, "threshold": 0.1}
    peerward.run(tiny(graph={"name": "complete", "nodes": 7}, defence=defence), tmp_path)
    verdicts = log(tmp_path, 0, "round")[0].data["neighbours"].values()
    scored = [verdict for verdict in verdicts if "scores" in verdict]
    assert len(scored) == audited
    for verdict in scored:
        assert verdict["trust"] == pytest.approx(
            0.4 + 0.2 * math.exp(-verdict["scores"]["z"]), rel=1e-4
        )
    share = 1 / (drawn + (variant == "code"))
    assert [v["weight"] for v in verdicts if v["weight"]] == pytest.approx([share] * drawn)


def test_a_nan_score_earns_no_trust(tmp_path):
    class Blank(peerward.Attack):
        def craft(self, move):
            return torch.zeros_like(move.trained)  # Its kurtosis is 0 / 0.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plugins.Blank", Blank, raising=False)
        attack = {"name": "plugins:Blank", "attackers": [1]}
        summary = peerward.run(
            tiny(defence={"name": "mab", "defenders": 1.0}, attack=attack), tmp_path
        )
    verdict = log(tmp_path, 0, "round")[0].data["neighbours"]["1"]
    assert (verdict["trust"], verdict["weight"], verdict["reason"]) == (
        0,
        0,
        "an audit score is not finite",
    )
    assert summary["accuracy"] > 80
