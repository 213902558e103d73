"""What a node can log, as a dataclass for each kind of event.

A field's name is its key in the log, so it is part of the stored format. A field whose default is
None is left out of the log while it is None.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from time import time as now
from typing import Any, ClassVar

from peerward.core.verdict import Verdict


@dataclass(kw_only=True)
class Event:
    """One line of a node's log. The store that is given it sets `node`, `round` and `time`.

    `extra` has the keys that no field stands for, such as those of an earlier release.
    """

    kind: ClassVar[str]
    # A resumed node drops these for the round that it runs again.
    is_result: ClassVar[bool] = False

    node: int = 0
    round: int = 0
    time: float = field(default_factory=now)
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def data(self) -> dict[str, Any]:
        """What the log holds of it beside its kind, node, round and time."""
        data = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name not in _COMMON and not (value is None and each.default is None):
                data[each.name] = value
        return data | self.extra

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Event":
        own = {each.name for each in fields(cls)} - _COMMON
        known = {key: value for key, value in data.items() if key in own}
        extra = {key: value for key, value in data.items() if key not in own}
        return cls(**known, extra=extra)


_COMMON = {each.name for each in fields(Event)}


@dataclass
class Started(Event):
    kind = "start"

    pid: int
    role: str
    neighbours: Sequence[int]
    device: str
    # This is the length of the weights with which it starts.
    norm: float | None = None


@dataclass(kw_only=True)
class Exchanged(Event):
    """What a round and a closing round both log. `seconds` are by phase, `norm` is that of the
    mixed weights, and `late` says how many rounds old a neighbour's state was."""

    neighbours: dict[int, Verdict] = field(default_factory=dict)
    norm: float | None = None
    bytes_sent: int = 0
    bytes_received: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    loss: float | None = None
    update_norm: float | None = None
    late: dict[int, int] | None = None
    rounds_late: int | None = None

    @property
    def data(self) -> dict[str, Any]:
        verdicts = {str(node): _without_blanks(each) for node, each in self.neighbours.items()}
        return super().data | {"neighbours": verdicts}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Event:
        """JSON has only text keys, and these are ids."""
        found = dict(data)
        for key in found.keys() & {"neighbours", "late", "distances"}:
            found[key] = {int(node): value for node, value in found[key].items()}
        verdicts = {node: Verdict(**each) for node, each in found.get("neighbours", {}).items()}
        return super().from_data(found | {"neighbours": verdicts})


def _without_blanks(verdict: Verdict) -> dict[str, Any]:
    return {key: value for key, value in asdict(verdict).items() if value not in (None, "", {})}


@dataclass(kw_only=True)
class RoundDone(Exchanged):
    kind = "round"
    is_result = True


@dataclass(kw_only=True)
class ClosingDone(Exchanged):
    """Closing round `number` `of` so many. A distance is a share of the node's weights."""

    kind = "closing"

    number: int
    of: int
    distances: dict[int, float] = field(default_factory=dict)


@dataclass
class Scored(Event):
    """The node's model on its test data. `answers` are pairs of a prompt and its answer."""

    kind = "score"
    is_result = True

    accuracy: float | None
    attack_success: float | None
    commonest_prediction: float | None
    samples: int
    metrics: dict[str, float] = field(default_factory=dict)
    answers: list[list[str]] | None = None


@dataclass
class TriggerFound(Event):
    """A trigger that the node found in the `convicted` neighbours. A sentence has no `target`."""

    kind = "trigger"
    is_result = True

    name: str
    target: int | None
    convicted: list[int]
    text: str | None = None
    png: str | None = None


@dataclass
class Unusual(Event):
    """A state that was mixed in spite of a high score."""

    kind = "unusual"
    is_result = True

    sender: int
    text: str


@dataclass
class Warned(Event):
    kind = "warning"
    is_result = True

    text: str


@dataclass
class Missing(Event):
    """The node went on without a neighbour, which was late, down or finished, or sent an
    invalid state."""

    kind = "missing"
    is_result = True

    sender: int
    reason: str


@dataclass
class Dropped(Event):
    """Messages that were refused before any audit. `detail` is that of the first."""

    kind = "dropped"

    sender: int | None
    reason: str
    detail: str
    count: int = 0


@dataclass
class Waiting(Event):
    kind = "waiting"

    senders: Sequence[int]
    # Where the node is paused, this is how many sites it needs.
    attendance: int | None = None


@dataclass
class RefusedBy(Event):
    """Another site says that this detector refused the node's state."""

    kind = "refused-by"

    sender: int
    detector: str


@dataclass
class StoppedEarly(Event):
    """The sites agreed to stop. `best` is the round with the best median of the score `name`."""

    kind = "early-stop"
    is_result = True

    best: int
    name: str
    score: float


@dataclass
class Concluded(Event):
    """Whether the sites ended with one model, which this node's `digest` is then that of."""

    kind = "result"

    is_one_model: bool
    digest: str
    text: str


@dataclass
class CaughtUp(Event):
    kind = "catch-up"

    to: int


@dataclass
class RosterFollowed(Event):
    kind = "roster"

    number: int
    neighbours: Sequence[int]


@dataclass
class Changed(Event):
    """A setting that changed on a resume."""

    kind = "changed"

    key: str
    was: Any
    now: Any


@dataclass
class PrivacySpent(Event):
    kind = "privacy"

    epsilon: float
    delta: float


@dataclass
class Stopped(Event):
    kind = "stopped"


@dataclass
class Done(Event):
    """`isolated` says why the node mixed with nobody, if it finished so."""

    kind = "done"

    isolated: str | None = None


@dataclass
class Custom(Event):
    """An event of a kind that a user's rule has named. All its data is in `extra`."""

    kind: str  # type: ignore[misc]

    @property
    def data(self) -> dict[str, Any]:
        return self.extra


_KINDS: dict[str, type[Event]] = {
    each.kind: each
    for each in (*Event.__subclasses__(), *Exchanged.__subclasses__())
    if hasattr(each, "kind")
}


def of_kind(kind: str, data: Mapping[str, Any]) -> Event:
    """The event with this data. Raises TypeError if the data lacks a field of its kind."""
    return _KINDS[kind].from_data(data) if kind in _KINDS else Custom(kind, extra=dict(data))
