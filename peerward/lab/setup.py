"""Loads and checks an experiment's data and model, then builds its nodes."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from peerward.core.errors import InputError
from peerward.core.machine import device_for
from peerward.core.seeds import derive
from peerward.core.state import State
from peerward.defences.base import NodeContext, RuleOptions
from peerward.defences.classic.average import Follow, Mean
from peerward.lab.attacks.base import Attack, AttackContext, Backdoor
from peerward.lab.evaluate import Scorer, victims
from peerward.lab.experiment import Experiment
from peerward.lab.node import Node, Schedule
from peerward.lab.partition import partition
from peerward.lab.plan import Plan, role_of
from peerward.net.codec import Codec
from peerward.tasks.base import Workload
from peerward.tasks.working_models import WorkingModels

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Assignment:
    """One node's place. `defenders` and `attackers` need only cover it and its neighbours."""

    node: int
    neighbours: tuple[int, ...]
    defenders: frozenset[int]
    attackers: frozenset[int]
    shard: Tensor | slice
    takes_part: Callable[[int, int], bool]

    @property
    def role(self) -> str:
        return role_of(self.node, self.attackers, self.defenders)


def load_workload(experiment: Experiment) -> Workload:
    return experiment.source.load(experiment.task, experiment.partition.column)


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
    """Making one raises an InputError for anything that would stop a node in its first round."""

    def __init__(self, experiment: Experiment, workload: Workload) -> None:
        self.experiment = experiment
        self.workload = workload
        self._rigs: dict[torch.device, tuple[WorkingModels, State, Scorer]] = {}
        device_for(experiment.device, 0)
        self.backdoor = experiment.attack_type.backdoor(
            experiment.attack, workload.task, experiment.seed
        )
        if self.backdoor:
            _check_backdoor(self.backdoor, workload)
        _check_model(self.models(CPU), workload)

    def models(self, device: torch.device) -> WorkingModels:
        return self._rig(device)[0]

    def _rig(self, device: torch.device) -> tuple[WorkingModels, State, Scorer]:
        """What the nodes on one device share: the models, the initial state, the test set."""
        if device not in self._rigs:
            models = WorkingModels(
                self.workload.task, device, derive(self.experiment.seed, "model")
            )
            scorer = Scorer(models, self.workload.test, self.backdoor, self.experiment.evaluate)
            self._rigs[device] = models, models.schema.read(models.model), scorer
        return self._rigs[device]

    def codec(self, device: torch.device) -> Codec:
        return Codec(self.models(device).schema, self.experiment.network, device)

    def agreement(self) -> dict[str, str]:
        """What a neighbour must share with this node. Values are JSON, or plain text."""
        experiment, models = self.experiment, self.models(CPU)
        frozen = xxhash.xxh3_64()
        for parameter in models.model.parameters():
            if not parameter.requires_grad:
                frozen.update(parameter.contiguous().view(-1).view(torch.uint8).numpy().data)
        training = experiment.training.model_dump()
        return {
            "task.name": experiment.task.name,
            **{key: _short(value) for key, value in self.workload.task.agreement().items()},
            "model": f"{models.schema.size} values, {models.schema.digest}",
            "model.frozen": frozen.hexdigest(),
            "defence.name": experiment.defence.name,
            **{f"training.{key}": json.dumps(value) for key, value in training.items()},
            "network.wire": experiment.network.wire,
            "seed": str(experiment.seed),
        }

    def node(self, assignment: Assignment, device: torch.device, secret: str | None = None) -> Node:
        experiment, me = self.experiment, assignment.node
        models, shared, scorer = self._rig(device)

        def initial(node: int) -> State:
            own = derive(experiment.seed, "model", node)
            return shared if experiment.training.same_init else models.fresh_state(own)

        data = self.workload.train[assignment.shard].to(device)
        honest = tuple(node for node in assignment.neighbours if node not in assignment.attackers)
        rule, options = experiment.rule_type, experiment.defence
        heard = honest if rule.honest_only else assignment.neighbours
        attack: Attack | None = None
        if me in assignment.attackers:
            context = AttackContext(
                me,
                assignment.neighbours,
                honest,
                models,
                data,
                experiment.seed,
                lambda n: initial(n).vector,
            )
            attack = experiment.attack_type(experiment.attack, context, self.backdoor)
            if attack.mixes != "rule" or rule.audits != "none":
                rule = Follow if attack.mixes == "rule" else Mean
                options, heard = RuleOptions(name="mean"), honest
        context = NodeContext(
            me,
            heard,
            assignment.defenders & {me, *assignment.neighbours},
            experiment.training.recipe,
            models,
            data,
            secret or f"{derive(experiment.seed, 'secret', me):x}",
        )
        schedule = Schedule(experiment.training.recipe, experiment.seed, assignment.takes_part)
        return Node(
            assignment.neighbours, initial(me), schedule, rule(options, context), attack, scorer
        )


def _short(text: str) -> str:
    return text if len(text) <= 200 else xxhash.xxh3_64_hexdigest(text.encode())


def _check_backdoor(backdoor: Backdoor, workload: Workload) -> None:
    classes = workload.task.classes
    for key, label in (("target", backdoor.target), ("source", backdoor.source)):
        if label is not None and label >= classes:
            raise InputError(
                f"attack.{key} is {label} but the task's classes run from 0 to {classes - 1}. "
                f"Set attack.{key} to one of them."
            )
    if backdoor.target == backdoor.source:
        raise InputError("attack.source and attack.target are the same class. Change one.")
    if not victims(workload.test.labels, backdoor).any():
        raise InputError(
            "The test set has no sample on which to measure attack success. "
            "Raise task.test_size, or change attack.source."
        )


def _check_model(models: WorkingModels, workload: Workload) -> None:
    task, train = workload.task, workload.train
    # For text, the sample with the least padding is the one most likely not to fit.
    longest = (train.inputs >= 0).sum(1).argmax() if train.inputs.dtype == torch.int32 else 0
    samples = train[torch.tensor([0, longest])]
    shape = "×".join(map(str, samples.inputs.shape[1:]))
    try:
        logits = models.logits(models.model.eval(), samples)
    except (
        RuntimeError,
        ValueError,
        TypeError,
        IndexError,
        AssertionError,
        AttributeError,
    ) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The model does not fit the task's inputs of {shape}: {cause} "
            "Change the model, or task.size or task.max_tokens."
        ) from None
    if logits.shape != (2, task.classes):
        raise InputError(
            f"The model does not fit the task: for 2 samples of {task.classes} classes it gives "
            f"logits of shape {tuple(logits.shape)}. Give it one output a class."
        )
