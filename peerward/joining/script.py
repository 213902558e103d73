"""The arguments of `join`, and how they become a peer."""

import atexit
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from peerward.core.addresses import require_free
from peerward.core.attributes import reachable
from peerward.core.buffers import free_spare_buffers
from peerward.core.errors import InputError, listed
from peerward.core.log import logger
from peerward.core.randomness import seeded
from peerward.core.state import checksum, shared_parameters
from peerward.defences.base import NodeContext, Rule
from peerward.defences.lookup import (
    require_known_ids,
    warnings_of_ids,
)
from peerward.joining import loop_state
from peerward.joining.audit_batches import (
    checksum_of,
    class_names_of,
    find_objective,
    read_batches,
    usual_recipe,
)
from peerward.joining.folder import ORPHAN_SECONDS, hold_folder, mark_folder
from peerward.joining.job_model import Replicas
from peerward.joining.job_site import JobSite, RankGenerators
from peerward.joining.live_model import LiveModel
from peerward.joining.rank_statuses import swap_through
from peerward.joining.ranks import Job
from peerward.joining.resumption import Resumption
from peerward.joining.script_hook import ScriptHook
from peerward.joining.script_peer import ScriptParts, ScriptPeer
from peerward.joining.settings import Settings
from peerward.net.codec import Codec
from peerward.net.dist import DistTransport
from peerward.net.mailbox import Mailbox
from peerward.net.transport import Transport
from peerward.peer.memory import Memory
from peerward.peer.needs import Needs
from peerward.peer.spec import NodeSpec, StudySpec
from peerward.peer.startup import (
    Connect,
    check_defence,
    connect_site,
    model_agreement,
    start_node,
    unlinked,
    without_classes_if_local,
)
from peerward.privacy.script import PrivateLoop
from peerward.runs.alone import scores_alone
from peerward.runs.kept import Kept
from peerward.runs.notices import SiteObserver
from peerward.runs.record import node_folder
from peerward.runs.store import Store
from peerward.runs.trackers import Trackers
from peerward.study.membership import Membership, names_in
from peerward.study.names import with_names
from peerward.tasks import meaning
from peerward.tasks.base import Recipe
from peerward.tasks.working_models import WorkingModels

# A script's rounds are not counted in advance. This bounds what a neighbour can claim, well below
# the largest number that a message can hold.
_LAST_ROUND = 1_000_000_000


@dataclass(eq=False)
class Script:
    """Making one checks the model. It then becomes a site, a rank's peer or a job's site."""

    model: nn.Module
    settings: Settings
    audit: Any
    loss: Any
    logits: Any
    keep: Any
    tokenizer: Any
    models: WorkingModels = field(init=False)

    def __post_init__(self) -> None:
        limit, local = self.settings.network.max_value, self.settings.study.local
        self.models = WorkingModels(
            self.model, None, limit, borrowed=True, local=local, on_host=True
        )
        self.objects, own_generators = loop_state.kept_objects(self.keep)
        self.generators = loop_state.generators_of(self.models.device, self.audit, own_generators)
        schema = self.models.schema
        self.live = LiveModel(self.model, schema, self.objects.values())
        classes = meaning.of_classes(class_names_of(self.audit))
        self.agreement = classes | meaning.of_tokenizer(self.tokenizer)
        self.agreement |= model_agreement(self.model, schema, self.settings.network)
        self.agreement = without_classes_if_local(self.agreement, self.model, schema)
        self.rest = loop_state.ModelRest(
            self.model, schema, self.agreement["model.frozen"], self.live.gradients
        )
        self.batches: list[Any] = []

    @property
    def meaning(self) -> dict[str, str]:
        """The tensors themselves are checked apart, and the wire may change between starts."""
        return {k: v for k, v in self.agreement.items() if not k.startswith(("model", "network"))}

    def as_site(self, on_failure: ExitStack, generators: Any = None) -> ScriptPeer:
        settings, site = self.settings, self.settings.site
        assert settings.id is not None
        if site is None:
            spec = self._spec(settings.id, (), generators)
            return self._start(spec, unlinked(settings.id), on_failure)
        folder = node_folder(settings.out, site.id)
        links = site.links(folder, lambda text: _warn(f"node {site.id} {text}"))
        if not links.has_roster:
            for text in warnings_of_ids(settings.defence, links.neighbours):
                _warn(text)
        spec = self._spec(site.id, links.neighbours, generators, membership=links.membership)
        if site.listen:
            require_free(site.listen, ORPHAN_SECONDS * folder.exists())
        first = checksum(shared_parameters(self.model, self.models.schema, trainable=True))

        def connect(codec: Codec, mailbox: Mailbox) -> Transport:
            # By now a checkpoint has said what the frozen weights were at the start of the run.
            agreement = self.agreement | {"model.frozen": self.rest.first}
            agreement |= settings.study.agreement()
            say = links.naming(logger().info)
            return connect_site(links, agreement, say, first)(codec, mailbox)

        return self._start(spec, connect, on_failure)

    def as_rank(self, job: Job, on_failure: ExitStack) -> ScriptPeer:
        require_known_ids(self.settings.defence, job.world)
        self._take_first_model(job)
        neighbours = self.settings.neighbours_of(job.rank, job.world)
        spec = job.together(lambda: self._spec(job.rank, neighbours, job=job))

        def connect(codec: Codec, mailbox: Mailbox) -> Transport:
            return DistTransport(job.rank, neighbours, codec, mailbox, job.store, fragile=True)

        return self._start(spec, connect, on_failure, job)

    def as_job_site(self, job: Job, on_failure: ExitStack) -> JobSite:
        self._take_first_model(job)
        of_all_ranks = RankGenerators()
        peer = job.together(lambda: None if job.rank else self.as_site(on_failure, of_all_ranks))
        kept = Kept({"model": self.rest, **self.objects})
        replicas = Replicas(job, self.live, self.models.schema, kept)
        closes = bool(self.settings.closing_rounds)
        return JobSite(job, peer, replicas, self.generators, of_all_ranks, closes)

    @torch.no_grad()
    def _take_first_model(self, job: Job) -> None:
        tensors = self.model.state_dict()
        layout = [self.models.schema.digest, [[n, *t.shape] for n, t in tensors.items()]]
        gathered = job.gather([layout, checksum(tensors.values()), self.meaning])
        layouts, sums, meanings = zip(*gathered, strict=True)
        if differing := [rank for rank, each in enumerate(layouts) if each != layouts[0]]:
            raise InputError(
                f"The model at rank {differing[0]} has other tensors than at rank 0. Build the "
                "same model at every rank."
            )
        for rank, theirs in enumerate(meanings):
            for key, value in meanings[0].items():
                if theirs.get(key, value) != value:
                    raise InputError(
                        f"{key} is {value!r} at rank 0 and {theirs[key]!r} at rank {rank}. Build "
                        "the same model at every rank."
                    )
        if len(set(sums)) > 1:
            for tensor in tensors.values():
                tensor.copy_(job.share(tensor))
            self.live.reset_to(self.models.read(self.model))
            frozen = checksum(shared_parameters(self.model, self.models.schema, trainable=False))
            self.rest = loop_state.ModelRest(
                self.model, self.models.schema, frozen, self.live.gradients
            )

    def _spec(
        self,
        node: int,
        neighbours: tuple[int, ...],
        generators: Any = None,
        membership: Membership | None = None,
        job: Job | None = None,
    ) -> NodeSpec:
        """Makes every check that needs neither the network nor a stored run."""
        settings, models, rule = self.settings, self.models, self.settings.rule
        defenders, warnings = check_defence(rule, settings.defence, node, neighbours)
        for text in warnings:
            _warn(text)
        audits = rule.audits != "none"
        needs = Needs.of(models, len(neighbours), settings.network, audits, settings.checkpoints)
        needs.require_met(node_folder(settings.out, node))
        data = self._audit_data()
        kept = Kept(
            {"model": self.rest, **self.objects, "generators": generators or self.generators}
        )
        kept.state()

        def make_rule(secret: str) -> tuple[Rule, NodeContext]:
            recipe = self._recipe()
            context = NodeContext(node, neighbours, defenders, recipe, models, lambda: data, secret)
            return rule(settings.defence, context), context

        study = StudySpec(
            settings.study,
            membership,
            is_private=bool(settings.privacy),
            is_site=settings.site is not None,
            alone=partial(scores_alone, settings.out, node),
        )
        if job:
            swap = partial(swap_through, job.store, job.world)
            study = replace(study, world=job.world, swap=swap)
        return NodeSpec(
            study=study,
            id=node,
            neighbours=neighbours,
            role="defender" if node in defenders else "honest",
            models=models,
            first_state=partial(models.read, self.model),
            rule=make_rule,
            secret=secrets.token_hex(16),
            seed=secrets.randbits(63),
            network=settings.network,
            last_round=_LAST_ROUND,
            kept=kept,
            closing_rounds=settings.closing_rounds,
            weights=settings.site.weights if settings.site else {},
        )

    def _audit_data(self) -> Any:
        rule, models = self.settings.rule, self.models
        if self.audit is None:
            if rule.audits == "none":
                return []
            raise InputError(
                f"{self.settings.defence.name} tests neighbours on this node's own data. Give "
                "audit=, such as a DataLoader, and loss=, a function loss(model, batch)."
            )
        batches = self.batches = read_batches(self.audit, models.device)
        if rule.audits == "none" and self.loss is None:
            return models.audit_data(batches)
        with seeded(0, models.device), models.auditing():
            state = models.read(self.model).vector
            models.objective = find_objective(
                models, batches, self.loss, self.logits, self.tokenizer, state
            )
            data = models.audit_data(batches)
            models.load(state)
            rule.require_fit(models, data)
        models.release()
        models.make_twins()
        return data

    def _resumption(self) -> Resumption:
        def read_again() -> str | None:
            if isinstance(self.audit, Iterator):
                return data
            return checksum_of(self.audit, read_batches(self.audit, self.models.device))

        data = checksum_of(self.audit, self.batches) if self.batches else None
        defence = self.settings.defence.name
        return Resumption(list(self.objects.values()), self.meaning, defence, data, read_again)

    def _recipe(self) -> Recipe:
        """How a defence trains a copy of the model: as like the user's optimiser as is known."""
        for item in reachable(*self.objects.values()):
            if groups := getattr(item, "param_groups", None):
                rate = float(groups[0].get("initial_lr", groups[0].get("lr", 0))) or Recipe.lr
                return Recipe(optimizer="adam" if "betas" in groups[0] else "sgd", lr=rate)
        return usual_recipe(self.models)

    def _start(
        self, spec: NodeSpec, connect: Connect, on_failure: ExitStack, job: Job | None = None
    ) -> ScriptPeer:
        settings, held = self.settings, on_failure.enter_context(ExitStack())
        metrics = None
        if settings.site and settings.site.metrics:
            from peerward.runs.prometheus import Metrics

            metrics = Metrics(settings.site.metrics, spec.neighbours)
            held.callback(metrics.close)
        together = job.together if job else _alone
        if job:
            held.callback(job.close)
        together(lambda: held.enter_context(hold_folder(settings, spec.id)))
        assert spec.study is not None
        names = partial(names_in, spec.study.membership)

        def say(level: int, text: str) -> None:
            logger().log(level, with_names(f"node {spec.id}, {text}", names()))

        home = node_folder(settings.out, spec.id)
        trackers = together(lambda: Trackers(settings.study.trackers, home, names))
        held.callback(trackers.close)
        held.callback(free_spare_buffers)
        observer = SiteObserver(say, metrics, trackers=trackers)
        store = Store(node_folder(settings.out, spec.id), spec.id, settings.checkpoints, observer)
        held.enter_context(self.live.watch_optimisers())
        memory, parts = together(partial(self._restore, spec, store, self._resumption(), held))
        peer = ScriptPeer(start_node(memory, store, connect, parts.hook), parts)
        on_failure.callback(peer.close, finished=False)
        if settings.privacy:
            peer.private_loop = PrivateLoop(
                settings.privacy,
                spec.models,
                self.model,
                store,
                self.loss,
                self.audit,
                self.batches,
            )
            held.callback(peer.private_loop.close)
        self.batches = []
        # A script that has no `with` block must still not leave its neighbours waiting.
        atexit.register(peer.close_at_exit)
        held.callback(atexit.unregister, peer.close_at_exit)
        with seeded(0, spec.models.device), spec.models.auditing():
            checks = peer.node.rule.checks()
        spec.models.release()
        observer.already_said(f"checks {checks}")
        if job is None or job.rank == 0:
            log = logger()
            log.info(f"the defence is {settings.defence.name}. Checks that are on: {checks}.")
            log.info(f"beside its training, this site needs {peer.node.needs}")
            if peer.rounds_done:
                log.info(f"going on after {peer.rounds_done} rounds, from {store.folder}")
            if changes := parts.hook.resumption.changes:
                log.info(f"this script has changed {listed(changes)}, which holds from here on")
                observer.already_said(f"goes on with a change of {listed(changes)}")
        peer.meet_neighbours()
        return peer

    def _restore(
        self, spec: NodeSpec, store: Store, resumption: Resumption, held: ExitStack
    ) -> tuple[Memory, ScriptParts]:
        """Brings the model and the kept objects to the folder's checkpoint, if it has one."""
        saved = store.saved(spec.models.home)
        earlier_script = saved and saved["node"]["script"]
        if earlier_script:
            resumption.require_same_meaning(earlier_script, store.folder)
        memory = Memory(spec, saved, store.folder)
        if earlier_script:
            resumption.compare(earlier_script)
        hook = ScriptHook(self.live, resumption, {} if saved else spec.kept.state())
        if saved:
            self.live.reset_to(memory.state)
        had_closed = saved is not None and saved["node"]["closing"] >= max(1, spec.closing_rounds)
        mark = partial(mark_folder, self.settings, spec.id)
        return memory, ScriptParts(self.model, self.tokenizer, hook, held, mark, had_closed)


def _warn(text: str) -> None:
    logger().warning(f"warning: {text}")


def _alone(work: Callable[[], Any]) -> Any:
    return work()
