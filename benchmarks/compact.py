"""The compact wire: the speed of its codec, and two scripts' rounds over a slow link."""

import socket
import statistics
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from common import Ratio, arguments, free_ports, report, seconds
from slow_link import relay
from torch import nn

import peerward
from peerward.core.buffers import blank_like
from peerward.launch.children import Children
from peerward.net import quantiser

WIDTH = 2500  # Two square layers of this width hold 50 MB.
RATE, DELAY = 20e6 / 8, 0.1
ROUNDS = {"exact": 4, "compact": 8}


def codec(values: int) -> list[Ratio]:
    """A dense, normal change is the slowest kind, as it has the most to say."""
    rng = np.random.default_rng(0)
    base, step = (torch.from_numpy(rng.standard_normal(values, np.float32)) for _ in range(2))
    target = base + step / 100
    change = quantiser.encode(target, base, torch.empty_like(base))
    work = {
        "encoding": lambda: quantiser.encode(target, base, blank_like(base)),
        "decoding": lambda: quantiser.decode(memoryview(change), base, blank_like(base)),
    }
    size = base.nbytes / 1e6
    return [
        Ratio(f"{name} {size:.0f} MB / 150 MB/s", size / seconds(run, 9), 150, "MB/s", at_least=1)
        for name, run in work.items()
    ]


def script(site: dict[str, Any], pipe: Connection) -> None:
    """One step of Adam a round, so that a round is nearly all `sync`, with its checkpoint."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    optimizer, marks = torch.optim.Adam(model.parameters(), 1e-4, fused=True), []
    torch.manual_seed(site["id"])
    with peerward.join(model, site) as peer:
        for _ in range(ROUNDS[site["network"]["wire"]]):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs := torch.randn(8, WIDTH)), inputs).backward()
            optimizer.step()
            if not peer.sync():
                raise RuntimeError("The neighbour's state did not arrive.")
            marks.append(time.perf_counter())
    pipe.send(statistics.median(np.diff(marks)))


def round_seconds(wire: str) -> float:
    servers, ports = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)], free_ports(2)
    with tempfile.TemporaryDirectory() as out, Children() as group:
        group.fork(partial(relay, servers, ports, RATE, DELAY))
        sites = [
            {"id": n, "listen": f"127.0.0.1:{ports[n]}", "out": f"{out}/{n}", "defence": "mean"}
            | {"neighbours": {1 - n: f"127.0.0.1:{servers[1 - n].getsockname()[1]}"}}
            | {"network": {"wire": wire}}
            for n in range(2)
        ]
        children = [group.fork(partial(script, site)) for site in sites]
        times: list[Any] = [child.receive() for child in children]
    if None in times:
        raise SystemExit(f"{wire} failed: {[child.error for child in children]}")
    return max(times)


if __name__ == "__main__":
    out = arguments(__doc__).out
    torch.set_num_threads(1)
    exact, compact = round_seconds("exact"), round_seconds("compact")
    link = Ratio("a round at 20 Mbit/s and 100 ms, exact / compact", exact, compact, "s", 10)
    report(out, "compact", [*codec(2 * WIDTH**2), *codec(270_000), link])
