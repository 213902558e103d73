"""The whole study as one site knows it, which `peerward status` shows."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError, listed
from peerward.runs.alone import scores_alone
from peerward.runs.record import node_folder
from peerward.study.board import SILENT_SECONDS
from peerward.study.heard_file import HeardFile, read_heard
from peerward.study.names import name_of, with_names
from peerward.study.outcome import outcome_of
from peerward.study.status import Status

SILENT, NOT_HEARD = "silent", "not heard"


@dataclass(frozen=True)
class SiteView:
    """`state` is a status's phase, or says that the site is silent or has never been heard."""

    status: Status
    name: str
    state: str
    seconds_left: float | None

    @property
    def is_up(self) -> bool:
        return self.state in ("training", "paused", "closing")


@dataclass(frozen=True)
class StudyView:
    """`result` says whether the sites hold one model, once this site's is final."""

    heard: HeardFile
    sites: list[SiteView]
    result: str | None
    is_one_model: bool | None

    @property
    def seconds_left(self) -> float | None:
        return max((s.seconds_left for s in self.sites if s.seconds_left is not None), default=None)

    def refusals(self) -> list[dict[str, Any]]:
        names = self.heard.names
        return [
            {"by": site.name, "of": name_of(other, names), **refusal.model_dump()}
            for site in self.sites
            for other, refusal in sorted(site.status.refusals.items())
            if refusal.refused
        ]

    def as_json(self) -> dict[str, Any]:
        keys = {"round", "rounds", "scores", "alone", "digest", "defence", "epsilon"}
        sites = [
            {"id": site.status.site, **asdict(site), **site.status.model_dump(include=keys)}
            | {"up": site.is_up}
            for site in self.sites
        ]
        return {
            "study": self.heard.title,
            "run": self.heard.own.run,
            "site": self.heard.own.site,
            "as_of": self.heard.written,
            "is_running": self.heard.is_running,
            "seconds_left": self.seconds_left,
            "is_one_model": self.is_one_model,
            "result": self.result,
            "sites": [{key: each[key] for key in each if key != "status"} for each in sites],
            "refusals": self.refusals(),
        }


def read_view(out: Path, node: int) -> StudyView:
    heard = read_heard(node_folder(out, node))
    if heard is None:
        raise InputError(
            f"No node has been started in {out}, so it knows nothing of the study yet."
        )
    own = heard.own.model_copy(update={"alone": scores_alone(out, node) or heard.own.alone})
    entries = {entry.status.site: entry for entry in heard.others}
    sites = []
    for site in heard.members:
        if site == node:
            status, is_silent = own, time.time() - heard.written > SILENT_SECONDS
        elif site in entries:
            status, is_silent = entries[site].status, site in heard.down
        else:
            sites.append(SiteView(Status(site=site), name_of(site, heard.names), NOT_HEARD, None))
            continue
        if status.is_final and status.phase == "closing":
            # The sites leave together, so this is often the last that is heard of one.
            status = status.model_copy(update={"phase": "finished"})
        state = SILENT if is_silent and not status.has_left else status.phase
        left = _seconds_left(status) if state in ("training", "paused") else None
        sites.append(SiteView(status, name_of(site, heard.names), state, left))
    if not (own.is_final and own.has_left):
        return StudyView(heard, sites, None, None)
    statuses = {site: entry.status for site, entry in entries.items()}
    gone = [site.status.site for site in sites if site.state in (SILENT, NOT_HEARD)]
    outcome = outcome_of(own, heard.members, statuses, gone)
    return StudyView(heard, sites, with_names(str(outcome), heard.names), outcome.is_one_model)


def _seconds_left(status: Status) -> float | None:
    if status.rounds is None or status.seconds_a_round is None:
        return None
    return round(max(0, status.rounds - status.round) * status.seconds_a_round, 1)


def refusal_line(refusal: dict[str, Any]) -> str:
    how = "blocked" if refusal["detector"] == "block" else "refused"
    by = "" if how == "blocked" else f", by the detector {refusal['detector']}"
    latest = "The latest is among them" if refusal["is_current"] else "The latest was mixed"
    counts = f"{refusal['refused']} of {refusal['heard']} states of {refusal['of']}"
    return f"{refusal['by']} {how} {counts}{by}. {latest}."


def headline(view: StudyView) -> str:
    heard = view.heard
    title = heard.own.run or heard.title or "The run"
    states = [site.state for site in view.sites]
    counts = listed(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    text = f"{title}, as {name_of(heard.own.site, heard.names)} knows it: {counts}."
    if not heard.is_running:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(heard.written))
        return f"{text} Its node is not running, so this is as of {when}."
    left = view.seconds_left
    return text if left is None else f"{text} About {duration(left)} of training left, at most."


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
