"""What the benchmarks share: their arguments, timing, and writing ratios as JSON and a plot."""

import argparse
import json
import platform
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from peerward.core.machine import cores

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".venv" / "peers"


@dataclass(frozen=True)
class Ratio:
    """`over` / `under`, both measured in this run, against a lower or an upper target."""

    name: str
    over: float
    under: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.over / self.under

    @property
    def met(self) -> bool:
        return bool((self.at_least or 0) <= self.ratio <= (self.at_most or float("inf")))

    def __str__(self) -> str:
        target = (
            f"≥ {self.at_least}" if self.at_least else f"≤ {self.at_most}" if self.at_most else ""
        )
        verdict = f"  ({target}: {'met' if self.met else 'MISSED'})" if target else ""
        parts = f"{self.over:.4g} / {self.under:.4g} {self.unit}"
        return f"{self.name}: {parts} = {self.ratio:.3g}{verdict}"


def arguments(
    description: str | None, data: str | None = None, *parents: argparse.ArgumentParser
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, parents=parents)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "benchmarks")
    if data:
        parser.add_argument("--data", type=Path, required=True, help=f"Your copy of {data}.")
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    return parsed


def seconds(work: Callable[[], object], repeats: int = 3, warm: bool = True) -> float:
    """The median."""
    if warm:
        work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def write_json(path: Path, **facts: Any) -> None:
    machine = {"cpu": platform.machine(), "cores": cores(), "torch": torch.__version__}
    path.write_text(json.dumps({"machine": machine, **facts}, indent=2) + "\n")


def report(out: Path, name: str, ratios: list[Ratio], **facts: Any) -> None:
    rows = [asdict(each) | {"ratio": each.ratio, "met": each.met} for each in ratios]
    write_json(out / f"{name}.json", ratios=rows, **facts)
    figure = Figure((9, 1 + 0.3 * len(ratios)), layout="constrained")
    axes, places = figure.add_subplot(), range(len(ratios))
    colours = ["#1f5fa8" if each.met else "#c0392b" for each in ratios]
    axes.bar_label(axes.barh(places, [each.ratio for each in ratios], color=colours), fmt="%.3g")
    axes.plot(
        [r.at_least or r.at_most or float("nan") for r in ratios], places, "k|", label="target"
    )
    axes.set_yticks(places, [each.name for each in ratios])
    axes.set(xscale="log", xlabel="ratio", ylim=(len(ratios) - 0.4, -0.6))
    axes.legend()
    figure.savefig(out / f"{name}.png")
    print(*ratios, *(f"{key}: {value}" for key, value in facts.items()), sep="\n")
