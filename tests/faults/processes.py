"""The same schedules with real processes, signals and sockets, on a clock that runs faster.

Partitions and delays happen in a relay on each gRPC link. gloo chooses its own ports, trusts its
peers and cannot take a rank back, so it gets only kills, freezes and slow rounds, and no roster.
"""

import os
import resource
import signal
import socket
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from multiprocessing import Array
from pathlib import Path

import torch
from relay import Relay

from faults.schedules import LONGEST, NETWORK, ROUNDS, Schedule, trained
from peerward.core.errors import RunError, Unfinished
from peerward.core.files import write_text
from peerward.launch.children import Children
from peerward.net.dist import DistTransport
from peerward.net.liveness import MAX_HOPS
from peerward.net.site import Links, Site
from peerward.peer.startup import connect_site
from peerward.study.certificates import load_credentials, make_cluster, read_key
from peerward.study.membership import Membership
from peerward.study.roster import Member, Roster

ON_GLOO = ("kill", "freeze", "slow"), [None]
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
        self.certs = self.folder / "certs"
        make_cluster(self.certs, len(neighbours))
        for node in neighbours:
            if not self.schedule.is_newcomer(node):
                self.hand_roster(1, node)
        self.began = time.monotonic()

    def hand_roster(self, number, to):
        schedule = self.schedule
        nodes = [n for n in schedule.neighbours if number == 2 or not schedule.is_newcomer(n)]
        stolen = [n for n in nodes if number == 2 and schedule.is_revoked(n)]
        roster = Roster(
            consortium="test",
            number=number,
            expires=datetime.now(UTC) + timedelta(days=90),
            members={n: Member(address=f"127.0.0.2:{self.ports[n]}") for n in nodes},
            edges=[(a, b) for a in nodes for b in schedule.listed(a, number) if a < b],
            revoked={f"{self.keys(n).own.serial_number:x}": n for n in stolen},
        )
        signed = roster.signed(read_key(self.certs / "authority/authority.key"))
        write_text(self.certs / f"node-{to}/roster.json", signed.decode())

    def keys(self, node):
        return load_credentials(self.certs / f"node-{node}", node)

    def links(self, node):
        """Each address leads through the relay of its edge."""
        files = self.certs / f"node-{node}/roster.json", self.folder / f"{node}/roster.json"
        membership = Membership(node, self.keys(node), "test", *files)
        membership.look_for_file()

        def addresses(number):
            listed, dials_out = self.schedule.listed(node, number), self.schedule.dials_out
            return {
                n: "inbound" if n == dials_out else self.relays[node, n].address for n in listed
            }

        Roster.neighbours = lambda roster, _: addresses(roster.number)
        listen = None if node == self.schedule.dials_out else f"127.0.0.2:{self.ports[node]}"
        site = Site(id=node, listen=listen, out="-")
        return Links(site, addresses(membership.number), self.keys(node), membership)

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

    def connect(self, links, codec, mailbox):
        node = links.site.id
        if self.transport == "gloo":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = torch.distributed.FileStore(str(self.folder / "store"))
            return DistTransport(node, links.neighbours, codec, mailbox, store)
        link = connect_site(links, {}, lambda _: None)(codec, mailbox)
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
        links = self.links(node)
        connect = partial(self.connect, links)
        # Under gloo nothing hands a roster on.
        membership = links.membership if self.transport == "grpc" else None
        peer = self.schedule.start(
            node,
            links.neighbours,
            self.folder,
            connect,
            lambda: self.now,
            _NETWORK,
            membership=membership,
        )
        assert peer.finished.round >= self.committed[node], f"node {node} lost a finished round"
        try:
            self.train(node, peer)
        except Unfinished:
            peer.record_end(finished=False)
            return
        except RunError:
            if not (self.schedule.is_revoked(node) and peer.transport.exclusion()):
                raise
            peer.record_end(finished=False)
            return
        peer.record_end(finished=True)
        peer.leave()

    def train(self, node, peer):
        while peer.finished.round < ROUNDS:
            if self.under(node, "pre-empt"):
                peer.record_end(finished=False)
                peer.leave()
                os.kill(os.getpid(), signal.SIGKILL)
            peer.begin_round()
            time.sleep(self.schedule.training_time(self.now, node) * SCALE)
            peer.take_update(trained(peer))
            if self.under(node, "full disk"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            peer.send()
            peer.receive_and_mix()
            peer.finish_round()
            self.committed[node] = peer.finished.round
        while not peer.has_closed:
            peer.begin_closing_round()
            peer.send()
            peer.receive_and_mix()
            peer.finish_round()
        peer.conclude()

    def supervise(self, group):
        children, done, changes_at = {}, set(), self.schedule.changes_at
        while not self.schedule.survivors <= done:
            assert self.now < LONGEST, f"of the live nodes, only {sorted(done)} finish"
            if self.now >= changes_at:
                self.hand_roster(2, self.schedule.change.other)
                changes_at = LONGEST
            for node in self.schedule.neighbours.keys() - done:
                child, dead = children.get(node), self.under(node, "kill", "restart", "join")
                if child is None:
                    if not dead and not self.under(node, "full disk", "pre-empt"):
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
