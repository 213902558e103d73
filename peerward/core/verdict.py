"""What a node decided about one neighbour's state."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verdict:
    """What became of one neighbour's state. `weight` is None if it varies by coordinate."""

    weight: float | None = None
    refused: bool = False
    reason: str = ""
    trust: float | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
