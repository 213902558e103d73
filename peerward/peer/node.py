"""A node takes a state that somebody else trains, swaps it with its neighbours, and mixes back what
passes its rule. It owns no training loop.

A round is these calls, in this order:

1. `begin_round`, or `begin_closing_round`
2. `take_update` or `sit_out`, except in a closing round
3. `send`
4. `receive_and_mix`, which is the only one that waits
5. `finish_round`

A user's loop gets all five from `Peer.sync`. The simulator lets every node send before any
receives. After its last round, a node calls `return_to_best`, runs closing rounds until it
`has_closed`, and calls `conclude`, `record_end` and `leave`.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from peerward.core import events, rounding
from peerward.core.blocks import Room
from peerward.core.buffers import LARGE, without_freed_memory
from peerward.core.errors import RunError, listed
from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import State
from peerward.core.verdict import Verdict
from peerward.defences import mixing
from peerward.defences.base import NodeContext, Round, Rule
from peerward.defences.classic.average import Alone
from peerward.net.messages import Collected, Message
from peerward.net.transport import Transport
from peerward.net.waiting import WaitPolicy
from peerward.peer.closing import Closing
from peerward.peer.counter import Position, RoundCounter
from peerward.peer.hook import Hook
from peerward.peer.listener import Listener
from peerward.peer.memory import Memory
from peerward.peer.needs import Needs
from peerward.peer.study import Study
from peerward.runs.store import Store
from peerward.tasks.local_statistics import refresh_statistics


class Node:
    """`startup.start_node` makes one. `start` is its state at the beginning of the round. A node of
    an experiment has no `study`."""

    def __init__(
        self, memory: Memory, store: Store, transport: Transport, hook: Hook, study: Study | None
    ) -> None:
        self.study = study
        self.memory = memory
        self.store = store
        self.transport = transport
        self.hook = hook
        self.spec = memory.spec
        self.id = memory.spec.id
        self.schema = memory.spec.models.schema
        self.start = memory.state
        self._listener = Listener(transport, store, memory.isolation.causes)
        self._event: events.Exchanged = events.RoundDone()
        self._has_trained = False
        self._has_finished = False
        self._sends = False
        # This is whether the node's own state is an input of the mix.
        self._is_counted = False
        # A node that has fallen behind a quorum sends this state's update after it has mixed.
        self._late_update: State | None = None

    @property
    def state(self) -> State:
        return self.memory.state

    @state.setter
    def state(self, state: State) -> None:
        self.memory.state = state

    @property
    def finished(self) -> Position:
        return self.memory.counter.finished

    @property
    def current(self) -> Position:
        return self.memory.counter.current

    @property
    def next_message(self) -> int:
        return self.memory.counter.next_message

    @property
    def neighbours(self) -> tuple[int, ...]:
        return self.memory.mixer.neighbours

    @property
    def rule(self) -> Rule:
        return self.memory.mixer.rule

    @property
    def context(self) -> NodeContext:
        return self.memory.mixer.context

    @property
    def expects_to_mix(self) -> bool:
        return self.hook.needs_states and bool(self.neighbours) and not self._is_alone

    @property
    def needs(self) -> Needs:
        audits, network = self.rule.audits != "none", self.spec.network
        return Needs.of(
            self.spec.models, len(self.neighbours), network, audits, self.store.checkpoints
        )

    @property
    def _policy(self) -> WaitPolicy:
        return self.transport.mailbox.policy

    @property
    def _closing(self) -> Closing | None:
        """That of a site, in a closing round."""
        return self.study.closing if self.study and self.current.closing else None

    @property
    def should_stop(self) -> bool:
        return bool(self.study and self.study.should_stop)

    @property
    def has_closed(self) -> bool:
        if self.study and self.study.closing:
            return self.study.closing.is_final
        return self.finished.closing >= self.spec.closing_rounds

    @property
    def _is_alone(self) -> bool:
        return isinstance(self.rule, Alone)

    @property
    def isolation(self) -> str | None:
        """Why the node has only ever trained by itself, or has ended so, if that is so."""
        if answer := self.transport.exclusion():
            return f"is shut out by all its neighbours, which answer {answer!r}"
        return self.memory.isolation.cause if self.finished.round else None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of the round, and gives it random draws of its own."""
        seed = derive(self.spec.seed, self.id, self.current.step, name)
        with self.store.timing(name), seeded(seed, self.spec.models.device):
            yield

    def resend(self) -> None:
        """After a restart, a neighbour may be one round behind and still need the last message."""
        if self.memory.sent and not self._is_alone:
            self.transport.publish(replace(self.memory.sent, is_repeat=True))

    def begin_round(self, allowed_lag: int = 1) -> None:
        """A node that is more than `allowed_lag` rounds behind goes to where its neighbours are,
        and sends no state in that round. Neighbours that are in step may be one round apart.

        Its own state stays in the mix, unless it came up late and has only just begun.
        """
        counter, mixer = self.memory.counter, self.memory.mixer
        frontier = min(self.transport.frontier(), self.spec.last_round)
        counter.begin_round()
        # A slow node is behind in every round. It catches up once it has its update in hand.
        is_slow = counter.rounds_done > 0 and self.transport.others_go_on()
        is_behind = frontier > self.current.message + allowed_lag and not is_slow
        if is_behind:
            self.store.note(events.CaughtUp(frontier))
            self._skip_to(frontier, claimed=frontier)
            # It may have run one round before it had heard how far the others are.
            is_new = not counter.rounds_done or (
                counter.rounds_done == 1 and not self.memory.isolation.has_mixed
            )
            mixer.is_newcomer |= is_new and self._policy.has_come_late
        self._begin(events.RoundDone())
        self._sends &= not is_behind

    def begin_closing_round(self) -> None:
        """A round without training, in which every neighbour is waited for."""
        self.memory.counter.begin_closing(self.transport.frontier())
        self.transport.mailbox.await_all()
        if self.memory.wire.rounds and not self._is_alone:
            # Nodes can only agree on values that the wire can carry.
            vector = rounding.for_wire(self.state.vector, seed=self.current.message)
            self.state = State(vector, self.state.extras)
        self._begin(events.ClosingDone(number=self.current.closing, of=self.spec.closing_rounds))

    def _begin(self, event: events.Exchanged) -> None:
        self.store.round = self.current.round
        self.transport.open(self.current.message)
        self._follow_roster()
        if self.study:
            self.study.site.begin_round(bool(self.current.closing))
        self.start = self.state
        self.memory.sent = None
        self._event = event
        self._has_trained = False
        self._sends = self._is_counted = not self.memory.mixer.is_newcomer

    def _skip_to(self, message: int, claimed: int) -> None:
        """Skips rounds only if all of several neighbours say that they have come to `claimed`.
        Nodes can only close together if they end together, so then a majority's word will do."""
        counter, copies = self.memory.counter, self.memory.wire.copies
        if copies and message > self.current.message + 1:
            copies.restart()
        # A site that has just come up may have heard only one neighbour of several.
        heard = sum(each.first_position > 0 for each in self._policy.neighbours.values())
        is_majority = counter.rounds_done or heard > 1 or 2 * heard > len(self.neighbours)
        if (self.spec.closing_rounds and is_majority) or self.transport.all_vouch(claimed):
            counter.skip_rounds(message)
            self.store.round = self.current.round
        else:
            counter.renumber(message)

    def _follow_roster(self) -> bool:
        """Returns whether the neighbours have changed."""
        before = self.neighbours
        weights = self.spec.weights or self.transport.weights
        is_new = self.memory.mixer.follow(self.transport.neighbours, weights)
        if is_new and weights and not self.rule.uses_weights:
            self.store.note(events.Warned(f"{self.rule.options.name} makes no use of weights"))
        if copies := self.memory.wire.copies:
            copies.keep_only(self.neighbours)
        return self.neighbours != before

    def take_update(self, trained: State, loss: float | None = None) -> None:
        """Takes the state after this round's training. One that is not finite is undone."""
        start = self.start.vector
        norm = self.schema.distance(trained.vector, start)
        if fault := self._fault(trained.vector, norm):
            self._undo_training(fault)
            self.store.note(events.Warned(f"training ended in {fault} and was undone"))
            self.sit_out()
            return
        self.state = trained
        self._has_trained = norm > 0
        self._event.loss = loss
        self._event.update_norm = norm
        self.memory.largest_update = max(self.memory.largest_update, norm)
        if self._has_trained:
            self.memory.mixer.note_training(start, trained.vector)

    def _undo_training(self, fault: str) -> None:
        """What is kept goes back with the model, or it would spoil every later round too."""
        before = self.hook.undo_training(self.state)
        if self.spec.kept.is_finite():
            return
        if not before:
            saved = self.store.saved(CPU) if self.store.checkpoints else None
            before = saved["node"]["kept"] if saved else {}
        if spoilt := self.spec.kept.roll_back(before):
            raise RunError(
                f"Training ended in {fault} at node {self.id}, which {listed(spoilt)} holds too, "
                "and no checkpoint has that from before. Finished rounds are safe. Lower the "
                "learning rate, or look for NaN in the data."
            )

    def sit_out(self) -> None:
        """The node sends no state in this round, and still mixes."""
        self._sends = self._is_counted = False

    def send(self) -> None:
        # Neighbours may get one round ahead of this node's checkpoint, and no further.
        self.store.await_checkpoint()
        self._catch_up_after_training()
        self._publish(self.hook.outgoing(self) if self._sends else None)

    def _catch_up_after_training(self) -> None:
        """Where the neighbours have gone on by their quorum, this node's state would pull them
        back. So it first mixes in theirs, and sends its update after that."""
        self._late_update = None
        if self.current.closing or not self.transport.others_go_on():
            return
        frontier = min(self.transport.frontier(), self.transport.mailbox.rounds - 1)
        if frontier <= self.current.message:
            return
        self._event.rounds_late = frontier - self.current.message
        self._skip_to(frontier, claimed=frontier)
        self.transport.open(self.current.message)
        if self._sends and self._has_trained:
            self._late_update = self.state
        self._sends = False

    def _publish(self, state: State | None) -> None:
        if self._is_alone:
            # The neighbours still get a message, so that they do not wait for one.
            state = None
        with self.store.timing("send"):
            # Sites can end with the same bits only if they send each other all of them.
            is_exact = self._closing is not None
            message = self.memory.wire.message(self.id, self.current.message, state, is_exact)
            if self.study and self.study.stop:
                message = replace(message, scores=self.study.stop.to_send())
            self.memory.sent = message
            self.transport.publish(message)

    def collect(self, senders: Collection[int]) -> Collected:
        """Waits for these neighbours' messages of this round, which stay in the mailbox."""
        if not self.current.closing:
            self._policy.trusted = set(senders) - self.memory.mixer.distrusted
        return self._listener.collect(senders)

    def receive_and_mix(self) -> dict[int, Verdict]:
        """Returns the verdict on each neighbour whose state arrived."""
        collected = self.collect(self.neighbours)
        while self._follow_roster():
            collected = self.collect(self.neighbours)
        self.transport.mailbox.forget_late(collected)
        for sender, reason in collected.missing.items():
            self.store.note(events.Missing(sender, reason))
        if self.study and self.study.stop:
            self.study.stop.take(collected, self.current.message)
        self.hook.received(self, collected)
        self._note_isolation(collected)
        if self.hook.mixes(self):
            self._mix(collected)
        if self._late_update:
            self._send_late_update(self._late_update)
            self._late_update = None
        invalid = [node for node, reason in collected.missing.items() if reason == "invalid"]
        refusals = dict.fromkeys(invalid, Verdict(0.0, True, "its state was not valid"))
        return self._event.neighbours | refusals

    def _note_isolation(self, collected: Collected) -> None:
        gather = self._listener.note_refusals
        if warning := self.memory.isolation.after(collected, self.expects_to_mix, gather):
            self.store.note(events.Warned(warning))

    def _mix(self, collected: Collected) -> None:
        start, own = self.start.vector, self.state.vector
        dropped = self.memory.wire.dropped(own, collected)
        if dropped is not None:
            # The rule compares the neighbours' rounded states with the node's own rounded state.
            start, own = start - dropped, own - dropped
        inbox = self._states_of(collected)
        view = Round(
            self.current.step,
            start,
            own,
            inbox,
            self._is_counted,
            self._has_trained,
            room=self._room(inbox, collected),
        )
        gone = [node for node, reason in collected.missing.items() if reason != "late"]
        audits = self.id in self.context.defenders
        with self._auditing() if audits else self.phase("mix"), self.spec.models.auditing():
            decision = self.memory.mixer.mix(view, gone, closes=bool(self.current.closing))
        for kind, data in decision.notes:
            self.store.note(events.of_kind(kind, data))
        self._event.neighbours = dict(decision.verdicts)
        self._event.late = _lateness(collected.messages, self.current.message) or None
        if isinstance(self._event, events.ClosingDone):
            self._event.distances = self._distances(view)
        vector = decision.vector if dropped is None else dropped.add_(decision.vector)
        if self._closing:
            vector = self._closing.next_state(
                self.state.vector, vector, inbox, decision.verdicts, view.room
            )
        vector = rounding.for_model(self.schema, vector, view.room)
        norm = self.schema.length(vector)
        if self._fault(vector, norm):
            self.store.note(events.Warned("the mixed state was not finite, so it kept its own"))
            return
        if self.spec.models.personal and not vector.equal(self.state.vector):
            with self.phase("mix"), self.spec.models.auditing():
                rng = self.context.rng(self.current.step, "statistics")
                refresh_statistics(self.spec.models, vector, self.context.data, rng)
        self.state = State(vector, self.state.extras)
        self._event.norm = norm

    @contextmanager
    def _auditing(self) -> Iterator[None]:
        """Receiving, auditing and training each leave freed memory that the next cannot use."""
        is_large = self.schema.nbytes >= LARGE
        with self.phase("audit"), without_freed_memory() if is_large else nullcontext():
            yield

    def _states_of(self, collected: Collected) -> dict[int, Tensor]:
        """Closing rounds keep no residual, and so end on one model."""
        sent = self.memory.sent
        if sent and sent.change and not self.current.closing:
            return self.memory.wire.with_residual(
                self.state.vector, collected, self.current.message
            )
        return collected.vectors

    def _room(self, inbox: dict[int, Tensor], collected: Collected) -> Room:
        """Where nothing reads the neighbours' states after the mix, it takes the place of one."""
        is_read_later = (
            self.current.closing or self.spec.network.slow_sites or self.hook.keeps_states
        )
        spare = [] if is_read_later else collected.sole_among(inbox)
        result = spare[0] if spare else self.schema.blank(self.spec.models.home)
        return Room(self.current.message, result, spare)

    def _distances(self, view: Round) -> dict[int, float]:
        """From each state that was not refused, as a share of the node's weights."""
        own, constants = view.own, self.memory.mixer.constants
        size = self.schema.length(own) or 1.0
        refused = {node for node, verdict in self._event.neighbours.items() if verdict.refused}
        return {
            node: self.schema.distance(own, mixing.with_own(state, own, constants)) / size
            for node, state in view.inbox.items()
            if node in self.context.neighbours and node not in refused
        }

    def _send_late_update(self, trained: State) -> None:
        """The mixed state gets back all of the round's update, and goes out as the next round's."""
        self._skip_to(self.current.message + 1, claimed=self.current.message)
        weights = [verdict.weight for verdict in self._event.neighbours.values()]
        lost = 1.0 if None in weights else sum(filter(None, weights))
        vector = mixing.moved(
            self.schema,
            self.state.vector,
            self.start.vector,
            trained.vector,
            lost,
            self.current.message,
        )
        vector = rounding.for_model(self.schema, vector, Room(self.current.message, vector))
        if not self.schema.fault(vector):
            self.state = State(vector, self.state.extras)
        self._publish(self.state)

    def _fault(self, vector: Tensor, norm: float) -> str | None:
        """A finite norm shows that the weights are finite, which saves a pass over them."""
        proven = math.isfinite(norm) and not self.schema.statistics
        return None if proven else self.schema.fault(vector)

    def finish_round(self) -> None:
        """Logs the round and checkpoints it. Only then does it count as finished, though a large
        checkpoint is still being written."""
        event = self._event
        if event.norm is None:
            event.norm = self.schema.length(self.state.vector)
        event.bytes_sent, event.bytes_received = self._listener.take_bytes()
        event.seconds = self.store.take_seconds()
        self.store.note(event)
        self._listener.note_refusals()
        if self.study:
            self.study.before_checkpoint(self.current)
        self.save(self.memory.counter.after_finishing())
        self.start = self.state
        if self.study:
            self.study.after_checkpoint(self.finished, event.neighbours)
        if self.study and self._closing:
            self.study.decide_if_final(self.finished)

    def save(self, counter: RoundCounter) -> None:
        """Writes the checkpoint, after which the node stands at this counter."""

        def snapshot() -> dict[str, Any]:
            of_study = self.study.state_dict() if self.study else {}
            return self.memory.snapshot(counter, self.hook.state_dict() | of_study)

        # What a site tells the others of its closing and stopping must outlast a kill.
        is_told = self.current.closing or self.should_stop
        self.store.commit(snapshot, None if is_told else self.memory.constant_tensors())
        self.memory.counter = counter

    def return_to_best(self, load: Callable[[State], None] = lambda _: None) -> None:
        """After an early stop, goes back to the node's own model of the best round. `load` puts
        that into whatever else the checkpoint holds."""
        stop = self.study and self.study.stop
        if stop and stop.decision and not stop.is_restored:
            self.state = self.start = stop.best_model(self.state, self.spec.models.personal)
            load(self.state)
            self.save(self.memory.counter)
            stop.discard_models()

    def conclude(self) -> str | None:
        """Waits to hear which models the other sites end with. Returns what is wrong, if they do
        not end with one."""
        if not (self.study and self.study.closing and self.study.closing.is_final):
            return None
        self.study.closing.announce()
        self.transport.finish()
        result = self.study.conclude()
        self.store.note(result)
        return None if result.is_one_model else result.text

    def record_end(self, finished: bool) -> None:
        self._has_finished = finished and self.finished.round > 0
        if self.study:
            self.study.site.end(self._has_finished)
        if finished:
            self.store.end(self.isolation)
        else:
            self.store.interrupt(self.finished.round)

    def leave(self) -> None:
        """Tells the neighbours not to wait for this node any more."""
        if self._has_finished:
            self.transport.finish()
        # A round that was broken off has nothing in it that a neighbour needs.
        self.transport.close(flush=self.current.round == self.finished.round)
        if self.study:
            self.study.site.save()


def _lateness(messages: dict[int, Message], number: int) -> dict[int, int]:
    """How many rounds old each message is that is not of this round."""
    return {node: number - each.round for node, each in messages.items() if each.round < number}
