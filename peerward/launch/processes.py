"""A process for each node on this machine, linked over loopback."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
import torch

from peerward.core.errors import RunError
from peerward.core.machine import start_device, threads_for
from peerward.lab.setup import Assignment, Setup
from peerward.launch.children import Child, Children
from peerward.launch.progress import Progress
from peerward.net.codec import Codec
from peerward.net.dist import DistTransport
from peerward.net.mailbox import Mailbox
from peerward.net.messages import NetworkOptions
from peerward.net.rpc.transport import GrpcTransport
from peerward.net.transport import Transport
from peerward.study.certificates import Credentials


def link_locally(
    kind: str,
    node: int,
    neighbours: tuple[int, ...],
    codec: Codec,
    mailbox: Mailbox,
    settings: Mapping[str, str],
    pipe: Connection,
    credentials: Credentials | None = None,
) -> Transport:
    """The child's side of `cluster`."""
    if kind == "grpc":
        transport = GrpcTransport(node, neighbours, codec, mailbox, settings, credentials)
        pipe.send(f"127.0.0.1:{transport.listen('127.0.0.1:0')}")
        transport.connect(pipe.recv()[0])
        return transport
    pipe.send("")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    started, path, nodes = pipe.recv()
    if kind == "nccl" and len(started) < nodes:
        raise RunError("nccl cannot go on without a node that did not start. Use --resume.")
    for other in set(neighbours) - started.keys():
        mailbox.lost(other)
    store = torch.distributed.FileStore(path)
    return DistTransport(node, neighbours, codec, mailbox, store, nodes if kind == "nccl" else None)


@contextmanager
def cluster(
    works: Sequence[Callable[[Connection], None]], patience: float = 30.0
) -> Iterator[list[Child]]:
    """Forks a child for each, and tells them all where the others are once all are ready.

    The rest go on without a child that is killed, or frozen for `patience`. An error stops all of
    them, since its cause is in the settings or the folder and can be put right.
    """
    with tempfile.TemporaryDirectory() as scratch, Children() as group:
        children = [group.fork(work) for work in works]
        addresses = {}
        for node, child in enumerate(children):
            if (address := _address_of(child, patience)) is not None:
                addresses[node] = address
            elif child.error:
                raise RunError(f"Node {node} did not start. {child.error}")
        for child in children:
            with suppress(OSError):
                child.pipe.send((addresses, f"{scratch}/store", len(children)))
        yield children


def _address_of(child: Child, patience: float) -> object | None:
    running = time.monotonic()
    while not child.pipe.poll(0.25) and child.process.is_alive():
        if not _is_frozen(child):
            running = time.monotonic()
        elif time.monotonic() - running > patience:
            child.process.kill()
    return child.receive() if child.pipe.poll() else None


def run_processes(
    setup: Setup, assignments: Sequence[Assignment], out: Path, progress: Progress
) -> dict[int, str]:
    """Returns the errors of the nodes that failed. A node that was killed has none."""
    settings = setup.agreement()
    works = [
        partial(_node, setup, assignment, len(assignments), settings, out)
        for assignment in assignments
    ]
    with cluster(works, setup.experiment.network.patience) as children:
        _supervise(children, setup.experiment.network, progress)
    return {node: child.error for node, child in enumerate(children) if child.error}


def _node(
    setup: Setup,
    assignment: Assignment,
    nodes: int,
    settings: dict[str, str],
    out: Path,
    pipe: Connection,
) -> None:
    experiment = setup.experiment
    torch.set_num_threads(threads_for(experiment.threads, nodes))
    device = start_device(experiment.device, assignment.node)
    link = partial(link_locally, experiment.transport, assignment.node, assignment.neighbours)
    setup.start(assignment, device, out, partial(link, settings=settings, pipe=pipe)).run()


def _supervise(children: list[Child], network: NetworkOptions, progress: Progress) -> None:
    """Returns once every node has ended, or those that are left are frozen or hung."""
    living, gone = dict(enumerate(children)), frozenset[int]()
    active, finished = time.monotonic(), False
    while living:
        wait([child.process.sentinel for child in living.values()], timeout=0.25)
        for node, child in list(living.items()):
            if child.ended():
                del living[node]
                if child.process.exitcode:
                    gone |= {node}
                    progress.say(f"node {node} {'failed' if child.error else 'was killed'}")
                else:
                    finished = True
        frozen = frozenset(node for node, child in living.items() if _is_frozen(child))
        if progress.poll(gone | frozen):
            active = time.monotonic()
        idle = time.monotonic() - active
        hung = network.deadline is not None and idle > 3 * network.deadline + network.patience
        if finished and living and (hung or (frozen == living.keys() and idle > 1)):
            for node, child in living.items():
                progress.say(f"node {node} stalled and was ended")
                child.process.kill()
            return


def _is_frozen(child: Child) -> bool:
    return psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
