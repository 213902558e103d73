"""A peer takes a model that somebody else trains, swaps it with its neighbours, and mixes back
what passes its rule. It owns no training loop.

A round is `begin_round`, `take_update` and `steps`. A user's loop gets all three from `sync`. The
experiment trainer calls them itself, since the simulator must turn to the other nodes at each wait.
A closing round begins with `begin_closing_round`, and has no update.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError, RunError, listed
from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.rounding import Rounding
from peerward.core.seeds import derive
from peerward.core.state import State
from peerward.defences import mixing
from peerward.defences.base import NodeContext, Round, Rule, Verdict
from peerward.defences.blocks import distance, length
from peerward.defences.classic.average import Alone
from peerward.defences.lookup import policy_of
from peerward.defences.mixer import Mixer
from peerward.defences.slow_neighbours import SlowNeighbours
from peerward.net.copies import Copies
from peerward.net.mailbox import MAX_AGE
from peerward.net.messages import Collected, Message, NetworkOptions
from peerward.net.transport import Transport
from peerward.runs.checkpoint import damaged
from peerward.runs.isolation import Isolation
from peerward.runs.kept import Kept
from peerward.runs.store import Store
from peerward.runs.stored import CHECKPOINT
from peerward.tasks.working_models import WorkingModels

# However fast a neighbour misbehaves, its refusals reach the log as one count this often.
_REFUSALS_EVERY = 1.0
# Keeping all that rounding has dropped, as CHOCO-SGD does, feeds back as much error as each change
# removes. On a dense graph the nodes then stay several updates apart.
_RESIDUAL_KEPT = 0.5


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
    closing_rounds: int = 0
    # These are the nodes' data sizes, from the site's own file.
    weights: Mapping[int, float] = field(default_factory=dict)
    # This is whether the neighbours start from the same state.
    same_start: bool = True
    # This is whether an experiment draws the nodes that send in each round.
    take_turns: bool = False


class Peer:
    """One node. Scripts get one from `peerward.join`, and use `sync`, `round`, `rounds_done`,
    `id`, `neighbours`, `make_private` and `close`. `startup.start_peer` alone makes one."""

    transport: Transport

    def __init__(self, spec: PeerSpec, store: Store, saved: dict[str, Any] | None) -> None:
        self.id, self.spec, self.store, self.schema = spec.id, spec, store, spec.models.schema
        rule, context = spec.rule(saved["secret"] if saved else spec.secret)
        slow = SlowNeighbours(spec.network.slow_sites, self.schema, MAX_AGE)
        self._mixer = Mixer(rule, context, spec.neighbours, slow)
        self.state = self._start = spec.first_state()
        # `round` is the number of the last finished round, and `rounds_done` counts those that this
        # node ran. They differ once it has skipped rounds to catch up. Messages are numbered
        # `offset` higher, where it has adopted a neighbour's numbering without skipping any.
        self.round = self.rounds_done = self.offset = 0
        # Closing rounds come after `round`, and add to the number of a message too.
        self.closing_done = self._closing = 0
        self._isolation = Isolation(spec.take_turns)
        self._in_model = Rounding(self.schema)
        self._on_wire = Rounding(
            self.schema, torch.bfloat16 if spec.network.wire == "bf16" else None
        )
        self.copies: Copies | None = None
        if spec.network.wire == "compact":
            self.copies = Copies(self.schema, self.state.vector, self.neighbours)
            if not spec.same_start:
                self.copies.restart()
        self._bytes = {"bytes_sent": 0, "bytes_received": 0}
        self.sent: Message | None = None
        self._number = 0
        self._trained = self._sends = self._counted = self._closed = False
        self._record: dict[str, Any] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._logged = self._reported = time.monotonic()
        if saved:
            try:
                self._restore(saved)
            except (KeyError, TypeError, AttributeError) as error:
                raise damaged(store.folder / CHECKPOINT, repr(error)) from None

    @property
    def neighbours(self) -> tuple[int, ...]:
        return self._mixer.neighbours

    @property
    def rule(self) -> Rule:
        return self._mixer.rule

    @property
    def context(self) -> NodeContext:
        return self._mixer.context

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
            del trained
            for _ in self.steps(self._load_model):
                pass
        # The neighbours' next states can then arrive while this node trains.
        self.transport.open(self.next_message)
        return self._verdicts

    def _load_model(self) -> None:
        self.schema.load(self.spec.model, self.state.vector, self.state.extras)

    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        """An optimiser and a loader that keep `epochs` passes within the site's privacy budget."""
        raise InputError("make_private is for a peer from peerward.join.")

    @property
    def next_message(self) -> int:
        """The number of the message that follows the last finished round."""
        return self.round + self.offset + self.closing_done + 1

    @property
    def _message(self) -> int:
        return self._number + self.offset + self._closing

    def close(self, finished: bool = True) -> None:
        """Saves the model, and tells the neighbours not to wait for this node any more."""
        if self._closed:
            return
        self._closed = True
        try:
            self._save_model(finished)
            self._record_end(finished)
        finally:
            # A round that was broken off has nothing in it that a neighbour needs.
            self.transport.close(flush=self._number == self.round)

    def _record_end(self, finished: bool) -> None:
        if not finished:
            self.store.interrupt(self.round)
        elif self.isolation:
            self.store.end(isolated=self.isolation)
        else:
            self.store.end()

    @property
    def isolation(self) -> str | None:
        """Why the node has only ever trained by itself, or has ended so, if that is so."""
        if answer := self.transport.exclusion():
            return f"is shut out by all its neighbours, which answer {answer!r}"
        return self._isolation.cause if self.round else None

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
        if self.sent and not self._is_alone:
            self.transport.publish(self.sent)

    def begin_round(self) -> int:
        """Returns the round's number. A node that is behind goes to where its neighbours are, and
        sends no state in that round.

        Unless all of several neighbours say so, it adopts only the number, and keeps every round of
        its training. Its own state stays in the mix, unless it has never finished a round.
        """
        frontier = min(self.transport.frontier(), self.spec.last_round)
        self._number, behind = self.round + 1, self._is_behind(frontier)
        self._closing = self.closing_done = 0
        # A slow node is behind in every round. It catches up once it has its update in hand.
        behind &= not (self.rounds_done and self.transport.others_go_on())
        if behind:
            self.store.note("catch-up", to=frontier)
            self._skip_to(frontier, self._skips_rounds(frontier))
            self._mixer.is_newcomer |= not self.rounds_done
        self._begin()
        self._sends, self._counted = (
            not (behind or self._mixer.is_newcomer),
            not self._mixer.is_newcomer,
        )
        return self._number

    def begin_closing_round(self) -> int:
        """A round without training, in which every neighbour is waited for."""
        frontier, self._number = self.transport.frontier(), self.round
        self._closing = self.closing_done + 1
        if frontier > self._message + 1:
            self._closing += frontier - self._message
        self.transport.mailbox.await_all()
        if self._on_wire and not self._is_alone:
            # Nodes can only agree on values that the wire can carry.
            vector = self._on_wire.stochastic(self.state.vector, seed=self._message)
            self.state = State(vector, self.state.extras)
        self._begin()
        self._sends = self._counted = not self._mixer.is_newcomer
        return self._number + self._closing

    def _begin(self) -> None:
        self.store.round = self._number
        self.transport.open(self._message)
        self._follow_roster()
        self._start, self._record, self._verdicts, self.sent = self.state, {}, {}, None
        self._trained = False

    def _skips_rounds(self, message: int) -> bool:
        """Nodes can only close together if they end together, so then a majority's word will do."""
        return bool(self.spec.closing_rounds) or self.transport.all_vouch(message)

    def _skip_to(self, message: int, skips_rounds: bool) -> None:
        if self.copies and message > self._message + 1:
            self.copies.restart()
        if skips_rounds:
            self._number = self.store.round = min(message - self.offset, self.spec.last_round)
        self.offset = message - self._number

    def _follow_roster(self) -> bool:
        """Returns whether the neighbours have changed."""
        before, weights = self.neighbours, self.spec.weights or self.transport.weights
        is_new = self._mixer.follow(self.transport.neighbours, weights)
        if is_new and weights and not self.rule.uses_weights:
            self.store.note("warning", text=f"{self.rule.options.name} makes no use of weights")
        if self.copies:
            self.copies.keep_only(self.neighbours)
        return self.neighbours != before

    def _is_behind(self, frontier: int) -> bool:
        """Neighbours that are in step are at most one round apart."""
        return frontier >= self.round + self.offset + 3

    def take_update(self, trained: State, **facts: Any) -> None:
        """The state after this round's training. `facts` go into the round's event."""
        start = self._start.vector
        if self._in_model:
            # The model began from the rounded state, and that rounding is no part of its training.
            trained = State(self._in_model.dropped(start).add_(trained.vector), trained.extras)
        norm = distance(self.schema.weights(trained.vector), self.schema.weights(start))
        if fault := self._fault(trained.vector, norm):
            self._undo_training(fault)
            self.store.note("warning", text=f"training ended in {fault} and was undone")
            self.sit_out()
            return
        self.state, self._trained = trained, norm > 0
        self._record = {**facts, "update_norm": norm}
        if self._trained:
            self._mixer.note_training(start, trained.vector)

    def _undo_training(self, fault: str) -> None:
        """What is kept goes back with the model, or it would spoil every later round too."""
        if not self.spec.kept.is_finite() and (
            spoilt := self.spec.kept.roll_back(self._last_kept())
        ):
            raise RunError(
                f"Training ended in {fault} at node {self.id}, which {listed(spoilt)} holds too, "
                "and no checkpoint has that from before. Finished rounds are safe. Lower the "
                "learning rate, or look for NaN in the data."
            )

    def _last_kept(self) -> Mapping[str, Any]:
        """The state of the kept objects after the last finished round, as far as it is known."""
        saved = self.store.saved(CPU) if self.store.checkpoints else None
        return saved["node"]["kept"] if saved else {}

    def sit_out(self) -> None:
        """The node sends no state in this round, and still mixes."""
        self._sends = self._counted = False

    def steps(self, evaluate: Callable[[], None] | None = None) -> Iterator[None]:
        """The rest of the round. It pauses before each wait for other nodes."""
        trained, is_late = self.state, self._catch_up_after_training()
        yield from self._send()
        collected = self._collect(self.neighbours)
        while self._follow_roster():
            collected = self._collect(self.neighbours)
        self.transport.mailbox.forget_late(collected)
        for sender, reason in collected.missing.items():
            self.store.note("missing", sender=sender, reason=reason)
        self._note_isolation(collected)
        self._mix(collected)
        for sender, reason in collected.missing.items():
            if reason == "invalid":
                self._verdicts[sender] = Verdict(0.0, True, "its state was not valid")
        if is_late:
            self._send_late_update(trained)
        del trained
        if evaluate:
            evaluate()
        self._finish()

    def _catch_up_after_training(self) -> bool:
        """Where the neighbours have gone on by their quorum, this node's state would pull them
        back. So it first mixes in theirs. Returns whether it has an update to send after that."""
        if self._closing or not self.transport.others_go_on():
            return False
        frontier = min(self.transport.frontier(), self.transport.mailbox.rounds - 1)
        if frontier <= self._message:
            return False
        self._record["rounds_late"] = frontier - self._message
        self._skip_to(frontier, self._skips_rounds(frontier))
        self.transport.open(self._message)
        has_update, self._sends = self._sends and self._trained, False
        return has_update

    def _send_late_update(self, trained: State) -> None:
        """The mixed state gets back all of the round's update, and goes out as the next round's."""
        self._skip_to(self._message + 1, self._skips_rounds(self._message))
        lost = sum(verdict.weight or 0.0 for verdict in self._verdicts.values())
        if any(verdict.weight is None for verdict in self._verdicts.values()):
            lost = 1.0
        vector = mixing.moved(
            self.schema, self.state.vector, self._start.vector, trained.vector, lost
        )
        if not self.schema.fault(vector):
            self.state = State(vector, self.state.extras)
        self._publish(self.state)

    def _note_isolation(self, collected: Collected) -> None:
        if warning := self._isolation.after(collected, self.expects_to_mix(), self._note_refusals):
            self.store.note("warning", text=warning)

    @property
    def _is_alone(self) -> bool:
        return isinstance(self.rule, Alone)

    def expects_to_mix(self) -> bool:
        return bool(self.neighbours) and not self._is_alone

    def _send(self) -> Iterator[None]:
        self._publish(self.state if self._sends else None)
        yield
        yield

    def _publish(self, state: State | None) -> None:
        if self._is_alone:
            # The neighbours still get a message, so that they do not wait for one.
            state = None
        with self.store.timing("send"):
            change = None
            # An attack may craft what no change can carry. That goes as it is, to be refused.
            if self.copies and state and state.vector.shape == self._start.vector.shape:
                is_valid = not self.schema.fault(state.vector, self.spec.network.max_value)
                change = self.copies.advance(state.vector) if is_valid else None
            self.sent = Message(self.id, self._message, state, change)
            self.transport.publish(self.sent)

    def _collect(self, senders: Collection[int]) -> Collected:
        self._reported = time.monotonic()
        if not self._closing:
            self.transport.mailbox.trusted = set(senders) - self._mixer.distrusted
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
                self._isolation.causes[refused.sender] = refused.detail
        for kind, data in self.transport.mailbox.notes():
            self.store.note(kind, **data)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of the round, and gives it random draws of its own."""
        seed = derive(self.spec.seed, self.id, self._number + self._closing, name)
        with self.store.timing(name), seeded(seed, self.spec.models.device):
            yield

    def _mix(self, collected: Collected) -> None:
        start, own = self._start.vector, self.state.vector
        dropped = self._dropped_on_wire(collected)
        if dropped is not None:
            # The rule compares the neighbours' rounded states with the node's own rounded state.
            start, own = start - dropped, own - dropped
        view = Round(
            self._number + self._closing,
            start,
            own,
            self._states_of(collected),
            self._counted,
            self._trained,
        )
        gone = [node for node, reason in collected.missing.items() if reason != "late"]
        audits = self.id in self.context.defenders
        with self.phase("audit" if audits else "mix"), self.spec.models.auditing():
            decision = self._mixer.mix(view, gone, closes=bool(self._closing))
        for kind, data in decision.notes:
            self.store.note(kind, **data)
        self._verdicts = dict(decision.verdicts)
        self._note_verdicts(view, collected)
        vector = decision.vector if dropped is None else dropped.add_(decision.vector)
        norm = length(self.schema.weights(vector))
        if self._fault(vector, norm):
            self.store.note("warning", text="the mixed state was not finite, so it kept its own")
        else:
            self.state, self._record["norm"] = State(vector, self.state.extras), norm

    def _dropped_on_wire(self, collected: Collected) -> Tensor | None:
        """What the neighbours were not told of the node's state. It is kept out of the mix and
        added to its result, so a later round sends it. A compact link has a residual of its own."""
        is_rounded = any(m.state and not m.is_copy for m in collected.messages.values())
        return self._on_wire.dropped(self.state.vector) if self._on_wire and is_rounded else None

    def _states_of(self, collected: Collected) -> dict[int, Tensor]:
        """Over a compact link, a state is the neighbour's copy plus a share of what the node's
        copy lacks, which a later change can then send. Closing rounds keep none, and so end on one
        model."""
        states = vectors_of(collected)
        copied = [node for node in states if collected.messages[node].is_copy]
        if copied and self.copies and self.sent and self.sent.change and not self._closing:
            residual = self.copies.residual(self.state.vector) * _RESIDUAL_KEPT
            states |= {node: states[node] + residual for node in copied}
        return states

    def _note_verdicts(self, view: Round, collected: Collected) -> None:
        verdicts = self._verdicts
        refused = {node for node, verdict in verdicts.items() if verdict.refused}
        self._record["neighbours"] = {
            node: {key: value for key, value in asdict(verdict).items() if value or value == 0.0}
            for node, verdict in verdicts.items()
        }
        if late := {n: m.round for n, m in collected.messages.items() if m.round < self._message}:
            self._record["late"] = {node: self._message - number for node, number in late.items()}
        if self._closing:
            own = self.schema.weights(view.own)
            size = length(own) or 1.0
            self._record["distances"] = {
                node: distance(own, self.schema.weights(state)) / size
                for node, state in view.inbox.items()
                if node in self.context.neighbours and node not in refused
            }

    def _fault(self, vector: Tensor, norm: float) -> str | None:
        """A finite norm shows that the weights are finite, which saves a pass over them."""
        proven = math.isfinite(norm) and not self.schema.statistics
        return None if proven else self.schema.fault(vector)

    def _finish(self) -> None:
        if "norm" not in self._record:
            self._record["norm"] = length(self.schema.weights(self.state.vector))
        totals = self.transport.bytes_sent(), self.transport.mailbox.bytes_received
        for (key, before), total in zip(self._bytes.items(), totals, strict=True):
            self._record[key], self._bytes[key] = max(0, total - before), max(total, before)
        if self._closing:
            self._record |= {"number": self._closing, "of": self.spec.closing_rounds}
        kind, rounds_done = ("closing" if self._closing else "round"), self.rounds_done
        self.store.note(kind, **self._record, seconds=self.store.take_seconds())
        self._note_refusals()
        rounds_done += not self._closing
        self.store.commit(lambda: self.snapshot(self._number, rounds_done))
        self.store.discard_model()
        self.round, self.rounds_done, self._start = self._number, rounds_done, self.state
        self.closing_done = self._closing

    def snapshot(self, number: int, rounds_done: int) -> dict[str, Any]:
        """Everything needed to go on after that round, with what was sent in it."""
        sent = self.sent and {
            "state": self.sent.state and vars(self.sent.state),
            "is_compact": bool(self.sent.change),
        }
        node = {
            "round": number,
            "rounds_done": rounds_done,
            "offset": self.offset,
            "closing": self._closing,
            "has_mixed": self._isolation.has_mixed,
            "copies": self.copies and self.copies.state_dict(),
            "state": vars(self.state),
            "sent": sent,
            **self._mixer.state_dict(),
            "policy": policy_of(self.rule.options),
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
        self.rounds_done = node["rounds_done"]
        self.offset = node["offset"]
        self._isolation.has_mixed = node["has_mixed"]
        self._mixer.load_state_dict(node)
        self._note_new_policy(node["policy"])
        if self.copies and node["copies"]:
            self.copies.load_state_dict(node["copies"])
        elif self.copies:
            self.copies.restart()
        self.state = self._start = State(**node["state"])
        self.spec.kept.restore(node["kept"])
        # A run that goes on with more rounds numbers them as if it had never closed.
        closing, goes_on = node["closing"], self.round < self.spec.last_round
        self.closing_done = self._closing = 0 if goes_on else closing
        if (sent := node["sent"]) and closing == self.closing_done:
            state = sent["state"] and State(**sent["state"])
            change = self.copies.whole() if self.copies and sent["is_compact"] else None
            self.sent = Message(self.id, self._message, state, change)

    def _note_new_policy(self, before: Mapping[str, Any]) -> None:
        self.store.round = self.round
        for key, now in policy_of(self.rule.options).items():
            if before.get(key, now) != now:
                self.store.note("changed", key=f"defence.{key}", was=before[key], now=now)


def vectors_of(collected: Collected) -> dict[int, Tensor]:
    return {node: m.state.vector for node, m in sorted(collected.messages.items()) if m.state}
