"""The bytes that a study's statuses and scores add to a round, by the kernel's count on each TCP
connection, with TLS and gRPC's framing. Each study also runs without them, and that is taken off.

Sites are real processes under a study file, with early stopping and two scores a round.
"""

import json
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import Ratio, arguments, free_ports, report

import peerward
import peerward.joining.join
from peerward.cli import main as command
from peerward.net.rpc.transport import GrpcTransport

WARM_UP, ROUNDS = 6, 10
# These are sites, neighbours a site, and the seconds that stand for a round's training.
STUDIES = [(10, 9, 2), (10, 4, 2), (30, 4, 4), (100, 4, 12), (10, 9, 30)]
TARGET_BYTES = 5000
STOP = {"score": "accuracy", "mode": "max", "patience": 1000}
# This is where Linux's struct tcp_info has tcpi_bytes_received.
RECEIVED_AT = 128
FORKS = multiprocessing.get_context("fork")


def bytes_received() -> int:
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as s:
            facts = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", facts, RECEIVED_AT)[0]
    return total


def site(home: Path, seconds: float, has_study: bool, together: Barrier) -> None:
    os.chdir(home)
    sys.stdout = sys.stderr = (home / "output.txt").open("w", buffering=1)
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    if not has_study:
        mock.patch.object(GrpcTransport, "share").start()
    counts, rounds = [], max(3, round(ROUNDS * min(1, 10 / seconds)))
    with peerward.join(model, "study.json") as peer:
        torch.manual_seed(peer.id)
        for number in range(WARM_UP + rounds + 1):
            time.sleep(seconds if number >= WARM_UP else 1)
            if number in (WARM_UP, WARM_UP + rounds):
                counts.append(bytes_received())
            model.bias.data += torch.randn(1)
            peer.sync()
            time.sleep(0.3)  # It stands for the evaluation.
            peer.report(accuracy=100 * torch.rand(()).item(), loss=torch.rand(()).item())
        each = (counts[1] - counts[0]) / rounds / len(peer.neighbours)
        (home / "result.json").write_text(json.dumps([each, len(peer.scores)]))
        together.wait()


def run_command(*words: Any) -> None:
    line = mock.patch.object(sys, "argv", ["peerward", *map(str, words)])
    with line, open(os.devnull, "w") as quiet, redirect_stdout(quiet), suppress(SystemExit):
        command()


def set_up(root: Path, sites: int, settings: dict[str, Any]) -> list[Path]:
    homes = [root / f"site{number}" for number in range(sites)]
    for home, port in zip(homes, free_ports(sites), strict=True):
        where = ["--address", f"127.0.0.1:{port}", "--out", home]
        run_command("card", "--name", home.name, *where, "--set", "defence=mean")
    (root / "settings.yaml").write_text(json.dumps(settings))
    cards = [home / f"{home.name}.card" for home in homes]
    run_command("study", root / "settings.yaml", *cards, "--out", root / "study.json")
    for home in homes:
        (home / "study.json").write_bytes((root / "study.json").read_bytes())
    return homes


def traffic(sites: int, degree: int, seconds: float, has_study: bool) -> float:
    """The mean bytes that a site gets from one neighbour in a round."""
    settings = {"name": "traffic", "degree": degree, "closing_rounds": 0}
    with tempfile.TemporaryDirectory() as root:
        homes = set_up(
            Path(root), sites, settings | ({"early_stopping": STOP} if has_study else {})
        )
        work = seconds, has_study, FORKS.Barrier(sites, timeout=600)
        processes = [FORKS.Process(target=site, args=(home, *work)) for home in homes]
        for process in processes:
            process.start()
        for process, home in zip(processes, homes, strict=True):
            process.join()
            if process.exitcode:
                raise RuntimeError((home / "output.txt").read_text())
        results = [json.loads((home / "result.json").read_text()) for home in homes]
    if has_study and any(heard < sites for _, heard in results):
        raise RuntimeError("Some site has not heard every other's scores.")
    return float(sum(each for each, _ in results) / sites)


def main() -> None:
    out, found = arguments(__doc__).out, {}
    for study in STUDIES:
        found[study] = traffic(*study, has_study=True) - traffic(*study, has_study=False)
        print(f"{study}: {found[study]:,.0f} bytes", flush=True)
    ratios = []
    for (sites, degree, seconds), size in found.items():
        name = f"{sites} sites, {degree} neighbours, rounds of {seconds} s"
        if sites == 10:
            ratios.append(Ratio(f"{name}, over the target", size, TARGET_BYTES, "bytes", at_most=1))
        else:
            ratios.append(
                Ratio(f"{name}, over 10 sites", size, found[10, 4, 2], "bytes", at_most=sites / 10)
            )
    report(out, "study_traffic", ratios)


if __name__ == "__main__":
    main()
