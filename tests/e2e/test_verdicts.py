"""What the reports conclude, as a real browser shows it."""

import base64
import html
import os
import re
import signal

import pytest
from scripts import Script, sites
from study_scripts import site_script
from support import PEERWARD, TESTS, log, tiny, until, write

import peerward
from peerward.runs.report.page import write_report

FIVE = {"name": "complete", "nodes": 5}
IPM = {"name": "ipm", "attackers": [0]}


@pytest.fixture
def page_of(visit, tmp_path):
    def run(**changes):
        peerward.run(tiny(**changes), tmp_path, quiet=True)
        return visit(tmp_path / "report.html")

    return run


def said(page, topic):
    return page.get_attribute(f"#verdict-{topic}", "class"), page.inner_text(f"#verdict-{topic}")


def test_under_alone_an_attack_is_kept_out(page_of):
    tone, text = said(page_of(graph=FIVE, defence="alone", attack=IPM), "attack")
    assert tone == "good" and "kept out" in text


def test_what_the_median_does_not_refuse_is_not_said_to_be_let_in(page_of):
    page = page_of(graph=FIVE, defence="median", attack=IPM)
    tone, text = said(page, "attack")
    assert tone == "plain" and "limits each value" in text and "let in" not in text
    assert "trigger" not in page.inner_text("#verdict").replace("It has no trigger", "")


def test_rounds_before_an_attack_began_do_not_count_against_the_defence(page_of, tmp_path):
    attack = {"name": "plugins:Corrupt", "attackers": [0], "start": 3, "how": "1e4"}
    page = page_of(graph=FIVE, defence="ward", attack=attack, training={"rounds": 4})
    assert log(tmp_path, 1, "round")[0].neighbours[0].weight
    assert said(page, "attack")[0] == "good"


def test_a_run_that_is_destroyed_in_its_first_mix_is_told_apart(page_of):
    attack = {"name": "plugins:Corrupt", "attackers": [0], "how": "9e5"}
    page = page_of(graph={"name": "ring", "nodes": 7}, attack=attack, training={"rounds": 3})
    tone, text = said(page, "attack")
    assert tone == "bad" and "ruined" in text
    # The damage takes a round for each step along the ring.
    places = "node 1, 6 in round 1–3; node 2, 5 in round 2–3; node 3, 4 in round 3"
    assert f"first model's): {places}" in page.inner_text("#health")


def test_an_attack_that_gets_in_and_does_little_is_not_called_ruin(page_of):
    attack = {"name": "plugins:Corrupt", "attackers": [0], "how": "0"}
    tone, text = said(page_of(graph=FIVE, attack=attack), "attack")
    assert tone == "plain" and "let in 100%" in text


def test_time_and_bytes_count_the_closing_rounds_and_a_tie_names_no_node(page_of, tmp_path):
    page = page_of(graph=FIVE, closing_rounds=7)
    rounds = [each for node in range(5) for each in log(tmp_path, node, "round")]
    closings = [each for node in range(5) for each in log(tmp_path, node, "closing")]
    assert len(closings) == 35
    sent = sum(each.bytes_sent for each in rounds + closings)
    assert re.search(rf"sent\s+{sent / 1000:.1f} kB", page.inner_text("#costs"))
    mixing = sum(each.seconds["mix"] for each in rounds + closings)
    assert re.search(rf"mix\s+{mixing:.1f} s", page.inner_text("#costs"))
    assert said(page, "worst")[1].startswith("Every honest node has accuracy")


def test_the_privacy_spent_is_shown(page_of, tmp_path):
    page = page_of(task="digits", privacy={"epsilon": 8, "delta": 1e-5}, training={"rounds": 1})
    most = max(log(tmp_path, node, "privacy")[-1].epsilon for node in range(4))
    assert f"epsilon {most:.4g} with delta 1e-05" in said(page, "privacy")[1]


def test_a_refusal_links_to_the_card_of_its_trigger(visit, tmp_path):
    page = visit(write_report(TESTS / "stored/a238d5c/ward", tmp_path / "report.html"))
    page.click("#reasons summary")
    link = page.locator("#reasons a").first
    name = link.inner_text().removeprefix("trigger ")
    link.click()
    assert name in page.inner_text(".card:target")


def test_a_wide_table_has_a_shadow_only_while_it_can_scroll_on(page_of):
    page = page_of(training={"rounds": 20}, evaluate={"every": 20})
    page.set_viewport_size({"width": 390, "height": 4000})
    box = page.locator(".scroll:has(#trust)")

    def right_edge():
        at = box.bounding_box()
        # This is a line between two cells' texts, in the first row under the header.
        y = page.locator("#trust tbody td").first.bounding_box()["y"] + 1
        clip = {"x": at["x"] + at["width"] - 2, "y": y, "width": 1, "height": 1}
        return page.screenshot(clip=clip, full_page=True)

    before = right_edge()
    box.evaluate("box => box.scrollLeft = box.scrollWidth")
    assert right_edge() != before


def test_sites_that_end_apart_say_so_with_the_refusal_and_what_to_do(visit, cli, tmp_path):
    keys = sites(2, closing_rounds=2)
    keys[0]["defence"] = {"block": [1]}
    scripts = [
        Script(tmp_path / str(n), site_script, site=site, part=n, pauses=[0.2])
        for n, site in enumerate(keys)
    ]
    assert all("did not end with one model" in each.error() for each in scripts)
    own = visit(write_report(tmp_path / "1/run"))
    assert said(own, "model")[0] == "bad" and "Not one model" in own.inner_text("#health")
    assert "refused by node 0" in said(own, "refused-by")[1]
    assert "no proof of an attack" in own.inner_text("body") and own.is_visible("#advice")
    study = visit(tmp_path / "1/run/study.html")
    tone, text = said(study, "model")
    assert tone == "bad" and "held by node 0" in text and "held by node 1" in text
    assert "Node 0 refused node 1: the last by block" in study.inner_text("#reasons")
    study.click("#findings a")
    assert "defence.trust" in study.inner_text(":target")


def test_an_interrupted_sweep_has_a_report_whose_links_hold_anywhere(visit, spawn, cli, tmp_path):
    long = "a label that only differs from the other after its first fifty characters"
    slow = {"task.pause": 0.5, "training.rounds": 500}
    grid = {"case": {f"{long}: quick": {}, f"{long}: slow": slow}}
    file, out = write(tmp_path / "s.yaml", {"base": tiny(), "grid": grid}), tmp_path / "out"
    sweep = spawn(*PEERWARD, "sweep", file, "--out", out, "--jobs", 1, charts=True)
    until(lambda: len(list(out.glob("cells/*/nodes/0/events.jsonl"))) == 2)
    os.killpg(sweep.pid, signal.SIGINT)
    assert sweep.wait(60) != 0
    page = visit(out / "report.html")
    assert "1 of 2 runs finished" in page.inner_text("#verdict")
    chart = base64.b64decode(page.get_attribute("#scores", "src").partition(",")[2]).decode()
    assert "quick" in html.unescape(chart) and "slow: no result" in html.unescape(chart)

    assert cli("report", out, "--out", tmp_path / "else where/sweep.html")[0] == 0
    page = visit(tmp_path / "else where/sweep.html")
    page.locator("#results a").first.click()
    assert "defence mean" in page.inner_text("h1")
