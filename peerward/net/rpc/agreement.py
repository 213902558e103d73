"""What a neighbour must share with this node before any state passes between them."""

from collections.abc import Callable, Mapping
from typing import Any

from peerward.core.errors import brief
from peerward.core.refusal import Refused
from peerward.net.rpc import wire
from peerward.study.membership import Membership
from peerward.study.run_identity import RunIdentity

_FIRST_MODEL = "model.first"
_REQUIRED = ("model", "model.frozen", "network.wire")


class Agreement:
    """`first_model` is the checksum of the model that a new node starts from.

    It is offered until the node has finished a round, and compared only where both ends offer it,
    so neither a resumed node nor a latecomer is held to it. A neighbour that was seen to start
    from another model stays refused until its process is started again.
    """

    def __init__(
        self,
        run: RunIdentity,
        settings: Mapping[str, str],
        first_model: str | None = None,
        membership: Membership | None = None,
    ) -> None:
        self.first_model = first_model
        self.agreed: set[int] = set()
        self.differences: dict[int, str] = {}
        self.on_difference: Callable[[int], None] = lambda _: None
        self._run, self._fixed, self._membership = run, settings, membership
        self._node = run.node
        self._boots: dict[int, int] = {}
        self._other_start: set[int] = set()

    def offer(self) -> dict[str, str]:
        first = self.first_model
        return {**self._settings(), **({_FIRST_MODEL: first} if first else {})}

    def check(self, message: Any) -> None:
        """Raises unless a neighbour's Greeting or Header agrees with this node."""
        sender = message.sender
        difference = _other_protocol(message, self._node) or self._other_consortium(message)
        if not difference:
            # Another run may have any settings, and its site may be in this one a moment later.
            finished_as = getattr(message, "finished_receiver", 0)
            self._run.check(sender, message.run, message.incarnation, finished_as)
            difference = self._other_settings(message) or self._other_first_model(message)
        if difference:
            self.note_difference(sender, difference)
            raise Refused("settings", difference)
        self.differences.pop(sender, None)
        self.agreed.add(sender)

    def note_difference(self, node: int, difference: str) -> None:
        self.differences[node] = difference
        self.on_difference(node)

    def _settings(self) -> dict[str, str]:
        """A node may learn its consortium from a roster while it runs."""
        name = self._membership and self._membership.consortium
        return {**({"consortium": name} if name else {}), **self._fixed}

    def _other_consortium(self, message: Any) -> str:
        return self._other_settings(message, only="consortium")

    def _other_settings(self, message: Any, only: str | None = None) -> str:
        # A script and a node know different things of their model, so most keys may be absent.
        ours = {key: text for key, text in self._settings().items() if only in (None, key)}
        keys = [key for key in ours if key in message.settings or key in _REQUIRED]
        theirs = {key: message.settings.get(key, "unset") for key in keys}
        differing = [key for key in keys if ours[key] != theirs[key]]
        return "; ".join(
            f"{key} is {brief(ours[key])} at node {self._node} and {brief(theirs[key])} at node "
            f"{message.sender}"
            for key in differing[:4]
        )

    def _other_first_model(self, message: Any) -> str:
        sender, ours = message.sender, self.first_model
        if boot := getattr(message, "boot", None):
            if self._boots.get(sender, boot) != boot:
                self._other_start.discard(sender)
            self._boots[sender] = boot
        if ours and message.settings.get(_FIRST_MODEL, ours) != ours:
            self._other_start.add(sender)
        if sender not in self._other_start:
            return ""
        return (
            f"node {sender} starts from another first model than node {self._node}. Call "
            "torch.manual_seed with the same seed at every site before the model is built, or "
            "load the same initial weights"
        )


def _other_protocol(message: Any, node: int) -> str:
    if message.protocol == wire.PROTOCOL:
        return ""
    older = message.sender if message.protocol < wire.PROTOCOL else node
    return (
        f"protocol is {wire.PROTOCOL} at node {node} and {message.protocol} at node "
        f"{message.sender}. Upgrade peerward at node {older}, and resume it"
    )
