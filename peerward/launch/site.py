"""One site's node: its own data, its own disk, and no coordinator."""

import secrets
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from peerward.core.addresses import INBOUND, is_loopback, require_free
from peerward.core.errors import InputError, RunError, listed, unknown
from peerward.core.files import locked
from peerward.core.machine import keep_freed_memory, start_device, threads_for
from peerward.core.options import parse
from peerward.core.settings import Tree, merged
from peerward.defences.lookup import warnings_of_ids
from peerward.lab import folder
from peerward.lab.experiment import Experiment, from_tree, read_tree
from peerward.lab.plan import make_plan
from peerward.lab.private_setup import refuse_train_size
from peerward.lab.reading import data_lines, describe_data
from peerward.lab.setup import Assignment, Setup, assignments, load_workload, reading_for
from peerward.launch.prepare import Prepared
from peerward.net.site import Links, Site, load_site, with_deadline
from peerward.peer.spec import StudySpec
from peerward.peer.startup import check_defence, connect_site, unlinked
from peerward.runs.alone import alone_folder, scores_alone
from peerward.runs.notices import SiteObserver
from peerward.runs.prometheus import Metrics
from peerward.runs.record import node_folder
from peerward.runs.stored import FORMAT
from peerward.runs.trackers import Trackers, require_installed
from peerward.study.membership import names_in
from peerward.study.names import with_names
from peerward.study.options import StudyOptions
from peerward.tasks.base import Workload

_ONLY_IN_EXPERIMENTS = ("graph", "partition", "attack", "transport")


def study_options(tree: Tree) -> StudyOptions:
    return parse(StudyOptions, {key: tree[key] for key in StudyOptions.model_fields if key in tree})


def site_experiment(site: Site, tree: Tree) -> Experiment:
    tree = {key: value for key, value in tree.items() if key not in StudyOptions.model_fields}
    for key in tree:
        if key not in Experiment.model_fields:
            known = [*Site.model_fields, *StudyOptions.model_fields, *Experiment.model_fields]
            raise unknown("key", key, known)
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
    network = with_deadline(experiment.network)
    return experiment.model_copy(update={"network": network, "transport": "grpc"})


def _assignment(
    links: Links, experiment: Experiment, workload: Workload
) -> tuple[Assignment, list[str]]:
    """The node's place, and warnings about it. Under a roster it may use only some of the edges of
    an experiment's graph."""
    site, neighbours = links.site, links.neighbours
    if site.experiment:
        plan = make_plan(experiment)
        plan.require_met()
        planned = plan.layout.neighbours(site.id) if site.id in plan.nodes else ()
        may_have_fewer = links.has_roster or not neighbours
        if not (set(neighbours) <= set(planned) if may_have_fewer else neighbours == planned):
            raise InputError(
                f"Node {site.id} with neighbours {listed(neighbours)} is not in the graph of "
                f"{site.experiment}. `peerward plan` lists each node's neighbours."
            )
        assignment = assignments(plan, workload)[site.id]
        return replace(assignment, weights=site.weights, neighbours=neighbours and planned), []
    rule = experiment.rule_type
    if rule.honest_only or experiment.training.participation < 1:
        raise InputError("'oracle' and training.participation need a whole experiment, not a site.")
    defenders, warnings = check_defence(rule, experiment.defence, site.id, neighbours)
    if not links.has_roster:
        warnings += warnings_of_ids(experiment.defence, neighbours)
    assignment = Assignment(
        site.id, neighbours, defenders, frozenset(), slice(None), None, site.weights
    )
    return assignment, warnings


def _workload(site: Site, experiment: Experiment) -> Workload:
    if site.experiment:
        return load_workload(experiment, site.out)
    experiment.source.require_declared(experiment.task, "At a site")
    refuse_train_size(experiment)
    # A site sees only its own labels, so a gap in them may be a class that others have.
    reading = replace(reading_for(experiment, site.out), partition=None, renumber=False)
    return experiment.source.load(experiment.task, reading)


def site_data(file: Path, changes: Tree) -> list[str]:
    """What the site would read."""
    site, tree = load_site(file, changes)
    return data_lines(_workload(site, site_experiment(site, tree)))


def _prepare(links: Links, experiment: Experiment, options: StudyOptions) -> Prepared:
    site = links.site
    if experiment.privacy and experiment.privacy.audit_rows and not site.experiment:
        raise InputError(
            "privacy.audit_rows picks rows at random, so it is for experiments. At a site, set "
            "privacy.audit_data to rows that are not private."
        )
    workload = _workload(site, experiment)
    assignment, warnings = _assignment(links, experiment, workload)
    setup = Setup(experiment, workload, options.local)
    if options.early_stopping:
        setup.require_score(options.early_stopping.score)
    entry = {"id": site.id, "role": assignment.role, "neighbours": list(assignment.neighbours)}
    plan = {"format": FORMAT, "nodes": [entry], "diffusion": None}
    data = describe_data(experiment, workload, None, site.out, site.show_samples)
    return Prepared(setup, [assignment], site.out, plan, data, data_lines(workload), warnings)


def run_site(site: Site, tree: Tree, resume: bool, say: Callable[[str], None]) -> dict[str, Any]:
    experiment = site_experiment(site, tree)
    links = site.links(node_folder(site.out, site.id), lambda text: say(f"warning: {text}"))
    try:
        return _run(links, experiment, study_options(tree), resume, links.naming(say))
    except (InputError, RunError) as error:
        raise type(error)(with_names(str(error), names_in(links.membership))) from None


def run_alone(site: Site, tree: Tree, say: Callable[[str], None]) -> None:
    """Trains the site's recipe with no neighbours, in a folder beside its own."""
    changes = {"defence": {"name": "alone"}, "closing_rounds": 0, "trackers": []}
    unlinked = Site(id=site.id, out=alone_folder(site.out), experiment=site.experiment)
    experiment = site_experiment(site, tree | changes)
    _run(Links(unlinked, {}), experiment, study_options(tree | changes), True, say)


def _run(
    links: Links,
    experiment: Experiment,
    options: StudyOptions,
    resume: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    began, site = time.monotonic(), links.site
    keep_freed_memory()
    changes = folder.check(site.out, experiment, resume, at_site=True)
    prepared = _prepare(links, experiment, options)
    setup, (assignment,) = prepared.setup, prepared.assignments
    device = start_device(experiment.device, site.id)
    # Sites that are tried on one machine would be many times slower if each took every core.
    beside = sum(each != INBOUND and is_loopback(each) for each in links.addresses.values())
    if experiment.threads or beside:
        torch.set_num_threads(threads_for(experiment.threads, 1 + beside))
    for text in prepared.opening():
        say(text)

    # The ports come first, so that a taken one leaves no folder behind.
    metrics = Metrics(site.metrics, assignment.neighbours) if site.metrics else None
    if site.listen:
        require_free(site.listen)
    home, rounds = node_folder(site.out, site.id), experiment.training.rounds
    require_installed(options.trackers)
    with locked(site.out):
        prepared.create_folder()
        names = partial(names_in, links.membership)
        with closing(Trackers(options.trackers, home, names)) as logs:
            observer = SiteObserver(lambda _, text: say(text), metrics, rounds, logs, names)
            connect = unlinked(site.id)
            if links.neighbours:
                connect = connect_site(links, setup.agreement() | options.agreement(), say)
            alone = partial(scores_alone, site.out, site.id)
            study = StudySpec(
                options,
                links.membership,
                is_private=bool(experiment.privacy),
                is_site=bool(links.neighbours),
                rounds=rounds,
                alone=alone,
            )
            secret = secrets.token_hex(16)
            failure = setup.start(
                assignment, device, site.out, connect, secret, observer, study, changes
            ).run()
        record = prepared.record()
        summary = folder.conclude(site.out, record, time.monotonic() - began)
    record.require_mixing()
    if failure:
        raise RunError(f"{failure} This site's model is in {home}.")
    return summary
