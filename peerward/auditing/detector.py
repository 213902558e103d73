"""The shape that every detector has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from peerward.auditing.comparison import Comparison

# Scores and evidence are capped, which limits how long a neighbour that has mended stays refused.
MOST_SCORE = 4.0


@dataclass(frozen=True)
class Score:
    """One detector's result for one suspect.

    `value` is in units of the detector's threshold, so above 1 it is a finding. `reason` says what
    was seen. `trigger` describes the trigger, where one was found.
    """

    value: float
    reason: str = ""
    trigger: Mapping[str, Any] | None = None


class Detector(ABC):
    """A test of suspect models. `state` is what it has learnt from one audit for the next: tensors,
    and JSON values with text keys, nested freely."""

    name: str

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def why_not(self, comparison: Comparison) -> str:
        """Why it does not apply, as a phrase for the user. It is empty if it does apply."""
        return ""

    @abstractmethod
    def score(self, comparison: Comparison) -> dict[int, Score]:
        """A score for each suspect that it could test."""
