"""`sync()` beside `all_reduce` on one model, and a node's memory as its streamed data grows."""

import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from common import Ratio, arguments, report
from launched import idle_experiment, start
from torch import nn

import peerward
from peerward.core.event_log import LOG, Tail
from peerward.launch.children import Children

TENSORS, BYTES, REPEATS, WARM_UP = 16, 268_000_000, 15, 2
RUNS = 7
SAMPLES = 20_000


def averaging(port: int, out: str, dtype: torch.dtype, rank: int, pipe: Connection) -> None:
    """One of two ranks. The two ways take turns, so that both meet the same machine."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(place, RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    values = BYTES // dtype.itemsize // TENSORS
    model = nn.ParameterList([torch.zeros(values, dtype=dtype) for _ in range(TENSORS)])

    def all_reduce() -> None:
        for parameter in model:
            dist.all_reduce(parameter.data)
            parameter.data /= 2

    def timed(average: Callable[[], object]) -> float:
        for parameter in model:
            parameter.data.fill_(rank)
        dist.barrier()
        began = time.perf_counter()
        average()
        took = time.perf_counter() - began
        if any(tuple(map(float, torch.aminmax(p.data))) != (0.5, 0.5) for p in model):
            raise RuntimeError("The result is not the mean.")
        return took

    with peerward.join(model, {"defence": "mean", "checkpoints": False, "out": out}) as peer:
        pairs = [(timed(peer.sync), timed(all_reduce)) for _ in range(WARM_UP + REPEATS)]
    pipe.send([statistics.median(times) for times in zip(*pairs[WARM_UP:], strict=True)])


def sync_beside_all_reduce(folder: Path, name: str) -> Ratio:
    """The middle one of several runs, as a pair of processes keeps its luck with memory."""
    runs = [one_run(folder / f"{name}-{number}", name) for number in range(RUNS)]
    return sorted(runs, key=lambda run: run.ratio)[RUNS // 2]


def one_run(folder: Path, name: str) -> Ratio:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Children() as group:
        ranks = [
            group.fork(partial(averaging, port, str(folder), getattr(torch, name), rank))
            for rank in range(2)
        ]
        results: list[Any] = [rank.receive() for rank in ranks]
        for rank in ranks:
            rank.process.join(5)
    if None in results:
        raise SystemExit(f"A rank failed: {[rank.error for rank in ranks]}")
    ours, theirs = map(max, zip(*results, strict=True))
    return Ratio(f"sync() / all_reduce, 268 MB of {name}", ours, theirs, "s", at_most=1.2)


def memory_as_data_grows(kind: str, folder: Path) -> Ratio:
    """The peak resident memory of one node of two under `ward`. The larger data is 627 MB."""

    def peak(count: int) -> float:
        task = {"name": "workloads:streamed", "count": count, "kind": kind}
        home = folder / f"{kind}-{count}"
        process = start(idle_experiment(2, 2, task=task, defence="ward"), home)
        tail, node, highest = Tail(home / "run/nodes/0" / LOG), None, 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                node = node or next((psutil.Process(e.data["pid"]) for e in tail.read()), None)
                highest = max(highest, node.memory_info().rss if node else 0)
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit("The run failed.")
        return highest / 1e6

    few, many = peak(SAMPLES), peak(10 * SAMPLES)
    return Ratio(f"memory, 10 × / 1 × the data, {kind}", many, few, "MB", at_most=1.05)


if __name__ == "__main__":
    given = arguments(__doc__)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [sync_beside_all_reduce(Path(scratch), name) for name in ("bfloat16", "float32")]
        ratios += [memory_as_data_grows(kind, Path(scratch)) for kind in ("stream", "dataset")]
    report(given.out, "library", ratios)
