"""A process for each node on this machine, linked over loopback."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
import torch

from peerward.errors import RunError
from peerward.launch.assembly import Assembly, Post
from peerward.launch.children import Brood, Child
from peerward.launch.machine import device_for, threads_for
from peerward.launch.member import enlist, mailbox_for, serve
from peerward.launch.progress import Progress
from peerward.node.runner import Runner
from peerward.protocol.certificates import Credentials
from peerward.protocol.codec import Codec
from peerward.protocol.dist import DistTransport
from peerward.protocol.mailbox import Mailbox
from peerward.protocol.messages import NetworkOptions
from peerward.protocol.rpc.transport import GrpcTransport
from peerward.protocol.transport import Transport
from peerward.report.record import node_folder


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
    store = torch.distributed.FileStore(pipe.recv()[1])
    return DistTransport(node, neighbours, codec, mailbox, store, nccl=kind == "nccl")


@contextmanager
def cluster(works: Sequence[Callable[[Connection], None]]) -> Iterator[list[Child]]:
    """Forks a child for each, and tells them all where the others are once all are ready."""
    with tempfile.TemporaryDirectory() as scratch, Brood() as brood:
        children = [brood.fork(work) for work in works]
        addresses = {}
        for node, child in enumerate(children):
            addresses[node] = child.receive()
            if addresses[node] is None:
                raise RunError(f"Node {node} did not start. {child.error or 'It was killed.'}")
        for child in children:
            child.pipe.send((addresses, f"{scratch}/store"))
        yield children


def run_processes(
    assembly: Assembly, posts: Sequence[Post], out: Path, progress: Progress
) -> dict[int, str]:
    """Returns the errors of the nodes that failed. A node that was killed has none."""
    settings = assembly.agreement()
    works = [partial(_node, assembly, post, len(posts), settings, out) for post in posts]
    with cluster(works) as children:
        _supervise(children, assembly.experiment.network, progress)
    return {node: child.error for node, child in enumerate(children) if child.error}


def _node(
    assembly: Assembly,
    post: Post,
    nodes: int,
    settings: dict[str, str],
    out: Path,
    pipe: Connection,
) -> None:
    experiment = assembly.experiment
    torch.set_num_threads(threads_for(experiment.threads, nodes))
    device = device_for(experiment.device, post.node)
    node, store = enlist(assembly, post, device, node_folder(out, post.node))
    mailbox, codec = mailbox_for(node, experiment), assembly.codec(device)
    transport = link_locally(
        experiment.transport, node.id, node.neighbours, codec, mailbox, settings, pipe
    )
    serve(Runner(node, transport, store))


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
        hung = network.deadline is not None and idle > 2 * network.deadline + network.patience
        if finished and living and (hung or (frozen == living.keys() and idle > 1)):
            for node, child in living.items():
                progress.say(f"node {node} stalled and was ended")
                child.process.kill()
            return


def _is_frozen(child: Child) -> bool:
    return psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
