"""Whole runs as real processes: the same bits on every transport, and through every mishap."""

import json
import os
import signal
import sys

import psutil
import pytest
from support import PEERWARD, ROOT, free_ports, log, models, pid_of, summary_of, tiny, until, write

import peerward

# Every stateful part at once: audits, an attacker that waits, absent nodes, dropout.
SETTINGS = tiny(
    task={"name": "plugins:blobs", "pause": 0.03},
    graph={"name": "grid", "nodes": 4},
    defence={"name": "ward"},
    attack={"name": "ipm", "attackers": [3]},
    training={"rounds": 8, "lr": 0.02, "participation": 0.75},
)
TORCHRUN = ROOT / "launch/torchrun.sh"
LOOPBACK = {"PYTHON": sys.executable}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("settings") / "e.yaml", SETTINGS)


@pytest.fixture(scope="module")
def simulated(file):
    peerward.run(file, file.parent / "simulated")
    return models(file.parent / "simulated")


def reached(out, node, number):
    until(lambda: len(log(out, node, "round")) >= number)


def all_gone(pids):
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, pids))


@pytest.mark.parametrize("transport", ["grpc", "gloo"])
def test_the_same_seed_gives_the_same_bits(file, simulated, tmp_path, transport):
    summary = peerward.run(file, tmp_path, overrides={"transport": transport})
    assert models(tmp_path) == simulated
    assert summary == summary_of(tmp_path) and not summary["fallen"]
    assert len({node["pid"] for node in summary["nodes"]} - {os.getpid()}) == 4
    assert [node["role"] for node in summary["nodes"]] == ["defender"] * 3 + ["attacker"]
    assert not any(
        log(tmp_path, node, kind) for node in range(4) for kind in ("missing", "dropped")
    )


def test_compact_runs_give_the_same_bits_on_every_transport_and_across_a_resume(
    file, spawn, tmp_path
):
    changes, found = ("--set", "network.wire=compact", "--set", "defence.name=mean"), []
    run = (*PEERWARD, "run", file, *changes, "--resume", "--set")
    for transport in ("memory", "grpc", "gloo"):
        spawn(*run, f"transport={transport}", "--out", tmp_path / transport).succeeds()
        found.append(models(tmp_path / transport))
    # Every node loses its last checkpoint, and so runs its last round again.
    for checkpoint in tmp_path.glob("gloo/nodes/*/checkpoint.safetensors"):
        checkpoint.unlink()
    spawn(*run, "transport=grpc", "--out", tmp_path / "gloo").succeeds()
    assert log(tmp_path / "gloo", 0, "start")[-1].round == 7
    assert found == [models(tmp_path / "gloo")] * 3


def test_stopped_again_and_again_it_resumes_to_the_same_bits(file, simulated, spawn, tmp_path):
    """By Ctrl-C, by SIGKILL of everything, and by SIGKILL of the launcher alone."""
    run = (*PEERWARD, "run", file, "--out", tmp_path, "--resume", "--set")
    stops = [
        ("grpc", os.killpg, signal.SIGINT),
        ("gloo", os.killpg, signal.SIGKILL),
        ("grpc", os.kill, signal.SIGKILL),
        ("gloo", os.kill, signal.SIGKILL),
    ]
    for transport, kill, how in stops:
        done = len(log(tmp_path, 0, "round"))
        process = spawn(*run, f"transport={transport}")
        reached(tmp_path, 0, done + 1)
        pids = [child.pid for child in psutil.Process(process.pid).children()]
        kill(process.pid, how)
        process.wait(60)
        if how == signal.SIGINT:
            assert all_gone(pids) and process.returncode == 1
            assert "--resume" in process.text and "Traceback" not in process.text
        until(lambda pids=pids: all_gone(pids), 10)
    spawn(*run, "transport=grpc").succeeds()
    assert models(tmp_path) == simulated
    assert all([e.round for e in log(tmp_path, n, "round")] == list(range(1, 9)) for n in range(4))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["grpc", "gloo"])
def test_with_a_quarter_killed_or_frozen_the_rest_finish(spawn, tmp_path, transport):
    settings = tiny(
        task={"name": "plugins:blobs", "pause": 0.15},
        graph={"name": "random-regular", "nodes": 8},
        training={"rounds": 8, "lr": 0.02},
        network={"patience": 4},
        transport=transport,
    )
    out = tmp_path / "out"
    process = spawn(*PEERWARD, "run", write(tmp_path / "e.yaml", settings), "--out", out)
    reached(out, 1, 2)
    fallen = pid_of(out, 1), pid_of(out, 6)
    os.kill(fallen[0], signal.SIGKILL), os.kill(fallen[1], signal.SIGSTOP)
    assert "node 1, 6 did not finish" in process.succeeds() and all_gone(fallen)
    summary = summary_of(out)
    assert summary["fallen"] == [1, 6] and summary["accuracy"] > 80
    assert [node["rounds_done"] == 8 for node in summary["nodes"]].count(True) == 6
    for beside in set(summary["nodes"][6]["neighbours"]) - {1}:
        down = [
            e.round
            for e in log(out, beside, "missing")
            if e.data == {"sender": 6, "reason": "down"}
        ]
        assert down == list(range(down[0], 9))
        # It is waited for once. That wait alone is long enough to be reported.
        assert {e.round for e in log(out, beside, "waiting") if 6 in e.data["senders"]} <= {down[0]}


def test_adjacent_watching_attackers_and_a_loader_with_workers_do_not_hang(spawn, tmp_path):
    attack = {"name": "alie", "attackers": [0, 1]}
    file = write(
        tmp_path / "e.yaml", tiny(task="plugins:loader_blobs", attack=attack, transport="grpc")
    )
    lines = spawn(*PEERWARD, "run", file, "--out", tmp_path / "out").succeeds().splitlines()
    assert len(lines) == 9 and lines[6].startswith("round 3/3  accuracy")
    assert lines[1].startswith("Read ") and lines[3] == "The graph has 4 nodes and 4 edges."


def test_errors_reach_a_python_caller(tmp_path):
    with pytest.raises(peerward.InputError, match="does not exist"):
        peerward.run(tiny(task={"name": "gtsrb", "data": "nowhere"}, transport="grpc"), tmp_path)
    defence = {"name": "plugins:broken_once", "marker": str(tmp_path / "marker")}
    with pytest.raises(peerward.RunError, match="a bug in a user's rule"):
        peerward.run(tiny(defence=defence, transport="gloo"), tmp_path / "out")


@pytest.mark.slow
def test_torchrun_on_one_host(file, simulated, spawn, tmp_path):
    process = spawn(
        TORCHRUN, file, "--out", tmp_path, env=LOOPBACK | {"PROCS": "4", "RESTARTS": "0"}
    )
    assert "round 8/8" in process.succeeds()
    assert models(tmp_path) == simulated and not summary_of(tmp_path)["fallen"]


@pytest.mark.slow
def test_two_torchrun_agents_without_a_shared_disk_restart_from_checkpoints(
    file, simulated, spawn, tmp_path
):
    hosts = {"HOSTS": "2", "PROCS": "2", "MASTER": "127.0.0.1", "PORT": str(*free_ports(1))}
    outs = [tmp_path / "a", tmp_path / "b"]
    agents = [
        spawn(TORCHRUN, file, "--out", out, env=LOOPBACK | hosts | {"HOST_RANK": str(rank)})
        for rank, out in enumerate(outs)
    ]
    reached(outs[1], 2, 2)
    os.kill(pid_of(outs[1], 2), signal.SIGKILL)
    for agent in agents:
        agent.succeeds()
    assert models(outs[0]) | models(outs[1]) == simulated
    assert [node["rounds_done"] for node in summary_of(outs[0])["nodes"]] == [8] * 4
    assert log(outs[1], 2, "start")[-1].round >= 1


@pytest.mark.slow
def test_a_stalled_rank_is_reported_with_its_round(spawn, tmp_path):
    task, graph = {"name": "plugins:blobs", "pause": 0.05}, {"name": "ring", "nodes": 2}
    file = write(tmp_path / "e.yaml", tiny(task=task, graph=graph, network={"patience": 2}))
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    ranks = [
        spawn(
            *PEERWARD,
            "worker",
            file,
            "--out",
            tmp_path / "out",
            "--set",
            "training.rounds=9",
            env=LOOPBACK | place | {"RANK": str(rank)},
        )
        for rank in range(2)
    ]
    reached(tmp_path / "out", 1, 1)
    ranks[1].send_signal(signal.SIGSTOP)
    assert ranks[0].wait(120) == 1 and "Stalled: rank 1 in round" in ranks[0].text
    assert summary_of(tmp_path / "out")["fallen"] == [1]


def test_bench_here_and_under_torchrun(spawn):
    options = (
        "bench",
        "--json",
        "--sizes",
        "1MB",
        "--degrees",
        "1",
        "--repeats",
        "3",
        "--transports",
        "grpc,grpc-tls,gloo",
    )
    ranked = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        *free_ports(1),
        "-m",
        "peerward",
    )
    for process in [spawn(*PEERWARD, *options), spawn(*ranked, *options, env=LOOPBACK)]:
        text = process.succeeds()
        rows = json.loads(text[text.index("[\n") : text.rindex("\n]") + 2])
        assert [row["transport"] for row in rows] == ["grpc", "grpc-tls", "gloo"]
        assert all(row["bytes"] == 10**6 and 0 < row["p50_ms"] <= row["p99_ms"] for row in rows)


@pytest.mark.slow
def test_a_node_that_thaws_long_after_it_froze_catches_up(spawn, tmp_path):
    task, out = {"name": "plugins:blobs", "samples": 96, "pause": 0.1}, tmp_path / "out"
    settings = tiny(task=task, graph={"name": "complete", "nodes": 3}, transport="grpc")
    settings |= {"training": {"rounds": 120, "lr": 0.02}, "network": {"patience": 6}}
    process = spawn(*PEERWARD, "run", write(tmp_path / "e.yaml", settings), "--out", out)
    reached(out, 2, 3)
    os.kill(pid_of(out, 2), signal.SIGSTOP)
    reached(out, 0, 60)
    os.kill(pid_of(out, 2), signal.SIGCONT)
    process.succeeds()
    assert not summary_of(out)["fallen"] and log(out, 2, "catch-up")
    assert "2" in log(out, 0, "round")[-1].data["neighbours"]


def test_sigterm_inside_a_callback_still_stops_the_process(spawn):
    program = """
import os, signal, time, weakref
from peerward.core.signals import stop_on_sigterm
stop_on_sigterm()
weakref.finalize(set(), lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(1)))
time.sleep(60)
"""
    process = spawn(sys.executable, "-c", program)
    assert process.wait(30) == 1 and "ignored" not in process.text
