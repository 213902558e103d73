"""What a user is told about a node while it runs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from peerward.core import events
from peerward.core.errors import listed
from peerward.core.events import Event
from peerward.runs.record import outcome

if TYPE_CHECKING:
    from peerward.runs.prometheus import Metrics
    from peerward.runs.trackers import Trackers

_NOTICES_A_ROUND = 100
_REPEAT_SECONDS = 60.0
# An honest neighbour meets these whenever a node catches up, and sends again. They are only logged.
_ROUTINE = ("future", "copy")
_TROUBLES = events.Warned | events.Missing | events.Dropped | events.TriggerFound | events.RefusedBy


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def is_routine(event: events.Dropped) -> bool:
    """A load balancer's probe cannot be told from a connection with a bad certificate, whose sender
    is told on its own side."""
    return event.reason in _ROUTINE or (event.reason == "tls" and event.sender is None)


def notice(event: Event) -> str | None:
    """A line for the events that an operator should see as they happen."""
    match event:
        case events.Warned():
            return str(event.text)
        case events.Unusual():
            return f"mixed node {event.sender}{event.text.removeprefix('mixed')}"
        case events.Changed():
            return f"goes on with {event.key} changed from {event.was} to {event.now}"
        case events.Missing(reason="finished"):
            lost = "so what this site trains from here on does not reach it"
            return f"went on without node {event.sender} (finished), {lost}"
        case events.Missing():
            return f"went on without node {event.sender} ({event.reason})"
        case events.Waiting(attendance=int()):
            whom = f"node {listed(event.senders)}" if event.senders else "more sites"
            return f"is paused and waiting for {whom}, as attendance is {event.attendance}"
        case events.RefusedBy():
            cause = "blocked" if event.detector == "block" else f"refused ({event.detector})"
            return f"has had a state {cause} by node {event.sender}. See `peerward status`"
        case events.StoppedEarly():
            best = f"the best median {event.name}, {number(event.score)}"
            return f"stops with the other sites. Round {event.best} had {best}"
        case events.Concluded() if event.is_one_model:
            return event.text
        case events.Waiting():
            return f"is waiting for node {listed(event.senders)}"
        case events.CaughtUp():
            return f"is behind, and skips to round {event.to}"
        case events.TriggerFound(target=None, text=str()):
            return f"found sentence {event.name} in node {listed(event.convicted)}: {event.text!r}"
        case events.RosterFollowed():
            beside = listed(event.neighbours) or "none"
            return f"follows roster {event.number}, beside node {beside}"
        case events.ClosingDone() if event.number >= event.of:
            if not event.distances:
                return "has closed with no accepted state to compare its model with"
            gap = max(event.distances.values())
            return f"has closed within {gap:.2g} of each accepted state, as a share of its weights"
        case events.Dropped() if not is_routine(event):
            sender = "an unknown sender" if event.sender is None else f"node {event.sender}"
            verb = "was turned away by" if event.reason == "unwelcome" else "refused"
            return f"{verb} {sender} ({event.reason}): {event.detail}"
    return None


def figures(scores: Mapping[str, Any]) -> dict[str, str]:
    """The figures to show of a score or a summary: accuracy, or else the task's other metrics."""
    if scores.get("accuracy") is not None or not scores.get("metrics"):
        return {"accuracy": percent(scores.get("accuracy"))}
    return {name: number(value) for name, value in scores["metrics"].items()}


def left_out(refused: Sequence[object], blocked: Sequence[object]) -> dict[str, str]:
    """The columns of a round's line that say whose states were not mixed."""
    shown = {"refused": listed(refused) or "nobody"}
    return shown | {"blocked": listed(blocked)} if blocked else shown


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def in_words(shown: Mapping[str, str], separator: str = "  ") -> str:
    return separator.join(f"{name} {value}" for name, value in shown.items())


class SiteObserver:
    """Prints each kind of trouble once a round, and feeds Prometheus. With `rounds` it prints a
    line a round. Without, it stays quiet beside the user's own output until something changes.

    `say` takes a level of `logging`, and a line.
    """

    def __init__(
        self,
        say: Callable[[int, str], None],
        metrics: "Metrics | None",
        rounds: int | None = None,
        trackers: "Trackers | None" = None,
        names: Callable[[], Mapping[int, str]] = dict,
    ) -> None:
        self._say, self._metrics, self._rounds = say, metrics, rounds
        self._trackers = trackers
        self._names = names
        self._said: set[object] = set()
        self._said_before: set[object] = set()
        self._score: Mapping[str, Any] = {}
        self._refused: dict[object, float] = {}

    def __call__(self, logged: list[Event]) -> None:
        for event in logged:
            if self._metrics:
                self._metrics.take(event)
            if self._trackers:
                self._trackers.take(event)
            if text := notice(event):
                self._notify(event, text)
            elif isinstance(event, events.Scored):
                self._score = event.data
            elif isinstance(event, events.RoundDone):
                self._end_round(event)

    def _notify(self, event: Event, text: str) -> None:
        line = f"round {event.round}: {text}"
        level = logging.WARNING if isinstance(event, _TROUBLES) else logging.INFO
        if not isinstance(event, events.Dropped):
            self._once(text, level, line)
        elif self._is_due(kind := (event.sender, event.reason), event.time):
            self._once(kind, level, line)

    def _is_due(self, kind: object, now: float) -> bool:
        """Where rounds are short, a lasting refusal would fill the screen."""
        self._refused = {k: at for k, at in self._refused.items() if now - at < _REPEAT_SECONDS}
        is_due = kind not in self._refused
        self._refused.setdefault(kind, now)
        return is_due

    def already_said(self, text: str) -> None:
        self._said.add(text)

    def _once(self, kind: object, level: int, line: str) -> None:
        if kind not in self._said and len(self._said) < _NOTICES_A_ROUND:
            self._said.add(kind)
            if kind not in self._said_before:
                self._say(level, line)

    def _end_round(self, event: events.RoundDone) -> None:
        verdicts = event.neighbours
        outcomes = {node: outcome(verdict) for node, verdict in verdicts.items()}
        refused = [node for node in outcomes if outcomes[node] == "refused"]
        blocked = [node for node in outcomes if outcomes[node] == "blocked"]
        if self._rounds:
            names = self._names()
            named = ([names.get(node, node) for node in each] for each in (refused, blocked))
            shown = figures(self._score) | left_out(*named)
            self._say(logging.INFO, f"round {event.round}/{self._rounds}  {in_words(shown)}")
        else:
            for node in refused:
                reason = verdicts[node].reason
                self._once(
                    node, logging.WARNING, f"round {event.round}: refused node {node}: {reason}"
                )
            for node in blocked:
                line = f"round {event.round}: left out node {node}, which is in defence.block"
                self._once((node, "blocked"), logging.INFO, line)
            self._said_before = self._said
        self._said, self._score = set(), {}
