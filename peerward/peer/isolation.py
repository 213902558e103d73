"""Whether a node has ever had a usable state from a neighbour, and if not, why."""

from collections.abc import Callable
from dataclasses import dataclass, field

from peerward.core.errors import listed
from peerward.net.messages import Collected


@dataclass
class Isolation:
    """`causes` holds the last reason for which each neighbour's message was dropped.

    Where nodes `take_turns`, as in an experiment, a message without a state is no sign of trouble.
    """

    take_turns: bool = False
    has_mixed: bool = False
    causes: dict[int | None, str] = field(default_factory=dict)
    _cause: str = "has mixed with nobody"
    _has_warned: bool = False

    @property
    def cause(self) -> str | None:
        return None if self.has_mixed else self._cause

    def after(self, collected: Collected, expected: bool, gather: Callable[[], None]) -> str | None:
        """A warning, the first time. A state that the rule refuses has still arrived, so that is no
        isolation. `gather` brings `causes` up to date."""
        arrived = (each.state or self.take_turns for each in collected.messages.values())
        self.has_mixed |= not expected or any(arrived)
        if self.has_mixed or self._has_warned:
            return None
        gather()
        lacking = dict.fromkeys(collected.messages, "it sent none") | collected.missing
        causes = (f"node {n} ({self.causes.get(n, why)})" for n, why in sorted(lacking.items()))
        self._cause = f"has mixed with nobody, as it got no usable state from {listed(causes, 4)}"
        # A neighbour may only have sat this round out.
        self._has_warned = bool(collected.missing)
        return self._cause if self._has_warned else None
