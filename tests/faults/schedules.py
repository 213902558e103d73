"""What a schedule is, the peer that it is run on, and what must hold at its end."""

import time
from dataclasses import dataclass, replace

import networkx as nx
import torch
from torch import nn

from peerward.core import event_log, events
from peerward.core.machine import CPU
from peerward.core.state import State
from peerward.defences.base import NodeContext, RuleOptions
from peerward.defences.classic.average import Mean
from peerward.net.messages import NetworkOptions
from peerward.peer.hook import Hook
from peerward.peer.memory import Memory
from peerward.peer.spec import NodeSpec, StudySpec
from peerward.peer.startup import start_node
from peerward.runs import checkpoint
from peerward.runs.store import Store
from peerward.study.options import StudyOptions
from peerward.tasks.base import Recipe
from peerward.tasks.working_models import WorkingModels

ROUNDS = 16
NETWORK = NetworkOptions(deadline=10, patience=6, startup=60)
CLOSING_ROUNDS = 40
# No wait is longer than `startup`, or than two deadlines in a round, and no fault outlasts 100 s. A
# pause ends within `startup`, and can then begin at the next of at most six sites.
LONGEST = 100 + 7 * NETWORK.startup + (ROUNDS + CLOSING_ROUNDS) * (2 * NETWORK.deadline + 5)
KINDS = ("kill", "restart", "pre-empt", "freeze", "partition", "delay", "slow", "full disk", "lie")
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

    def note(self, event):
        super().note(replace(event, extra=event.extra | {"at": self._clock()}))


class Witness(Hook):
    """Logs the states that a node sends and is given, exactly."""

    def received(self, node, collected):
        sent = node.memory.sent
        if sent.state:
            vector = sent.change.copy if sent.change else sent.state.vector
            facts = {"number": sent.round, "values": str(vector.tolist())}
            node.store.note(events.of_kind("sent", facts))
        for sender, message in collected.messages.items():
            values = message.state and str(message.state.vector.tolist())
            facts = {"sender": sender, "number": message.round, "values": values}
            node.store.note(events.of_kind("given", facts))


@dataclass
class Schedule:
    """Both dicts are by node. `training` is the time that it trains in each round.

    A `change` of members is roster 2, which is handed to its `other` alone. A node that joins
    starts at that time and knows only `other`. One that is revoked goes on running.

    A node that is pre-empted says goodbye, and one that restarts does not. With two `runs`, each
    node that finishes the first begins the second, under the next of the `names`.
    """

    neighbours: dict
    training: dict
    faults: list
    wire: str = "exact"
    change: Fault | None = None
    attendance: int = 1
    closing_rounds: int = 0
    dials_out: int | None = None
    runs: int = 1
    names: tuple = ("", "")

    @classmethod
    def draw(cls, rng, kinds=KINDS, changes=("join", "revoke", None)):
        count = rng.randint(2, 6)
        graph = rng.choice([nx.path_graph, nx.complete_graph, nx.cycle_graph])(count)
        neighbours = {node: tuple(sorted(graph[node])) for node in graph}
        training, faults = {node: rng.choice([1, 1.5, 2]) for node in graph}, []
        for _ in range(rng.randint(1, 3)):
            kind, node, begins = rng.choice(kinds), rng.choice(list(graph)), rng.uniform(0, 20)
            ends = float("inf") if kind == "kill" else begins + rng.uniform(1, 80) * rng.random()
            faults.append(Fault(kind, node, rng.choice(neighbours[node]), begins, ends))
        kind, node, at = rng.choice(changes), rng.choice(list(graph)), rng.uniform(2, 14)
        span = (0, at) if kind == "join" else (at, float("inf"))
        change = kind and Fault(kind, node, rng.choice(neighbours[node]), *span)
        faults += [change] if change else []
        return cls(neighbours, training, faults, rng.choice(["exact", "compact"]), change)

    def among_sites(self, rng, runs=(1, 1, 2)):
        """The same schedule with what only sites have."""
        return replace(
            self,
            attendance=rng.choice([1, 2, 2]),
            closing_rounds=rng.choice([0, CLOSING_ROUNDS]),
            # A newcomer must be able to dial its one contact.
            dials_out=None
            if self.change
            else rng.choice([None, rng.choice(list(self.neighbours))]),
            runs=1 if self.change else rng.choice(runs),
            names=rng.choice([("", ""), ("first", "second")]),
        )

    @property
    def changes_at(self):
        change = self.change
        return float("inf") if not change else change.begins or change.ends

    def is_newcomer(self, node):
        return bool(self.change and (self.change.kind, self.change.node) == ("join", node))

    def is_revoked(self, node):
        return bool(self.change and (self.change.kind, self.change.node) == ("revoke", node))

    def listed(self, node, roster):
        """A node's neighbours under that roster. Only a newcomer is without one."""
        if not roster:
            return (self.change.other,)
        return tuple(n for n in self.neighbours[node] if roster == 2 or not self.is_newcomer(n))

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

    def start(
        self,
        node,
        neighbours,
        folder,
        connect,
        clock,
        network=NETWORK,
        run=0,
        status_clock=time.time,
        membership=None,
    ):
        model, network = _MODELS.model, network.model_copy(update={"wire": self.wire})

        def rule(secret):
            context = NodeContext(node, neighbours, frozenset(), Recipe(), _MODELS, list, secret)
            return Mean(RuleOptions(name="mean"), context), context

        def first():
            return _MODELS.schema.read(model)

        home = home_of(folder, node, run)
        options = StudyOptions(run=self.names[run], attendance=self.attendance)
        spec = NodeSpec(
            node,
            neighbours,
            "honest",
            _MODELS,
            first,
            rule,
            str(home),
            0,
            network,
            ROUNDS,
            closing_rounds=self.closing_rounds,
            study=StudySpec(options, membership, is_site=True, clock=status_clock),
        )
        store = TimedStore(home, node, clock)
        memory = Memory(spec, store.saved(_MODELS.device), store.folder)
        peer = start_node(memory, store, connect, Witness())
        peer.resend()
        return peer

    def check_logs(self, folder, scale):
        """Returns whether a node was dropped within a limit that the threat model states.

        A node waits two deadlines at most, so whoever holds it for both makes it miss its other
        neighbours' two. And a node follows the round that most of its neighbours claim.
        """
        on_edges = {f.other for f in self.faults if f.kind in ("partition", "delay")}
        struck, held = {fault.node for fault in self.faults} | on_edges, False
        logs = {
            node: event_log.read(folder / str(node) / event_log.LOG) for node in self.neighbours
        }
        waits = {
            (node, event.round): event.data["seconds"]["wait"] / scale
            for node, log in logs.items()
            for event in log
            if event.kind == "round"
        }
        logs = {node: _of_training(log) for node, log in logs.items()}
        missed = {
            node: {
                (e.data["sender"], e.round)
                for e in log
                if e.kind == "missing" and e.data["reason"] != "finished"
            }
            for node, log in logs.items()
        }
        self._check_states(logs)
        self._check_endings(logs)
        for run in range(self.runs):
            self._check_one_model(folder, run)
        if self.change:
            self._check_change(logs)
        for node in self.survivors:
            numbers = [event.round for event in logs[node] if event.kind == "round"]
            assert numbers == sorted(set(numbers)), "a log has a round twice"
            assert not _has(logs[node], "done") or numbers[-1] == ROUNDS, "a log lacks a round"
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

    def _check_endings(self, logs):
        """A site stops unfinished only if all its neighbours were out of its reach."""
        for node in self.survivors:
            if not _has(logs[node], "done"):
                assert self.attendance > 1 and _has(logs[node], "stopped"), f"{node} has no end"
                struck = {n for f in self.faults for n in (f.node, f.other)}
                for other in self.neighbours[node]:
                    is_unfinished = not _has(logs[other], "done")
                    assert {node, other} & struck or is_unfinished, f"{node} stopped beside {other}"

    def _check_one_model(self, folder, run):
        """Honest sites with status 0 hold one model. With no fault, all of them do."""
        liars = {fault.node for fault in self.faults if fault.kind == "lie"}
        models = {}
        for node in self.neighbours.keys() - liars if self.closing_rounds else ():
            home = home_of(folder, node, run)
            log = event_log.read(home / event_log.LOG)
            results = [event for event in log if event.kind == "result"]
            if _has(log, "done") and results[-1].is_one_model:
                models[node] = checkpoint.latest(home, CPU)["node"]["state"]["vector"].tolist()
        assert len(set(map(str, models.values()))) <= 1, f"status 0 with {models}"
        is_calm = all(fault.kind == "delay" for fault in self.faults)
        if self.closing_rounds and is_calm:
            assert models.keys() == self.neighbours.keys(), f"only {list(models)} have status 0"

    def _check_states(self, logs):
        """A node is given exactly what was sent, and a compact link is repaired in four rounds."""
        lossy = {
            f.node for f in self.faults if f.kind in ("kill", "restart", "pre-empt", "full disk")
        }
        for sender in logs.keys() - lossy:  # The others' logs lack the rounds that were broken off.
            sent = {e.data["number"]: e.data["values"] for e in logs[sender] if e.kind == "sent"}
            for node in self.neighbours[sender]:
                withheld = set()
                for given in (e.data for e in logs[node] if e.kind == "given"):
                    if given["sender"] != sender or given["number"] not in sent:
                        continue
                    assert given["values"] in (None, sent[given["number"]]), "copies differ"
                    withheld = set() if given["values"] else withheld | {given["number"]}
                    assert len(withheld) <= 4, f"node {node} is no longer sent states"

    def _check_change(self, logs):
        change = self.change
        struck = {n for f in self.faults if f is not change for n in (f.node, f.other)}
        # A liar can send its neighbours to the last round before a newcomer has come.
        struck |= {n for f in self.faults if f.kind == "lie" for n in self.neighbours[f.node]}
        for node in self.neighbours[change.node]:
            came = [e.round for e in logs[node] if e.kind == "roster" and e.data["number"] == 2]
            given = (e for e in logs[node] if e.kind == "given" and e.data["values"])
            rounds = [e.round for e in given if e.data["sender"] == change.node]
            if change.kind == "revoke" and came:
                assert max(rounds, default=0) <= came[0], f"node {node} heard a revoked node"
            if node == change.other and not {node, change.node} & struck:
                # A node that the roster has left alone stops in that round, which is not logged.
                is_alone = self.attendance > 1 and not _has(logs[node], "done")
                assert came or (is_alone and change.kind == "revoke"), "a roster was not followed"
                # A site that has never come up holds its neighbours, and theirs, for `startup`.
                have_started = all(f.begins > 1 for f in self.faults if f is not change)
                is_due = change.kind == "join" and came[0] <= 8 and have_started
                assert rounds or not is_due, "a newcomer is not heard"

    def _among_liars(self, node):
        liars = {fault.node for fault in self.faults if fault.kind == "lie"}
        lying = liars & set(self.neighbours[node])
        absent = {f.node for f in self.faults if f.kind != "lie"} - lying
        return len(lying) > len(set(self.neighbours[node]) - lying - absent)

    def _check_down(self, event, waited, their_log):
        """Once its faults have been over for `patience`, a link must be back."""
        ends, link = event.data["at"], {event.node, event.data["sender"]}
        if any(map(self.is_newcomer, link)):  # It learns of its links from its one contact.
            link.add(self.change.other)
        since = ends - waited - NETWORK.patience - 1
        recent = (f for f in self.faults if f.begins <= ends and f.ends >= since)
        struck = any(
            {f.node, f.other} <= link if f.kind == "partition" else f.node in link for f in recent
        )
        ended = (e for e in their_log if e.round == ROUNDS or e.kind == "stopped")
        finished = any(e.data.get("at", 0) <= ends for e in ended)
        assert struck or finished, f"a link stays dead: {event}"


def home_of(folder, node, run):
    return folder / (f"{node}-again" if run else str(node))


def _has(log, kind):
    return any(event.kind == kind for event in log)


def _of_training(log):
    """Without whom the node missed in its closing rounds, which have the last round's number."""
    last = next(
        (at for at, e in enumerate(log) if e.kind == "round" and e.round == ROUNDS), len(log)
    )
    return [event for at, event in enumerate(log) if at <= last or event.kind != "missing"]


def trained(peer):
    return State(peer.state.vector + torch.rand(len(peer.state.vector)), peer.state.extras)
