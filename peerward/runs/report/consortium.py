"""What the consortium's page shows, from its sites' bundles or from what one site has heard."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from peerward.core.errors import listed
from peerward.runs.alone import gain
from peerward.runs.bundle import Edge, SiteResult, study_of
from peerward.runs.report.verdict import Sentence
from peerward.runs.study_view import NOT_HEARD, SiteView, StudyView, headline
from peerward.study.outcome import outcome_of
from peerward.study.status import MAX_REFUSALS, Refusal, Status

# A site may claim any number of neighbours and scores, and the page must stay small.
_COLUMNS, _SCORES, _REFUSALS = 100, 12, 300


def facts_of_view(view: StudyView) -> dict[str, Any]:
    sites = [_as_result(site, view) for site in view.sites if site.state != NOT_HEARD]
    found = facts(sites, view.heard.members)
    if view.result:
        ours = Sentence("model", "good" if view.is_one_model else "bad", view.result)
        found["verdict"] = [ours if each.topic == "model" else each for each in found["verdict"]]
    return found | {"headline": headline(view)}


def _as_result(site: SiteView, view: StudyView) -> SiteResult:
    status = site.status
    edges = {
        other: Edge(
            heard=each.heard,
            refused=each.refused,
            is_current=each.is_current,
            reasons={f"the last by {each.detector}"[:200]: each.refused} if each.refused else {},
        )
        for other, each in status.refusals.items()
    }
    return SiteResult.model_construct(
        id=status.site,
        defence=status.defence,
        rounds=status.round,
        finished=status.phase == "finished",
        scores=status.scores,
        distance=None,
        epsilon=status.epsilon,
        bytes_sent=0,
        neighbours=edges,
        study=study_of(view.heard),
        names=view.heard.names,
        state=site.state,
        digest=status.digest if status.is_final else None,
        alone=status.alone,
    )


def facts(sites: list[SiteResult], members: Collection[int] = ()) -> dict[str, Any]:
    own = {site.id for site in sites}
    names = {node: name for site in reversed(sites) for node, name in site.names.items()}
    named = Counter(other for site in sites for other in site.neighbours)
    named.update([*members, *names])
    absent = [node for node, _ in named.most_common() if node not in own]
    scores = Counter(name for site in sites for name in site.scores)
    refusals = [
        (site.id, other, edge)
        for site in sites
        for other, edge in site.neighbours.items()
        if edge.refused
    ]
    refusals.sort(key=lambda each: -each[2].refused)
    refused_by = defaultdict(list)
    for node, other, edge in refusals:
        if 2 * edge.refused > edge.heard:
            refused_by[other].append(node)
    gains = {site.id: found for site in sites if (found := gain(site.alone, site.scores))}
    return {
        "sites": sites,
        "title": sites[0].study,
        "names": names,
        "headline": None,
        "verdict": [_ending(sites, absent), _model(sites, absent), _gains(sites)],
        "gains": gains,
        "absent": sorted(absent),
        "columns": sorted([*sorted(own), *absent][:_COLUMNS]),
        "scores": [name for name, _ in scores.most_common(_SCORES)],
        "refusals": refusals[:_REFUSALS],
        "hidden": max(0, len(refusals) - _REFUSALS),
        "refused_by": sorted(refused_by.items(), key=lambda item: -len(item[1]))[:_COLUMNS],
    }


def _ending(sites: list[SiteResult], absent: list[int]) -> Sentence:
    count = len(sites) + len(absent)
    others = [site for site in sites if not site.finished]
    if not others and not absent:
        return Sentence("ending", "good", f"All {count} sites finished.")
    text = f"{len(sites) - len(others)} of {count} sites have finished."
    if any(site.state in ("training", "paused", "closing") for site in others):
        return Sentence("ending", "plain", f"The study is still running. {text}")
    lacking = sorted([*(site.id for site in others), *absent])
    return Sentence("ending", "bad", f"{text} No end is known of node {listed(lacking)}.")


def _model(sites: list[SiteResult], absent: list[int]) -> Sentence:
    digests = Counter(site.digest for site in sites if site.digest)
    if not digests:
        if all(site.finished for site in sites):
            text = "The sites have not compared their models, which may differ. Set closing_rounds."
            return Sentence("model", "bad", text)
        return Sentence("model", "plain", "No site has its final model yet.")
    statuses = {site.id: _as_status(site) for site in sites}
    ((commonest, _),) = digests.most_common(1)
    # No one site's refusals decide here, so the holder is taken without its own.
    holder = next(each for each in statuses.values() if each.digest == commonest)
    gone = {*absent, *(site.id for site in sites if site.state in ("silent", "unfinished"))}
    members = {*statuses, *absent[:_COLUMNS]}
    found = outcome_of(holder.model_copy(update={"refusals": {}}), members, statuses, gone)
    return Sentence("model", "good" if found.is_one_model else "bad", str(found))


def _as_status(site: SiteResult) -> Status:
    current = [other for other, edge in site.neighbours.items() if edge.is_current]
    refusals = dict.fromkeys(current[:MAX_REFUSALS], Refusal(is_current=True))
    return Status.model_construct(
        site=site.id, digest=site.digest, is_final=bool(site.digest), refusals=refusals
    )


def _gains(sites: list[SiteResult]) -> Sentence:
    signs = [found.sign for site in sites if (found := gain(site.alone, site.scores))]
    if not signs:
        text = "No site has shared its scores alone, which `peerward alone` measures."
        return Sentence("gain", "plain", text)
    counts = {"gained": signs.count(1), "did as well": signs.count(0), "did worse": signs.count(-1)}
    said = listed(f"{count} {how}" for how, count in counts.items() if count) or "see the table"
    return Sentence("gain", "plain", f"Of the {len(signs)} compared with training alone: {said}.")
