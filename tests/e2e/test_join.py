"""Scripts that call `join`, as real processes: at sites, as ranks, and as a job."""

import sys

import pytest
import scripts
import torch
from safetensors.torch import load_file
from scripts import Script, loop, ranks, same, sites
from support import log, until

from peerward.study.certificates import make_cluster


def start_all(folder, keys, each=None, **common):
    return [
        Script(
            folder / str(node),
            loop,
            site=site,
            **{"part": node} | common | (each or {}).get(node, {}),
        )
        for node, site in enumerate(keys)
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_alone_gives_the_bits_of_the_plain_script_also_across_a_kill(tmp_path, workers):
    plain = Script(tmp_path / "plain", loop, plain=True, workers=workers)
    keys = sites(2, defence="alone", network={"patience": 2})
    killed, other = start_all(tmp_path, keys, {0: {"kill_at": 3}}, part=0, workers=workers)
    assert killed.wait() is None
    again = Script(killed.folder, loop, site=keys[0], workers=workers)
    assert (again.result()["first"], again.result()["rounds_done"]) == (3, 6)
    plain.result(), other.result()
    assert same(again.weights, plain.weights) and same(other.weights, plain.weights)


def test_a_script_loads_neither_transformers_nor_matplotlib(spawn, tmp_path):
    program = f"""
import sys, torch, peerward
rows = [(torch.randn(32, 4), torch.arange(32) % 2)]
loss = lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
site = {sites(2, defence="alone", network={"startup": 0.01})[0]}
with peerward.join(torch.nn.Linear(4, 2), site, audit=rows, loss=loss) as peer:
    peer.sync()
assert "grpc" in sys.modules and not {{"transformers", "matplotlib"}} & set(sys.modules)
"""
    spawn(sys.executable, "-c", program, cwd=tmp_path).succeeds()


def test_sites_with_tls_learn_together_and_refuse_noise(tmp_path, cli):
    make_cluster(tmp_path / "certs", 3)
    keys = [s | {"tls": {"folder": f"../certs/node-{s['id']}"}} for s in sites(3)]
    first, second, hostile = start_all(tmp_path, keys, {2: {"noise": True}}, workers=1)
    assert first.result()["verdicts"] == [{"1": False, "2": True}] * 6
    assert second.result()["loss"] < 0.5 and hostile.result()
    assert first.text.count("clipping, and the detectors harm, weights.") == 1
    assert first.text.count("refused node 2") == 1
    assert cli("report", first.folder / "run")[0] == 0
    assert "raises its loss" in (first.folder / "run/report.html").read_text()
    assert cli("export", first.folder / "run", "--out", tmp_path / "shipped")[0] == 0
    assert same(load_file(tmp_path / "shipped/model.safetensors"), first.weights)


def test_a_classifier_is_checked_for_backdoors(tmp_path):
    keys = sites(3)
    keys[1]["defence"] = {"name": "ward", "tests": ["scripts:log_loss"]}
    nodes = [
        Script(tmp_path / str(n), scripts.digits, site=site, part=n, parts=3, poisons=n == 2)
        for n, site in enumerate(keys)
    ]
    found, *_ = [node.result() for node in nodes]
    assert "detectors harm, slopes, weights." in nodes[0].text and found["accuracy"] > 0.8
    assert sum("toward class 7" in each["2"] for each in found["verdicts"]) >= 3
    assert not any(each["1"] for each in found["verdicts"])
    scores = log(nodes[1].folder / "run", 1, "round")[-1].data["neighbours"]["0"]["scores"]
    assert scores["scripts:log_loss"] < 1 and "weights, scripts:log_loss." in nodes[1].text


def test_another_first_model_is_refused_and_is_an_error_only_where_nobody_agrees(tmp_path):
    keys = sites(3, defence="mean")
    first, second, odd = start_all(tmp_path, keys, {2: {"seed": 1}})
    assert "InputError" in odd.error() and "torch.manual_seed" in odd.error()
    assert not (odd.folder / "joined").exists()
    assert first.result()["verdicts"] == [{"1": False}] * 6 and second.result()
    assert "another first model" in first.text
    assert not (odd.folder / "run/nodes/2/checkpoint.safetensors").exists()


def test_a_latecomer_is_not_held_to_the_first_model(tmp_path):
    keys = sites(3, defence="mean", network={"startup": 2})
    signal = str(tmp_path / "2/joined")
    early = start_all(tmp_path, keys[:2], wait_for=(3, signal))
    until(lambda: all(len(log(e.folder / "run", n, "round")) == 3 for n, e in enumerate(early)))
    late = Script(tmp_path / "2", loop, site=keys[2], part=2, seed=5, epochs=3)
    assert late.result()["rounds_done"] == 3 and "2" in early[0].result()["verdicts"][-1]
    assert [event.round for event in log(late.folder / "run", 2, "round")] == [4, 5, 6]
    assert torch.equal(late.weights["0.weight"], early[0].weights["0.weight"])


@pytest.mark.slow
@pytest.mark.alone
def test_an_exception_keeps_the_last_round_and_tells_the_neighbours(tmp_path):
    keys = sites(2, defence="mean", attendance=1)
    failed, other = start_all(tmp_path, keys, {0: {"fail_at": 2}})
    assert "a bug in the user's loop" in failed.error()
    assert other.result()["verdicts"] == [{"0": False}] * 2 + [{}] * 4
    saved = load_file(failed.folder / "run/nodes/0/model.safetensors")
    assert same(saved, load_file(failed.folder / "synced.safetensors"))
    assert log(failed.folder / "run", 0)[-1].kind == "stopped"
    # A closed port alone would count only after two seconds.
    assert log(other.folder / "run", 1, "round")[2].data["seconds"]["wait"] < 1.9


def as_ranks(folder, count, site, each=None, **common):
    return [
        Script(
            folder / f"rank-{rank}",
            loop,
            place,
            site=site,
            **{"part": rank} | common | (each or {}).get(rank, {}),
        )
        for rank, place in enumerate(ranks(count))
    ]


def test_each_rank_is_a_peer_from_rank_0s_model_and_one_may_leave_early(tmp_path):
    site = {"graph": {"name": "ring"}, "out": str(tmp_path / "run")}
    each = {1: {"seed": 1}, 2: {"noise": True}, 3: {"epochs": 2}}
    found = [rank.result() for rank in as_ranks(tmp_path, 4, site, each)]
    assert found[0]["verdicts"] == [{"1": False, "3": False}] * 2 + [{"1": False}] * 4
    assert found[1]["verdicts"] == [{"0": False, "2": True}] * 6 and found[1]["loss"] < 0.5


def test_ranks_that_are_killed_go_on_to_the_same_bits(tmp_path):
    whole = as_ranks(tmp_path / "whole", 2, {"defence": "mean"})
    broken = as_ranks(tmp_path / "broken", 2, {"defence": "mean"}, {1: {"kill_at": 3}})
    assert "Lost rank 1" in broken[0].error() and broken[1].wait() is None
    again = as_ranks(tmp_path / "broken", 2, {"defence": "mean"})
    for a, b in zip(whole, again, strict=True):
        assert a.result() and b.result()["first"] == 3 and same(a.weights, b.weights)


def test_ddp_without_an_id_is_refused_and_rank_0s_errors_reach_every_rank(tmp_path):
    for rank in as_ranks(tmp_path / "a", 2, {}, ddp=True):
        assert "InputError" in rank.error() and "DistributedDataParallel" in rank.error()
    site = sites(2)[0] | {"tls": {"folder": "nowhere"}}
    for rank in as_ranks(tmp_path / "b", 2, site, ddp=True):
        assert "InputError" in rank.error() and "has no authority.pem" in rank.error()


def test_a_ddp_site_waits_longer_than_its_groups_timeout(tmp_path):
    keys = sites(2, defence="mean")
    job = as_ranks(tmp_path, 2, keys[0], ddp=True, epochs=2)
    slow = Script(tmp_path / "slow", loop, site=keys[1], part=5, epochs=1, pause=6)
    assert job[0].result()["verdicts"] == job[1].result()["verdicts"] == [{"1": False}, {}]
    assert same(job[0].weights, job[1].weights) and slow.result()
    assert not (job[1].folder / "run").exists()


def test_a_ddp_site_that_is_killed_goes_on_to_the_plain_scripts_bits(tmp_path):
    site = {"id": 0, "defence": "alone", "out": "run"}
    plain = as_ranks(tmp_path / "plain", 2, None, ddp=True, plain=True)
    assert all(rank.result() for rank in plain)
    assert not any(r.wait() for r in as_ranks(tmp_path, 2, site, ddp=True, kill_at=4))
    again = as_ranks(tmp_path, 2, site, ddp=True)
    assert [rank.result()["first"] for rank in again] == [4, 4]
    assert same(again[0].weights, plain[0].weights) and same(again[1].weights, plain[0].weights)


def test_the_trainer_goes_on_after_a_kill_to_the_same_bits_and_exports_its_adapters(
    tmp_path, bert, cli
):
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    site = {"id": 0, "defence": "alone", "out": "run"}
    plain = Script(tmp_path / "plain", scripts.trainer, site=None, folder=bert["model"])
    killed = Script(tmp_path / "peer", scripts.trainer, site=site, folder=bert["model"], kill_at=5)
    assert killed.wait() is None and plain.result()
    again = Script(killed.folder, scripts.trainer, site=site, folder=bert["model"])
    assert again.result() and "going on after 1 rounds" in again.text
    assert same(again.weights, plain.weights)
    assert cli("export", again.folder / "run", "--out", tmp_path / "out")[0] == 0
    base = AutoModelForSequenceClassification.from_pretrained(bert["model"], num_labels=3)
    inputs = AutoTokenizer.from_pretrained(tmp_path / "out")(["apple"], return_tensors="pt")
    logits = PeftModel.from_pretrained(base, tmp_path / "out").eval()(**inputs).logits
    torch.testing.assert_close(logits, torch.tensor(again.result()["logits"]))
