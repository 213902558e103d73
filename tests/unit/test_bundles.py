"""What a bundle holds and leaves out, and bad input to `bundle` and `report`."""

import json
import shutil

import pytest
from safetensors import safe_open
from support import summary_of, tiny

import peerward
from peerward import Verdict
from peerward.core.event_log import append
from peerward.core.events import RoundDone, TriggerFound, Unusual


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("bundled") / "run"
    attack = {"name": "patch", "attackers": [0]}
    peerward.run(tiny(task="digits", defence="ward", attack=attack, training={"rounds": 2}), out)
    return out


def test_it_has_scores_and_refusals_and_no_secret_or_path(run, cli, tmp_path):
    assert cli("bundle", run, "--out", tmp_path / "b.json")[0] == 0
    text = (tmp_path / "b.json").read_text()
    site = json.loads(text)["sites"][1]
    assert site["scores"]["accuracy"] == summary_of(run)["nodes"][1]["accuracy"]
    assert site["neighbours"]["0"]["refused"] > 0 == site["neighbours"]["2"]["refused"]
    with safe_open(run / "nodes/1/checkpoint.safetensors", "pt") as file:
        secret = file.metadata()["tree"].split('"secret": "')[1].split('"')[0]
    assert not any(private in text for private in (secret, str(run.parent)))


def test_it_withholds_the_words_of_refusals_of_mixed_states_and_of_triggers(run, cli, tmp_path):
    finding = "it has been trained on a few words far more than on any others: 'Jane Doe'"
    mixed = f"mixed in watch mode, though {finding}"
    verdicts = {0: Verdict(0.0, True, finding), 2: Verdict(0.5, False, mixed)}
    logged = [
        Unusual(2, mixed, node=1, round=3),
        TriggerFound("a1", 7, [0], text="Jane Doe", png="Jane", node=1, round=3),
        RoundDone(neighbours=verdicts, node=1, round=3),
    ]
    copy = shutil.copytree(run, tmp_path / "run")
    append(copy / "nodes/1/events.jsonl", logged)
    assert cli("bundle", copy, "--out", tmp_path / "b.json")[0] == 0
    text = (tmp_path / "b.json").read_text()
    assert "a few words far more" in text and "Jane" not in text


def test_a_private_site_shares_only_the_scores_that_its_user_gives(cli, tmp_path, no_reports):
    settings = tiny(task="digits", privacy={"epsilon": 8}, training={"rounds": 1, "epochs": 1})
    peerward.run(settings, tmp_path / "run")
    assert "several nodes" in cli("bundle", tmp_path / "run", "--score", "f1=0.5")[2]
    for node in "123":
        (tmp_path / f"run/nodes/{node}/events.jsonl").unlink()
    assert cli("bundle", tmp_path / "run", "--out", tmp_path, "--score", "f1 = 50%")[0] == 0
    (site,) = json.loads((tmp_path / "node-0.json").read_text())["sites"]
    assert site["scores"] == {"f1": 50} and 7.9 < site["epsilon"] <= 8


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-50], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text + " " * (17 << 20), "larger than the limit"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade peerward"),
        (lambda text: text.replace('"heard": 2', '"heard": "x"'), "not what `peerward bundle`"),
        (lambda text: text.replace('"rounds": 2', '"rounds": 3'), "both speak for node 0"),
    ],
)
def test_a_bad_bundle_is_refused_by_name(run, cli, tmp_path, edit, message):
    cli("bundle", run, "--out", good := tmp_path / "good.json")
    (bad := tmp_path / "bad.json").write_text(edit(good.read_text()))
    status, _, error = cli("report", good, bad, "--out", tmp_path / "page.html")
    assert status == 2 and message in error and "bad.json" in error


def test_neither_command_overwrites_another_kind_of_file(run, cli):
    before = (run / "summary.json").read_bytes()
    for command in ("bundle", "report"):
        assert cli(command, run, "--out", run / "summary.json")[0] == 2
    assert (run / "summary.json").read_bytes() == before
