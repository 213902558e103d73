"""The interface of what `peerward.join` returns."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Any, Self

from peerward.core.verdict import Verdict


class Peer(ABC):
    """A model's link to its neighbours. Use it in a `with` block, and call `sync` once a round.

    `round` is the number of the last finished round, and `rounds_done` counts those that this node
    ran. They differ once it has skipped rounds to catch up.
    """

    @property
    @abstractmethod
    def id(self) -> int: ...

    @property
    @abstractmethod
    def neighbours(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def round(self) -> int: ...

    @property
    @abstractmethod
    def rounds_done(self) -> int: ...

    @abstractmethod
    def sync(self) -> dict[int, Verdict]:
        """Swaps the model with the neighbours, and mixes what passes into it, in place.

        Returns the verdict on each neighbour whose state arrived.
        """

    @abstractmethod
    def report(self, /, **scores: float) -> None:
        """Gives scores of the model as it stands, such as `accuracy=91.5`, for the last finished
        round. They are logged, and reach every site unless this one is private."""

    @property
    @abstractmethod
    def scores(self) -> dict[int, dict[str, float]]:
        """By site, the latest value of each score that it has reported, this site included."""

    @property
    @abstractmethod
    def names(self) -> dict[int, str]:
        """By id, the names that a study file or a roster gives the sites."""

    @property
    @abstractmethod
    def should_stop(self) -> bool:
        """Under `early_stopping`, it turns true after the same round at every honest site."""

    @abstractmethod
    def make_private(self, optimizer: Any, loader: Any, epochs: int) -> tuple[Any, Any]:
        """An optimiser and a loader that keep `epochs` passes within the site's privacy budget."""

    @abstractmethod
    def require_same_run(self) -> None:
        """Raises if the script has only loaded the model of a run that was set up otherwise."""

    @abstractmethod
    def close(self, finished: bool = True) -> None:
        """Runs any closing rounds, saves the model, and tells the neighbours not to wait for this
        node any more. Raises RunError if the sites close and do not end with one model."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close(finished=error is None)
