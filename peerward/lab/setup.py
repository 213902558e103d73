"""Loads and checks an experiment's data and model, and then starts its nodes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from peerward.core.errors import unknown
from peerward.core.events import Changed
from peerward.core.machine import CPU, device_for
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import State, generator
from peerward.data.options import Reading
from peerward.defences.base import NodeContext, Rule, RuleOptions
from peerward.defences.classic.average import Follow, Mean
from peerward.lab import checks
from peerward.lab.attacker import Attacker
from peerward.lab.attacks.base import Attack, AttackContext
from peerward.lab.evaluate import Scorer
from peerward.lab.experiment import Experiment
from peerward.lab.partition import partition
from peerward.lab.plan import Plan, role_of
from peerward.lab.private_setup import PrivateSetup
from peerward.lab.trainer import Trainer
from peerward.peer.hook import Hook
from peerward.peer.memory import Memory
from peerward.peer.spec import NodeSpec, StudySpec
from peerward.peer.startup import Connect, model_agreement, start_node, without_classes_if_local
from peerward.runs.earlier import may_renumber, may_split_by_hash, read_earlier
from peerward.runs.kept import Kept
from peerward.runs.record import node_folder
from peerward.runs.store import Observer, Store
from peerward.tasks.base import Data, Samples, Workload
from peerward.tasks.batches import audit_sample
from peerward.tasks.training import Optimiser
from peerward.tasks.working_models import WorkingModels


@dataclass(frozen=True, eq=False)
class Assignment:
    """One node's place. `defenders` and `attackers` need only cover it and its neighbours.

    `takes_part` is the experiment's draw. A site with its own data has none, and always takes part.
    """

    node: int
    neighbours: tuple[int, ...]
    defenders: frozenset[int]
    attackers: frozenset[int]
    shard: Tensor | slice
    takes_part: Callable[[int, int], bool] | None
    weights: Mapping[int, float] = field(default_factory=dict)

    @property
    def role(self) -> str:
        return role_of(self.node, self.attackers, self.defenders)

    @property
    def honest_neighbours(self) -> tuple[int, ...]:
        return tuple(node for node in self.neighbours if node not in self.attackers)


def load_workload(experiment: Experiment, out: Path | None = None) -> Workload:
    return experiment.source.load(experiment.task, reading_for(experiment, out))


def reading_for(experiment: Experiment, out: Path | None) -> Reading:
    """`out` is the run's folder, whose stored models keep their split, their columns and their
    classes' numbers."""
    return Reading(
        experiment.partition.column,
        renumber=out is None or may_renumber(out),
        private=bool(experiment.privacy) and (out is None or may_split_by_hash(out)),
        earlier=read_earlier(out) if out else None,
    )


def assignments(plan: Plan, workload: Workload) -> list[Assignment]:
    experiment, layout = plan.experiment, plan.layout
    shards = partition(workload, len(plan.nodes), experiment.partition, experiment.seed)
    return [
        Assignment(
            node, layout.neighbours(node), plan.defenders, layout.attackers, shard, plan.takes_part
        )
        for node, shard in enumerate(shards)
    ]


class Setup:
    """Making one raises an InputError for anything that would stop a node in its first round.
    Only a process with one node can have `local` tensors, as its nodes share one model."""

    def __init__(
        self, experiment: Experiment, workload: Workload, local: Sequence[str] = ()
    ) -> None:
        self.experiment = experiment
        self._local = local
        self.workload = workload
        self._shared: dict[torch.device, tuple[WorkingModels, State, Scorer]] = {}
        device_for(experiment.device, 0)
        self.backdoor = checks.backdoor_of(experiment, workload)
        models, _, scorer = self._shared_on(CPU)
        with seeded(0, CPU), models.auditing():
            checks.check_task(experiment, workload, models, scorer, self.backdoor)
        self._privacy = PrivateSetup(experiment, workload, models) if experiment.privacy else None

    def models(self, device: torch.device) -> WorkingModels:
        return self._shared_on(device)[0]

    def _build(self, device: torch.device, *path: int) -> nn.Module:
        with seeded(derive(self.experiment.seed, "model", *path), CPU):
            return self.workload.objective.place(self.workload.build_model(), device)

    def _shared_on(self, device: torch.device) -> tuple[WorkingModels, State, Scorer]:
        """What the nodes on one device share: the models, the first state and the test set."""
        if device not in self._shared:
            limit = self.experiment.network.max_value
            # The other transports move states from GPU to GPU.
            on_host = self.experiment.transport in ("grpc", "gloo")
            models = WorkingModels(
                self._build(device),
                self.workload.objective,
                limit,
                local=self._local,
                on_host=on_host,
            )
            evaluate, attack = self.experiment.evaluate, self.experiment.attack
            scorer = Scorer(models, self.workload, self.backdoor, evaluate, attack)
            self._shared[device] = models, models.read(models.model), scorer
        return self._shared[device]

    def require_score(self, name: str) -> None:
        """Raises unless the task measures a score of this name."""
        models, _, scorer = self._shared_on(CPU)
        with seeded(0, CPU):
            scored = scorer.measure(
                models.model.eval(), self.workload.test[: scorer.options.sample]
            )
        names = [*scored["metrics"], *["accuracy"] * (scored["accuracy"] is not None)]
        if name not in names:
            raise unknown("early_stopping.score", name, names)

    def agreement(self) -> dict[str, str]:
        """What a neighbour must share with this node. Values are JSON, or plain text."""
        experiment, models, task = self.experiment, self.models(CPU), self.workload.task
        of_task = {**(task.agreement() if task else {}), **self.workload.agreement}
        of_model = model_agreement(models.model, models.schema, experiment.network)
        agreement = {
            "task.name": experiment.task.name,
            **{key: _short(value) for key, value in of_task.items()},
            **{key: value for key, value in of_model.items() if key not in of_task},
            "training.same_init": json.dumps(experiment.training.same_init),
            "seed": str(experiment.seed),
        }
        return without_classes_if_local(agreement, models.model, models.schema)

    def start(
        self,
        assignment: Assignment,
        device: torch.device,
        out: Path,
        connect: Connect,
        secret: str | None = None,
        observer: Observer | None = None,
        study: StudySpec | None = None,
        changes: Sequence[Changed] = (),
    ) -> Trainer:
        """Starts a node from the run folder `out`, and returns its trainer."""
        experiment, me, own = self.experiment, assignment.node, self.workload.optimizer
        models, _, scorer = self._shared_on(device)
        data, recipe = self.workload.train[assignment.shard].to(device), experiment.training.recipe
        audit_data: Callable[[], Any] = partial(self._audit_data, data, models, me)
        store = Store(node_folder(out, me), me, experiment.checkpoints, observer)
        private = None
        if self._privacy and me not in assignment.attackers:
            private, public = self._privacy.for_node(data, models, store)
            audit_data = lambda: public  # noqa: E731
        optimiser = Optimiser(models.model, recipe, own) if own.keep else None
        attack = (
            self._attack(assignment, models, audit_data()) if me in assignment.attackers else None
        )
        kept: dict[str, Any] = dict(optimiser.parts()) if optimiser else {}
        if models.personal:
            kept["personal"] = models.personal
        spec = NodeSpec(
            study=study,
            changes=changes,
            id=me,
            neighbours=assignment.neighbours,
            role=assignment.role,
            models=models,
            first_state=partial(self._first_state, device, me),
            rule=partial(self._rule, assignment, models, audit_data),
            secret=secret or f"{derive(experiment.seed, 'secret', me):x}",
            seed=experiment.seed,
            network=experiment.network,
            last_round=recipe.rounds,
            kept=Kept(kept),
            description=self.workload.description,
            closing_rounds=experiment.closing_rounds,
            weights=assignment.weights,
            same_start=experiment.training.same_init,
            take_turns=assignment.takes_part is not None,
        )
        takes_part = assignment.takes_part or (lambda *_: True)
        saved = store.saved(models.home)
        memory = Memory(spec, saved, store.folder)
        hook = Attacker(attack, takes_part, saved) if attack else Hook()
        node = start_node(memory, store, connect, hook)
        return Trainer(node, data, recipe, own, optimiser, takes_part, scorer, private)

    def _first_state(self, device: torch.device, node: int) -> State:
        """Where each node has its own, the frozen weights are still those that all share."""
        models, shared, _ = self._shared_on(device)
        same = self.experiment.training.same_init
        return shared if same else models.read(self._build(device, node))

    def _audit_data(self, data: Data, models: WorkingModels, node: int) -> Any:
        if isinstance(data, Samples):
            return data
        seed = derive(self.experiment.seed, node, "audit data")
        with seeded(seed, models.device):
            batches = data.batches(self.experiment.training.batch_size, generator(seed))
            return models.audit_data(audit_sample(batches))

    def _attack(self, assignment: Assignment, models: WorkingModels, data: Any) -> Attack:
        experiment = self.experiment
        context = AttackContext(
            assignment.node,
            assignment.neighbours,
            assignment.honest_neighbours,
            models,
            data,
            experiment.seed,
            lambda node: models.widened(self._first_state(models.device, node).vector),
        )
        return experiment.attack_type(experiment.attack, context, self.backdoor)

    def _rule(
        self, assignment: Assignment, models: WorkingModels, data: Callable[[], Any], secret: str
    ) -> tuple[Rule, NodeContext]:
        experiment, me = self.experiment, assignment.node
        rule, options, mixes = (
            experiment.rule_type,
            experiment.defence,
            experiment.attack_type.mixes,
        )
        heard = assignment.honest_neighbours if rule.honest_only else assignment.neighbours
        if me in assignment.attackers and (mixes != "rule" or rule.audits != "none"):
            rule = Follow if mixes == "rule" else Mean
            options, heard = RuleOptions(name="mean"), assignment.honest_neighbours
        defenders = assignment.defenders & {me, *assignment.neighbours}
        context = NodeContext(
            me, heard, defenders, experiment.training.recipe, models, data, secret
        )
        return rule(options, context), context


def _short(text: str) -> str:
    return text if len(text) <= 200 else xxhash.xxh3_64_hexdigest(text.encode())
