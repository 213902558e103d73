"""The same schedules with real processes, signals and sockets, on a clock that runs faster.

Partitions and delays happen in a relay on each gRPC link. gloo chooses its own ports, trusts its
peers and cannot take a rank back, so it gets only kills, freezes and slow rounds.
"""

import os
import resource
import signal
import socket
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing import Array
from pathlib import Path

import torch
from relay import Relay

from faults.schedules import LONGEST, NETWORK, ROUNDS, Schedule, trained
from peerward.launch.children import Children
from peerward.net.dist import DistTransport
from peerward.net.liveness import MAX_HOPS
from peerward.net.site import Links, Site
from peerward.startup import connect_site

GLOO_KINDS = ("kill", "freeze", "slow")
# A second of the schedule takes this long.
SCALE = 0.3
_NETWORK = NETWORK.model_copy(
    update={key: getattr(NETWORK, key) * SCALE for key in ("deadline", "patience", "startup")}
)


@dataclass
class Cluster:
    schedule: Schedule
    folder: Path
    rng: object
    transport: str

    def __post_init__(self):
        neighbours = self.schedule.neighbours
        # Each port is held on one loopback address and used on another, so that no outgoing
        # connection takes it while its node is down.
        self.held = [socket.create_server(("127.0.0.1", 0)) for _ in neighbours]
        self.ports = [each.getsockname()[1] for each in self.held]
        self.committed = Array("i", len(neighbours), lock=False)
        edges = [(a, b) for a in neighbours for b in neighbours[a]]
        self.relays = {(a, b): Relay(self.ports[b], host="127.0.0.2") for a, b in edges}
        self.began = time.monotonic()

    @property
    def now(self):
        return (time.monotonic() - self.began) / SCALE

    def under(self, node, *kinds):
        return self.schedule.under(self.now, node, *kinds)

    def carry(self, _pipe):
        for relay in self.relays.values():
            relay.start()
        while True:
            for edge, relay in self.relays.items():
                if (cut := self.schedule.between(self.now, *edge, "partition")) != relay.cut:
                    relay.partition(cut)
                relay.delay = SCALE * self.schedule.between(self.now, *edge, "delay")
            time.sleep(0.05)

    def connect(self, node, codec, mailbox):
        neighbours = self.schedule.neighbours[node]
        if self.transport == "gloo":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = torch.distributed.FileStore(str(self.folder / "store"))
            return DistTransport(node, neighbours, codec, mailbox, store)
        addresses = {other: self.relays[node, other].address for other in neighbours}
        site = Site(id=node, listen=f"127.0.0.2:{self.ports[node]}", neighbours=addresses, out="-")
        link = connect_site(Links(site, addresses), {}, lambda _: None)(codec, mailbox)
        greeting, publish = link.greeting, link.publish

        def lie(to):
            told = greeting(to)
            if self.under(node, "lie"):
                told.round = self.rng.randint(1, ROUNDS)
                told.starting_hops = self.rng.randint(1, MAX_HOPS)
            return told

        link.greeting = lie
        link.publish = lambda message: self.under(node, "lie") or publish(message)
        return link

    def node(self, node, _pipe):
        peer = self.schedule.start(
            node, self.folder, partial(self.connect, node), lambda: self.now, _NETWORK
        )
        assert peer.round >= self.committed[node], f"node {node} lost a finished round"
        while peer.round < ROUNDS:
            peer.begin_round()
            time.sleep(self.schedule.training_time(self.now, node) * SCALE)
            peer.take_update(trained(peer))
            if self.under(node, "full disk"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            list(peer.steps())
            self.committed[node] = peer.round
        peer.close()

    def supervise(self, group):
        children, done = {}, set()
        while not self.schedule.survivors <= done:
            assert self.now < LONGEST, f"of the live nodes, only {sorted(done)} finish"
            for node in self.schedule.neighbours.keys() - done:
                child, dead = children.get(node), self.under(node, "kill", "restart")
                if child is None:
                    if not dead and not self.under(node, "full disk"):
                        children[node] = group.fork(partial(self.node, node))
                elif child.ended():
                    error = child.error or ""
                    assert not error or error.startswith("Cannot write"), f"node {node}: {error}"
                    assert child.process.exitcode in (0, 1, -signal.SIGKILL), "a node crashed"
                    done |= {node} if children.pop(node).process.exitcode == 0 else set()
                elif dead:
                    child.process.kill()
                else:
                    frozen = self.under(node, "freeze")
                    os.kill(child.process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)
            time.sleep(0.05)


def run(transport, schedule, folder, rng):
    with Children() as group:
        cluster = Cluster(schedule, folder, rng, transport)
        group.fork(cluster.carry)
        cluster.supervise(group)
