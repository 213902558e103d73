"""Whether the sites have ended with one model, and who holds which if not. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from peerward.core.errors import listed
from peerward.study.status import Status
from peerward.study.stopping import most_liars

SHORT_DIGEST = 12


@dataclass(frozen=True)
class Outcome:
    """As the site that holds `digest` knows it. Each member is in one of the other fields.

    `holders` has the sites by the digest of their model. `unclosed` have none: they are still
    training, or have left without closing. The `refused` and the `absent` may hold any model.
    Without a roster, any number of sites may lie beyond those absent ones that are `unknown`.
    """

    digest: str
    holders: dict[str, list[int]]
    unclosed: list[int]
    refused: list[int]
    absent: list[int]
    unknown: list[int]

    @property
    def all_match(self) -> bool:
        return not self.unclosed and self.holders.keys() <= {self.digest}

    @property
    def is_one_model(self) -> bool:
        excused = len(self.refused) + len(self.absent)
        is_majority = excused < len(self.holders.get(self.digest, ())) and not self.unknown
        return self.all_match and is_majority

    def __str__(self) -> str:
        parts = [
            f"model {digest[:SHORT_DIGEST]} is held by node {listed(sites)}"
            for digest, sites in sorted(self.holders.items(), key=lambda each: -len(each[1]))[:12]
        ]
        others = {"did not close": self.unclosed, "refused": self.refused, "absent": self.absent}
        parts += [f"{why}: node {listed(sites)}" for why, sites in others.items() if sites]
        if self.is_one_model:
            return f"One model: {'; '.join(parts)}."
        return f"The sites did not end with one model: {'; '.join(parts)}. {self._advice}"

    @property
    def _advice(self) -> str:
        if self.unclosed:
            return "Give every site the same rounds and closing_rounds, and resume."
        if not self.all_match:
            return (
                "They were still apart when the closing rounds ended, or one refuses another. See "
                "`peerward status`, raise closing_rounds at every site, and resume."
            )
        if self.unknown:
            return (
                f"Node {listed(self.unknown)} was never heard, and without a roster the sites "
                "beyond it cannot be counted. Start it and resume, or take it out of the files."
            )
        return "Half or more of the sites are refused or absent. See `peerward status`."


def outcome_of(
    own: Status,
    members: Collection[int],
    statuses: Mapping[int, Status],
    gone: Collection[int],
    only_final: bool = True,
) -> Outcome:
    """`statuses` are the other sites', and `gone` are the sites that do not answer. Without
    `only_final`, a model counts that its site may still change."""
    assert own.digest is not None
    holders = defaultdict(list)
    unclosed, refused, absent = list[int](), list[int](), list[int]()
    for site in sorted(members):
        status = own if site == own.site else statuses.get(site, Status(site=site))
        is_gone = site in gone or status.phase == "unfinished" or status.defence == "alone"
        counts = status.is_final or not (only_final or is_gone)
        if counts and status.digest == own.digest:
            holders[own.digest].append(site)
        elif is_refused(site, own, statuses, len(members)):
            refused.append(site)
        elif counts and status.digest:
            holders[status.digest].append(site)
        else:
            (absent if is_gone else unclosed).append(site)
    believed = [own, *(each for site, each in statuses.items() if site not in refused)]
    unheard = {site for each in believed for site in each.neighbours} - {own.site, *statuses}
    answering = {site for each in believed if each.site not in gone for site in each.links}
    for site in sorted(unheard - {*members}):
        (unclosed if site in answering else absent).append(site)
    # A site that is the neighbour of all the others is taken to be part of a complete graph.
    unknown = [n for n in absent if n in unheard and any(n not in s.neighbours for s in believed)]
    return Outcome(own.digest, dict(holders), unclosed, refused, absent, unknown)


def _refuses(status: Status, site: int) -> bool:
    return site in status.refusals and status.refusals[site].is_current


def is_refused(site: int, own: Status, statuses: Mapping[int, Status], members: int) -> bool:
    """Whether this site refuses that one, or more sites do than may lie."""
    refusers = sum(_refuses(status, site) for status in statuses.values())
    return _refuses(own, site) or refusers > most_liars(members)
