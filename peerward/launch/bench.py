"""`peerward bench`: how long neighbours take to swap states, model to model, checks included."""

import json
import os
import re
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from peerward.core.addresses import is_loopback
from peerward.core.errors import InputError, RunError, brief, unknown
from peerward.core.machine import CPU, check_nccl, device_for, keep_freed_memory, start_device
from peerward.core.state import Schema
from peerward.launch.processes import cluster, link_locally
from peerward.net.codec import Codec
from peerward.net.dist import DistTransport
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message, NetworkOptions
from peerward.net.rendezvous import Ranks, Rendezvous
from peerward.net.rpc.transport import GrpcTransport
from peerward.net.transport import Transport
from peerward.study.certificates import Credentials, load_credentials, make_cluster, node_name

TRANSPORTS = ("grpc", "grpc-tls", "gloo", "nccl")
_WARM_UP = 2
_MAX_LOCAL_DEGREE = 64


@dataclass(frozen=True)
class Case:
    transport: str
    size: int
    degree: int
    repeats: int
    device: str = "auto"

    def result(self, seconds: list[list[float]]) -> dict[str, Any]:
        """From each node's times."""
        p50, p99 = np.percentile(seconds, [50, 99]).tolist()
        return {
            "transport": self.transport,
            "bytes": self.size,
            "degree": self.degree,
            "p50_ms": round(1e3 * p50, 3),
            "p99_ms": round(1e3 * p99, 3),
            "megabytes_per_second": round(self.size * self.degree / p50 / 1e6, 1),
        }


def cases(transports: str, sizes: str, degrees: str, repeats: int, device: str) -> list[Case]:
    """From comma-separated lists."""
    kinds, amounts, links = (
        [x.strip().lower() for x in text.split(",")] for text in (transports, sizes, degrees)
    )
    for kind in kinds:
        if kind not in TRANSPORTS:
            raise unknown("transport", kind, TRANSPORTS)
    for degree in links:
        if not re.fullmatch(r"[1-9]\d{0,3}", degree):
            raise InputError(f"{brief(degree)} is not a degree. Give whole numbers, such as 1,3.")
    device_for(device, 0)
    return [
        Case(k, _bytes(s), int(d), repeats, device) for k, s, d in product(kinds, amounts, links)
    ]


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(b|kb|mb|gb)", text)
    size = int(float(match[1]) * 1000 ** ("b", "kb", "mb", "gb").index(match[2])) if match else 0
    if not 4 <= size <= 64e9:
        raise InputError(f"{brief(text)} is not a size from 4B to 64GB. Write it like 268MB.")
    return size // 4 * 4


class Exchange:
    """A model of one tensor, and a node's side of swapping it."""

    def __init__(self, case: Case, node: int, neighbours: tuple[int, ...], index: int) -> None:
        device = start_device(case.device, index)
        self.node, self.neighbours = node, neighbours
        self.model = nn.ParameterList([torch.full((case.size // 4,), float(node), device=device)])
        self.codec = Codec(
            Schema(self.model), NetworkOptions(), device if case.transport == "nccl" else CPU
        )
        self.mailbox = Mailbox(neighbours, _WARM_UP + case.repeats, NetworkOptions())
        self.mailbox.open(1)
        self._unsent = threading.Semaphore()

    def swap(self, transport: Transport, number: int) -> None:
        schema = self.codec.schema
        transport.open(number)
        # A swap includes the sending. A real node trains meanwhile; here states would pile up.
        self._unsent.acquire(timeout=self.mailbox.options.patience)
        state = schema.read(self.model, self.codec.device)
        weakref.finalize(state.vector.untyped_storage(), self._unsent.release)
        transport.publish(Message(self.node, number, state))
        del state
        collected = transport.collect(self.neighbours)
        if collected.missing:
            raise RunError(f"Node {self.node} lost its neighbours: {collected.missing}.")
        for message in collected.messages.values():
            assert message.state is not None
            schema.load(self.model, message.state.vector)
        if self.model[0].is_cuda:
            torch.cuda.synchronize()

    def times(self, transport: Transport) -> list[float]:
        marks = []
        for number in range(1, self.mailbox.rounds + 1):
            self.swap(transport, number)
            marks.append(time.perf_counter())
        transport.close()
        return np.diff(marks[_WARM_UP - 1 :]).tolist()


def throwaway_credentials(nodes: int) -> list[Credentials]:
    with tempfile.TemporaryDirectory() as scratch:
        make_cluster(Path(scratch), nodes)
        return [load_credentials(Path(scratch, node_name(node)), node) for node in range(nodes)]


def measure_here(case: Case) -> dict[str, Any]:
    """Between `degree` + 1 processes on this machine, each linked to all the others."""
    keep_freed_memory()
    nodes = range(case.degree + 1)
    if case.degree > _MAX_LOCAL_DEGREE:
        raise InputError(f"On one machine the degree may be at most {_MAX_LOCAL_DEGREE}.")
    if case.transport == "nccl":
        check_nccl(case.device, len(nodes))
    keys = (
        throwaway_credentials(len(nodes)) if case.transport == "grpc-tls" else [None] * len(nodes)
    )

    def work(node: int, pipe: Connection) -> None:
        swap = Exchange(case, node, tuple(other for other in nodes if other != node), node)
        kind = case.transport.removesuffix("-tls")
        link = link_locally(
            kind, node, swap.neighbours, swap.codec, swap.mailbox, {}, pipe, keys[node]
        )
        pipe.send(swap.times(link))

    with cluster([partial(work, node) for node in nodes]) as children:
        seconds: list[Any] = [child.receive() for child in children]
    if None in seconds:
        raise RunError(children[seconds.index(None)].error or "A process was killed.")
    return case.result(seconds)


def measure_ranks(wanted: list[Case], ranks: Ranks, plaintext: bool) -> Iterator[dict[str, Any]]:
    """Between torchrun's ranks, on a ring widened to each degree."""
    keep_freed_memory()
    world, me = ranks.world, ranks.rank
    for case in wanted:
        if case.degree >= world or case.degree * world % 2:
            raise InputError(
                f"{world} ranks cannot each have {case.degree} neighbours. Change --degrees."
            )
        if case.transport == "nccl":
            check_nccl(case.device, ranks.local_world)
    host = _own_address()
    if (
        not plaintext
        and not is_loopback(f"{host}:1")
        and any(c.transport == "grpc" for c in wanted)
    ):
        raise InputError("Between hosts, measure grpc-tls, or allow plain text with --plaintext.")
    rendezvous = Rendezvous(ranks, NetworkOptions().startup)
    # Throwaway keys for random numbers, so they may cross the store.
    made = [
        [part.decode() for part in vars(each).values()]
        for each in throwaway_credentials(world * (me == 0))
    ]
    keys = Credentials(
        *map(str.encode, json.loads(rendezvous.gather("keys", json.dumps(made))[0])[me])
    )
    for number, case in enumerate(wanted):
        steps = [*range(1, case.degree // 2 + 1), *[world // 2] * (case.degree % 2)]
        neighbours = tuple(
            sorted({(me + sign * step) % world for step in steps for sign in (1, -1)})
        )
        swap = Exchange(case, me, neighbours, ranks.local_rank)
        link: Transport
        if case.transport.startswith("grpc"):
            secure = keys if case.transport == "grpc-tls" else None
            link = GrpcTransport(me, neighbours, swap.codec, swap.mailbox, {}, secure)
            addresses = rendezvous.gather(f"{number}/at", f"{host}:{link.listen(f'{host}:0')}")
            link.connect(dict(enumerate(addresses)))
        else:
            store = torch.distributed.PrefixStore(str(number), rendezvous.store)
            nccl_world = world if case.transport == "nccl" else None
            link = DistTransport(me, neighbours, swap.codec, swap.mailbox, store, nccl_world)
        times = rendezvous.gather(f"{number}/times", json.dumps(swap.times(link)))
        yield case.result([json.loads(each) for each in times])


def _own_address() -> str:
    """The address from which this host reaches rank 0's. Connecting UDP sends nothing."""
    place = (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    family, _, _, _, master = socket.getaddrinfo(*place)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)
        host = probe.getsockname()[0]
    return f"[{host}]" if ":" in host else host
