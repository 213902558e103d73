"""A peer takes a model that somebody else trains, swaps it with its neighbours, and mixes back
what passes its rule. It owns no training loop.

A round is `begin_round`, `take_update` and `steps`. A user's loop gets all three from `sync`. The
experiment trainer calls them itself, since the simulator must turn to the other nodes at each wait.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from peerward.core.errors import InputError, RunError, listed
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import State
from peerward.defences import mixing
from peerward.defences.base import NodeContext, Round, Rule, Verdict
from peerward.defences.blocks import distance, length
from peerward.defences.classic.average import Alone
from peerward.net.messages import Collected, Message, NetworkOptions
from peerward.net.transport import Transport
from peerward.runs.checkpoint import damaged
from peerward.runs.kept import Kept
from peerward.runs.store import Store
from peerward.runs.stored import CHECKPOINT
from peerward.tasks.working_models import WorkingModels

# However fast a neighbour misbehaves, its refusals reach the log as one count this often.
_REFUSALS_EVERY = 1.0


@dataclass(frozen=True, eq=False)
class PeerSpec:
    """All that makes a peer, whoever starts it. `rule` takes the node's secret."""

    id: int
    neighbours: tuple[int, ...]
    role: str
    model: nn.Module
    models: WorkingModels
    # This is a function, so that a first state that nothing else holds is freed after a round.
    first_state: Callable[[], State]
    rule: Callable[[str], tuple[Rule, NodeContext]]
    secret: str
    seed: int
    network: NetworkOptions
    last_round: int
    kept: Kept = field(default_factory=Kept)
    description: Mapping[str, Any] = field(default_factory=dict)


class Peer:
    """One node. Scripts get one from `peerward.join`, and use `sync`, `rounds_done`, `id`,
    `neighbours` and `close`. `startup.start_peer` is the only place that makes one."""

    transport: Transport

    def __init__(self, spec: PeerSpec, store: Store, saved: dict[str, Any] | None) -> None:
        self.id, self.neighbours = spec.id, spec.neighbours
        self.spec, self.store, self.schema = spec, store, spec.models.schema
        self.rule, self.context = spec.rule(saved["secret"] if saved else spec.secret)
        self.state = self._start = spec.first_state()
        # `round` is the number of the last finished round, and `rounds_done` counts those that this
        # node ran. They differ once it has skipped rounds to catch up. Messages are numbered
        # `offset` higher, where it has adopted a neighbour's numbering without skipping any.
        self.round = self.rounds_done = self.offset = 0
        self.has_mixed = False
        self._isolation = ""
        self._causes: dict[int | None, str] = {}
        self.sent: Message | None = None
        self._number = 0
        self._trained = self._sends = self._counted = self._closed = False
        self._constants: list[str] = []
        self._record: dict[str, Any] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._logged = self._reported = time.monotonic()
        if saved:
            try:
                self._restore(saved)
            except (KeyError, TypeError, AttributeError) as error:
                raise damaged(store.folder / CHECKPOINT, repr(error)) from None

    def sync(self) -> dict[int, Verdict]:
        """Swaps the model with the neighbours, and mixes what passes into it, in place.

        Returns the verdict on each neighbour whose state arrived.
        """
        if self._closed:
            raise RunError("This peer has been closed. Call sync() within its `with` block.")
        with torch.inference_mode(False):
            trained = self.schema.read(self.spec.model)
            self.begin_round()
            self.take_update(trained)
            for _ in self.steps():
                pass
            if self.state is not trained:
                self.schema.load(self.spec.model, self.state.vector, self.state.extras)
        torch.clear_autocast_cache()
        # The neighbours' next states can then arrive while this node trains.
        self.transport.open(self.round + self.offset + 1)
        return self._verdicts

    def close(self, finished: bool = True) -> None:
        """Saves the model, and tells the neighbours not to wait for this node any more."""
        if self._closed:
            return
        self._closed = True
        try:
            self._save_model(finished)
            if not finished:
                self.store.interrupt(self.round)
            elif self.isolation:
                self.store.end(isolated=self.isolation)
            else:
                self.store.end()
        finally:
            # A round that was broken off has nothing in it that a neighbour needs.
            self.transport.close(flush=self._number == self.round)

    @property
    def isolation(self) -> str | None:
        """Why the node has only ever trained by itself, if that is so."""
        if self.has_mixed or not self.round:
            return None
        return self._isolation or "has mixed with nobody"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close(finished=error is None)

    def _save_model(self, finished: bool) -> None:
        if finished:
            self.store.save_model(self.spec.models.load(self.state.vector, self.state.extras))

    def record_start(self) -> None:
        """A first checkpoint keeps the node's secret, and shows at once that the disk works."""
        if self.round:
            self.store.flush()
        else:
            self.store.commit(lambda: self.snapshot(0, 0))

    def resend(self) -> None:
        """After a restart, a neighbour may be one round behind and still need the last message."""
        if self.sent:
            self.transport.publish(self.sent)

    def begin_round(self) -> int:
        """Returns the round's number. A node that is behind goes to where its neighbours are, and
        sends no state in that round.

        Unless all of several neighbours say so, it adopts only the number, and keeps every round of
        its training. Its own state stays in the mix, unless it has never finished a round.
        """
        frontier = min(self.transport.frontier(), self.spec.last_round)
        self._number, behind = self.round + 1, self._is_behind(frontier)
        if behind:
            self.store.note("catch-up", to=frontier)
            if self.transport.all_vouch(frontier):
                self._number = frontier - self.offset
            self.offset = frontier - self._number
        self.store.round = self._number
        self.transport.open(self._number + self.offset)
        self._start, self._record, self._verdicts, self.sent = self.state, {}, {}, None
        self._sends, self._counted = not behind, not behind or self.rounds_done > 0
        self._trained = False
        return self._number

    def _is_behind(self, frontier: int) -> bool:
        """Neighbours that are in step are at most one round apart."""
        return frontier >= self.round + self.offset + 3

    def take_update(self, trained: State, **facts: Any) -> None:
        """The state after this round's training. `facts` go into the round's event."""
        start = self._start.vector
        norm = distance(self.schema.weights(trained.vector), self.schema.weights(start))
        if fault := self._fault(trained.vector, norm):
            self.store.note("warning", text=f"training ended in {fault} and was undone")
            self.sit_out()
            return
        self.state, self._trained = trained, norm > 0
        self._record = {**facts, "update_norm": norm}
        if self._trained:
            self._constants = mixing.unchanged_buffers(self.schema, start, trained.vector)

    def sit_out(self) -> None:
        """The node sends no state in this round, and still mixes."""
        self._sends = self._counted = False

    def steps(self, evaluate: Callable[[], None] | None = None) -> Iterator[None]:
        """The rest of the round. It pauses before each wait for other nodes."""
        yield from self._send()
        collected = self._collect(self.neighbours)
        for sender, reason in collected.missing.items():
            self.store.note("missing", sender=sender, reason=reason)
        self._note_isolation(collected)
        self._mix(collected)
        for sender, reason in collected.missing.items():
            if reason == "invalid":
                self._verdicts[sender] = Verdict(0.0, True, "its state was not valid")
        if evaluate:
            evaluate()
        self._finish(len(vectors_of(collected)))

    def _note_isolation(self, collected: Collected) -> None:
        """A state that the rule refuses has still arrived, so that is no isolation."""
        self.has_mixed |= bool(collected.messages) or not self.expects_to_mix()
        if not self.has_mixed and not self._isolation:
            self._note_refusals()
            causes = (
                f"node {n} ({self._causes.get(n, why)})" for n, why in collected.missing.items()
            )
            self._isolation = (
                f"has mixed with nobody, as it got no usable state from {listed(causes, 4)}"
            )
            self.store.note("warning", text=self._isolation)

    def expects_to_mix(self) -> bool:
        return bool(self.neighbours) and not isinstance(self.rule, Alone)

    def _send(self) -> Iterator[None]:
        self._publish(self.state if self._sends else None, self.rule.evidence())
        yield
        yield

    def _publish(self, state: State | None, evidence: tuple[bytes, ...]) -> None:
        self.sent = Message(self.id, self._number + self.offset, state, evidence)
        with self.store.timing("send"):
            self.transport.publish(self.sent)

    def _collect(self, senders: Collection[int]) -> Collected:
        self._reported = time.monotonic()
        with self.store.timing("wait"):
            return self.transport.collect(senders, self._while_waiting)

    def _while_waiting(self, awaited: frozenset[int]) -> None:
        now = time.monotonic()
        if now - self._reported > self.spec.network.patience:
            self._reported = now
            self.store.note("waiting", senders=sorted(awaited))
        if now - self._logged > _REFUSALS_EVERY:
            self._note_refusals()
            self.store.flush()

    def _note_refusals(self) -> None:
        self._logged = time.monotonic()
        for refused in self.transport.mailbox.refusals():
            self.store.note("dropped", **vars(refused))
            if refused.sender in self.neighbours:
                self._causes[refused.sender] = refused.detail

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of the round, and gives it random draws of its own."""
        seed = derive(self.spec.seed, self.id, self._number, name)
        with self.store.timing(name), seeded(seed, self.spec.models.device):
            yield

    def _mix(self, collected: Collected) -> None:
        arrived = vectors_of(collected)
        view = Round(
            self._number,
            self._start.vector,
            self.state.vector,
            {node: arrived[node] for node in self.context.neighbours if node in arrived},
            self._counted,
            self._trained,
            {node: message.evidence for node, message in collected.messages.items()},
        )
        audits = self.id in self.context.defenders
        with self.phase("audit" if audits else "mix"), self.spec.models.auditing():
            decision = mixing.mix(self.rule, self.schema, view, self._constants)
        for kind, data in decision.notes:
            self.store.note(kind, **data)
        self._verdicts = dict(decision.verdicts)
        self._record["neighbours"] = {
            node: {key: value for key, value in asdict(verdict).items() if value or value == 0.0}
            for node, verdict in decision.verdicts.items()
        }
        norm = length(self.schema.weights(decision.vector))
        if self._fault(decision.vector, norm):
            self.store.note("warning", text="the mixed state was not finite, so it kept its own")
        else:
            self.state, self._record["norm"] = State(decision.vector, self.state.extras), norm

    def _fault(self, vector: Tensor, norm: float) -> str | None:
        """A finite norm shows that the weights are finite, which saves a pass over them."""
        proven = math.isfinite(norm) and not self.schema.statistics
        return None if proven else self.schema.fault(vector)

    def _finish(self, received: int) -> None:
        sent = len(self.neighbours) if self.sent and self.sent.state else 0
        size = self.transport.codec.size
        if "norm" not in self._record:
            self._record["norm"] = length(self.schema.weights(self.state.vector))
        self._record |= {"bytes_received": received * size, "bytes_sent": sent * size}
        self.store.note("round", **self._record, seconds=self.store.take_seconds())
        self._note_refusals()
        self.store.commit(lambda: self.snapshot(self._number, self.rounds_done + 1))
        self.round, self.rounds_done, self._start = self._number, self.rounds_done + 1, self.state

    def snapshot(self, number: int, rounds_done: int) -> dict[str, Any]:
        """Everything needed to go on after that round, with what was sent in it."""
        sent = self.sent and {
            "state": self.sent.state and vars(self.sent.state),
            "evidence": [torch.tensor(np.frombuffer(b, np.uint8)) for b in self.sent.evidence],
        }
        node = {
            "round": number,
            "rounds_done": rounds_done,
            "offset": self.offset,
            "has_mixed": self.has_mixed,
            "state": vars(self.state),
            "sent": sent,
            "constants": self._constants,
            "rule": self.rule.memory,
            "attack": {},
            "kept": self.spec.kept.state(),
        }
        return {"schema": self.schema.digest, "secret": self.context.secret, "node": node}

    def _restore(self, saved: dict[str, Any]) -> None:
        if saved["schema"] != self.schema.digest:
            raise InputError(
                f"The checkpoint in {self.store.folder} is of another model. Use the same model, "
                "with the same parameters frozen, or another folder."
            )
        node = saved["node"]
        self.round = self._number = node["round"]
        self.rounds_done = node.get("rounds_done", self.round)
        self.offset, self.has_mixed = node.get("offset", 0), node.get("has_mixed", self.round > 0)
        self.state = self._start = State(**node["state"])
        self._constants = node.get("constants", [])
        self.rule.memory = node["rule"]
        self.spec.kept.restore(node.get("kept", {}))
        if sent := node["sent"]:
            evidence = tuple(item.cpu().numpy().tobytes() for item in sent["evidence"])
            state = sent["state"] and State(**sent["state"])
            self.sent = Message(self.id, self.round + self.offset, state, evidence)


def vectors_of(collected: Collected) -> dict[int, Tensor]:
    return {node: m.state.vector for node, m in sorted(collected.messages.items()) if m.state}
