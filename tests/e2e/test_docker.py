"""The image and the Compose clusters, on a real Docker engine."""

import os
import shutil
import signal

import pytest
from docker_engine import OTHER_TORCH, Engine
from support import ROOT, TESTS, log, summary_of, tiny, until, write

pytestmark = [pytest.mark.external, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def engine(program, spawn, tmp_path_factory):
    program("debootstrap")
    engine = Engine(tmp_path_factory.mktemp("engine"), spawn, program("docker-compose"))
    yield engine
    engine.stop()


def containers(engine, folder):
    """In the order of their nodes."""
    return sorted(engine.compose(folder, "ps", "--all", "--format", "{{.Name}}").split())


def ends(engine, container, out):
    """Waits for it to end well, and copies its run's folder."""
    assert engine.docker("wait", container).strip() == "0", engine.docker("logs", container)
    engine.docker("cp", f"{container}:/site/state/run", out)
    return out


def test_the_shipped_cluster_builds_runs_over_tls_and_refuses_its_attacker(engine, cli, tmp_path):
    clone = tmp_path / "clone"
    for name in ("peerward", "node"):
        shutil.copytree(ROOT / name, clone / name)
    for name in ("docker-compose.yml", ".dockerignore", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    assert cli("certs", "cluster", "--nodes", 4, "--out", clone / "certs")[0] == 0
    for file in clone.glob("certs/node-*/*"):
        os.chown(file, 10001, 10001)
    engine.compose(clone, "up", "--build", "--detach")
    for node, container in enumerate(containers(engine, clone)[:3]):
        out = ends(engine, container, tmp_path / str(node))
        rounds = log(out, node, "round")
        assert len(rounds) == 12 and sum(each.neighbours[3].refused for each in rounds) > 9
        assert summary_of(out)["accuracy"] > 95 and summary_of(out)["attack_success"] < 5
    assert "mutual TLS" in engine.compose(clone, "logs", "node-0")
    assert "gcc" in engine.docker("run", "--rm", "peerward:local", "gcc", "--version")


def test_a_killed_container_of_a_generated_cluster_rejoins(engine, cli, tmp_path):
    shutil.copy(TESTS / "plugins.py", tmp_path / "own_task.py")
    task = {"name": "own_task:blobs", "samples": 96, "pause": 0.2}
    settings = tiny(task=task, graph={"name": "ring", "nodes": 3}, training={"rounds": 250})
    cluster = tmp_path / "cluster"
    assert cli("compose", write(tmp_path / "e.yaml", settings), "--out", cluster)[0] == 0
    engine.compose(cluster, "up", "--build", "--detach")
    first, killed, _ = names = containers(engine, cluster)
    until(lambda: "round 3/250" in engine.compose(cluster, "logs", "node-1"))
    os.kill(engine.state(killed)["State"]["Pid"], signal.SIGKILL)
    until(lambda: engine.state(first)["State"]["Health"]["Status"] == "healthy")
    outs = [ends(engine, each, tmp_path / str(node)) for node, each in enumerate(names)]
    _, again = log(outs[1], 1, "start")
    assert engine.state(killed)["RestartCount"] == 1 and again.round >= 2
    assert all(
        log(out, node, "round")[-1].neighbours.keys() == {0, 1, 2} - {node}
        for node, out in enumerate(outs)
    )


def test_the_build_of_torch_is_an_argument(engine):
    image = ("--file", ROOT / "node/Dockerfile", "--tag", "other", ROOT)
    engine.docker("build", "--build-arg", "TORCH_INDEX=file:///index", *image)
    assert OTHER_TORCH in engine.docker("run", "--rm", "other", "pip", "show", "torch")
