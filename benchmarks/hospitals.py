"""Four real hospitals with no attacker, as `peerward node` processes with TLS and default settings.

The data is UCI's Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano, 1988), split as in
FLamby. Every site is scored on all four hospitals' test rows.
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import arguments, free_ports
from sklearn.model_selection import train_test_split

from peerward.core.settings import dump_yaml

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
COLUMNS = ["age", "sex", "pain", "pressure", "cholesterol", "sugar", "ecg", "rate", "angina", "st"]
SEEDS = range(5)
COMMAND = [sys.executable, "-m", "peerward"]
Rows = list[list[Any]]


def split(file: Path) -> tuple[Rows, Rows]:
    """Without the three columns that are mostly empty, and then without incomplete rows."""
    cells = (line.split(",") for line in file.read_text().split())
    rows = [[*row[:10], int(float(row[-1]) > 0)] for row in cells if "?" not in row[:10]]
    labels = [row[-1] for row in rows]
    # One hospital has a single healthy patient, who cannot be on both sides.
    stratify = labels if min(map(labels.count, (0, 1))) > 2 else None
    return train_test_split(rows, train_size=0.66, random_state=43, stratify=stratify)


def set_up(data: Path, folder: Path) -> None:
    """Each site's tables and keys, and the schema that they share."""
    parts = [split(data / f"processed.{name}.data") for name in HOSPITALS]
    for node, (train, _) in enumerate(parts):
        (home := folder / str(node) / "data").mkdir(parents=True)
        for name, rows in (("train", train), ("test", [row for _, test in parts for row in test])):
            with (home / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([[*COLUMNS, "label"], *rows])
        (task := home.parent / "task.yaml").write_text("task: {name: table, data: data}")
        peerward("columns", task, "--out", folder / f"summary-{node}.json")
    peerward("schema", *folder.glob("summary-*.json"), "--out", folder / "schema.json")
    peerward("certs", "cluster", "--nodes", len(parts), "--out", folder / "certs")


def peerward(*words: object) -> None:
    subprocess.run([*COMMAND, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def run(folder: Path, defence: str, seed: int) -> dict[str, float]:
    addresses = dict(enumerate(f"127.0.0.1:{port}" for port in free_ports(len(HOSPITALS))))
    outs, nodes = [folder / f"{node}/{defence}-{seed}" for node in addresses], []
    for node, address in addresses.items():
        site = {
            "id": node,
            "listen": address,
            "neighbours": {other: each for other, each in addresses.items() if other != node},
            "tls": {"folder": f"../certs/node-{node}"},
            "out": outs[node].name,
            "task": {"name": "table", "data": "data", "schema_file": "../schema.json"},
            "defence": defence,
            "seed": seed,
        }
        (file := folder / f"{node}/site.yaml").write_text(dump_yaml(site))
        nodes.append(subprocess.Popen([*COMMAND, "node", str(file)], stdout=subprocess.DEVNULL))
    statuses = [node.wait() for node in nodes]
    if any(statuses):
        raise SystemExit(f"A node failed under {defence} at seed {seed}.")
    summaries = [json.loads((out / "summary.json").read_text()) for out in outs]
    return {
        "accuracy": statistics.fmean(each["accuracy"] for each in summaries),
        "refused": statistics.fmean(map(refused, outs)),
    }


def refused(out: Path) -> float:
    """The percentage of the states that a site got. Its summary knows no other site's role."""
    lines = next(out.glob("nodes/*/events.jsonl")).read_text().splitlines()
    rounds = [event for event in map(json.loads, lines) if event["kind"] == "round"]
    verdicts = [verdict for event in rounds for verdict in event["neighbours"].values()]
    return 100 * sum(verdict["refused"] for verdict in verdicts) / max(1, len(verdicts))


if __name__ == "__main__":
    given, found = arguments(__doc__, "the folder with processed.cleveland.data and the rest"), {}
    with tempfile.TemporaryDirectory() as scratch:
        set_up(given.data, Path(scratch))
        for defence in ("ward", "mean", "alone"):
            runs = [run(Path(scratch), defence, seed) for seed in SEEDS]
            found[defence] = {key: [round(each[key], 2) for each in runs] for key in runs[0]}
            means = {key: round(statistics.fmean(each), 1) for key, each in found[defence].items()}
            print(defence, means, found[defence], flush=True)
    (given.out / "hospitals.json").write_text(json.dumps(found, indent=2))
