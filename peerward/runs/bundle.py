"""A bundle: what a site can show the others of its run.

It is built from a list of what may go in, so no model, secret, sample, trigger, path or address
can get there by being added to a log.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from peerward.core.errors import InputError, brief, listed
from peerward.core.event_log import LOG, read
from peerward.core.events import Missing
from peerward.core.files import make_folder, write_text
from peerward.core.options import parse
from peerward.core.settings import read_yaml
from peerward.runs.alone import scores_alone
from peerward.runs.record import NodeRecord, node_folder, outcome
from peerward.runs.stored import CONFIG, JOINED, read_json
from peerward.study.heard_file import HeardFile, read_heard
from peerward.study.names import SiteName

MAX_BYTES = 16 << 20
_REASONS, _SCORES, _TEXT = 5, 32, 200
_QUOTED = re.compile(r""":\s|\B['"`‘“\[(]""")  # noqa: RUF001
Text = Annotated[str, Field(max_length=_TEXT)]
Whole = Annotated[int, Field(ge=0, lt=1 << 63)]


class _Part(BaseModel):
    """Keys that a later release adds are passed over."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Edge(_Part):
    """Counts of rounds, and the commonest reasons for a refusal with their counts. A blocked state
    counts as neither heard nor refused."""

    heard: Whole = 0
    refused: Whole = 0
    blocked: Whole = 0
    missing: Whole = 0
    is_current: bool = False
    reasons: Annotated[dict[Text, Whole], Field(max_length=_REASONS)] = {}


class SiteResult(_Part):
    id: Whole
    defence: Text
    rounds: Whole
    finished: bool
    scores: Annotated[dict[Text, float], Field(max_length=_SCORES)]
    distance: float | None
    epsilon: float | None
    bytes_sent: Whole
    neighbours: dict[Whole, Edge]
    # These are from the site's status, which a run of 0.1.0 and an experiment do not have.
    study: Annotated[str, Field(max_length=700)] = ""
    names: dict[Whole, SiteName] = {}
    state: Text = ""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    alone: Annotated[dict[Text, float], Field(max_length=_SCORES)] = {}


class Bundle(_Part):
    format: Literal[1]
    sites: Annotated[list[SiteResult], Field(min_length=1)]


def bundle_of(folder: Path, scores: Mapping[str, float] | None = None) -> Bundle:
    """Of a run folder, as far as its logs go. `scores` are the user's own, and join the rest."""
    logs = sorted(folder.glob(f"nodes/*/{LOG}"))
    if not logs:
        raise InputError(f"{folder} is not a run folder, as no node has logged in it.")
    if scores and logs[1:]:
        raise InputError(f"{folder} holds several nodes, so --score would not say whose it is.")
    joined = (folder / JOINED).exists()
    defence = (read_json(folder / JOINED) if joined else read_yaml(folder / CONFIG))["defence"]
    sites = []
    for logged in filter(None, map(read, logs)):
        node = NodeRecord(logged[0].node, "honest", [])
        for event in logged:
            node.take(event)
        sites.append(_result(node, defence["name"], scores or {}) | _of_status(folder, node))
    return parse(Bundle, {"format": 1, "sites": sites})


def _result(node: NodeRecord, defence: str, given: Mapping[str, float]) -> dict[str, object]:
    # No noise protects a score, so a private site's leaves only if its user gives it.
    measured: dict[str, float | None] = {}
    if node.epsilon is None:
        last = node.score(next(reversed(node.scores), 0))
        measured = {
            "accuracy": last.accuracy,
            "attack_success": last.attack_success,
            **last.metrics,
        }
    scores = dict(given) | {
        name[:_TEXT]: value
        for name, value in measured.items()
        if value is not None and name not in given
    }
    return {
        "id": node.id,
        "defence": defence[:_TEXT],
        "rounds": node.rounds_done,
        "finished": node.done,
        "scores": dict(list(scores.items())[:_SCORES]),
        "distance": node.distance,
        "epsilon": node.epsilon,
        "bytes_sent": sum(event.bytes_sent for event in node.rounds.values()),
        "neighbours": _edges(node),
    }


def _of_status(folder: Path, node: NodeRecord) -> dict[str, object]:
    if (heard := read_heard(node_folder(folder, node.id))) is None:
        return {}
    return {
        "study": study_of(heard),
        "names": heard.names,
        "digest": heard.own.digest if heard.own.is_final else None,
        "alone": scores_alone(folder, node.id) if node.epsilon is None else heard.own.alone,
    }


def study_of(heard: HeardFile) -> str:
    """Under a study file, the run's name begins with the study's."""
    run = heard.own.run
    return run if run.startswith(heard.title) else f"{heard.title}/{run}".strip("/")


def _edges(node: NodeRecord) -> dict[int, Edge]:
    heard, blocked = Counter[int](), Counter[int]()
    reasons = defaultdict[int, Counter[str]](Counter)
    for other, verdict in node.all_verdicts():
        if outcome(verdict) == "blocked":
            blocked[other] += 1
            continue
        heard[other] += 1
        # The reason of a state that was mixed may quote too, and is left out whole.
        if verdict.refused:
            reasons[other][_without_quotes(verdict.reason)] += 1
    latest = dict(node.all_verdicts())
    missing = Counter(event.sender for event in node.events(Missing))
    return {
        other: Edge(
            heard=heard[other],
            refused=reasons[other].total(),
            blocked=blocked[other],
            missing=missing[other],
            is_current=other in latest and latest[other].refused,
            reasons=dict(reasons[other].most_common(_REASONS)),
        )
        for other in sorted(heard.keys() | blocked.keys() | missing.keys())
    }


def _without_quotes(reason: str) -> str:
    """A reason goes on after a colon, or in quotes, with what was found: words of somebody's
    data."""
    return _QUOTED.split(reason, maxsplit=1)[0].strip()[:_TEXT] or "refused"


def write_bundle(folder: Path, out: Path, scores: Mapping[str, float]) -> Path:
    bundle = bundle_of(folder, scores)
    path = out / f"node-{bundle.sites[0].id}.json" if out.is_dir() or not out.suffix else out
    if path.exists():
        _require_bundle(path)
    make_folder(path.parent)
    write_text(path, bundle.model_dump_json(indent=2) + "\n")
    return path


def _require_bundle(path: Path) -> None:
    try:
        read_bundle(path)
    except InputError:
        raise InputError(f"{path} exists and is no bundle. Choose another --out.") from None


def read_bundle(path: Path) -> Bundle:
    content = read_json(path, MAX_BYTES)
    try:
        return parse(Bundle, content)
    except InputError as error:
        raise InputError(f"{path} is not what `peerward bundle` writes. {error}") from None


def read_sites(paths: list[Path]) -> list[SiteResult]:
    """Each path is a bundle, a folder of bundles, or a run folder."""
    found: dict[int, tuple[SiteResult, Path]] = {}
    for path in (file for each in paths for file in _expanded(each)):
        for site in (bundle_of(path) if path.is_dir() else read_bundle(path)).sites:
            earlier, source = found.setdefault(site.id, (site, path))
            first, first_source = next(iter(found.values()))
            if first.study != site.study:
                raise InputError(
                    f"{first_source} is of the study {brief(first.study)}, and {path} of "
                    f"{brief(site.study)}. Give the bundles of one study."
                )
            if earlier != site:
                raise InputError(
                    f"{listed([source, path])} both speak for node {site.id}, and differ. Keep "
                    "the one that its site sent last."
                )
    return [found[node][0] for node in sorted(found)]


def _expanded(path: Path) -> list[Path]:
    if not path.is_dir() or (path / "nodes").exists():
        return [path]
    return bundles_in(path) or [path]


def bundles_in(folder: Path) -> list[Path]:
    return sorted(f for f in folder.glob("[!.]*") if f.suffix.lower() == ".json")
