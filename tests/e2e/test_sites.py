"""Sites with their own data, disks and keys, and no coordinator."""

import signal

from safetensors import safe_open
from scripts import sites
from support import PEERWARD, free_ports, has_ipv6, log, summary_of, until, write
from table_data import loans, save

from peerward.study.certificates import make_cluster

ROUNDS = 40


def test_sites_start_in_any_order_and_one_rejoins_after_a_kill(spawn, tmp_path):
    make_cluster(tmp_path / "certs", 3)
    ports = free_ports(3)
    third = "[::1]" if has_ipv6() else "127.0.0.1"
    listen, advertised = ("127.0.0.1", "127.0.0.1", third), ("localhost", "127.0.0.1", third)

    def start(node, *flags):
        site = {
            "id": node,
            "listen": f"{listen[node]}:{ports[node]}",
            "neighbours": {n: f"{advertised[n]}:{ports[n]}" for n in range(3) if n != node},
            "tls": {"folder": f"../certs/node-{node}"},
            "out": "run",
            "task": {"name": "plugins:blobs", "samples": 96, "pause": 0.02},
            "training": {"rounds": ROUNDS, "lr": 0.02},
            "network": {"deadline": 20},
            "threads": 1,
        }
        file = write(tmp_path / str(node) / "node.yaml", site)
        return spawn(*PEERWARD, "node", file, *flags, env={"BLOBS_SEED": str(node)})

    def events(node, kind):
        return log(tmp_path / str(node) / "run", node, kind)

    def listening(process):
        until(lambda: "listens" in process.text or process.poll() is not None)
        return process

    first, second = start(2), start(0)
    listening(first), listening(second)
    third = start(1)
    until(lambda: len(events(2, "round")) >= 2)
    first.kill()
    until(lambda: len(events(0, "missing")) >= 4)
    # Held still while it loads, or the others would finish first.
    second.send_signal(signal.SIGSTOP), third.send_signal(signal.SIGSTOP)
    first = listening(start(2, "--resume"))
    second.send_signal(signal.SIGCONT), third.send_signal(signal.SIGCONT)
    for process in (first, second, third):
        process.succeeds()

    assert not [event for node in range(3) for event in events(node, "missing") if event.round == 1]
    (caught_up,) = events(2, "catch-up")
    numbers = [event.round for event in events(2, "round")]
    assert numbers == sorted(set(numbers)) and len(numbers) < ROUNDS == numbers[-1]
    taken = next(e.data for e in events(2, "round") if e.round == caught_up.data["to"])
    assert taken["bytes_sent"] == 0
    assert "2" in events(0, "round")[-1].data["neighbours"]
    assert all(summary_of(tmp_path / f"{node}/run")["accuracy"] > 85 for node in range(3))


def test_a_mismatch_is_named_at_both_ends_and_sigterm_leaves_a_checkpoint(spawn, tmp_path):
    ports, nodes = free_ports(2), []
    for node in range(2):
        site = {
            "id": node,
            "listen": f"127.0.0.1:{ports[node]}",
            "neighbours": {1 - node: f"127.0.0.1:{ports[1 - node]}"},
            "task": {"name": "plugins:blobs", "width": 16 + node},
        }
        nodes.append(spawn(*PEERWARD, "node", write(tmp_path / f"{node}.yaml", site)))
    for node, process in enumerate(nodes):
        until(lambda process=process: "(settings): model is" in process.text)
        assert "'259 values" in process.text and "'275 values" in process.text
        until(lambda node=node: log(tmp_path / f"{node}-run", node, "dropped"))
    secrets = set()
    for node, process in enumerate(nodes):
        process.terminate()
        assert process.wait(60) == 75 and "--resume" in process.text
        assert log(tmp_path / f"{node}-run", node)[-1].kind == "stopped"
        with safe_open(tmp_path / f"{node}-run/nodes/{node}/checkpoint.safetensors", "pt") as file:
            secrets.add(file.metadata()["tree"].split('"secret": "')[1].split('"')[0])
    assert len(secrets) == 2 and all(len(secret) == 32 for secret in secrets)


def test_sites_with_their_own_tables_mix_under_one_schema(spawn, cli, tmp_path):
    files, parts = [], [[r for r in loans(400) if r["Region"] != no] for no in ("East", "West")]
    for site, rows in zip(sites(2), parts, strict=True):
        home = tmp_path / str(site["id"])
        task = {"name": "table", "data": str(save(home / "t.csv", rows, site["id"]))}
        task |= {"label_column": "late", "schema_file": "../schema.json"}
        keys = {"task": task, "training": {"rounds": 4, "lr": 0.01}, "threads": 1}
        files.append(write(home / "site.yaml", site | keys))
        assert cli("columns", files[-1], "--out", home / "columns.json")[0] == 0
    summaries = tmp_path.glob("*/columns.json")
    assert cli("schema", *summaries, "--out", tmp_path / "schema.json")[0] == 0
    for node, process in enumerate([spawn(*PEERWARD, "node", file) for file in files]):
        assert "Categories (2): Plan, Region." in process.succeeds()
        out = tmp_path / f"{node}/run"
        assert [len(event.data["neighbours"]) for event in log(out, node, "round")] == [1] * 4
        assert summary_of(out)["metrics"]["auc"] > 90
        assert "This site finished its 4 rounds." in (out / "report.html").read_text()
