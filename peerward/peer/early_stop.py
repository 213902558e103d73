"""A site's early stopping: it passes on scores, keeps its models, and stops with the others."""

from pathlib import Path
from typing import Any

from peerward.core.files import remove
from peerward.core.refusal import Refused
from peerward.core.state import State
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Collected
from peerward.peer.participation import Participation
from peerward.runs import checkpoint
from peerward.runs.store import Store
from peerward.runs.stored import CANDIDATES
from peerward.study import stopping
from peerward.study.options import EarlyStopping
from peerward.study.score_relay import ScoreRelay, rounds_to_settle
from peerward.study.status import Tally
from peerward.tasks.personal import PersonalTensors

# A site that was away learns of the best round from the others' statuses, a moment after them.
_KEPT_LONGER = 2


class EarlyStop:
    """`decision` is the tally by which the sites have agreed to stop. `is_restored` is whether the
    node has gone back to its model of the best round."""

    def __init__(
        self, options: EarlyStopping, site: Participation, store: Store, mailbox: Mailbox
    ) -> None:
        self.options = options
        self.tally = Tally()
        self.decision: Tally | None = None
        self.is_restored = False
        self._site = site
        self._store = store
        self._mailbox = mailbox
        own = site.board.own
        self._relay = ScoreRelay(own.site, own.run, site.board.signer, self._incarnation_of)
        self._score: tuple[int, float] | None = None
        self._is_due_nearby = False

    def _incarnation_of(self, site: int) -> int | None:
        board = self._site.board
        status = board.own if site == board.own.site else self._site.statuses.get(site)
        return status.incarnation if status else None

    def offer(self, number: int, scores: dict[str, float]) -> None:
        """The Trainer's users know a score by a name with a prefix."""
        name = self.options.score
        value = scores.get(name, scores.get(name.removeprefix("eval_")))
        if value is not None and (self._site.shares_scores or len(self._site.members) == 1):
            self._score = number, value

    def to_send(self) -> bytes:
        if self._score:
            self._relay.add_own(*self._score)
            self._score = None
        return self._relay.pack(is_due=bool(self.tally.due))

    def take(self, collected: Collected, number: int) -> None:
        self._is_due_nearby = False
        sites = len(self._site.members)
        for sender, message in collected.messages.items():
            try:
                if message.scores:
                    self._is_due_nearby |= self._relay.take(message.scores, number, sites)
            except Refused as refusal:
                self._mailbox.refuse(sender, refusal)

    def _live_tallies(self) -> list[Tally]:
        """A member that has not been heard yet may have one. Ranks restart together and do not
        lie, so there all have the same."""
        site, statuses = self._site, self._site.statuses
        if site.spec.world:
            return [self.tally] * site.spec.world
        others = site.members - site.gone - {site.board.own.site}
        tallies = [statuses[each].tally if each in statuses else Tally() for each in others]
        return [self.tally, *filter(None, tallies)]

    def can_decide(self, number: int) -> bool:
        """Whether enough is known of the other sites to finish this round."""
        if self.decision or not (self.tally.due or self._is_due_nearby):
            return True
        return stopping.is_decided(self._live_tallies(), number, len(self._site.members))

    def finish_round(self, number: int, state: State, personal: PersonalTensors) -> bool:
        """Returns whether the sites stop after this round."""
        if self.decision:
            return False
        sites = len(self._site.members)
        model = {"state": vars(state), "personal": personal.state_dict()}
        with self._store.writing():
            self._folder.mkdir(exist_ok=True)
            checkpoint.save(self._folder / f"{number}.safetensors", model)
        if decision := stopping.agreed(self._live_tallies(), number, sites):
            self.tally = self.decision = decision
            return True
        settled = number - rounds_to_settle(sites)
        for scored, scores in self._relay.settle(settled):
            self.tally = stopping.counted(self.tally, scored, scores, sites, self.options)
        self.tally = stopping.checked(self.tally, number, self.options)
        wanted = {each.best for each in self._live_tallies()}
        for kept, path in self._kept().items():
            if kept < settled - _KEPT_LONGER and kept not in wanted:
                remove(path)
        return False

    @property
    def _folder(self) -> Path:
        return self._store.folder / CANDIDATES

    def _kept(self) -> dict[int, Path]:
        paths = self._folder.glob("*.safetensors")
        return {int(path.stem): path for path in paths if path.stem.isdecimal()}

    def best_model(self, state: State, personal: PersonalTensors) -> State:
        """Loads the personal tensors of the best round, and returns its state. A site that was away
        in that round takes its nearest."""
        assert self.decision is not None
        best, kept = self.decision.best or 0, self._kept()
        self.is_restored = True
        if not kept:
            return state
        nearest = min(kept, key=lambda number: abs(number - best))
        model = checkpoint.load(kept[nearest], state.vector.device)
        personal.load_state_dict(model["personal"])
        return State(**model["state"])

    def discard_models(self) -> None:
        with self._store.writing():
            remove(self._folder)

    def state_dict(self) -> dict[str, Any]:
        return {
            "options": [self.options.score, self.options.mode],
            "relay": self._relay.state_dict(),
            "score": self._score,
            "tally": self.tally.model_dump(),
            "has_stopped": bool(self.decision),
            "is_restored": self.is_restored,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """The tally of another score would mean nothing."""
        if saved["options"] == [self.options.score, self.options.mode]:
            self._relay.load_state_dict(saved["relay"])
            self._score = saved["score"]
            self.tally = Tally(**saved["tally"])
            self.decision = self.tally if saved["has_stopped"] else None
            self.is_restored = saved["is_restored"]
