"""All that a node carries from one round to the next, which is what its checkpoint holds."""

from pathlib import Path
from typing import Any

from torch import Tensor

from peerward.core.errors import InputError
from peerward.core.events import Changed
from peerward.core.state import State
from peerward.defences.lookup import policy_of
from peerward.defences.mixer import Mixer
from peerward.defences.slow_neighbours import SlowNeighbours
from peerward.net.mailbox import MAX_AGE
from peerward.net.messages import Message
from peerward.peer.counter import Position, RoundCounter
from peerward.peer.isolation import Isolation
from peerward.peer.spec import NodeSpec
from peerward.peer.wire import Wire
from peerward.runs import earlier
from peerward.runs.checkpoint import damaged
from peerward.runs.stored import CHECKPOINT
from peerward.tasks.batches import to_device


class Memory:
    """That of a new node or, with `saved`, that of the checkpoint in `folder`.

    `changes` are the settings that differ from the checkpoint's.
    """

    def __init__(self, spec: NodeSpec, saved: dict[str, Any] | None, folder: Path) -> None:
        self.spec = spec
        rule, context = spec.rule(saved["secret"] if saved else spec.secret)
        slow = SlowNeighbours(spec.network.slow_sites, spec.models.schema, MAX_AGE)
        self.mixer = Mixer(rule, context, spec.neighbours, slow)
        self.state = spec.first_state()
        self.counter = RoundCounter(spec.last_round)
        self.isolation = Isolation(spec.take_turns)
        self.wire = Wire(spec, self.state)
        self.sent: Message | None = None
        self.changes = list(spec.changes)
        self.largest_update = 0.0
        # These are as in the checkpoint.
        self.closing_rounds_done = 0
        self.early_stop: dict[str, Any] | None = None
        if saved:
            try:
                self._restore(saved, folder)
            except (KeyError, TypeError, AttributeError) as error:
                raise damaged(folder / CHECKPOINT, repr(error)) from None

    def snapshot(self, counter: RoundCounter, added: dict[str, Any]) -> dict[str, Any]:
        """All that is needed to go on after the round that `counter` has finished, with what was
        sent in it. `added` are the training loop's own keys."""
        sent = self.sent and {
            "state": self.sent.state and vars(self.sent.state),
            "is_compact": bool(self.sent.change),
            "scores": self.sent.scores.hex(),
        }
        node = {
            "round": counter.finished.round,
            "rounds_done": counter.rounds_done,
            "offset": counter.finished.offset,
            "closing": counter.finished.closing,
            "has_mixed": self.isolation.has_mixed,
            "copies": self.wire.copies and self.wire.copies.state_dict(),
            "state": vars(self.state),
            "sent": sent,
            **self.mixer.state_dict(),
            "policy": policy_of(self.mixer.rule.options),
            "largest_update": self.largest_update,
            "attack": {},
            "kept": self.spec.kept.state(),
            **added,
        }
        digest = self.spec.models.schema.digest
        return {"schema": digest, "secret": self.mixer.context.secret, "node": node}

    def constant_tensors(self) -> list[Tensor]:
        """Those of a snapshot that are replaced and never edited."""
        states = [self.state, self.sent and self.sent.state]
        copies = self.wire.copies.tensors if self.wire.copies else []
        return [*(state.vector for state in states if state), *copies]

    def _restore(self, saved: dict[str, Any], folder: Path) -> None:
        spec, node, copies = self.spec, saved["node"], self.wire.copies
        if saved["schema"] != spec.models.schema.digest:
            raise InputError(
                f"The checkpoint in {folder} is of another model. Use the same model, "
                "with the same parameters frozen, or another folder."
            )
        # A run that goes on with more rounds numbers them as if it had never closed.
        self.early_stop, self.closing_rounds_done = node["early_stop"], node["closing"]
        stops_early = spec.study and spec.study.options.early_stopping
        has_stopped = stops_early and self.early_stop and self.early_stop["has_stopped"]
        closing = node["closing"] if has_stopped or node["round"] >= spec.last_round else 0
        self.largest_update = node["largest_update"]
        position = Position(node["round"], node["offset"], closing)
        self.counter = RoundCounter(spec.last_round, position, position, node["rounds_done"])
        self.isolation.has_mixed = node["has_mixed"]
        node = node | earlier.as_held(node, spec.models.schema)
        if not self.mixer.rule.takes_held_states:
            node["rule"] = to_device(node["rule"], spec.models.device)
        self.mixer.load_state_dict(node)
        for key, now in policy_of(self.mixer.rule.options).items():
            if (was := node["policy"].get(key, now)) != now:
                self.changes.append(Changed(f"defence.{key}", was, now))
        if copies and node["copies"]:
            copies.load_state_dict(node["copies"])
        elif copies:
            copies.restart()
        self.state = State(**node["state"])
        spec.kept.restore(node["kept"])
        if (sent := node["sent"]) and closing == node["closing"]:
            state = sent["state"] and State(**sent["state"])
            change = copies.whole() if copies and sent["is_compact"] else None
            scores = bytes.fromhex(sent["scores"])
            self.sent = Message(spec.id, position.message, state, change, scores=scores)
