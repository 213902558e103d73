"""What the callbacks for all trainers have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.core.verdict import Verdict
from peerward.joining.settings import SiteArgument
from peerward.peer.public import Peer


class BaseCallback:
    """A callback's arguments, its peer while it trains, and the verdicts of the latest round."""

    def __init__(
        self,
        site: SiteArgument = None,
        *,
        every: int | None = None,
        audit: Any = None,
        loss: Callable[[nn.Module, Any], Tensor] | None = None,
        logits: Callable[[nn.Module, Any], Any] | Literal[False] | None = None,
        local: Sequence[str] | str | None = None,
    ) -> None:
        if every is not None and (not isinstance(every, int) or every < 1):
            raise InputError(f"every is {every!r}. Give a number of steps, or leave it out.")
        self._site, self._every = site, every
        self._audit, self._loss, self._logits = audit, loss, logits
        self._local = local
        self.peer: Peer | None = None
        self.verdicts: dict[int, Verdict] = {}
