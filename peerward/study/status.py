"""A status: all that a site tells the other sites about itself.

It is built from a list of what may go in, so it holds no model, sample, trigger or word.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from peerward.study.options import PRINTABLE, RunName, ScoreName

MAX_BYTES = 32 << 10
MAX_SCORES = 32
MAX_REFUSALS = 100
MAX_SITES = 1000
Whole = Annotated[int, Field(ge=0, lt=1 << 64)]
SiteId = Annotated[int, Field(ge=0, lt=1_000_000_000)]
SiteIds = Annotated[tuple[SiteId, ...], Field(max_length=MAX_SITES)]
Word = Annotated[str, Field(max_length=100, pattern=PRINTABLE)]
Scores = Annotated[dict[ScoreName, float], Field(max_length=MAX_SCORES)]
Phase = Literal["training", "paused", "closing", "finished", "unfinished"]


def is_score_name(name: str) -> bool:
    return 0 < len(name) <= 100 and name.isprintable()


def reportable(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a trainer's scores that a status has room for."""
    return dict([each for each in scores.items() if is_score_name(each[0])][:MAX_SCORES])


class Sent(BaseModel):
    """A part of what one site sends another. Keys that a later release adds are passed over."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Refusal(Sent):
    """How many of a neighbour's states were refused, out of those that were `heard`. `detector`
    is the last to have refused one, and `is_current` is whether the latest was refused."""

    heard: Whole = 0
    refused: Whole = 0
    detector: Word = ""
    is_current: bool = False


class Tally(Sent):
    """How early stopping stands at a site, in the numbers of messages.

    `best` is the round with the best median `score` so far, and `stale` counts the scored rounds
    since. `due` is the round in which patience ran out, and `checked` the last that was finished.
    """

    checked: Whole = 0
    best: Whole | None = None
    score: float | None = None
    stale: Whole = 0
    due: Whole | None = None


class Status(Sent):
    """`version` rises with each change. `message` is the number of the last finished message.

    `digest` is that of the shared weights after a closing round, and `is_final` says that they will
    not change again. `alone` has the scores of the same recipe without neighbours. `links` are the
    neighbours that answer. A site without a roster lists all its `neighbours`.
    """

    site: SiteId
    run: RunName = ""
    incarnation: Whole = 1
    version: Whole = 0
    phase: Phase = "training"
    defence: Word = ""
    round: Whole = 0
    rounds: Whole | None = None
    message: Whole = 0
    seconds_a_round: Annotated[float, Field(ge=0, le=1e9)] | None = None
    scores: Scores = {}
    alone: Scores = {}
    epsilon: float | None = None
    refusals: Annotated[dict[SiteId, Refusal], Field(max_length=MAX_REFUSALS)] = {}
    tally: Tally | None = None
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    is_final: bool = False
    links: SiteIds = ()
    neighbours: SiteIds = ()

    @property
    def has_left(self) -> bool:
        return self.phase in ("finished", "unfinished")

    @property
    def is_awaited(self) -> bool:
        """Whether other sites may be waiting for it, to stop or to learn the result."""
        return bool(self.has_left or self.digest or (self.tally and self.tally.due))
