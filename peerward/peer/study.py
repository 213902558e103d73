"""What a site does together with the others, beside swapping states. Its node calls it."""

from collections.abc import Callable, Mapping
from typing import Any

from peerward.core import events
from peerward.core.verdict import Verdict
from peerward.net.liveness import State as Liveness
from peerward.net.mailbox import Mailbox
from peerward.peer.closing import Closing
from peerward.peer.counter import Position
from peerward.peer.early_stop import EarlyStop
from peerward.peer.memory import Memory
from peerward.peer.participation import Participation
from peerward.runs.store import Store

# After a closing round, a site waits this long to hear how the others stand.
_STATUS_SECONDS = 2.0


class Study:
    """`stop` is None without `early_stopping`, and `closing` where no other site is closed with."""

    def __init__(
        self, memory: Memory, store: Store, mailbox: Mailbox, site: Participation, is_linked: bool
    ) -> None:
        self.site = site
        self._memory = memory
        self._store = store
        self._mailbox = mailbox
        self.stop: EarlyStop | None = None
        if options := site.options.early_stopping:
            self.stop = EarlyStop(options, site, store, mailbox)
            if memory.early_stop:
                self.stop.load_state_dict(memory.early_stop)
            site.board.update(tally=self.stop.tally)
        closes = is_linked and memory.spec.closing_rounds
        self.closing = Closing(memory, site) if closes else None
        if is_linked:
            mailbox.policy.attendance = site.options.attendance or 2

    @property
    def should_stop(self) -> bool:
        return bool(self.stop and self.stop.decision)

    def report(self, scores: Mapping[str, Any], at: Position) -> dict[str, float]:
        found = self.site.report(scores)
        if self.stop and at.round and not at.closing:
            self.stop.offer(at.message, found)
        return found

    def _wait_until(self, is_so: Callable[[], bool], seconds: float | None = None) -> None:
        network = self._mailbox.options
        with self._store.timing("wait"):
            self.site.board.wait_until(is_so, seconds or network.deadline or network.patience)

    def before_checkpoint(self, at: Position) -> None:
        if not (stop := self.stop) or at.closing:
            return
        self._wait_until(lambda: stop.can_decide(at.message))
        memory = self._memory
        if stop.finish_round(at.message, memory.state, memory.spec.models.personal):
            best = (stop.tally.best or 0) - at.offset
            self._store.note(events.StoppedEarly(best, stop.options.score, stop.tally.score or 0.0))

    def after_checkpoint(self, at: Position, verdicts: Mapping[int, Verdict]) -> None:
        more: dict[str, Any] = {"tally": self.stop and self.stop.tally}
        if self.closing and at.closing:
            more["digest"] = self.closing.digest(self._memory.state.vector)
        elif self.closing:
            self.closing.is_final = False
        if self._store.epsilon is not None:
            more["epsilon"] = self._store.epsilon
        audits = self._memory.mixer.rule.audits != "none"
        self.site.finish_round(at, verdicts if audits else {}, **more)

    def decide_if_final(self, at: Position) -> None:
        assert self.closing is not None
        self._wait_until(self.closing.knows_this_round, _STATUS_SECONDS)
        finished = self._mailbox.policy.in_state(Liveness.FINISHED)
        self.closing.decide(at.closing, finished >= set(self._memory.mixer.neighbours))

    def conclude(self) -> events.Concluded:
        assert self.closing is not None
        self._wait_until(self.closing.knows_outcome)
        outcome = self.closing.outcome()
        return events.Concluded(outcome.is_one_model, outcome.digest, str(outcome))

    def state_dict(self) -> dict[str, Any]:
        return {"early_stop": self.stop and self.stop.state_dict()}
