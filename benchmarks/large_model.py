"""What a script's peer adds to a large bfloat16 model: memory, disk, and time in checkpoints.

With --billion, two sites swap and audit a model of a billion parameters instead.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from common import ROOT, Ratio, arguments, free_ports, report, seconds
from torch import Tensor, nn

import peerward
from peerward.core import event_log
from peerward.core.events import RoundDone
from peerward.launch.children import Children
from peerward.runs.stored import CHECKPOINT

ROUNDS = 4
Batch = tuple[Tensor, Tensor]


def perceptron(width: int, depth: int) -> tuple[nn.Module, list[Batch]]:
    layers = [nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(depth)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    model.append(nn.Linear(width, 10, dtype=torch.bfloat16))
    return model, [(torch.randn(8, width).bfloat16(), torch.randint(10, (8,))) for _ in range(4)]


def convolutional() -> tuple[nn.Module, list[Batch]]:
    """It has running statistics and integer counters, which travel too."""
    blocks = [
        nn.Sequential(nn.Conv2d(a, 1024, 3, padding=1), nn.BatchNorm2d(1024), nn.ReLU())
        for a in [3] + [1024] * 11
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 10))
    batches = [(torch.randn(4, 3, 2, 2).bfloat16(), torch.randint(10, (4,))) for _ in range(4)]
    return model.bfloat16(), batches


MODELS: dict[str, Callable[[], Any]] = {
    "perceptron": partial(perceptron, 4096, 6),
    "convolutional": convolutional,
}


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]).float(), batch[1])


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    """The gradients stay in place, as they do in most loops."""
    optimizer.zero_grad(set_to_none=False)
    loss(model, batch).backward()
    optimizer.step()


def peak_memory() -> int:
    """Without the pages of the libraries' code, which all processes share."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * (int(status["VmHWM"].split()[0]) - int(status["RssFile"].split()[0]))


def site(
    build: Callable[[], tuple[nn.Module, list[Batch]]], keys: dict[str, Any], pipe: Connection
) -> None:
    torch.manual_seed(0)
    model, batches = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches[:2]:
        step(model, optimizer, batch)
    before, times, mixed = peak_memory(), [], 0
    with peerward.join(model, keys, audit=batches, loss=loss) as peer:
        for number in range(ROUNDS):
            step(model, optimizer, batches[(number + keys["id"]) % len(batches)])
            began = time.perf_counter()
            mixed += sum(bool(v.weight and v.scores) for v in peer.sync().values())
            times.append(time.perf_counter() - began)
    if not mixed:
        raise RuntimeError("No state was audited and mixed.")
    written = Path(keys["out"], "nodes", str(keys["id"]), CHECKPOINT).stat().st_size
    size = sum(parameter.nbytes for parameter in model.parameters())
    pipe.send((size, peak_memory() - before, peak_memory(), written, statistics.median(times)))


def sites(build: Callable[[], Any], count: int) -> list[list[float]]:
    """For each figure of `site`, its value at each site of a complete graph."""
    addresses = {node: f"127.0.0.1:{port}" for node, port in enumerate(free_ports(count))}
    with tempfile.TemporaryDirectory() as scratch, Children() as group:
        children = []
        for node, address in addresses.items():
            others = {other: at for other, at in addresses.items() if other != node}
            keys = {"id": node, "listen": address, "neighbours": others, "out": f"{scratch}/{node}"}
            children.append(group.fork(partial(site, build, keys)))
        results: list[Any] = [child.receive() for child in children]
        if None in results:
            raise SystemExit(f"A site failed: {[child.error for child in children]}")
    return [list(column) for column in zip(*results, strict=True)]


def on_host(kind: str, neighbours: int) -> list[Ratio]:
    size, further, _, written, _ = (max(each) / 1e6 for each in sites(MODELS[kind], neighbours + 1))
    name = f"/ the model, {kind}, degree {neighbours}"
    return [
        Ratio(f"further host memory {name}", further, size, "MB", at_most=neighbours + 3),
        Ratio(f"a checkpoint {name}", written, size, "MB", at_most=2.3),
    ]


def on_stand_in(folder: Path) -> list[Ratio]:
    file, script = folder / "device.json", ROOT / "tests/device_check.py"
    options = ["--stand-in", "--large", "--only", "^memory", "--out", str(file)]
    subprocess.run([sys.executable, script, *options], check=True)
    return [
        Ratio(
            f"further device {name} / the model",
            c["further"] / 1e6,
            c["model"] / 1e6,
            "MB",
            at_most=2,
        )
        for name, c in json.loads(file.read_text())["checks"].items()
    ]


def stalls_during(is_over: Callable[[], bool]) -> float:
    """The time for which another thread keeps this one from running Python."""
    total, last = 0.0, time.perf_counter()
    while not is_over():
        time.sleep(0.001)
        gap, last = time.perf_counter() - last, time.perf_counter()
        total += gap * (gap > 0.01)
    return total


def checkpoint_pause(folder: Path) -> Ratio:
    """With Adam's moments, which must be copied before training goes on."""
    model, batches = MODELS["perceptron"]()
    optimizer, home, stalls = torch.optim.Adam(model.parameters()), folder / "nodes/0", []
    with peerward.join(model, {"id": 0, "defence": "alone", "out": folder}, keep=optimizer) as peer:
        for _ in range(2 * ROUNDS):
            step(model, optimizer, batches[0])
            (home / CHECKPOINT).unlink(missing_ok=True)
            peer.sync()
            stalls.append(stalls_during((home / CHECKPOINT).exists))
    # A round's event has the time of the checkpoint before it.
    rounds = [each for each in event_log.read(home / event_log.LOG) if isinstance(each, RoundDone)]
    pause = statistics.median(each.seconds["checkpoint"] for each in rounds[1:])
    written = torch.ones((home / CHECKPOINT).stat().st_size, dtype=torch.uint8)
    name = "a checkpoint's hold on training / one copy of it in memory"
    return Ratio(name, pause + statistics.median(stalls), seconds(written.clone, 7), "s", at_most=2)


def billion() -> tuple[list[Ratio], dict[str, float]]:
    sizes, further, peaks, written, times = sites(partial(perceptron, 4096, 60), 2)
    ratios = [
        Ratio("both sites' peak memory / 24 GiB", sum(peaks) / 2**30, 24, "GiB", at_most=1),
        Ratio(
            "further host memory / the model", max(further) / 1e9, sizes[0] / 1e9, "GB", at_most=4
        ),
        Ratio("a checkpoint / the model", max(written) / 1e9, sizes[0] / 1e9, "GB", at_most=2.3),
    ]
    return ratios, {"parameters": sizes[0] / 2, "seconds in sync": max(times)}


if __name__ == "__main__":
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--billion", action="store_true", help="It needs 24 GiB, and 30 GB of disk.")
    given = arguments(__doc__, None, own)
    torch.set_num_threads(1)
    if given.billion:
        ratios, facts = billion()
        report(given.out, "billion", ratios, **facts)
    else:
        cases = [("perceptron", 1), ("perceptron", 2), ("perceptron", 4), ("convolutional", 2)]
        ratios = [ratio for case in cases for ratio in on_host(*case)]
        with tempfile.TemporaryDirectory() as scratch:
            ratios += [*on_stand_in(Path(scratch)), checkpoint_pause(Path(scratch))]
        report(given.out, "large_model", ratios)
