"""The shape that every detector has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from peerward.auditing.comparison import Comparison


@dataclass(frozen=True)
class Score:
    """One detector's result for one suspect.

    `value` is in units of the detector's threshold, so above 1 it is a finding. `reason` says what
    was seen. `trigger` describes the trigger, where one was found.
    """

    value: float
    reason: str = ""
    trigger: Mapping[str, Any] | None = None


class Detector(Protocol):
    """A test of suspect models. It may learn from one audit for the next."""

    @property
    def name(self) -> str: ...

    def why_not(self, comparison: Comparison) -> str:
        """Why it does not apply, as a phrase for the user. It is empty if it does apply."""
        ...

    def score(self, comparison: Comparison) -> dict[int, Score]:
        """A score for each suspect that it could test."""
        ...

    def state_dict(self) -> dict[str, Any]:
        """Tensors, and JSON values with text keys, nested freely."""
        ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class DictState:
    """The saved state of a detector that keeps all of it in one dictionary."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = dict(state)
