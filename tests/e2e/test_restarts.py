"""Nodes that are lost at the start, restarted beside a dead one, or not wanted."""

import sys
import time

import pytest
from forks import command
from mishaps import nodes_lost_at_the_start
from scripts import Script, sites
from support import log, summary_of, tiny, until, write

from peerward.study.certificates import make_cluster

TASK = {"name": "plugins:blobs", "samples": 96, "pause": 0.1}


@pytest.fixture
def start(tmp_path):
    scripts = []

    def start_site(keys, rounds, patience=3):
        keys = {"task": TASK, "defence": "mean", "training": {"rounds": rounds}} | keys
        folder = tmp_path / str(keys["id"])
        file = write(folder / "node.yaml", keys | {"network": {"patience": patience}})
        scripts.append(Script(folder, command, arguments=["node", file, "--resume"]))
        return scripts[-1]

    yield start_site
    for script in scripts:
        script.process.kill()


def events(tmp_path, node, kind):
    return log(tmp_path / f"{node}/run", node, kind)


@pytest.mark.parametrize("transport", ["grpc", "gloo"])
def test_the_rest_go_on_without_nodes_that_are_lost_at_the_start(tmp_path, transport):
    graph = {"name": "complete", "nodes": 6}
    file = write(
        tmp_path / "e.yaml", tiny(graph=graph, transport=transport, network={"patience": 3})
    )
    arguments = ["run", file, "--out", "out"]
    script = Script(tmp_path, command, arguments=arguments, prepare=nodes_lost_at_the_start)
    assert script.status() == 0 and "node 1, 3, 5 did not finish" in script.text
    assert summary_of(tmp_path / "out")["fallen"] == [1, 3, 5]
    assert log(tmp_path / "out", 0, "round")[0].data["neighbours"].keys() == {"2", "4"}


def test_sites_restarted_beside_a_dead_one_go_on_and_one_redoes_the_last_round(start, tmp_path):
    line = sites(3)
    del line[0]["neighbours"][2], line[2]["neighbours"][0]
    first = [start(keys, 12) for keys in line]
    until(lambda: len(events(tmp_path, 1, "round")) >= 2)
    for script in first:
        script.process.kill(), script.process.join()
    again = [start(keys, 12) for keys in line[1:]]
    assert [script.status() for script in again] == [0] * 2
    assert "went on without node 0 (down)" in again[0].text and "without" not in again[1].text
    (tmp_path / "2/run/nodes/2/checkpoint.safetensors").unlink()
    # It may have left before it heard node 1 finish, and would then pause for it.
    last = start(line[2] | {"attendance": 1}, 12)
    assert last.status() == 0 and "round 12: went on without node 1" in last.text


def test_a_site_that_its_neighbour_does_not_list_says_so_and_fails(start):
    keys = sites(3, attendance=1)
    del keys[0]["neighbours"][2], keys[1]["neighbours"][0]
    start(keys[1], 2)
    unwanted = start(keys[0], 2)
    assert unwanted.status() == 1
    assert "mixed with nobody" in unwanted.text and "not a neighbour of node 1" in unwanted.text


def test_a_second_site_on_a_folder_in_use_writes_nothing(start, tmp_path):
    first = start(sites(2)[0], 2)
    until(lambda: (first.folder / "output.txt").exists() and "listens" in first.text)
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "0/run").glob("*.*")}
    second = start(sites(2)[0], 2)
    assert second.status() == 2 and "Another peerward" in second.text
    assert len(files) > 1 and files == {path: path.stat().st_mtime_ns for path in files}


def test_a_healthy_tls_run_raises_no_alarm(start, tmp_path):
    make_cluster(tmp_path / "certs", 3)
    scripts = []
    for keys in sites(3):
        keys["neighbours"] = {
            n: a.replace("127.0.0.1", "localhost") for n, a in keys["neighbours"].items()
        }
        scripts.append(start(keys | {"tls": {"folder": f"../certs/node-{keys['id']}"}}, 30, 30))
        time.sleep(1)
    assert [script.status() for script in scripts] == [0] * 3
    assert not [event for node in range(3) for event in events(tmp_path, node, "dropped")]


def test_a_script_that_never_closes_its_peer_and_mixed_with_nobody_fails(spawn, tmp_path):
    keys = sites(2, defence="mean", attendance=1, network={"startup": 0.01})[0]
    program = f"import peerward, torch; peerward.join(torch.nn.Linear(2, 1), {keys}).sync()"
    process = spawn(sys.executable, "-c", program, cwd=tmp_path)
    assert process.wait(120) == 1 and "Its model is in" in process.text
    assert (tmp_path / "run/nodes/0/model.safetensors").exists()
