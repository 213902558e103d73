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
from peerward.core.errors import Unfinished
from peerward.core.events import RosterFollowed
from peerward.core.refusal import Refused
from peerward.net.liveness import MAX_HOPS, Cause, State
from peerward.net.messages import Form
from peerward.net.peer_pb2 import Header
from peerward.net.transport import Transport
from peerward.net.waiting import all_near, majority_round
from peerward.peer import node as peer_node
from peerward.peer import participation
from peerward.runs import checkpoint
from peerward.study.board import Board, lines_of

STEP = 0.5
_MEMBERS = participation.Participation.members


class Unnamed(Exception):
    """Two unnamed runs have mixed, within the limit that the docs state."""


class Wire(Transport):
    def __init__(self, neighbours, codec, mailbox, clock):
        super().__init__(neighbours, codec, mailbox)
        self.clock, self.began, self.is_fresh = clock, clock(), mailbox.round <= 1
        self.has_finished = False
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
        for node, queue in self.queues.items():
            if node not in self.mailbox.run.finished:
                queue.append(message)

    def share(self, board):
        self.board = board

    def finish(self):
        self.mailbox.run.finish()
        self.has_finished = True

    def frontier(self):
        is_early = self.is_fresh and self.clock() - self.began < NETWORK.patience
        counted = (node for node in self._reachable() if is_early or node in self.positions)
        return majority_round([self.positions.get(node, 0) for node in counted])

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
    run: int = 0
    done: bool = False


@dataclass
class World:
    schedule: Schedule
    folder: Path
    rng: random.Random
    now: float = 0.0
    nodes: list = field(default_factory=list)
    met: list = field(default_factory=list)

    def under(self, node, *kinds):
        return self.schedule.under(self.now, node.id, *kinds)

    def between(self, a, b, kind):
        return self.schedule.between(self.now, a.id, b.id, kind)

    def start(self, node):
        def clock():
            return self.now

        def connect(codec, mailbox):
            mailbox._clock = clock
            mailbox._changed.wait = _hangs
            mailbox.allow_startup(NETWORK.patience if mailbox.round > 1 else NETWORK.startup)
            return Wire(neighbours, codec, mailbox, clock)

        neighbours = self.schedule.listed(node.id, node.roster)
        node.peer = self.schedule.start(
            node.id, neighbours, self.folder, connect, clock, run=node.run, status_clock=clock
        )
        if node.roster == 2:
            self.follow(node)
        assert node.peer.finished.round >= node.committed, f"node {node.id} lost a finished round"
        node.boots, node.work = node.boots + 1, self.life(node)

    def members(self, site):
        """Where the members change, sites have a roster, which lists them all."""
        schedule, roster = self.schedule, self.nodes[site.board.own.site].roster
        if not (schedule.change and roster):
            return _MEMBERS.fget(site)
        is_left_out = schedule.is_revoked if roster == 2 else schedule.is_newcomer
        return {node for node in schedule.neighbours if not is_left_out(node)}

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
        while peer.finished.round < ROUNDS or not peer.has_closed:
            if peer.finished.round < ROUNDS:
                peer.begin_round()
                yield from range(round(self.schedule.training_time(self.now, node.id) / STEP))
                peer.take_update(trained(peer))
            else:
                peer.begin_closing_round()
                yield
            peer.send()
            while peer.transport.mailbox.must_wait(peer.transport.neighbours):
                peer.transport.mailbox.wait(STEP)
                peer.store._seconds["wait"] += STEP
                yield
            writer = _disk_is_full if self.under(node, "full disk") else checkpoint.save_file
            with mock.patch.object(checkpoint, "save_file", writer):
                peer.receive_and_mix()
                peer.finish_round()
            node.committed = peer.finished.round
        closing = peer.study.closing
        if closing:
            closing.announce()
        yield from _until(lambda: not any(peer.transport.queues.values()), NETWORK.patience)
        peer.transport.finish()
        yield from _until(lambda: not closing or closing.knows_outcome(), NETWORK.deadline)
        peer.conclude()
        self.leave(node, finished=True)
        node.run, node.committed = node.run + 1, 0
        node.done = node.run == self.schedule.runs

    def leave(self, node, finished):
        node.peer.record_end(finished)
        node.peer.leave()
        for other in node.peer.transport.neighbours:
            self.carry(node, self.nodes[other], is_last=True)
        node.peer = None

    def is_same_run(self, sender, receiver):
        ours, theirs = (each.peer.transport.mailbox.run for each in (sender, receiver))
        try:
            theirs.check(sender.id, ours.name, ours.incarnation, ours.finished.get(receiver.id, 0))
            ours.check(receiver.id, theirs.name, theirs.incarnation)
        except Refused:
            return False
        if sender.run != receiver.run:
            # Nothing but a name tells two runs apart to sites that never met in the first.
            assert not ours.name and {sender.id, receiver.id} not in self.met, "two runs mix"
            raise Unnamed
        if (
            not sender.run
            and {sender.id, receiver.id} not in self.met
            and sender.id in receiver.peer.transport.positions
            and receiver.id in sender.peer.transport.positions
        ):
            self.met.append({sender.id, receiver.id})
        return True

    def carry(self, sender, receiver, is_last=False):
        """One step of what passes from a running node to its neighbour."""
        wire = sender.peer.transport
        silent = self.under(receiver, "freeze") or self.between(sender, receiver, "partition")
        if silent or receiver.peer is None or not self.is_same_run(sender, receiver):
            # A site that only dials out has no port whose closing would be noticed.
            silent |= receiver.id == self.schedule.dials_out
            wire.failing[receiver.id] += STEP
            if wire.failing[receiver.id] > (NETWORK.patience if silent else 2):
                wire.mailbox.lost(receiver.id, Cause.UNREACHABLE)
            return
        wire.failing[receiver.id] = 0
        if not self.admits(sender, receiver):
            return
        if self.between(sender, receiver, "delay") and self.rng.random() < 0.7 and not is_last:
            return
        theirs, box = receiver.peer.transport, receiver.peer.transport.mailbox
        versions = theirs.board.versions()
        theirs.board.has_answered(sender.id)
        theirs.board.take(lines_of(wire.board.newer_than(versions), versions).values(), sender.id)
        position, hops = wire.mailbox.round, wire.mailbox.policy.starting_hops()
        if self.under(sender, "lie"):
            position, hops = self.rng.randint(1, ROUNDS), self.rng.randint(1, MAX_HOPS)
        theirs.positions[sender.id] = position if position <= box.rounds else 0
        box.run.heard(sender.id, wire.mailbox.run.incarnation, wire.has_finished)
        if wire.has_finished:
            theirs.queues[sender.id].clear()
            box.lost(sender.id, Cause.FINISH)
        elif is_last:
            box.lost(sender.id)
        else:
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
            if self.under(node, "pre-empt") and node.peer:
                self.leave(node, finished=False)
            if self.under(node, "kill", "restart", "join", "pre-empt"):
                node.peer = None
            elif not node.done and not self.under(node, "freeze"):
                if node.peer is None and not self.under(node, "full disk"):
                    self.start(node)
                is_due = self.now >= self.schedule.changes_at and node.roster < 2
                if is_due and node.peer and node.id == self.schedule.change.other:
                    self.follow(node)
                for other in node.peer.transport.neighbours if node.peer else ():
                    self.carry(node, self.nodes[other])
                if node.peer:
                    node.peer.study.site.beat()
                # A site saves what it has heard every second, which matters only to a next run.
                if node.peer and self.schedule.runs > 1 and self.now % 1 == 0:
                    node.peer.study.site.save()
                try:
                    next(node.work if node.peer else iter(()), None)
                except Unfinished:
                    node.peer.record_end(finished=False)
                    node.done, node.peer = True, None
                except RunError:
                    node.peer = None


def _until(is_so, seconds):
    for _ in range(round(seconds / STEP)):
        if not is_so():
            yield


def _hangs(*_):
    raise AssertionError("a node waits although its policy has said that it need not")


def _disk_is_full(_tensors, path, _metadata):
    path.write_bytes(b"half")
    raise OSError(errno.ENOSPC, "No space left on device")


def run(schedule, folder, rng):
    nodes = [Node(node, roster=int(not schedule.is_newcomer(node))) for node in schedule.neighbours]
    world = World(schedule, folder, rng, nodes=nodes)
    # The loop above does the waiting and the heartbeats, on its own clock.
    with (
        mock.patch.object(Board, "wait_until"),
        mock.patch.object(participation.Participation, "members", property(world.members)),
        mock.patch.object(participation.threading, "Thread"),
    ):
        while not all(world.nodes[node].done for node in schedule.survivors):
            world.step()
            assert world.now < LONGEST * schedule.runs, "a live node does not finish"
