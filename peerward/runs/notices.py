"""What a user is told about a node while it runs."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from peerward.core.errors import listed
from peerward.core.events import Event
from peerward.runs.record import outcome

if TYPE_CHECKING:
    from peerward.runs.prometheus import Metrics

_NOTICES_A_ROUND = 100
_REPEAT_SECONDS = 60.0
# An honest neighbour meets these whenever a node catches up, and sends again. They are only logged.
_ROUTINE = ("future", "copy")


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def notice(event: Event) -> str | None:
    """A line for the events that an operator should see as they happen."""
    data = event.data
    if event.kind == "warning":
        return str(data["text"])
    if event.kind == "unusual":
        return f"mixed node {data['sender']}{data['text'].removeprefix('mixed')}"
    if event.kind == "changed":
        return f"goes on with {data['key']} changed from {data['was']} to {data['now']}"
    if event.kind == "missing":
        return f"went on without node {data['sender']} ({data['reason']})"
    if event.kind == "waiting":
        return f"is waiting for node {listed(data['senders'])}"
    if event.kind == "catch-up":
        return f"is behind, and skips to round {data['to']}"
    if event.kind == "trigger" and data.get("target") is None and "text" in data:
        return (
            f"found sentence {data['name']} in node {listed(data['convicted'])}: {data['text']!r}"
        )
    if event.kind == "roster":
        return (
            f"follows roster {data['number']}, beside node {listed(data['neighbours']) or 'none'}"
        )
    if event.kind == "closing" and data["number"] >= data["of"]:
        if (gap := max(data["distances"].values(), default=None)) is None:
            return "has closed with no accepted state to compare its model with"
        return f"has closed within {gap:.2g} of each accepted state, as a share of its weights"
    if event.kind == "dropped" and data["reason"] not in _ROUTINE:
        sender = "an unknown sender" if data["sender"] is None else f"node {data['sender']}"
        verb = "was turned away by" if data["reason"] == "unwelcome" else "refused"
        return f"{verb} {sender} ({data['reason']}): {data['detail']}"
    return None


def figures(scores: Mapping[str, Any]) -> dict[str, str]:
    """The figures to show of a score or a summary: accuracy, or else the task's other metrics."""
    if scores.get("accuracy") is not None or not scores.get("metrics"):
        return {"accuracy": percent(scores.get("accuracy"))}
    return {name: number(value) for name, value in scores["metrics"].items()}


def left_out(refused: list[int], blocked: list[int]) -> dict[str, str]:
    """The columns of a round's line that say whose states were not mixed."""
    shown = {"refused": listed(refused) or "nobody"}
    return shown | {"blocked": listed(blocked)} if blocked else shown


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def in_words(shown: Mapping[str, str], separator: str = "  ") -> str:
    return separator.join(f"{name} {value}" for name, value in shown.items())


class SiteObserver:
    """Prints each kind of trouble once a round, and feeds Prometheus. With `rounds` it prints a
    line a round. Without, it stays quiet beside the user's own output until something changes."""

    def __init__(
        self, say: Callable[[str], None], metrics: "Metrics | None", rounds: int | None = None
    ) -> None:
        self._say, self._metrics, self._rounds = say, metrics, rounds
        self._said: set[object] = set()
        self._said_before: set[object] = set()
        self._score: Mapping[str, Any] = {}
        self._refused: dict[object, float] = {}

    def __call__(self, events: list[Event]) -> None:
        for event in events:
            if self._metrics:
                self._metrics.take(event)
            data, text = event.data, notice(event)
            if text:
                kind = (data["sender"], data["reason"]) if event.kind == "dropped" else text
                if event.kind != "dropped" or self._is_due(kind, event.time):
                    self._once(kind, f"round {event.round}: {text}")
            elif event.kind == "score":
                self._score = data
            elif event.kind == "round":
                self._end_round(event)

    def _is_due(self, kind: object, now: float) -> bool:
        """Where rounds are short, a lasting refusal would fill the screen."""
        self._refused = {k: at for k, at in self._refused.items() if now - at < _REPEAT_SECONDS}
        is_due = kind not in self._refused
        self._refused.setdefault(kind, now)
        return is_due

    def already_said(self, text: str) -> None:
        self._said.add(text)

    def _once(self, kind: object, line: str) -> None:
        if kind not in self._said and len(self._said) < _NOTICES_A_ROUND:
            self._said.add(kind)
            if kind not in self._said_before:
                self._say(line)

    def _end_round(self, event: Event) -> None:
        verdicts = event.data.get("neighbours", {})
        outcomes = {node: outcome(verdict) for node, verdict in verdicts.items()}
        refused = [node for node in outcomes if outcomes[node] == "refused"]
        blocked = [node for node in outcomes if outcomes[node] == "blocked"]
        if self._rounds:
            shown = figures(self._score) | left_out(refused, blocked)
            self._say(f"round {event.round}/{self._rounds}  {in_words(shown)}")
        else:
            for node in refused:
                reason = verdicts[node].get("reason", "")
                self._once(node, f"round {event.round}: refused node {node}: {reason}")
            for node in blocked:
                line = f"round {event.round}: left out node {node}, which is in defence.block"
                self._once((node, "blocked"), line)
            self._said_before = self._said
        self._said, self._score = set(), {}
