"""`trust`, `block` and `mode` on a resume, on the console, in the report and in a bundle."""

import html
import json
import urllib.request

import pytest
from lone_sites import cross_entropy, deliver, lone_site
from scripts import sites
from support import PEERWARD, free_ports, log, summary_of, tiny, write
from user_models import X, Y, mlp

import peerward
from peerward import InputError
from peerward.auditing.detector import Score
from peerward.auditing.run import Report
from peerward.core import event_log
from peerward.core.events import RoundDone
from peerward.runs.prometheus import Metrics
from peerward.runs.report.page import write_report


@pytest.fixture
def scores(monkeypatch):
    """By neighbour, the one score that every audit gives it. The rest get 0."""
    given = {}

    def audit(comparison, _):
        found = {node: Score(given.get(node, 0.0), "it is odd") for node in comparison.suspects}
        return {node: Report({"weights": score}) for node, score in found.items()}

    monkeypatch.setattr("peerward.defences.ward.rule.audit", audit)
    return given


@pytest.fixture
def run(cli, tmp_path):
    """Runs or resumes a ring of four up to a round. Returns the console's and the report's text."""

    def to_round(rounds, **defence):
        settings = tiny(defence={"name": "ward", **defence}, training={"rounds": rounds})
        file = write(tmp_path / "e.yaml", settings)
        status, output, error = cli("run", file, "--out", tmp_path / "out", "--resume")
        assert status == 0, error
        return output, html.unescape((tmp_path / "out/report.html").read_text())

    return to_round


def changes(out, node=0):
    return [(e.round, e.data["key"], e.data["now"]) for e in log(out, node, "changed")]


def test_each_may_change_on_a_resume_which_is_logged_and_reported(run, scores, tmp_path):
    scores[3] = 1.5
    output, page = run(1)
    assert "refused 3" in output and "What to do about a refusal" in page
    output, page = run(2, mode="watch")
    assert "goes on with defence.mode changed from refuse to watch" in output
    assert "node 0 mixed node 3 in watch mode, though it is odd" in output
    assert "would otherwise have been refused: node 3 (honest; 2 of its 4 states)" in page
    _, page = run(3, trust=[3], block=[1])
    assert "by defence.trust: node 3 (honest; 2 of its 6 states)" in page
    assert (
        "After round 2, node 0, 1, 2, 3 goes on with defence.block changed from [] to [1]" in page
    )
    run(4, trust=[3], block=[1])
    assert changes(tmp_path / "out") == [
        (1, "defence.mode", "watch"),
        (2, "defence.mode", "refuse"),
        (2, "defence.trust", [3]),
        (2, "defence.block", [1]),
    ]
    with pytest.raises(InputError, match=r"defence\.clip was"):
        peerward.run(tiny(defence={"name": "ward", "clip": 9}), tmp_path / "out", resume=True)


def test_an_unusual_state_is_told_and_is_no_warning(run, scores, tmp_path):
    scores[3] = 0.99
    output, page = run(1)
    assert "mixed node 3, though its score for weights is unusual" in output
    assert "In round 1, node 0, 2 mixed node 3, though" in page and "warning:" not in output
    assert "Warning:" not in page and "Nobody was refused." in page
    event_log.rewind(tmp_path / "out/nodes/0" / event_log.LOG, 0)
    assert not log(tmp_path / "out", 0, "unusual")


def test_a_blocked_neighbour_is_no_refusal_and_no_failure(run, scores, cli, tmp_path):
    output, page = run(2, block=[1, 3])
    assert "refused nobody  blocked 1, 3" in output and "every neighbour of node 0, 2" in output
    assert "Nobody was refused." in page and "without an audit: node 1 (honest; 4 of" in page
    assert "Node 0, 2 blocked every state, and so trained alone." in page
    summary = summary_of(tmp_path / "out")
    assert summary["honest_refused"] == 0 and not summary["isolated"]
    assert cli("bundle", tmp_path / "out", "--out", tmp_path / "b.json")[0] == 0
    edge = json.loads((tmp_path / "b.json").read_text())["sites"][0]["neighbours"]["1"]
    assert (edge["blocked"], edge["refused"], edge["reasons"]) == (2, 0, {})
    assert cli("report", tmp_path / "b.json", "--out", tmp_path / "all.html")[0] == 0
    assert "No site refused most" in (tmp_path / "all.html").read_text()


@pytest.mark.parametrize("key", ["trust", "block"])
def test_an_id_outside_the_experiment_is_an_error_before_any_folder(tmp_path, key):
    with pytest.raises(InputError, match=f"defence.{key} names node 4, but the nodes are 0 to 3"):
        peerward.run(tiny(defence={"name": "ward", key: [1, 4]}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_key_or_an_attack_that_is_gone_is_named(tmp_path):
    defence = {"name": "ward", "search_share": 0.5}
    message = r"defence\.search_share is gone from ward\. Remove it"
    with pytest.raises(InputError, match=message):
        peerward.run(tiny(defence=defence), tmp_path)
    with pytest.raises(InputError, match=message):
        peerward.join(mlp(3), lone_site(tmp_path, defence=defence))
    with pytest.raises(InputError, match="'framer' is gone"):
        peerward.run(tiny(attack="framer"), tmp_path)


def test_a_script_is_warned_of_a_stranger_and_may_change_its_lists(scores, tmp_path, capsys):
    def one_round(**defence):
        site = lone_site(tmp_path, defence=defence)
        with peerward.join(mlp(3), site, audit=[(X, Y)], loss=cross_entropy) as peer:
            deliver(peer, peer.node.state.vector + 0.01)
            verdict = peer.sync()[1]
        return verdict, "".join(capsys.readouterr()), write_report(tmp_path).read_text()

    verdict, output, page = one_round(block=[1], trust=[7])
    assert "warning: defence.trust names node 7, which has no effect" in output
    assert "left out node 1, which is in defence.block" in output and verdict.weight == 0
    assert "Its audits had no finding." in page and "This site blocked every state" in page
    scores[1] = 3
    verdict, output, page = one_round(trust=[1])
    assert "defence.block changed from [1] to []" in output and not verdict.refused
    assert "Its audits had findings on node 1." in page and "trained alone" not in page
    assert changes(tmp_path) == [(1, "defence.trust", [1]), (1, "defence.block", [])]


def test_a_site_may_block_its_neighbour_on_a_resume(spawn, tmp_path):
    keys = sites(2, task={"name": "plugins:blobs"}, device="cpu", threads=1)

    def to_round(rounds, block):
        nodes = []
        for site in keys:
            own = {"out": f"run{site['id']}", "training": {"rounds": rounds}}
            own |= {"defence": {"name": "ward", "block": block}}
            file = write(tmp_path / f"{site['id']}.yaml", site | own)
            nodes.append(spawn(*PEERWARD, "node", file, "--resume"))
        return [node.succeeds() for node in nodes]

    to_round(1, [])
    blocker, blocked = to_round(2, [1])
    assert "defence.block changed from [] to [1]" in blocker and "blocked 1" in blocker
    assert "warning: defence.block names node 1, which has no effect" in blocked
    assert changes(tmp_path / "run0") == [(1, "defence.block", [1])]


def test_prometheus_has_the_scores_of_the_last_round_only():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    metrics = Metrics(address, [1, 2])
    for node in (1, 2):
        metrics.take(RoundDone(round=1, neighbours={node: peerward.Verdict(scores={"harm": 2})}))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}"
    ) as page:
        lines = [line for line in page.read().decode().splitlines() if "peerward_score{" in line]
    metrics.close()
    assert lines == ['peerward_score{name="harm",neighbour="2"} 2.0']
