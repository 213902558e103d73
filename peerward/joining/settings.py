"""The `site` argument of `join`: a site file, or a dict of its keys."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peerward.core.addresses import NodeId
from peerward.core.errors import InputError, brief, unknown
from peerward.core.options import Options, canonical, parse
from peerward.core.seeds import derive
from peerward.core.settings import Tree, merged
from peerward.defences.base import Rule, RuleOptions
from peerward.defences.lookup import rule_type
from peerward.net.messages import NetworkOptions
from peerward.net.site import Site, parse_site, with_deadline
from peerward.peer.options import NodeOptions
from peerward.privacy.options import PrivacyOptions
from peerward.runs import alone
from peerward.study.options import StudyOptions
from peerward.study.site_keys import read_site_file, with_study

# A file written for `peerward node` serves too. The script does for itself what these keys set.
_IGNORED = ("format", "task", "training", "evaluate", "device", "threads")
_GRAPH_DRAWS = 100

SiteArgument = str | os.PathLike[str] | Mapping[str, Any] | None


class _Common(NodeOptions, StudyOptions):
    out: Path
    graph: dict[str, Any] | None = None


@dataclass(frozen=True)
class Settings:
    """`site` is None where each torchrun rank is a peer, and for a lone node under `alone`."""

    id: int | None
    site: Site | None
    out: Path
    rule: type[Rule]
    defence: RuleOptions
    network: NetworkOptions
    checkpoints: bool
    seed: int
    graph: dict[str, Any]
    closing_rounds: int
    privacy: PrivacyOptions | None
    study: StudyOptions

    def neighbours_of(self, rank: int, world: int) -> tuple[int, ...]:
        """Among torchrun's ranks. Every rank draws the same graph from the seed."""
        if world == 1:
            return ()
        import networkx as nx

        from peerward.net.topology import GraphOptions, build

        size = {} if "path" in self.graph else {"nodes": world}
        options = parse(GraphOptions, {"name": "complete", **size, **self.graph}, "graph")
        graphs = (build(options, derive(self.seed, "graph", n)) for n in range(_GRAPH_DRAWS))
        graph = next(filter(nx.is_connected, graphs), None)
        if graph is None:
            raise InputError("This graph is not connected. Raise graph.degree.")
        if len(graph) != world:
            raise InputError(
                f"The graph has {len(graph)} nodes and torchrun started {world} ranks. "
                "Make them equal."
            )
        return tuple(sorted(graph[rank]))


def read_settings(
    site: SiteArgument, ranked: bool, local: Sequence[str] | str | None = None
) -> Settings:
    """`ranked` is whether this process is one rank of a job. `local` adds to the site's key."""
    tree = with_study(_read_tree(site))
    if os.environ.get(alone.VARIABLE):
        tree = _without_neighbours(tree)
    known = {*Site.model_fields, *_Common.model_fields, "defence", *_IGNORED} - {"experiment"}
    for key in tree.keys() - known:
        raise unknown("key of a site", key, known - set(_IGNORED))
    common = parse(_Common, {key: tree[key] for key in _Common.model_fields if key in tree})
    sys.path += [str(folder) for folder in common.imports if str(folder) not in sys.path]
    rule, defence = _defence(tree.get("defence", {}))
    own = {key: tree[key] for key in Site.model_fields if key in tree}
    network, found = common.network, None
    if "id" not in own:
        if not ranked or own.keys() - {"out"}:
            raise InputError(
                "The site has no 'id'. Give it 'id', 'listen' and 'neighbours', or leave out all "
                "three and start the script under torchrun, where each rank is a peer."
            )
    elif common.graph is not None:
        raise InputError("A site with an 'id' has no 'graph'. List its 'neighbours' instead.")
    elif own.get("neighbours") or defence.name != "alone":
        found = parse_site(own)
        network = with_deadline(network)
    node = found.id if found else parse(_Id, {"id": own["id"]}).id if "id" in own else None
    graph = common.graph or {}
    added = parse(StudyOptions, {"local": local or []}).local
    return Settings(
        node,
        found,
        common.out,
        rule,
        defence,
        network,
        common.checkpoints,
        common.seed,
        graph,
        common.closing_rounds,
        common.privacy,
        common.model_copy(update={"local": [*common.local, *added]}),
    )


def _without_neighbours(tree: Tree) -> Tree:
    """The keys with which `peerward alone` runs a script."""
    dropped = {*Site.model_fields, "closing_rounds", "trackers"} - {"id"}
    own = {key: value for key, value in tree.items() if key not in dropped}
    return own | {"defence": {"name": "alone"}, "out": alone.alone_folder(Path(tree["out"]))}


class _Id(Options):
    id: NodeId


def _read_tree(site: SiteArgument) -> Tree:
    if site is None or isinstance(site, Mapping):
        return {"out": Path.cwd() / "peerward-run"} | merged({}, site or {}, Path.cwd())
    if not isinstance(site, str | os.PathLike):
        raise InputError(f"The site is {brief(site)}. Give a file's path, or a dict of its keys.")
    return read_site_file(Path(site).expanduser())


def _defence(raw: Any) -> tuple[type[Rule], RuleOptions]:
    if not isinstance(raw, dict):
        raise InputError(f"'defence' is {brief(raw)}. Expected: a name, or a mapping of keys.")
    raw = raw | {"name": canonical(str(raw.get("name", "ward")))}
    rule = rule_type(raw)
    if rule.honest_only:
        raise InputError(f"'{raw['name']}' needs to know the attackers. Use it in an experiment.")
    return rule, parse(rule.Options, raw, "defence")
