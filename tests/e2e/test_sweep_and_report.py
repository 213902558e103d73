"""Sweeps, and the pages as a real browser shows them."""

import base64
import csv
import json
import os
import signal
import statistics
from dataclasses import replace

import pytest
from consortium import cross_entropy
from scipy.stats import kendalltau
from scripts import sites
from support import PEERWARD, TESTS, log, pid_of, summary_of, tiny, until, write
from user_models import X, Y, mlp

import peerward
from peerward.net.messages import Message
from peerward.runs.report.page import write_report
from peerward.runs.stored import read_json

HOSTILE_LABEL = "=1+1|<img src=x onerror=alert(1)>$\\x$"


def test_the_report_of_a_defended_run(visit, tmp_path):
    attack, graph = {"name": "patch", "attackers": [0]}, {"name": "ring", "nodes": 5}
    settings = tiny(
        task="digits", graph=graph, defence="ward", attack=attack, training={"rounds": 2}
    )
    summary = peerward.run(settings, tmp_path)
    page = visit(tmp_path / "report.html")
    assert f"{summary['accuracy']:.1f}%" in page.inner_text("#accuracy")
    assert f"{summary['hostile_refused']:.1f}%" in page.inner_text("#hostile_refused")
    assert page.is_visible("#graph") and page.is_visible("#curves")
    assert page.locator("#samples img").count() == 6
    assert "defence.trust" in page.inner_text("#advice")
    page.click("#scores summary")
    assert "slopes" in page.inner_text("#scores thead") and page.locator("#scores b").count()
    assert "Read 1,438 training" in page.inner_text("#data")
    assert "finished its 2 rounds" in page.inner_text("#verdict-ending")
    assert "did not get through" in page.inner_text("#verdict-attack")
    assert "node 0 (an attacker; " in page.inner_text("#verdict-refused")
    assert page.locator("#trust tbody tr").count() == 8
    assert "toward class 7" in page.locator("#trust td.refused").first.get_attribute("title")
    assert "audit" in page.inner_text("#costs") and "sent" in page.inner_text("#costs")
    assert page.inner_text("#health") == "No warnings."


def test_the_report_shows_the_picture_of_a_trigger(visit, tmp_path):
    page = visit(write_report(TESTS / "stored/a238d5c/ward", tmp_path / "report.html"))
    assert "found it in node 3" in page.locator("#triggers .real").first.inner_text()
    assert page.locator("#triggers img").count()


def test_the_report_compares_exposure_and_warns_of_ill_health(visit, tmp_path):
    attack, graph = {"name": "patch", "attackers": [0]}, {"name": "ring", "nodes": 7}
    summary = peerward.run(
        tiny(task="digits", graph=graph, attack=attack, training={"rounds": 6}), tmp_path / "a"
    )
    exposure = [round(node["exposure"], 9) for node in read_json(tmp_path / "a/plan.json")["nodes"]]
    tau = kendalltau(
        exposure[1:], [node["attack_success"] for node in summary["nodes"][1:]]
    ).statistic
    page, worst = visit(tmp_path / "a/report.html"), summary["worst_attack_success"]
    assert f"{tau:.2f}" in page.inner_text("#tau") and "got through" in page.inner_text("#verdict")
    node = next(node["id"] for node in summary["nodes"][1:] if node["attack_success"] == worst)
    assert f"node {node}, with attack success {worst:.1f}%" in page.inner_text("#verdict-worst")

    attack = {"name": "plugins:Corrupt", "attackers": [0], "start": 2, "how": "9e5"}
    peerward.run(
        tiny(task="digits", attack=attack, training={"rounds": 2, "epochs": 1}), tmp_path / "b"
    )
    health = visit(tmp_path / "b/report.html").inner_text("#health")
    assert "Exploding norm" in health and "One-class predictions" in health


def test_the_consortiums_page_shows_refusals_and_keeps_a_sites_text_as_text(visit, cli, tmp_path):
    for node, refused in enumerate([3, 0]):
        edge = {"heard": 4, "refused": refused, "reasons": {HOSTILE_LABEL: 3} if refused else {}}
        site = {"id": node, "defence": HOSTILE_LABEL, "rounds": 4, "finished": True}
        site |= {"scores": {"accuracy": 90.5 + node}, "neighbours": {1 - node: {}, 7: edge}}
        site |= {"distance": 0.002, "epsilon": None, "bytes_sent": 1000}
        (tmp_path / f"{node}.json").write_text(json.dumps({"format": 1, "sites": [site]}))
    assert cli("report", *tmp_path.glob("*.json"), "--out", tmp_path / "all.html")[0] == 0
    page = visit(tmp_path / "all.html")
    assert page.inner_text("#refused td.refused") == "3/4" and not page.locator("img").count()
    assert "node 7's states were refused by node 0." in page.inner_text("#findings")
    assert "no bundle from node 7" in page.inner_text("#findings")
    assert "91.5" in page.inner_text("#sites") and HOSTILE_LABEL in page.inner_text("#reasons")


def test_a_sweep_survives_a_failure_and_then_runs_only_what_is_left(visit, spawn, tmp_path):
    broken = {"defence": {"name": "plugins:broken_once", "marker": str(tmp_path / "marker")}}
    grid = {
        "rule": {HOSTILE_LABEL: {}, "flaky": broken, "median": {"defence.name": "median"}},
        "training.rounds": [1, 2],
    }
    skip = [{"rule": "median", "training.rounds": 2}]
    file = write(tmp_path / "s.yaml", {"base": tiny(), "grid": grid, "skip": skip, "seeds": [0, 1]})
    out = tmp_path / "out"

    def rows():
        with (out / "results.csv").open() as text:
            return list(csv.DictReader(text))

    first = spawn(*PEERWARD, "sweep", file, "--out", out, "--jobs", 1)
    assert first.wait(200) == 1 and "1 of 10 cells failed" in first.text
    assert "[1 of 10 cells, about " in first.text and "[10 of 10 cells]" in first.text
    assert [row["rule"] for row in rows() if "a bug" in row["error"]] == ["flaky"]
    verdict = visit(out / "report.html").inner_text("#verdict")
    assert "9 of 10 runs finished" in verdict and "flaky · 1, seed 0, failed" in verdict
    assert "a bug in a user's rule" in verdict and "Traceback" not in verdict
    assert (
        "10 cells, 1 to run"
        in spawn(*PEERWARD, "sweep", file, "--out", out, charts=True).succeeds()
    )
    assert {row["status"] for row in rows()} == {"done"}
    assert sorted(len(log(out / row["folder"], 0, "start")) for row in rows()) == [1] * 9 + [2]

    hostile = [
        row
        for row in rows()
        if row["rule"] == f"'{HOSTILE_LABEL}" and row["training.rounds"] == "1"
    ]
    values = [summary_of(out / row["folder"])["accuracy"] for row in hostile]
    assert all(float(row["metrics.auc"]) > 50 for row in rows())
    cell = f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
    assert cell in (out / "table.md").read_text()
    page = visit(out / "report.html")
    assert HOSTILE_LABEL in page.inner_text("#results") and cell in page.inner_text("#results")
    page.locator("#results a").first.click()
    assert "defence mean" in page.inner_text("h1")
    page.click("nav a")
    assert "10 of 10 runs finished" in page.inner_text("#verdict")


def test_a_tasks_own_metrics_are_in_the_report_as_text(visit, own_task, tmp_path):
    pairs = (X, X[:, :1] * 2)
    metrics = {HOSTILE_LABEL: lambda outputs, targets: (outputs - targets).abs().max()}
    name = own_task(lambda: peerward.Task(lambda: mlp(1), pairs, pairs, metrics=metrics))
    summary = peerward.run(tiny(task=name), tmp_path)
    page = visit(tmp_path / "report.html")
    for name in ("rmse", HOSTILE_LABEL):
        assert f"{summary['metrics'][name]:.4g}\n{name}" in page.inner_text("#metrics")
    assert page.locator("img.metric").count() == 3 and not page.locator("#accuracy").count()


def drawn(page, selector):
    return base64.b64decode(page.get_attribute(selector, "src").partition(",")[2]).decode()


def test_a_run_that_lost_a_node_and_one_that_was_interrupted(visit, spawn, cli, tmp_path):
    task, out = {"name": "plugins:blobs", "pause": 0.1}, tmp_path / "out"
    settings = tiny(task=task, transport="grpc", training={"rounds": 6}, network={"patience": 4})
    run = (*PEERWARD, "run", write(tmp_path / "e.yaml", settings), "--out", out, "--resume")
    process = spawn(*run, charts=True)
    until(lambda: log(out, 1, "round"))
    os.kill(pid_of(out, 1), signal.SIGKILL)
    process.succeeds()
    page = visit(out / "report.html")
    assert "but lost node 1 after round" in page.inner_text("#verdict-ending")
    assert "no score" in drawn(page, "#graph")

    out = tmp_path / "cut"
    process = spawn(*run[:-2], out, "--set", "training.rounds=500")
    until(lambda: all(log(out, node, "round") for node in range(4)))
    os.killpg(process.pid, signal.SIGKILL)
    assert cli("report", out)[0] == 0
    page = visit(out / "report.html")
    assert "did not finish" in page.inner_text("#verdict-ending")
    assert "of 500. They are not final." in page.inner_text("#caption")
    assert page.is_visible("#accuracy")


@pytest.mark.parametrize("rounds", [1, 200])
def test_every_round_has_a_column_and_every_refusal_is_counted(visit, tmp_path, rounds):
    settings = tiny(task={"name": "plugins:blobs", "samples": 48}, checkpoints=False)
    settings |= {"evaluate": {"every": 10}}
    settings |= {"defence": {"name": "krum", "on_unmet": "force"}, "training": {"rounds": rounds}}
    peerward.run(settings, tmp_path)
    page = visit(tmp_path / "report.html")
    columns = page.locator("#trust th.cell").all_inner_texts()
    spans = [list(map(int, column.split("–"))) for column in columns]
    assert [n for span in spans for n in range(span[0], span[-1] + 1)] == [*range(1, rounds + 1)]
    verdicts = [
        found
        for node in range(4)
        for event in log(tmp_path, node, "round")
        for found in event.data["neighbours"].values()
    ]
    refused = sum(found["refused"] for found in verdicts)
    assert f"these {refused} refusals" in page.inner_text("#reasons summary")
    assert ">1</text>" in drawn(page, "#curves") or rounds > 1


def test_a_sites_report_claims_only_what_the_site_saw(visit, tmp_path):
    model, site = mlp(3), sites(2, network={"startup": 0.01}, out=tmp_path)[0]
    with peerward.join(model, site, audit=[(X, Y)], loss=cross_entropy) as peer:
        hostile = replace(peer.node.state, vector=-50 * peer.node.state.vector)
        peer.node.transport.mailbox.deliver(Message(1, 1, hostile))
        peer.sync()
    verdict = visit(write_report(tmp_path)).inner_text("#verdict")
    assert "This site finished its 1 round." in verdict and "cannot" in verdict
    assert "findings on node 1." in verdict and "refused every state" in verdict
    assert "Refused: node 1 (1 of its 1 states)" in verdict
