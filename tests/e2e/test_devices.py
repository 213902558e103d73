"""What can be shown of the GPU paths on a machine that has no GPU."""

import json
import sys

import pytest
import torch
from forks import command
from mishaps import (
    beside_bitsandbytes,
    nccl_on_the_cpu,
    nccl_with_a_rank_that_never_leaves,
    no_room_for_a_state,
    out_of_memory,
)
from scripts import Script
from support import TESTS, models, tiny, write

import peerward
from peerward.core import machine
from peerward.net.rendezvous import Ranks, Rendezvous


@pytest.mark.slow
def test_every_rule_attack_and_task_runs_on_a_stand_in_device(spawn, tmp_path):
    file = tmp_path / "check.json"
    arguments = ("--stand-in", "--out", file, "--only", "^(?!demo|example)")
    spawn(sys.executable, TESTS / "device_check.py", *arguments).succeeds()
    checks = json.loads(file.read_text())["checks"]
    assert len(checks) > 45 and all(check["passed"] for check in checks.values())


def run(tmp_path, settings, prepare):
    file = write(tmp_path / "e.yaml", settings)
    script = Script(tmp_path, command, arguments=["run", file, "--out", "out"], prepare=prepare)
    return script.status(), script.text


def test_the_launcher_calls_no_driver_and_an_old_one_gives_the_cpu(tmp_path, bert):
    task = bert | {"lora": True, "train_size": 64}
    settings = tiny(task=task, graph={"name": "ring", "nodes": 2}, transport="grpc", device="auto")
    status, text = run(
        tmp_path, settings | {"defence": "ward", "training": {"rounds": 1}}, beside_bitsandbytes
    )
    assert status == 0 and "running on the CPU" in text and "too old" in text, text
    callers = {mark.name.removeprefix("cuda-") for mark in tmp_path.glob("cuda-*")}
    assert len(callers) == 2 and (tmp_path / "launcher").read_text() not in callers


def test_a_gpu_that_was_asked_for_and_cannot_work_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", out_of_memory)
    with pytest.raises(peerward.InputError, match="cannot use cuda:0"):
        machine.start_device("cuda", 0)


@pytest.mark.parametrize("transport", ["grpc", "gloo"])
def test_no_memory_for_a_state_is_the_receivers_own_failure(tmp_path, transport):
    settings = tiny(graph={"name": "ring", "nodes": 2}, transport=transport)
    status, text = run(tmp_path, settings, no_room_for_a_state)
    assert status == 1 and "ran out of memory while it received" in text
    assert "(invalid)" not in text and "(late)" not in text


def test_the_steps_for_nccl_give_the_same_bits_and_never_wait_for_a_slow_rank(tmp_path):
    graph, attack = {"name": "complete", "nodes": 4}, {"name": "alie", "attackers": [1]}
    settings = tiny(graph=graph, attack=attack, network={"patience": 2})
    status, text = run(tmp_path, settings | {"transport": "nccl"}, nccl_on_the_cpu)
    peerward.run(settings, tmp_path / "simulated")
    assert status == 0 and models(tmp_path / "out") == models(tmp_path / "simulated"), text


def test_a_teardown_that_never_ends_holds_no_rank(tmp_path):
    settings = tiny(graph={"name": "ring", "nodes": 2}, transport="nccl")
    status, text = run(tmp_path, settings, nccl_with_a_rank_that_never_leaves)
    assert status == 0 and len(models(tmp_path / "out")) == 2, text
    assert len(list(tmp_path.glob("teardown-*"))) == 2


def test_a_rank_that_other_hosts_could_not_reach_names_the_variable(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("MASTER_ADDR", "host-a")
    monkeypatch.setattr("socket.gethostbyname", lambda _: "127.0.1.1")
    with pytest.raises(peerward.InputError, match="Set GLOO_SOCKET_IFNAME"):
        Rendezvous(Ranks(1, 2, 0, 1), timeout=1)
