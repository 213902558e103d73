"""Sweeps, and the pages as a real browser shows them."""

import csv
import json
import statistics

import pytest
from playwright.sync_api import sync_playwright
from scipy.stats import kendalltau
from support import PEERWARD, log, summary_of, tiny, write
from user_models import X, mlp

import peerward
from peerward.runs.stored import read_json

HOSTILE_LABEL = "=1+1|<img src=x onerror=alert(1)>$\\x$"


@pytest.fixture(scope="module")
def visit(program):
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        path = program("chromium", "chromium-browser", "google-chrome")
        browser = playwright.chromium.launch(executable_path=path, args=flags)

        def open_page(file):
            page, trouble = browser.new_page(offline=True), []
            page.on(
                "request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url)
            )
            page.on("console", lambda message: trouble.append(message.text))
            page.goto(file.as_uri())
            assert not trouble
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield open_page
        browser.close()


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
    assert "convicted 0" in page.inner_text("#triggers") and page.locator("#triggers img").count()
    assert page.locator("#trust tbody tr").count() == 8
    assert "toward class 7" in page.locator("#trust td.refused").first.get_attribute("title")
    assert "audit" in page.inner_text("#costs") and "sent" in page.inner_text("#costs")
    assert page.inner_text("#health") == "No warnings."
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_report_compares_exposure_and_warns_of_ill_health(visit, tmp_path):
    attack, graph = {"name": "patch", "attackers": [0]}, {"name": "ring", "nodes": 7}
    summary = peerward.run(
        tiny(task="digits", graph=graph, attack=attack, training={"rounds": 6}), tmp_path / "a"
    )
    exposure = [round(node["exposure"], 9) for node in read_json(tmp_path / "a/plan.json")["nodes"]]
    tau = kendalltau(
        exposure[1:], [node["attack_success"] for node in summary["nodes"][1:]]
    ).statistic
    assert f"{tau:.2f}" in visit(tmp_path / "a/report.html").inner_text("#tau")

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
    assert [row["rule"] for row in rows() if "a bug" in row["error"]] == ["flaky"]
    assert "10 cells, 1 to run" in spawn(*PEERWARD, "sweep", file, "--out", out).succeeds()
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


def test_a_tasks_own_metrics_are_in_the_report_as_text(visit, own_task, tmp_path):
    pairs = (X, X[:, :1] * 2)
    metrics = {HOSTILE_LABEL: lambda outputs, targets: (outputs - targets).abs().max()}
    name = own_task(lambda: peerward.Task(lambda: mlp(1), pairs, pairs, metrics=metrics))
    summary = peerward.run(tiny(task=name), tmp_path)
    page = visit(tmp_path / "report.html")
    for name in ("rmse", HOSTILE_LABEL):
        assert f"{summary['metrics'][name]:.4g}\n{name}" in page.inner_text("#metrics")
    assert page.locator("img.metric").count() == 3 and not page.locator("#accuracy").count()
