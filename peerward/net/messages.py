"""What neighbours send each other, and the settings and limits of the exchange."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from peerward.core.options import Index, NonNegative, Options, Positive
from peerward.core.state import MAX_VALUE, State

ClosingRounds = Annotated[int, Field(ge=0, le=10_000)]


class NetworkOptions(Options):
    """Times are in seconds. With no deadline, a node waits for any neighbour that is alive."""

    deadline: Positive | None = None
    patience: Positive = 30.0
    startup: Positive = 3600.0
    wire: Literal["exact", "bf16", "compact"] = "exact"
    max_value: Positive = MAX_VALUE
    min_rate: Positive = 65_536.0
    # Once this share of the trusted neighbours has arrived, the rest get `grace` more.
    quorum: Annotated[float, Field(gt=0, le=1)] | None = None
    grace: NonNegative = 5.0
    # These sites keep their share of the training in the rounds that they miss.
    slow_sites: list[Index] = Field(default_factory=list)

    @model_validator(mode="after")
    def _slow_sites_have_a_quorum(self) -> Self:
        if self.slow_sites and self.quorum is None:
            raise ValueError("'slow_sites' needs 'quorum', as otherwise every site is waited for")
        return self

    @property
    def heartbeat(self) -> float:
        """A neighbour that is waited for gives a sign of life at least this often."""
        return min(self.patience, self.deadline or self.patience) / 4


class Form(IntEnum):
    """What a payload holds."""

    STATE = 0
    CHANGE = 1
    COPY = 2


@dataclass(frozen=True, eq=False)
class Change:
    """A state for compact links: the new `copy`, and the `payload` that makes it from the copy
    whose checksum is `base`. Without a payload, the copy must go whole."""

    copy: Tensor
    payload: np.ndarray | None = None
    base: int = 0

    @property
    def whole(self) -> np.ndarray:
        return self.copy.view(torch.uint8).numpy()


@dataclass(frozen=True, eq=False)
class Message:
    """A node with no state to send still sends a message, so that nobody waits for it.

    A message that is sent may have a `change`. One that has come over a compact link holds the
    sender's copy in place of its state, and `is_copy`. `scores` are passed on for early stopping.
    A message `is_repeat` if it is sent again after a restart. It `is_sole` if nothing else holds
    its state, which may then be overwritten once it has been mixed.
    """

    sender: int
    round: int
    state: State | None
    change: Change | None = None
    is_copy: bool = False
    scores: bytes = b""
    is_repeat: bool = False
    is_sole: bool = False


@dataclass(frozen=True)
class Collected:
    """`missing` says why each of the others did not arrive: late, down, finished or invalid.

    Under a quorum, a message may be of an earlier round.
    """

    messages: dict[int, Message] = field(default_factory=dict)
    missing: dict[int, str] = field(default_factory=dict)

    def sole_among(self, vectors: dict[int, Tensor]) -> list[Tensor]:
        """Those that nothing else holds, of the vectors that came or were made from what came."""
        came = self.vectors
        return [v for n, v in vectors.items() if self.messages[n].is_sole or v is not came[n]]

    @property
    def vectors(self) -> dict[int, Tensor]:
        """Those of the messages that hold a state, in the order of their senders."""
        return {node: m.state.vector for node, m in sorted(self.messages.items()) if m.state}
