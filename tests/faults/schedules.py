"""What a schedule is, the peer that it is run on, and what must hold at its end."""

from dataclasses import dataclass

import networkx as nx
from torch import nn

from peerward.core import events
from peerward.core.state import State
from peerward.defences.base import NodeContext, RuleOptions
from peerward.defences.classic.average import Mean
from peerward.net.messages import NetworkOptions
from peerward.peer import Peer, PeerSpec
from peerward.runs.store import Store
from peerward.startup import start_peer
from peerward.tasks.base import Recipe
from peerward.tasks.working_models import WorkingModels

ROUNDS = 16
NETWORK = NetworkOptions(deadline=10, patience=6, startup=60)
# No wait is longer than `startup`, or than two deadlines in a round, and no fault outlasts 100 s.
LONGEST = 100 + NETWORK.startup + ROUNDS * (2 * NETWORK.deadline + 5)
KINDS = ("kill", "restart", "freeze", "partition", "delay", "slow", "full disk", "lie")
_MODELS = WorkingModels(nn.Linear(2, 1), None)


@dataclass
class Fault:
    kind: str
    node: int
    other: int
    begins: float
    ends: float


class TimedStore(Store):
    """Events carry the schedule's own time."""

    def __init__(self, folder, node, clock):
        super().__init__(folder, node)
        self._clock = clock

    def note(self, kind, **data):
        super().note(kind, at=self._clock(), **data)


@dataclass
class Schedule:
    """Both dicts are by node. `training` is the time that it trains in each round."""

    neighbours: dict
    training: dict
    faults: list

    @classmethod
    def draw(cls, rng, kinds=KINDS):
        count = rng.randint(2, 6)
        graph = rng.choice([nx.path_graph, nx.complete_graph, nx.cycle_graph])(count)
        neighbours = {node: tuple(sorted(graph[node])) for node in graph}
        training, faults = {node: rng.choice([1, 1.5, 2]) for node in graph}, []
        for _ in range(rng.randint(1, 3)):
            kind, node, begins = rng.choice(kinds), rng.choice(list(graph)), rng.uniform(0, 20)
            ends = float("inf") if kind == "kill" else begins + rng.uniform(1, 80) * rng.random()
            faults.append(Fault(kind, node, rng.choice(neighbours[node]), begins, ends))
        return cls(neighbours, training, faults)

    @property
    def survivors(self):
        return self.neighbours.keys() - {f.node for f in self.faults if f.kind == "kill"}

    def under(self, now, node, *kinds):
        return any(f.node == node and f.kind in kinds for f in self._active(now))

    def training_time(self, now, node):
        return 2.5 * NETWORK.deadline if self.under(now, node, "slow") else self.training[node]

    def between(self, now, a, b, kind):
        return any(f.kind == kind and {f.node, f.other} == {a, b} for f in self._active(now))

    def _active(self, now):
        return (fault for fault in self.faults if fault.begins <= now < fault.ends)

    def start(self, node, folder, connect, clock, network=NETWORK):
        neighbours, model = self.neighbours[node], _MODELS.model

        def rule(secret):
            context = NodeContext(node, neighbours, frozenset(), Recipe(), _MODELS, list, secret)
            return Mean(RuleOptions(name="mean"), context), context

        def first():
            return _MODELS.schema.read(model)

        spec = PeerSpec(
            node, neighbours, "honest", model, _MODELS, first, rule, "", 0, network, ROUNDS
        )
        peer = start_peer(spec, TimedStore(folder / str(node), node, clock), connect, Peer)
        peer.resend()
        return peer

    def check_logs(self, folder, scale):
        """Returns whether a node was dropped within a limit that the threat model states.

        A node waits two deadlines at most, so whoever holds it for both makes it miss its other
        neighbours' two. And a node follows the round that most of its neighbours claim.
        """
        on_edges = {f.other for f in self.faults if f.kind in ("partition", "delay")}
        struck, held = {fault.node for fault in self.faults} | on_edges, False
        logs = {node: events.read(folder / str(node) / events.LOG) for node in self.neighbours}
        waits = {
            (node, event.round): event.data["seconds"]["wait"] / scale
            for node, log in logs.items()
            for event in log
            if event.kind == "round"
        }
        missed = {
            node: {(e.data["sender"], e.round) for e in log if e.kind == "missing"}
            for node, log in logs.items()
        }
        for node in self.survivors:
            numbers = [event.round for event in logs[node] if event.kind == "round"]
            assert numbers == sorted(set(numbers)) and numbers[-1] == ROUNDS, "a log lacks a round"
            for other, number in missed[node]:
                # Two nodes that have lost step go on missing each other until one has caught up.
                follows = (other, number - 1) in missed[node] or any(
                    lost == node and earlier < number for lost, earlier in missed[other]
                )
                if not {node, other} & struck and not follows:
                    held = waits.get((other, number - 1), 0) >= 2 * NETWORK.deadline - 2
                    held |= any(self._among_liars(each) for each in (node, other))
                    assert held, f"node {node} dropped timely node {other} in round {number}"
            for event in logs[node]:
                if event.kind == "missing" and event.data["reason"] == "down":
                    self._check_down(event, waits[node, event.round], logs[event.data["sender"]])
        return held

    def _among_liars(self, node):
        liars = {fault.node for fault in self.faults if fault.kind == "lie"}
        lying = liars & set(self.neighbours[node])
        absent = {f.node for f in self.faults if f.kind != "lie"} - lying
        return len(lying) > len(set(self.neighbours[node]) - lying - absent)

    def _check_down(self, event, waited, their_log):
        """Once its faults have been over for `patience`, a link must be back."""
        ends, link = event.data["at"], {event.node, event.data["sender"]}
        since = ends - waited - NETWORK.patience - 1
        recent = (f for f in self.faults if f.begins <= ends and f.ends >= since)
        struck = any(
            {f.node, f.other} == link if f.kind == "partition" else f.node in link for f in recent
        )
        finished = any(e.round == ROUNDS and e.data["at"] <= ends for e in their_log)
        assert struck or finished, f"a link stays dead: {event}"


def trained(peer):
    return State(peer.state.vector + 1, peer.state.extras)
