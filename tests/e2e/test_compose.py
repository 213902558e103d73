"""Compose files checked by Compose itself, and their services' own commands run without Docker."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import yaml
from support import PEERWARD, ROOT, log, summary_of, tiny, until, write

from peerward.lab.plan import make_plan
from peerward.launch.site import site_experiment
from peerward.net.site import load_site
from peerward.study.certificates import make_cluster


def services(program, folder, *files):
    flags = [part for file in files for part in ("-f", file)]
    command = [program("docker-compose"), *flags, "config", "--format", "json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert not done.stderr
    return json.loads(done.stdout)["services"]


@pytest.fixture
def cluster(cli, tmp_path):
    edges = tmp_path / "my $HOME: edges.txt"
    edges.write_text("0 1\n1 2\n")
    settings = tiny(
        task="digits",
        graph={"name": "file", "path": str(edges)},
        training={"rounds": 2, "epochs": 2},
    )
    assert (
        cli("compose", write(tmp_path / "e.yaml", settings), "--out", tmp_path / "cluster")[0] == 0
    )
    return tmp_path / "cluster"


@pytest.mark.external
def test_compose_accepts_what_we_write(program, cluster):
    generated = services(program, cluster, "docker-compose.yml", "docker-compose.gpu.yml")
    shipped = services(program, ROOT)
    assert (len(generated), len(shipped)) == (3, 4)
    for name, service in [*generated.items(), *shipped.items()]:
        assert service["restart"] == "on-failure:5" and not service["user"].startswith("0")
        assert service["healthcheck"]["test"][1:3] == ["peerward", "health"]
        mounts = {mount["target"]: mount["source"] for mount in service["volumes"]}
        assert mounts["/site/certs"].endswith(f"certs/{name}") and mounts["/site/state"] == name
    assert (
        generated["node-1"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"]
        == "nvidia"
    )


@pytest.mark.external
def test_no_service_can_read_another_nodes_key(program, cli, tmp_path):
    (tmp_path / "rule_beside_keys.py").write_text("def first(states):\n    return states[0]\n")
    make_cluster(tmp_path / "earlier", 2)
    file, out = (
        write(tmp_path / "e.yaml", tiny(task="digits", defence="rule_beside_keys:first")),
        tmp_path / "runs/cluster",
    )
    assert cli("compose", file, "--out", out)[0] == 0
    for name, service in services(program, out).items():
        sources = [Path(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind"]
        files = {file for source in sources for file in [source, *source.rglob("*")]}
        assert tmp_path / "rule_beside_keys.py" in files
        assert [file for file in files if file.suffix == ".key"] == [out / f"certs/{name}/node.key"]


def test_a_snapshots_links_are_mounted_as_the_files_that_they_name(cli, tmp_path, bert):
    snapshot = tmp_path / "snapshots/abc"
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(bert["model"], tmp_path / "blobs")
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    file = write(tmp_path / "e.yaml", tiny(task=bert | {"model": str(snapshot)}))
    assert cli("compose", file, "--out", tmp_path / "cluster")[0] == 0
    assert mounts_of(tmp_path / "cluster")["inputs/task-model/config.json"] == blobs / "config.json"
    gpus = yaml.safe_load((tmp_path / "cluster/docker-compose.gpu.yml").read_text())
    assert gpus["services"]["node-0"]["command"][-2:] == ["--set", "device=cuda"]


def test_the_audit_data_of_a_private_run_is_mounted(cli, tmp_path, bert):
    (public := tmp_path / "public.csv").write_text(
        "text,label\n" + "apple apple,fruit\nsaw saw,tool\nreef reef,sea\n" * 9
    )
    privacy = {"epsilon": 8, "delta": 1e-5, "audit_data": str(public)}
    file = write(
        tmp_path / "e.yaml",
        tiny(task=bert | {"lora": True, "classes": ["fruit", "sea", "tool"]}, privacy=privacy),
    )
    status, _, error = cli("compose", file, "--out", tmp_path / "cluster")
    assert status == 0, error
    settings = yaml.safe_load((tmp_path / "cluster/experiment.yaml").read_text())
    assert mounts_of(tmp_path / "cluster")[settings["privacy"]["audit_data"]] == public


@pytest.mark.external
def test_the_manifests_fit_the_schema_and_give_a_node_what_compose_does(cluster):
    from kubernetes_validate import validate

    text = (cluster / "kubernetes.yaml").read_text()
    items = yaml.safe_load(text)["items"]
    for item in items:
        validate(item, "1.30", strict=True)
    own = {item["kind"]: item for item in items if item["metadata"]["name"] == "node-0"}
    pod = own["Job"]["spec"]["template"]
    paths = {mount["mountPath"] for mount in pod["spec"]["containers"][0]["volumeMounts"]}
    assert paths == {f"/site/{target}" for target in mounts_of(cluster)}
    assert own["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert own["ConfigMap"]["data"]["node.yaml"] == (cluster / "node-0.yaml").read_text()
    assert len(items) == 3 * len(own) and "PRIVATE KEY" not in text


def mounts_of(cluster):
    service = yaml.safe_load((cluster / "docker-compose.yml").read_text())["services"]["node-0"]
    return {m["target"].removeprefix("/site/"): Path(m["source"]) for m in service["volumes"]}


def test_the_shipped_site_files_match_their_experiment():
    for node in range(4):
        site, rest = load_site(ROOT / f"node/example/node-{node}.yaml", {})
        assert make_plan(site_experiment(site, rest)).layout.neighbours(node) == tuple(
            site.neighbours
        )


@pytest.fixture
def hosts(program):
    """Three network namespaces on a bridge in a fourth, with no way out."""
    ip, names = program("ip"), [f"peerward-{os.getpid()}-{n}" for n in range(4)]
    if subprocess.run([ip, "netns", "add", names[3]], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    try:
        commands = [f"-n {names[3]} link add switch up type bridge"]
        for n, name in enumerate(names[:3]):
            commands += [
                f"netns add {name}",
                f"-n {names[3]} link add port{n} up master switch "
                f"type veth peer name eth0 netns {name}",
                f"-n {name} address add 10.77.0.{n + 1}/24 dev eth0",
                f"-n {name} link set eth0 up",
                f"-n {name} link set lo up",
            ]
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names[:3]]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], capture_output=True)


@pytest.mark.external
def test_the_services_run_as_written(program, cluster, hosts, spawn, tmp_path):
    """Each has its own addresses, finds the others by name, and sees only what it mounts."""
    names = tmp_path / "hosts"
    names.write_text("".join(f"10.77.0.{n + 1} node-{n}\n" for n in range(3)))
    written = services(program, cluster)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def inside(node, command):
        # `ip netns exec` has a mount namespace of its own, so this is seen by nothing else.
        named = ("sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names)
        return spawn(*hosts[node], *named, *command, cwd=tmp_path / f"node-{node}", env=path)

    for name, service in written.items():
        for mount in service["volumes"]:
            target = tmp_path / name / os.path.relpath(mount["target"], service["working_dir"])
            target.parent.mkdir(parents=True, exist_ok=True)
            source = Path(mount["source"].replace("$$", "$"))  # `config` prints it still escaped.
            if mount["type"] == "bind":
                (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    running = [inside(node, written[f"node-{node}"]["command"]) for node in (0, 1)]
    until(lambda: "listens" in running[0].text or running[0].poll() is not None)
    inside(0, written["node-0"]["healthcheck"]["test"][1:]).succeeds()
    running.append(inside(2, written["node-2"]["command"]))
    for node, process in enumerate(running):
        assert "mutual TLS" in process.succeeds() and "went on without" not in process.text
        assert summary_of(tmp_path / f"node-{node}/state/run")["accuracy"] > 80


@pytest.mark.slow
def test_a_late_name_and_a_healed_partition_carry_states_within_patience(hosts, spawn, tmp_path):
    make_cluster(tmp_path / "certs", 2)
    names, patience, nodes = tmp_path / "hosts", 6, []
    names.write_text("10.77.0.1 node-0\n")
    for node in range(2):
        site = {
            "id": node,
            "listen": "0.0.0.0:7400",
            "neighbours": {1 - node: f"node-{1 - node}:7400"},
            "tls": {"folder": f"certs/node-{node}"},
            "task": {"name": "plugins:blobs", "samples": 96, "pause": 0.1},
            "defence": "mean",
            "training": {"rounds": 5000},
            "network": {"patience": patience},
            "attendance": 1,
        }
        named = ("sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names)
        nodes.append(
            spawn(*hosts[node], *named, *PEERWARD, "node", write(tmp_path / f"{node}.yaml", site))
        )

    def both_mix_after(moment):
        rounds = (log(tmp_path / f"{node}-run", node, "round") for node in range(2))
        return all(any(e.time > moment and e.data["bytes_received"] for e in r) for r in rounds)

    def switch(*change):
        bridge = hosts[0][-1].removesuffix("0") + "3"
        subprocess.run([hosts[0][0], "-n", bridge, "link", "set", "port0", *change], check=True)

    until(lambda: all("listens" in node.text for node in nodes))
    # By now gRPC's own wait between lookups has grown to over six seconds.
    time.sleep(16)
    names.write_text("10.77.0.1 node-0\n10.77.0.2 node-1\n")
    until(partial(both_mix_after, time.time()), patience)
    switch("nomaster")
    until(lambda: all("(down)" in node.text for node in nodes))
    time.sleep(patience)
    switch("master", "switch")
    until(partial(both_mix_after, time.time()), patience)
    for node in nodes:
        node.terminate()
        assert node.wait(60) == 75
