"""Two processes swap a state, model to model with every check, beside plain TCP doing the same."""

import resource
import socket
import statistics
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch
from common import Ratio, arguments, report

from peerward.core.machine import keep_freed_memory
from peerward.launch.bench import Case, Exchange, throwaway_credentials
from peerward.launch.children import Children
from peerward.launch.processes import cluster, link_locally
from peerward.study.certificates import Credentials

SIZE, HUGE, REPEATS = 268_000_000, 2_200_000_000, 5


def over_tcp(server: socket.socket, side: int, pipe: Connection) -> None:
    """The floor: straight from the model's memory, into one reused buffer, then into the model."""
    link = server.accept()[0] if side else socket.create_connection(server.getsockname())
    model, buffer, marks = np.ones(SIZE, np.uint8), np.ones(SIZE, np.uint8), []
    for _ in range(REPEATS + 2):
        sender = threading.Thread(target=link.sendall, args=(model.data,))
        sender.start()
        filled = 0
        while filled < SIZE:
            filled += link.recv_into(buffer.data[filled:])
        sender.join()
        model[:] = buffer
        marks.append(time.perf_counter())
    pipe.send(statistics.median(np.diff(marks[1:])))


def over_ours(case: Case, keys: Credentials | None, node: int, pipe: Connection) -> None:
    swap = Exchange(case, node, (1 - node,), 0)
    kind = case.transport.removesuffix("-tls")
    link = link_locally(kind, node, swap.neighbours, swap.codec, swap.mailbox, {}, pipe, keys)
    before = psutil.Process().memory_info().rss
    times = swap.times(link)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    # The two models trade values each round.
    expected = float(node if swap.mailbox.rounds % 2 == 0 else 1 - node)
    if tuple(map(float, torch.aminmax(swap.model[0].detach()))) != (expected, expected):
        raise RuntimeError("The state did not arrive whole.")
    pipe.send((statistics.median(times), grown))


def measure(transport: str, size: int, repeats: int) -> tuple[float, int]:
    """Seconds a swap, and the most that either process grew."""
    case = Case(transport, size, 1, repeats, "cpu")
    keys = throwaway_credentials(2) if transport == "grpc-tls" else [None, None]
    with cluster([partial(over_ours, case, keys[node], node) for node in (0, 1)]) as children:
        results: list[Any] = [child.receive() for child in children]
        for child in children:
            child.process.join(5)
    if None in results:
        raise SystemExit(f"{transport} failed: {[child.error for child in children]}")
    return max(seconds for seconds, _ in results), max(grown for _, grown in results)


if __name__ == "__main__":
    out = arguments(__doc__).out
    torch.set_num_threads(1)
    keep_freed_memory()
    with socket.create_server(("127.0.0.1", 0)) as listening, Children() as group:
        sides = [group.fork(partial(over_tcp, listening, side)) for side in (0, 1)]
        tcp: Any = max(child.receive() for child in sides)  # type: ignore[type-var]
    ratios = []
    for name, target in (("grpc", 3), ("grpc-tls", 5), ("gloo", 1.5)):
        took, grown = measure(name, SIZE, REPEATS)
        ratios.append(Ratio(f"{name} / TCP", took, tcp, "s", at_most=target))
        # Beside the neighbour's buffer, a node holds its own state, which is what it sends.
        extra = (grown - 2 * SIZE) / 1e6
        ratios.append(
            Ratio(
                f"{name}: memory beyond the buffer / 100 MB", max(extra, 0.1), 100, "MB", at_most=1
            )
        )
    huge = {name: round(measure(name, HUGE, 1)[0], 2) for name in ("grpc", "gloo")}
    report(out, "transport", ratios, seconds_for_2200_megabytes=huge)
