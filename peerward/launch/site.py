"""One site's node: its own data, its own disk, and no coordinator."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from peerward.core.errors import InputError, listed, unknown
from peerward.core.events import Event
from peerward.core.machine import device_for, keep_freed_memory
from peerward.core.settings import Tree, merged
from peerward.lab import folder
from peerward.lab.experiment import Experiment, from_tree, read_tree
from peerward.lab.member import enlist, mailbox_for, serve
from peerward.lab.plan import check_inputs, make_plan, refuse_unmet
from peerward.lab.runner import Runner
from peerward.lab.setup import Assignment, Setup, assignments, load_workload
from peerward.launch.progress import notice, percent
from peerward.net.addresses import require_free
from peerward.net.rpc.transport import GrpcTransport
from peerward.net.site import Site
from peerward.runs.prometheus import Metrics
from peerward.runs.record import Record, node_folder
from peerward.runs.stored import FORMAT
from peerward.tasks.base import Workload

# Unlike an experiment, a site cannot wait for ever on a peer that only claims to be working.
DEADLINE = 600.0
_ONLY_IN_EXPERIMENTS = ("graph", "partition", "attack", "transport")


def site_experiment(site: Site, tree: Tree) -> Experiment:
    for key in tree:
        if key not in Experiment.model_fields:
            raise unknown("key", key, [*Site.model_fields, *Experiment.model_fields])
        if key in _ONLY_IN_EXPERIMENTS:
            raise InputError(
                f"A site has no '{key}'. Remove it, or put it in an 'experiment' file."
            )
    if site.experiment:
        sections = {k: v for k, v in tree.items() if isinstance(v, dict)}
        changes = {f"{k}.{key}": value for k, v in sections.items() for key, value in v.items()}
        plain = {key: value for key, value in tree.items() if key not in sections}
        tree = merged(read_tree(site.experiment), changes | plain, Path.cwd())
    experiment = from_tree(tree)
    network = experiment.network.model_copy(
        update={"deadline": experiment.network.deadline or DEADLINE}
    )
    return experiment.model_copy(update={"network": network, "transport": "grpc"})


def _assignment(
    site: Site, experiment: Experiment, workload: Workload
) -> tuple[Assignment, list[str]]:
    """The node's place, and warnings about it."""
    neighbours = tuple(sorted(site.neighbours))
    if site.experiment:
        plan = make_plan(experiment)
        plan.require_met()
        if site.id not in plan.nodes or plan.layout.neighbours(site.id) != neighbours:
            raise InputError(
                f"Node {site.id} with neighbours {listed(neighbours)} is not in the graph of "
                f"{site.experiment}. `peerward plan` lists each node's neighbours."
            )
        return assignments(plan, workload)[site.id], []
    rule = experiment.rule_type
    if rule.honest_only or experiment.training.participation < 1:
        raise InputError("'oracle' and training.participation need a whole experiment, not a site.")
    unmet, warnings = check_inputs(experiment, {len(neighbours) + 1: {site.id}})
    refuse_unmet(experiment, unmet)
    defenders = frozenset(() if rule.audits == "none" else (site.id, *neighbours))
    if rule.audits == "placed" and isinstance(experiment.defence.defenders, list):
        defenders = frozenset(experiment.defence.defenders)
    assignment = Assignment(
        site.id, neighbours, defenders, frozenset(), slice(None), lambda _node, _round: True
    )
    return assignment, unmet + warnings


def run_site(site: Site, tree: Tree, resume: bool, say: Callable[[str], None]) -> dict[str, Any]:
    began = time.monotonic()
    keep_freed_memory()
    experiment, credentials = site_experiment(site, tree), site.credentials()
    folder.check(site.out, experiment, resume)
    workload = load_workload(experiment)
    assignment, warnings = _assignment(site, experiment, workload)
    setup = Setup(experiment, workload)
    device = device_for(experiment.device, site.id)
    if experiment.threads:
        torch.set_num_threads(experiment.threads)
    for text in warnings:
        say(f"warning: {text}")

    # The ports come first, so that a taken one leaves no folder behind.
    metrics = Metrics(site.metrics, assignment.neighbours) if site.metrics else None
    require_free(site.listen)
    entry = {"id": site.id, "role": assignment.role, "neighbours": list(assignment.neighbours)}
    folder.create(site.out, experiment, {"format": FORMAT, "nodes": [entry], "diffusion": None})
    with folder.exclusively(site.out):
        home = node_folder(site.out, site.id)
        node, store = enlist(setup, assignment, device, home, lambda: secrets.token_hex(16))
        mailbox = mailbox_for(node, experiment)
        mailbox.allow_startup()
        settings, codec = setup.agreement(), setup.codec(device)
        transport = GrpcTransport(
            site.id, assignment.neighbours, codec, mailbox, settings, credentials
        )
        transport.listen(site.listen)
        security = "mutual TLS" if credentials else "plain text"
        say(f"node {site.id} listens on {site.listen} ({security}), after round {node.rounds_done}")
        transport.connect(site.neighbours, settle=3.0 if resume else 0.5)
        serve(Runner(node, transport, store, _Observer(experiment.training.rounds, metrics, say)))
        record = Record(site.out, [entry], experiment.training.rounds)
        return folder.conclude(site.out, record, time.monotonic() - began)


class _Observer:
    """Prints a line a round, and each kind of trouble once a round."""

    def __init__(self, rounds: int, metrics: Metrics | None, say: Callable[[str], None]) -> None:
        self._rounds, self._metrics, self._say = rounds, metrics, say
        self._said: set[object] = set()
        self._accuracy: float | None = None

    def __call__(self, events: list[Event]) -> None:
        for event in events:
            if self._metrics:
                self._metrics.take(event)
            data, text = event.data, notice(event)
            kind = (data["sender"], data["reason"]) if event.kind == "dropped" else text
            if text and kind not in self._said and len(self._said) < 100:
                self._said.add(kind)
                self._say(f"round {event.round}: {text}")
            elif event.kind == "score":
                self._accuracy = data["accuracy"]
            elif event.kind == "round":
                refused = [n for n, found in data.get("neighbours", {}).items() if found["refused"]]
                self._say(
                    f"round {event.round}/{self._rounds}  accuracy {percent(self._accuracy)}  "
                    f"distrusted {listed(refused) or 'nobody'}"
                )
                self._said, self._accuracy = set(), None
