"""Real peers, mailboxes and checkpoints on a simulated network and clock.

The network here stands in for the gRPC links: it greets, retries and reports a neighbour
unreachable as the specification says.
"""

import errno
import random
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from faults.schedules import LONGEST, NETWORK, ROUNDS, Schedule, trained
from peerward import RunError
from peerward.core.events import RosterFollowed
from peerward.net.liveness import MAX_HOPS, Cause, State
from peerward.net.messages import Form
from peerward.net.peer_pb2 import Header
from peerward.net.refusal import Refused
from peerward.net.transport import Transport
from peerward.net.waiting import all_near, majority_round
from peerward.peer import node as peer_node
from peerward.runs import checkpoint

STEP = 0.5


class Wire(Transport):
    def __init__(self, neighbours, codec, mailbox):
        super().__init__(neighbours, codec, mailbox)
        self.queues = {node: deque(maxlen=2) for node in neighbours}
        self.positions, self.boots, self.failing = {}, {}, dict.fromkeys(neighbours, 0.0)
        self.latest, self.closed = None, False

    def follow(self, neighbours, revoked):
        self.neighbours = neighbours
        self.mailbox.set_members(neighbours)
        for node in set(neighbours) - self.queues.keys():
            self.queues[node], self.failing[node] = deque(filter(None, [self.latest]), 2), 0.0
        for node in revoked:
            self.mailbox.discard(node)
        self.mailbox.note(RosterFollowed(2, neighbours))

    def take(self, message):
        """As a link does, it offers a change, and then the whole copy if that is asked for."""
        if not (change := message.change):
            return message
        whole, offers = (Form.COPY, change.whole), [(Form.CHANGE, change.payload)]
        for form, payload in [whole] if change.payload is None else [*offers, whole]:
            header = Header(round=message.round, form=form, size=len(payload), base=change.base)
            with suppress(Refused):
                return self.codec.message(message.sender, header, torch.tensor(payload))
        raise AssertionError("a whole copy was refused")

    def publish(self, message):
        self.latest = message
        for queue in self.queues.values():
            queue.append(message)

    def frontier(self):
        return majority_round([self.positions.get(node, 0) for node in self._reachable()])

    def all_vouch(self, number):
        return all_near([self.positions.get(node, 0) for node in self._reachable()], number)

    def _reachable(self):
        return set(self.neighbours) - self.mailbox.policy.in_state(State.DOWN)

    def close(self, flush=True):
        self.closed = True


@dataclass
class Node:
    id: int
    peer: peer_node.Node | None = None
    work: object = None
    boots: int = 0
    committed: int = 0
    roster: int = 1
    done: bool = False


@dataclass
class World:
    schedule: Schedule
    folder: Path
    rng: random.Random
    now: float = 0.0
    nodes: list = field(default_factory=list)

    def under(self, node, *kinds):
        return self.schedule.under(self.now, node.id, *kinds)

    def between(self, a, b, kind):
        return self.schedule.between(self.now, a.id, b.id, kind)

    def start(self, node):
        def connect(codec, mailbox):
            mailbox._clock = lambda: self.now
            mailbox.allow_startup(NETWORK.patience if mailbox.round > 1 else NETWORK.startup)
            return Wire(neighbours, codec, mailbox)

        neighbours = self.schedule.listed(node.id, node.roster)
        node.peer = self.schedule.start(node.id, neighbours, self.folder, connect, lambda: self.now)
        if node.roster == 2:
            self.follow(node)
        assert node.peer.finished.round >= node.committed, f"node {node.id} lost a finished round"
        node.boots, node.work = node.boots + 1, self.life(node)

    def follow(self, node):
        node.roster, neighbours = 2, self.schedule.neighbours[node.id]
        node.peer.transport.follow(neighbours, filter(self.schedule.is_revoked, neighbours))

    def admits(self, sender, receiver):
        """Passes on the newer roster, and says whether the two may then talk."""
        for one, other in ((sender, receiver), (receiver, sender)):
            if one.roster == 2 and self.schedule.is_revoked(other.id):
                for near, far in ((one, other), (other, one)):
                    near.peer.transport.mailbox.lost(far.id)
                return False
            if one.roster == 2 > other.roster:
                self.follow(other)
        return sender.id in receiver.peer.transport.neighbours

    def life(self, node):
        """A trainer's loop, which yields wherever time passes."""
        peer = node.peer
        yield
        while peer.finished.round < ROUNDS:
            peer.begin_round()
            yield from range(round(self.schedule.training_time(self.now, node.id) / STEP))
            peer.take_update(trained(peer))
            peer.send()
            while peer.transport.mailbox.pending(peer.transport.neighbours):
                peer.transport.mailbox.wait(STEP)
                peer.store._seconds["wait"] += STEP
                yield
            with mock.patch.object(
                checkpoint,
                "save_file",
                _disk_is_full if self.under(node, "full disk") else checkpoint.save_file,
            ):
                peer.receive_and_mix()
                peer.finish_round()
            node.committed = peer.finished.round
        for _ in range(round(NETWORK.patience / STEP)):
            if any(peer.transport.queues.values()):
                yield
        peer.record_end(finished=True)
        peer.leave()
        node.done, node.peer = True, None

    def carry(self, sender, receiver):
        """One step of what passes from a running node to its neighbour."""
        wire = sender.peer.transport
        silent = self.under(receiver, "freeze") or self.between(sender, receiver, "partition")
        if silent or receiver.peer is None:
            wire.failing[receiver.id] += STEP
            if wire.failing[receiver.id] > (NETWORK.patience if silent else 2):
                wire.mailbox.lost(receiver.id, Cause.UNREACHABLE)
            return
        wire.failing[receiver.id] = 0
        if not self.admits(sender, receiver):
            return
        if self.between(sender, receiver, "delay") and self.rng.random() < 0.7:
            return
        theirs, box = receiver.peer.transport, receiver.peer.transport.mailbox
        position, hops = wire.mailbox.round, wire.mailbox.policy.starting_hops()
        if self.under(sender, "lie"):
            position, hops = self.rng.randint(1, ROUNDS), self.rng.randint(1, MAX_HOPS)
        theirs.positions[sender.id] = position if position <= ROUNDS else 0
        box.heard(sender.id, hops, position)
        box.see_frontier(theirs.frontier())
        queue = wire.queues[receiver.id]
        restarted = wire.boots.setdefault(receiver.id, receiver.boots) != receiver.boots
        if restarted and wire.latest and not queue:
            queue.append(wire.latest)
        wire.boots[receiver.id] = receiver.boots
        withholds = self.under(sender, "lie") and self.rng.random() < 0.9
        if queue and queue[0].round <= box.round and not withholds:
            box.accept(sender.id, queue[0].round, lambda: theirs.take(queue[0]))
            queue.popleft()

    def step(self):
        self.now += STEP
        for node in self.nodes:
            if self.under(node, "kill", "restart", "join"):
                node.peer = None
            elif not node.done and not self.under(node, "freeze"):
                if node.peer is None and not self.under(node, "full disk"):
                    self.start(node)
                is_due = self.now >= self.schedule.changes_at and node.roster < 2
                if is_due and node.peer and node.id == self.schedule.change.other:
                    self.follow(node)
                for other in node.peer.transport.neighbours if node.peer else ():
                    self.carry(node, self.nodes[other])
                try:
                    next(node.work if node.peer else iter(()), None)
                except RunError:
                    node.peer = None


def _disk_is_full(_tensors, path, _metadata):
    path.write_bytes(b"half")
    raise OSError(errno.ENOSPC, "No space left on device")


def run(schedule, folder, rng):
    nodes = [Node(node, roster=int(not schedule.is_newcomer(node))) for node in schedule.neighbours]
    world = World(schedule, folder, rng, nodes=nodes)
    while not all(world.nodes[node].done for node in schedule.survivors):
        world.step()
        assert world.now < LONGEST, "a live node does not finish"
