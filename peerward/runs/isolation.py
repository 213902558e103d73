"""Whether a node has ever had a usable state from a neighbour, and if not, why."""

from collections.abc import Callable
from dataclasses import dataclass, field

from peerward.core.errors import listed
from peerward.net.messages import Collected


@dataclass
class Isolation:
    """`causes` holds the last reason for which each neighbour's message was dropped."""

    has_mixed: bool = False
    causes: dict[int | None, str] = field(default_factory=dict)
    _warning: str = ""

    @property
    def cause(self) -> str | None:
        return None if self.has_mixed else self._warning or "has mixed with nobody"

    def after(self, collected: Collected, expected: bool, gather: Callable[[], None]) -> str | None:
        """A warning, the first time. A state that the rule refuses has still arrived, so that is no
        isolation. `gather` brings `causes` up to date."""
        self.has_mixed |= bool(collected.messages) or not expected
        if self.has_mixed or self._warning:
            return None
        gather()
        causes = (f"node {n} ({self.causes.get(n, why)})" for n, why in collected.missing.items())
        self._warning = f"has mixed with nobody, as it got no usable state from {listed(causes, 4)}"
        return self._warning
