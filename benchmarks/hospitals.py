"""Four real hospitals with no attacker, run by the commands of docs/study.md.

The data is UCI's Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano, 1988), split as in
FLamby. Every site is scored on all four hospitals' test rows.
"""

import csv
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import arguments, free_ports
from sklearn.model_selection import train_test_split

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


def write_tables(data: Path, homes: list[Path]) -> None:
    parts = [split(data / f"processed.{name}.data") for name in HOSPITALS]
    for home, (train, _) in zip(homes, parts, strict=True):
        (home / "data").mkdir(parents=True)
        for name, rows in (("train", train), ("test", [row for _, test in parts for row in test])):
            with (home / f"data/{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([[*COLUMNS, "label"], *rows])


def peerward(folder: Path, *words: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*COMMAND, *map(str, words)], cwd=folder, stdout=subprocess.DEVNULL)


def wait_for(processes: list[subprocess.Popen[bytes]]) -> None:
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise SystemExit(f"A command failed: {processes[0].args!r}")


def set_up(data: Path, folder: Path) -> list[Path]:
    """Returns the sites' folders. The last site only dials out."""
    homes = [folder / name for name in HOSPITALS]
    write_tables(data, homes)
    addresses = [["--address", f"127.0.0.1:{port}"] for port in free_ports(len(homes) - 1)]
    table = ["--data", "data", "--label", "label"]
    sites = zip(homes, [*addresses, []], strict=True)
    wait_for([peerward(home, "card", "--name", home.name, *table, *at) for home, at in sites])
    (folder / "heart.yaml").write_text("name: heart")
    wait_for([peerward(folder, "study", "heart.yaml", *folder.glob("*/*.card"))])
    for home in homes:
        shutil.copy(folder / "study.json", home)
    return homes


def run(homes: list[Path], defence: str, seed: int) -> dict[str, float]:
    keys = {"defence": defence, "seed": seed, "out": f"{defence}-{seed}"}
    keys |= {"closing_rounds": 0} if defence == "alone" else {}
    changes = [f"--set={key}={value}" for key, value in keys.items()]
    wait_for([peerward(home, "node", "study.json", *changes) for home in homes])
    outs = [home / f"{defence}-{seed}" for home in homes]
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
        homes = set_up(given.data, Path(scratch))
        for defence in ("ward", "mean", "alone"):
            runs = [run(homes, defence, seed) for seed in SEEDS]
            found[defence] = {key: [round(each[key], 2) for each in runs] for key in runs[0]}
            means = {key: round(statistics.fmean(each), 1) for key, each in found[defence].items()}
            print(defence, means, found[defence], flush=True)
    (given.out / "hospitals.json").write_text(json.dumps(found, indent=2))
