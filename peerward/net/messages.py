"""What neighbours send each other, and the settings and limits of the exchange."""

from dataclasses import dataclass, field
from typing import Literal

from peerward.core.options import Options, Positive
from peerward.core.state import MAX_VALUE, State


class NetworkOptions(Options):
    """Times are in seconds. With no deadline, a node waits for any neighbour that is alive."""

    deadline: Positive | None = None
    patience: Positive = 30.0
    startup: Positive = 3600.0
    wire: Literal["exact", "bf16"] = "exact"
    max_value: Positive = MAX_VALUE
    min_rate: Positive = 65_536.0

    @property
    def heartbeat(self) -> float:
        """A neighbour that is waited for gives a sign of life at least this often."""
        return min(self.patience, self.deadline or self.patience) / 4


@dataclass(frozen=True, eq=False)
class Message:
    """A node with no state to send still sends a message, so that nobody waits for it."""

    sender: int
    round: int
    state: State | None
    evidence: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Collected:
    """`missing` says why each of the others did not arrive: late, down or invalid."""

    messages: dict[int, Message] = field(default_factory=dict)
    missing: dict[int, str] = field(default_factory=dict)
