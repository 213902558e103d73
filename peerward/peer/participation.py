"""A site's part in its study: what it tells the other sites, and what it knows of them."""

import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from peerward.core import events
from peerward.core.errors import InputError, brief
from peerward.core.refusal import Refused
from peerward.core.verdict import Verdict
from peerward.net.liveness import Cause
from peerward.net.mailbox import Mailbox
from peerward.peer.counter import Position
from peerward.peer.spec import NodeSpec
from peerward.runs.record import outcome
from peerward.runs.store import Store
from peerward.study.board import HEARTBEAT_SECONDS, SILENT_SECONDS, Board
from peerward.study.heard_file import Entry, HeardFile, read_heard
from peerward.study.membership import names_in
from peerward.study.roster import Roster
from peerward.study.run_identity import RunIdentity
from peerward.study.signer import Signer
from peerward.study.status import MAX_REFUSALS, MAX_SCORES, Refusal, Status, Tally, is_score_name

_SAVE_SECONDS = 1.0
# The time of a round is a running mean, in which the newest has this share.
_NEWEST = 0.3


class Participation:
    """`scores` are the site's own latest ones, whether or not it shares them. `before` is the
    status with which the site last stopped."""

    def __init__(
        self,
        spec: NodeSpec,
        store: Store,
        mailbox: Mailbox,
        incarnation: int,
        defence: str,
    ) -> None:
        assert spec.study is not None
        self.spec = spec.study
        self.options = spec.study.options
        self._store = store
        self._mailbox = mailbox
        self._clock = clock = spec.study.clock
        self._began = self._round_began = clock()
        self._told: set[tuple[int, str]] = set()
        self._of_this_round: dict[str, float] = {}
        self._reports = False
        self._has_ended = threading.Event()
        self._saving = threading.Lock()
        saved = read_heard(store.folder)
        saved = saved if saved and saved.own.incarnation == incarnation else None
        self.before = saved.own if saved else Status(site=spec.id)
        self.scores = dict(self.before.scores)
        own = {"run": self.options.run, "incarnation": incarnation, "defence": defence[:100]}
        self.board = Board(self.before.model_copy(update=own), Signer(self.spec.membership), clock)
        self.board.update(
            phase="training",
            rounds=self.spec.rounds,
            scores=self._shared(self.scores),
            alone=self._shared(self.spec.alone()),
            tally=self.before.tally or Tally() if self.options.early_stopping else None,
            digest=None,
            is_final=False,
            neighbours=() if self._roster else spec.neighbours,
        )
        # Sites that go on after they have all finished must wait for each other again.
        finished = saved.finished if saved and not store.had_finished else {}
        mailbox.run = RunIdentity(spec.id, self.options.run, incarnation, finished)
        mailbox.run.from_statuses = lambda: {n: s.incarnation for n, s in self.statuses.items()}
        mailbox.policy.present_elsewhere = self._present_elsewhere
        for entry in saved.others if saved else ():
            with suppress(Refused):  # The run may have been given another name.
                self.board.take([entry.signed.encode()], at=entry.at)
        self.is_rerun = store.had_finished

    def start(self) -> None:
        """Call it once the transport is up. A thread then keeps the status up to date, and saves
        what has been heard."""
        for node in self._mailbox.run.finished.keys() & self._mailbox.policy.neighbours.keys():
            self._mailbox.lost(node, Cause.FINISH)
        self.save()
        threading.Thread(target=self._keep_up, name="statuses", daemon=True).start()

    def _keep_up(self) -> None:
        saved: object = None
        while not self._has_ended.wait(_SAVE_SECONDS):
            self.beat()
            # The file's age tells `peerward status` whether the node still runs.
            now = self.board.versions(), self._clock() // HEARTBEAT_SECONDS
            if saved != now:
                saved = now
                self.save()

    def beat(self) -> None:
        with self._saving:
            own = self.board.own
            if own.has_left:
                return
            self.board.follow_links()
            is_paused = self._mailbox.policy.is_paused
            if is_paused != (own.phase == "paused"):
                working = "closing" if own.digest else "training"
                self.board.update(phase="paused" if is_paused else working)

    def save(self) -> None:
        """Nothing is lost with this file, so a full disk is left for the checkpoint to report."""
        membership = self.spec.membership
        with self._saving, suppress(OSError):
            others = [
                Entry(status=heard.status, at=heard.at, signed=heard.signed.line().decode())
                for heard in self.board.others.values()
            ]
            silent = {site for site in self.board.others if not self.board.is_up(site)}
            HeardFile(
                written=self._clock(),
                title=(membership and membership.consortium) or "",
                own=self.board.own.model_copy(update={"scores": self.scores}),
                others=others,
                members=sorted(self.members),
                names=self.names,
                finished=self._mailbox.run.finished,
                down=sorted(silent | self._mailbox.down),
            ).write(self._store.folder)

    @property
    def _roster(self) -> Roster | None:
        return self.spec.membership.roster if self.spec.membership else None

    @property
    def members(self) -> set[int]:
        """Those of the roster or, without one, all sites that this one has heard of."""
        if self._roster:
            return set(self._roster.members)
        known = {self.board.own.site, *self._mailbox.policy.neighbours, *self.board.others}
        return known | set(range(self.spec.world))

    @property
    def names(self) -> dict[int, str]:
        return names_in(self.spec.membership)

    @property
    def statuses(self) -> dict[int, Status]:
        """Those of the other members."""
        members = self.members
        return {site: each.status for site, each in self.board.others.items() if site in members}

    @property
    def gone(self) -> set[int]:
        """The members that have not finished, and do not answer. A site that has just started has
        had no time to hear those that are not its neighbours."""
        has_listened = self.is_rerun or self._clock() - self._began > SILENT_SECONDS
        silent = {site for site in self.members if has_listened and not self.board.is_up(site)}
        finished = {site for site, each in self.statuses.items() if each.phase == "finished"}
        return (silent | self._mailbox.down) - finished - {self.board.own.site}

    def _present_elsewhere(self) -> int:
        return sum(
            status.phase == "finished" or self.board.is_up(site)
            for site, status in self.statuses.items()
            if site not in self._mailbox.policy.neighbours
        )

    @property
    def shares_scores(self) -> bool:
        """No noise protects a score, so a private site shares none unless it says so."""
        wish = self.options.share_scores
        return not self.spec.is_private if wish is None else wish

    def _shared(self, scores: Mapping[str, float]) -> dict[str, float]:
        return dict(scores) if self.shares_scores else {}

    def report(self, scores: Mapping[str, Any]) -> dict[str, float]:
        """Returns all the scores of the last finished round."""
        found = checked_scores(scores)
        if len(self.scores | found) > MAX_SCORES:
            raise InputError(f"A site can report at most {MAX_SCORES} different scores.")
        self.scores = {k: v for k, v in self.scores.items() if k not in scores} | found
        self._of_this_round |= found
        self.board.update(scores=self._shared(self.scores))
        self.spec.swap(self.board)
        if self.board.own.has_left:
            self.save()
        return dict(self._of_this_round)

    def all_scores(self) -> dict[int, dict[str, float]]:
        self.spec.swap(self.board)
        others = {site: dict(each.scores) for site, each in self.statuses.items() if each.scores}
        return dict(sorted((others | {self.board.own.site: dict(self.scores)}).items()))

    def begin_round(self, is_closing: bool) -> None:
        self.is_rerun = False
        self._reports = bool(self._of_this_round)
        self._of_this_round = {}
        if not is_closing and self.board.own.digest:
            self.board.stage(digest=None, is_final=False)
        if self.board.has_staged:
            self.board.update()

    def finish_round(self, at: Position, verdicts: Mapping[int, Verdict], **more: Any) -> None:
        """`verdicts` are those of a rule that audits. Others refuse as a matter of course."""
        own, now = self.board.own, self._clock()
        seconds, self._round_began = max(0.0, now - self._round_began), now
        if own.seconds_a_round is not None:
            share = 0 if at.closing else _NEWEST
            seconds = own.seconds_a_round + share * (seconds - own.seconds_a_round)
        refusals = dict(own.refusals)
        for node, verdict in verdicts.items():
            if node in refusals or len(refusals) < MAX_REFUSALS:
                refusals[node] = _counted(refusals.get(node, Refusal()), verdict, own.defence)
        self.board.stage(
            phase="closing" if at.closing else "training",
            round=at.round,
            message=at.message,
            seconds_a_round=seconds,
            refusals=refusals,
            **more,
        )
        # Where scores are about to follow, one status carries both.
        if self.board.own.is_awaited or not self._reports:
            self.board.update()
        self._note_refusals_by_others()

    def _note_refusals_by_others(self) -> None:
        for site, status in self.statuses.items():
            refusal = status.refusals.get(self.board.own.site)
            is_first = refusal and refusal.refused and (site, refusal.detector) not in self._told
            # A liar could name another detector in every round.
            if refusal and is_first and len(self._told) < MAX_REFUSALS:
                self._told.add((site, refusal.detector))
                self._store.note(events.RefusedBy(site, refusal.detector))

    def end(self, finished: bool) -> None:
        self._has_ended.set()
        self._note_refusals_by_others()
        alone = self._shared(self.spec.alone())
        with self._saving:
            self.board.update(phase="finished" if finished else "unfinished", alone=alone)
        self.save()


def checked_scores(scores: Mapping[str, Any]) -> dict[str, float]:
    """As numbers. One that is not finite is left out, as one that was never measured is."""
    found = {}
    for name, value in scores.items():
        if not is_score_name(name):
            raise InputError(f"A score's name is {brief(name)}. Use 1 to 100 printable characters.")
        try:
            number = math.nan if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The score {name} is {brief(value)}. Give one number.") from None
        if math.isfinite(number):
            found[name] = number
    return found


def _counted(before: Refusal, verdict: Verdict, defence: str) -> Refusal:
    detector = before.detector
    if verdict.refused:
        detector = _detector_of(verdict) or detector or defence
    return Refusal(
        heard=before.heard + 1,
        refused=before.refused + verdict.refused,
        detector=detector,
        is_current=verdict.refused,
    )


def _detector_of(verdict: Verdict) -> str:
    """Only its name leaves the site. It is empty for a refusal by earlier rounds' evidence."""
    if outcome(verdict) == "blocked":
        return "block"
    scores = {k: v for k, v in verdict.scores.items() if k not in ("evidence", "clipping")}
    if not scores or verdict.reason == "it had findings in earlier rounds":
        return ""
    name = max(scores, key=scores.__getitem__)
    return name if name.isalpha() and len(name) <= 100 else "own test"
