"""What each release stored still opens. Their code wrote stored/, from stored_programs.py."""

import html
import json
import re
import shutil

import pytest
import stored_programs
import torch
from safetensors.torch import load_file
from scripts import same, sites
from support import PEERWARD, TESTS, log, models, summary_of, write

import peerward
from peerward.core.settings import read_yaml
from peerward.defences.ward.rule import Ward
from peerward.lab.experiment import load_task
from peerward.lab.sweep import load_sweep
from peerward.launch.sweep import _home
from peerward.runs.earlier import upgraded_checkpoint
from peerward.study.certificates import Credentials, read_certificate
from peerward.study.membership import Membership

RELEASES = ["6aa89d1", "a238d5c"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(TESTS / "stored", tmp_path / "stored")


def ledger(out, node):
    return json.loads((out / f"nodes/{node}/privacy.json").read_text())


def test_a_run_resumes_and_reports(stored):
    out = stored / "6aa89d1/blobs"
    assert [event.round for event in log(out, 0, "round")] == [1]
    summary = peerward.run(out / "config.yaml", out, resume=True)
    assert [node["rounds_done"] for node in summary["nodes"]] == [2, 2]
    assert log(out, 0, "start")[-1].round == 1 and (out / "report.html").exists()


@pytest.mark.parametrize("name", ["pictures", "gaps"])
def test_a_finished_run_keeps_the_numbers_of_its_classes(stored, cli, tmp_path, name):
    out = stored / "6aa89d1" / name
    before = {node: load_file(out / f"nodes/{node}/model.safetensors") for node in (0, 1)}
    assert cli("report", out)[0] == cli("export", out, "--out", tmp_path / "shipped")[0] == 0
    assert json.loads((tmp_path / "shipped/model.json").read_text())["classes"][:2] == ["0", "1"]
    assert same(load_file(tmp_path / "shipped/model.safetensors"), before[0])
    for _ in range(2 * (name == "gaps")):  # The other run kept no checkpoints.
        assert cli("run", out / "config.yaml", "--out", out, "--resume")[0] == 0
        assert all(same(load_file(out / f"nodes/{n}/model.safetensors"), before[n]) for n in before)


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_of_ward_resumes_with_its_refusals(stored, release, monkeypatch):
    out = stored / release / "ward"
    before = log(out, 0, "round")[-1]
    # With no detector, only what the checkpoint holds can refuse a neighbour.
    monkeypatch.setattr(Ward, "detectors", lambda *_: [])
    peerward.run(out / "config.yaml", out, resume=True, quiet=True)
    after = log(out, 0, "round")[-1]
    assert (before.round, log(out, 0, "start")[-1].round, after.round) == (3, 3, 4)
    for event in (before, after):
        assert [n for n, verdict in event.data["neighbours"].items() if verdict["refused"]] == ["3"]
    assert "earlier rounds" in after.data["neighbours"]["3"]["reason"]
    assert not log(out, 0, "changed")


def test_a_stored_run_of_ward_resumes_from_the_users_file_once_its_keys_are_removed(stored):
    out = stored / "a238d5c/ward"
    settings = read_yaml(out / "config.yaml")
    file = write(stored / "config.yaml", settings)
    with pytest.raises(peerward.InputError, match=r"defence.strictness, .* gone .* Remove them"):
        peerward.run(file, out, resume=True)
    write(file, settings | {"defence": {"name": "ward", "trust": [3]}})
    peerward.run(file, out, resume=True, quiet=True)
    assert [event.data["now"] for event in log(out, 0, "changed")] == [[3]]
    assert "trusted" in log(out, 0, "round")[-1].data["neighbours"]["3"]["reason"]


@pytest.mark.parametrize("name", ["ward", "plugins:Spy"])
def test_only_the_memory_of_ward_is_upgraded(tmp_path, name):
    records = {
        "1": {"doubt": 0.5, "harmed": True, "idle": False},
        "2": {"doubt": 2.5, "harmed": True},
        "3": {"doubt": 0.25, "harmed": False, "idle": True},
    }
    memory = {"neighbours": records, "step": 0.1, "losses": {"first": 2.0, "lowest": 1.0}}
    memory |= {"sentences": [[5, 6]], "pool": [], "stand-ins": {}}
    (tmp_path / "peerward.json").write_text(json.dumps({"format": 1, "defence": {"name": name}}))
    saved = {"node": {"round": 1, "sent": None, "rule": memory}}
    upgraded = upgraded_checkpoint(saved, tmp_path / "nodes/0")
    expected = {
        "evidence": {"1": 2.0, "2": 2.5, "3": 0.25},
        "idle": [3],
        "yardsticks": {"own": 0.1},
        "first_loss": 2.0,
        "detectors": {"sentences": {"known": [[5, 6]]}},
    }
    assert upgraded["node"]["rule"] == (expected if name == "ward" else memory)
    assert upgraded_checkpoint(upgraded, tmp_path / "nodes/0") == upgraded


@pytest.mark.parametrize("release", RELEASES)
def test_a_log_of_ward_is_reported_with_its_refusals_and_triggers(stored, release, cli):
    out = stored / release / "ward"
    assert cli("report", out)[0] == 0
    page = (out / "report.html").read_text()
    assert "Refused: node 3 (an attacker; " in page and "found it in node 3" in page
    assert log(out, 0, "round")[-1].data["neighbours"]["3"]["reason"] in html.unescape(page)
    assert not re.search(r"\b(guilt|doubt|alarms?|convicted)\b", page)


@pytest.mark.parametrize(
    "attack",
    [{"name": "framer", "steps": 60}, {"name": "evader", "stealth": 0.5, "allowance": 2.0}],
    ids=lambda attack: attack["name"],
)
def test_a_run_of_an_attack_that_is_gone_opens_and_is_not_resumed(stored, cli, tmp_path, attack):
    out = stored / "a238d5c/ward"
    settings = read_yaml(out / "config.yaml")
    write(out / "config.yaml", settings | {"attack": settings["attack"] | attack})
    assert cli("report", out)[0] == cli("bundle", out, "--out", tmp_path / "b.json")[0] == 0
    assert cli("export", out, "--out", tmp_path / "shipped")[0] == 0
    assert load_task(out / "config.yaml", {}).task.name == settings["task"]["name"]
    today = write(tmp_path / "e.yaml", settings | {"defence": "ward"})
    for file in (out / "config.yaml", today):
        status, _, error = cli("run", file, "--out", out, "--resume")
        assert status == 2 and f"attack '{attack['name']}', which is gone" in error


def test_a_sweep_finds_the_cell_that_it_ran_with_a_key_that_is_gone(stored, tmp_path):
    home = shutil.copytree(stored / "a238d5c/ward", tmp_path / "cells/ward_seed0-0123456789")
    settings = read_yaml(home / "config.yaml") | {"seed": 0}
    write(home / "config.yaml", settings | {"defence": settings["defence"] | {"strictness": 3.0}})
    sweep = {"base": settings | {"defence": "ward"}, "grid": {"defence.name": ["ward"]}}
    file = write(tmp_path / "s.yaml", sweep)
    (same_cell,), (other,) = (load_sweep(file, each, {}) for each in ({}, {"defence.clip": 9}))
    assert _home(tmp_path, same_cell) == home != _home(tmp_path, other)


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_that_was_cut_off_is_exported_from_its_checkpoint(stored, release, cli, tmp_path):
    status, text, _ = cli("export", stored / release / "ward", "--out", tmp_path / "shipped")
    assert status == 0 and "after round 3" in text
    test = stored_programs.small_digits().test
    model = stored_programs.small_digits().model()
    model.load_state_dict(load_file(tmp_path / "shipped/model.safetensors"))
    accuracy = 100 * float((model(test.inputs).argmax(1) == test.labels).float().mean())
    logged = log(stored / release / "ward", 0, "score")[-1].data["accuracy"]
    assert accuracy == pytest.approx(logged, abs=0.4)


@pytest.mark.parametrize("name", ["script", "killed-script"])
def test_a_script_goes_on_as_an_unbroken_run(stored, tmp_path, name):
    resumed = stored_programs.script(stored / "a238d5c" / name, 4)
    whole = stored_programs.script(tmp_path / "whole", 4)
    assert log(stored / "a238d5c" / name, 0, "start")[-1].round == 2
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-3, rtol=0)


def test_a_scripts_model_is_exported_unless_it_had_gone_on_past_it(stored, cli, tmp_path):
    assert cli("export", stored / "a238d5c/script", "--out", tmp_path / "a")[0] == 0
    assert (tmp_path / "a/model.safetensors").read_bytes() == models(stored / "a238d5c/script")["0"]
    status, _, error = cli("export", stored / "a238d5c/killed-script", "--out", tmp_path / "b")
    assert status == 2 and "had gone on past" in error


def test_a_scripts_ledger_goes_on_from_what_it_has_spent(stored):
    out = stored / "a238d5c/private-script"
    (before,) = ledger(out, 0)["entries"]
    stored_programs.script(out, 6, private=True)
    assert ledger(out, 0)["entries"] == [before | {"steps": 2 * before["steps"]}]
    assert 3.9 < ledger(out, 0)["epsilon"] <= 4


def test_sites_go_on_with_their_schema_split_and_ledger(stored, spawn):
    folder, nodes = stored / "a238d5c", []
    task = {"name": "table", "data": "table.csv", "hidden": [4], "classes": ["no", "yes"]}
    keys = {"task": task | {"schema_file": "schema.json"}, "training": {"rounds": 3}}
    own = [{"out": "site"}, {"out": "private-site", "privacy": {"epsilon": 8}}]
    spent = ledger(folder / "private-site", 1)
    for site, more in zip(sites(2, defence="mean", **keys), own, strict=True):
        file = write(folder / f"{site['id']}.yaml", site | more)
        nodes.append(spawn(*PEERWARD, "node", file, "--resume"))
    assert all("Read 48 training and 12 test" in node.succeeds() for node in nodes)
    assert (
        summary_of(folder / "site")["rounds"] == 3 and ledger(folder / "private-site", 1) == spent
    )


def test_a_sites_report_no_longer_shows_its_rows(stored, cli):
    out = stored / "a238d5c/site"
    row = json.loads((out / "data.json").read_text())["samples"][0]["text"]
    assert cli("report", out)[0] == 0 and row not in (out / "report.html").read_text()


def test_a_summary_merges_into_the_same_schema(stored, cli, tmp_path):
    assert cli("schema", stored / "a238d5c/summary.json", "--out", tmp_path / "new.json")[0] == 0
    old, new = (
        json.loads(f.read_text()) for f in (stored / "a238d5c/schema.json", tmp_path / "new.json")
    )
    assert [each | {"withheld": 0} for each in old["columns"]] == new["columns"]


def test_a_bundle_is_reported(stored, cli, tmp_path):
    assert cli("report", stored / "a238d5c/bundle.json", "--out", tmp_path / "all.html")[0] == 0
    assert "node 3's states were refused by node 0, 1, 2" in (tmp_path / "all.html").read_text()


def test_a_roster_keeps_its_members_weights_and_revocations(stored, tmp_path):
    folder = stored / "a238d5c/roster"
    keys = Credentials(
        *((folder / name).read_bytes() for name in ("authority.pem", "node-0.pem")), b""
    )
    membership = Membership(0, keys, None, folder / "roster.json", tmp_path / "roster.json")
    membership.look_for_file()
    assert (
        membership.roster.neighbours(0) == {1: "inbound"} and membership.consortium == "lung-study"
    )
    assert membership.roster.weights() == {0: 500, 1: 80}
    assert read_certificate(folder / "node-2.pem").serial_number in membership.revoked
