"""What each release stored still opens. Their code wrote stored/, from stored_programs.py."""

import json
import shutil

import pytest
import stored_programs
import torch
from safetensors.torch import load_file
from scripts import same, sites
from support import PEERWARD, TESTS, log, models, summary_of, write

import peerward
from peerward.defences.ward import rule
from peerward.defences.ward.charges import Charge
from peerward.defences.ward.triggers import TriggerTest
from peerward.net.certificates import Credentials, read_certificate
from peerward.net.membership import Membership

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
    # With no test left to find anything, only what the checkpoint holds can refuse a neighbour.
    monkeypatch.setattr(TriggerTest, "_charge", lambda *_: Charge(0.0, ""))
    screen = rule.screen
    monkeypatch.setattr(rule, "screen", lambda *given: {node: {} for node in screen(*given)})
    peerward.run(out / "config.yaml", out, resume=True, quiet=True)
    after = log(out, 0, "round")[-1]
    assert (before.round, log(out, 0, "start")[-1].round, after.round) == (3, 3, 4)
    for event in (before, after):
        assert [n for n, verdict in event.data["neighbours"].items() if verdict["refused"]] == ["3"]
    assert "earlier rounds" in after.data["neighbours"]["3"]["reason"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_that_was_cut_off_is_exported_from_its_checkpoint(stored, release, cli, tmp_path):
    status, text, _ = cli("export", stored / release / "ward", "--out", tmp_path / "shipped")
    assert status == 0 and "after round 3" in text
    test = stored_programs.small_digits().test
    model = stored_programs.small_digits().model()
    model.load_state_dict(load_file(tmp_path / "shipped/model.safetensors"))
    accuracy = 100 * float((model(test[0]).argmax(1) == test[1]).float().mean())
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
