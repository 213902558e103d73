"""A run as its nodes' event logs tell it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, TypeVar

from peerward.core.errors import RunError, listed
from peerward.core.event_log import LOG, Tail
from peerward.core.events import (
    ClosingDone,
    Concluded,
    Done,
    Event,
    PrivacySpent,
    RoundDone,
    Scored,
    Started,
    StoppedEarly,
)
from peerward.core.verdict import Verdict
from peerward.runs.stored import FORMAT

E = TypeVar("E", bound=Event)
_UNSCORED = Scored(None, None, None, 0)
# A state that is `watched` or `trusted` had a finding, and was mixed in spite of it.
Outcome = Literal["blocked", "refused", "watched", "trusted", "unusual", "mixed"]
# These are how `ward` begins its reasons. A log has no other record of the outcome.
_OUTCOMES: dict[str, Outcome] = {
    "it is in defence.block": "blocked",
    "mixed in watch mode": "watched",
    "mixed since it is trusted": "trusted",
    "mixed, though": "unusual",
}


def outcome(verdict: Verdict) -> Outcome:
    """What became of a state."""
    for beginning, found in _OUTCOMES.items():
        if verdict.reason.startswith(beginning):
            return found
    return "refused" if verdict.refused else "mixed"


def node_folder(out: Path, node: int) -> Path:
    return out / "nodes" / str(node)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 4) if known else None


@dataclass
class NodeRecord:
    id: int
    role: str
    neighbours: list[int]
    pid: int | None = None
    first_norm: float | None = None
    done: bool = False
    # This says why it mixed with nobody, if it finished so.
    isolated: str | None = None
    rounds: dict[int, RoundDone] = field(default_factory=dict)
    scores: dict[int, Scored] = field(default_factory=dict)
    _others: dict[type[Event], list[Any]] = field(default_factory=lambda: defaultdict(list))

    @property
    def rounds_done(self) -> int:
        return next(reversed(self.rounds), 0)

    @property
    def distance(self) -> float | None:
        """From the furthest neighbour that it did not refuse, in its last closing round."""
        found = [e.distances for e in self.events(ClosingDone) if e.round == self.rounds_done]
        return next((max(each.values()) for each in reversed(found) if each), None)

    @property
    def epsilon(self) -> float | None:
        spent = self.events(PrivacySpent)
        return spent[-1].epsilon if spent else None

    @property
    def result(self) -> Concluded | None:
        """Whether it ended with the other sites' model, where it has closed with them."""
        results = self.events(Concluded)
        return (
            results[-1] if results and self.done and results[-1].round == self.rounds_done else None
        )

    def take(self, event: Event) -> None:
        match event:
            case Started():
                self.pid, self.done = event.pid, False
                self.first_norm = self.first_norm or event.norm
            case Done():
                self.done, self.isolated = True, event.isolated
            case RoundDone():
                self.rounds[event.round] = event
            case Scored():
                self.scores[event.round] = event
            case _:
                self._others[type(event)].append(event)

    def events(self, kind: type[E]) -> list[E]:
        """Those of a kind that has no field of its own here, in the order of the log."""
        return self._others[kind]

    def score(self, number: int) -> Scored:
        """That of a round. Its values are None if the round was not scored."""
        return self.scores.get(number, _UNSCORED)

    def verdicts(self, number: int) -> dict[int, Verdict]:
        return self.rounds[number].neighbours if number in self.rounds else {}

    def all_verdicts(self) -> list[tuple[int, Verdict]]:
        """Each verdict of every round, after the id of the neighbour that it is on."""
        return [each for number in self.rounds for each in self.verdicts(number).items()]


class Record:
    """`nodes` are the entries of a plan. Call `refresh` to read what the logs have gained."""

    def __init__(self, out: Path, nodes: list[dict[str, Any]], rounds: int) -> None:
        self.rounds = rounds
        self.nodes = {n["id"]: NodeRecord(n["id"], n["role"], n["neighbours"]) for n in nodes}
        self.honest = [node for node in self.nodes.values() if node.role != "attacker"]
        self._tails = {node: Tail(node_folder(out, node) / LOG) for node in self.nodes}

    def refresh(self) -> list[Event]:
        fresh = []
        for node, tail in self._tails.items():
            for event in tail.read():
                self.nodes[node].take(event)
                if isinstance(event, StoppedEarly):
                    self.rounds = event.round
                fresh.append(event)
        return fresh

    def attack_success(self, number: int) -> float | None:
        return mean(node.score(number).attack_success for node in self.honest)

    def scores(self, number: int) -> dict[str, Any]:
        """The honest nodes' mean accuracy in a round, and the mean of each other metric."""
        found = [node.score(number).metrics for node in self.honest]
        metrics = {}
        for name in dict.fromkeys(name for each in found for name in each):
            values = [each[name] for each in found if each.get(name) is not None]
            metrics[name] = float(f"{fmean(values):.6g}") if values else None
        accuracy = mean(node.score(number).accuracy for node in self.honest)
        return {"accuracy": accuracy, "metrics": metrics}

    def senders(self, number: int, wanted: Outcome) -> list[int]:
        """The nodes whose state had this outcome at some honest node in that round."""
        verdicts = (each for node in self.honest for each in node.verdicts(number).items())
        return sorted({other for other, verdict in verdicts if outcome(verdict) == wanted})

    def refused(self, hostile: bool) -> float | None:
        """Of the states that honest nodes got from such neighbours, the percentage refused.
        Blocked states are left out, as the defence did not judge them."""
        return mean(
            100.0 * verdict.refused
            for node in self.honest
            for other, verdict in node.all_verdicts()
            if other in self.nodes and (self.nodes[other].role == "attacker") == hostile
            if outcome(verdict) != "blocked"
        )

    def require_mixing(self) -> None:
        """A run in which a node only trained by itself is no success."""
        if isolated := [node for node in self.honest if node.isolated]:
            others = f" Nor has node {listed(n.id for n in isolated[1:])}." if isolated[1:] else ""
            raise RunError(f"Node {isolated[0].id} {isolated[0].isolated}.{others}")

    def summary(self, seconds: float, number: int | None = None) -> dict[str, Any]:
        """The scores are those of round `number`, which by default is the last."""
        number = self.rounds if number is None else number
        last = {node.id: node.score(number) for node in self.nodes.values()}
        success = [last[node.id].attack_success for node in self.honest]
        return {
            "format": FORMAT,
            "rounds": number,
            "seconds": round(seconds, 2),
            **self.scores(number),
            "attack_success": mean(success),
            "worst_attack_success": max((s for s in success if s is not None), default=None),
            "honest_refused": self.refused(hostile=False),
            "hostile_refused": self.refused(hostile=True),
            "isolated": [node.id for node in self.honest if node.isolated],
            "fallen": [node.id for node in self.nodes.values() if not node.done],
            "nodes": [
                {
                    "id": node.id,
                    "role": node.role,
                    "neighbours": node.neighbours,
                    "pid": node.pid,
                    "rounds_done": node.rounds_done,
                    "accuracy": last[node.id].accuracy,
                    "attack_success": last[node.id].attack_success,
                    "metrics": last[node.id].metrics,
                    "distance": node.distance,
                    "epsilon": node.epsilon,
                }
                for node in self.nodes.values()
            ],
        }
