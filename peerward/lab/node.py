"""A node as a state machine with no I/O. Every transport drives this same one.

A round is `train`, `message`, `mix`, `finish`. What happened is left in `events`.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerward.core.errors import RunError
from peerward.core.events import Event
from peerward.core.seeds import derive
from peerward.core.state import State
from peerward.defences.base import Round, Rule
from peerward.defences.blocks import distance
from peerward.lab.attacks.base import Attack, AttackRound
from peerward.lab.evaluate import Scorer
from peerward.net.messages import Collected, Message
from peerward.tasks.base import Recipe
from peerward.tasks.training import train
from peerward.tasks.working_models import seeded


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    seed: int
    takes_part: Callable[[int, int], bool]  # (node, round)


class Node:
    """`neighbours` are all it is linked to; its rule's context may be wired to fewer."""

    def __init__(
        self,
        neighbours: tuple[int, ...],
        state: State,
        schedule: Schedule,
        rule: Rule,
        attack: Attack | None,
        scorer: Scorer,
    ) -> None:
        self.id = rule.context.node
        self.neighbours = neighbours
        self.state = state
        self.schedule = schedule
        self.rule = rule
        self.attack = attack
        self.models = rule.context.models
        self.rounds_done = 0
        self.sent: Message | None = None
        self.events: list[Event] = []
        self._scorer = scorer
        self._seconds: dict[str, float] = defaultdict(float)
        self._record: dict[str, Any] = {}
        self._round, self._start = 0, state
        self._trained = self._counted = False

    @property
    def _attacking(self) -> Attack | None:
        return self.attack if self.attack and self._round >= self.attack.options.start else None

    def note(self, kind: str, **data: Any) -> None:
        self.events.append(Event(kind, self.id, self._round, data))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - began

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        seed = derive(self.schedule.seed, self.id, self._round, name)
        with self.timing(name), seeded(seed, self.models.device):
            yield

    def train(self, number: int, catching_up: bool = False) -> None:
        """A node that is catching up trains, to have a model to audit with, and sends nothing."""
        self._round, self._start, self._record, self.sent = number, self.state, {}, None
        present = self.schedule.takes_part(self.id, number)
        self._counted, self._trained = present and not catching_up, False
        attack, recipe = self._attacking, self.schedule.recipe
        plan = attack.recipe(recipe) if attack else recipe
        if not present or plan is None:
            return
        with self._phase("train"):
            start, models = self._start, self.models
            lesson = attack.lesson(number, start.vector) if attack else self.rule.lesson(number)
            model = models.load(start.vector, start.extras)
            seed = derive(self.schedule.seed, self.id, number, "order")
            loss = train(models.task, model, self.rule.context.data, plan, lesson, number, seed)
            trained = models.schema.read(model)
        if fault := models.schema.fault(trained.vector):
            self.note("warning", text=f"training ended in {fault} and was undone")
            self._counted = False
            return
        self.state, self._trained = trained, True
        self._record = {"loss": loss, "update_norm": distance(trained.vector, start.vector)}

    def watched(self) -> tuple[int, ...]:
        """The neighbours it must hear from before it can send."""
        attack = self._attacking
        return attack.context.honest if attack and attack.watches and self._counted else ()

    def message(self, heard: Collected) -> Message:
        evidence = self.rule.evidence()
        outgoing = self.state if self._counted else None
        if outgoing and (attack := self._attacking):
            around = (self.id, *self.neighbours)
            senders = sum(self.schedule.takes_part(node, self._round) for node in around)
            move = AttackRound(
                self._round, self._start.vector, outgoing.vector, _vectors(heard), senders
            )
            with self._phase("attack"):
                crafted, evidence = attack.craft(move), attack.evidence(move)
            outgoing = None if crafted is None else State(self._own(crafted), outgoing.extras)
            if outgoing and self._usable(outgoing.vector):
                self.state = outgoing
            self._counted = outgoing is not None
        self.sent = Message(self.id, self._round, outgoing, evidence)
        return self.sent

    def mix(self, collected: Collected) -> None:
        for sender, reason in collected.missing.items():
            self.note("missing", sender=sender, reason=reason)
        arrived, context = _vectors(collected), self.rule.context
        self._record["received"] = len(arrived)
        if self.attack:
            self.attack.observe({n: arrived[n] for n in self.attack.context.honest if n in arrived})
        if self._attacking and self._attacking.mixes == "never":
            return
        view = Round(
            self._round,
            self._start.vector,
            self.state.vector,
            {node: arrived[node] for node in context.neighbours if node in arrived},
            self._counted,
            self._trained,
            {node: message.evidence for node, message in collected.messages.items()},
        )
        with self._phase("audit" if self.id in context.defenders else "mix"):
            decision = self.rule.mix(view)
            if decision.vector.shape != view.own.shape:
                raise RunError("The rule must return one vector as long as the node's own state.")
            vector = self.models.schema.repair(self._own(decision.vector))
        for kind, data in decision.notes:
            self.note(kind, **data)
        self._record["neighbours"] = {
            node: {key: value for key, value in asdict(verdict).items() if value or value == 0.0}
            for node, verdict in decision.verdicts.items()
        }
        if self._usable(vector):
            self.state = State(vector, self.state.extras)
        else:
            self.note("warning", text="the mixed state was not finite, so the node kept its own")

    def finish(self, state_bytes: int) -> None:
        last = self._round == self.schedule.recipe.rounds
        if last or (self._round % self._scorer.options.every == 0 and not self.attack):
            with self._phase("evaluate"):
                model = self.models.load(self.state.vector, self.state.extras)
                self.note("score", **self._scorer.score(model, whole=last and not self.attack))
        sent = len(self.neighbours) if self.sent and self.sent.state else 0
        self._record["bytes_received"] = self._record.pop("received") * state_bytes
        self._record |= {"bytes_sent": sent * state_bytes, "norm": float(self.state.vector.norm())}
        self.note("round", **self._record, seconds=dict(self._seconds))
        self._seconds.clear()
        self.rounds_done, self._start = self._round, self.state

    def _own(self, vector: Tensor) -> Tensor:
        """A rule's or an attack's result, in the form that states are kept."""
        return vector.detach().to(self.state.vector).flatten().contiguous()

    def _usable(self, vector: Tensor) -> bool:
        return vector.shape == self.state.vector.shape and not self.models.schema.fault(vector)

    def snapshot(self) -> dict[str, Any]:
        """Everything needed to go on from the last finished round, with what was sent in it."""
        sent = self.sent and {
            "state": self.sent.state and vars(self.sent.state),
            "evidence": [
                torch.tensor(np.frombuffer(item, np.uint8)) for item in self.sent.evidence
            ],
        }
        return {
            "round": self.rounds_done,
            "state": vars(self.state),
            "sent": sent,
            "rule": self.rule.memory,
            "attack": self.attack.memory if self.attack else {},
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.rounds_done = self._round = snapshot["round"]
        self.state = self._start = State(**snapshot["state"])
        self.rule.memory = snapshot["rule"]
        if self.attack:
            self.attack.memory = snapshot["attack"]
        if sent := snapshot["sent"]:
            evidence = tuple(item.cpu().numpy().tobytes() for item in sent["evidence"])
            state = sent["state"] and State(**sent["state"])
            self.sent = Message(self.id, self.rounds_done, state, evidence)


def _vectors(collected: Collected) -> dict[int, Tensor]:
    return {node: m.state.vector for node, m in sorted(collected.messages.items()) if m.state}
