"""The settings of one experiment."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny

from peerward.core import registry
from peerward.core.errors import InputError, brief, unknown
from peerward.core.options import Count, Options, Positive, Share, canonical, parse
from peerward.core.settings import Tree, merged
from peerward.data.options import TaskOptions
from peerward.defences.base import Rule, RuleOptions
from peerward.defences.lookup import rule_type
from peerward.lab.attacks.base import Attack, AttackOptions
from peerward.lab.evaluate import EvaluateOptions
from peerward.lab.graphs.diffusion import DiffusionOptions
from peerward.lab.partition import PartitionOptions
from peerward.net.topology import GraphOptions
from peerward.peer.options import NodeOptions
from peerward.runs.earlier import require_current_attack, upgraded_settings
from peerward.tasks.base import Optimizer, Recipe, Source
from peerward.tasks.own.task import UserSource

FORMAT = 1


class Training(Options):
    """The keys of `Recipe` default to the task's own."""

    rounds: Annotated[int, Field(ge=1, le=1_000_000)]
    epochs: Count
    batch_size: Count
    optimizer: Optimizer
    lr: Positive
    momentum: Share
    lr_decay: Positive
    warmup: Annotated[float, Field(ge=0, lt=1)] | None
    autocast: bool = False
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    same_init: bool = True

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.model_dump(exclude={"participation", "same_init"}))


class Experiment(NodeOptions):
    format: Literal[1] = 1
    task: SerializeAsAny[TaskOptions]
    partition: PartitionOptions = PartitionOptions()
    graph: GraphOptions = GraphOptions()
    defence: SerializeAsAny[RuleOptions]
    attack: SerializeAsAny[AttackOptions]
    training: Training
    evaluate: EvaluateOptions = EvaluateOptions()
    diffusion: DiffusionOptions = DiffusionOptions()
    transport: Literal["grpc", "gloo", "nccl", "memory"] = "grpc"
    device: str = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None

    @property
    def source(self) -> Source:
        return _source(self.task.name)

    @property
    def rule_type(self) -> type[Rule]:
        return rule_type(self.defence.model_dump())

    @property
    def attack_type(self) -> type[Attack]:
        return _attack_type(self.attack.name)

    def resolved(self) -> Tree:
        """Every setting, defaults included. Reading it back gives the same experiment."""
        settings = self.model_dump(mode="json")
        # A reader looks for the task first, and pydantic puts a base's fields first.
        return dict(sorted(settings.items(), key=lambda item: item[0] in NodeOptions.model_fields))


def load(source: Path | Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Experiment:
    if isinstance(source, Path):
        require_current_attack(source)
    return from_tree(merged(read_tree(source), changes or {}, Path.cwd()))


def load_task(source: Path | Mapping[str, Any], changes: Mapping[str, Any]) -> Experiment:
    """The experiment without its defence and attack, for a command that needs only the task.
    Those two may name modules that it has no reason to run, or an attack that is gone."""
    tree = read_tree(source)
    return load({key: tree[key] for key in tree if key not in ("defence", "attack")}, changes)


def read_tree(source: Path | Mapping[str, Any]) -> Tree:
    if isinstance(source, Path):
        return merged({}, upgraded_settings(source), source.parent)
    return merged({}, source, Path.cwd())


def from_tree(tree: Tree) -> Experiment:
    if tree.get("format", FORMAT) != FORMAT:
        raise InputError(f"These settings have format {tree['format']!r}. Upgrade peerward.")
    for key, value in tree.items():
        if key not in Experiment.model_fields:
            raise unknown("key", key, Experiment.model_fields)
        if key in ("task", "defence", "attack", "training") and not isinstance(value, dict):
            raise InputError(f"'{key}' is {brief(value)}. Expected: a mapping of keys.")
    if not isinstance(tree.get("imports", []), list):
        raise InputError("'imports' must be a list of folders.")
    for folder in tree.get("imports", []):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    task, defence, attack = (dict(tree.get(key, {})) for key in ("task", "defence", "attack"))
    if "name" not in task:
        raise InputError("The key 'task.name' is missing. Add it, such as 'task: {name: digits}'.")
    if attack and "name" not in attack:
        raise InputError("The key 'attack.name' is missing. Name the attack, or use 'none'.")
    for section, default in ((task, ""), (defence, "ward"), (attack, "none")):
        section["name"] = canonical(str(section.get("name", default)))
    source = _source(task["name"])
    sections = {
        "task": parse(source.Options, task, "task"),
        "defence": parse(rule_type(defence).Options, defence, "defence"),
        "attack": parse(_attack_type(attack["name"]).Options, attack, "attack"),
        "training": asdict(source.recipe) | tree.get("training", {}),
    }
    return parse(Experiment, tree | sections)


def _source(name: str) -> Source:
    found = registry.find("task", name)
    if ":" not in name:
        return found()
    if not callable(found):
        raise InputError(f"task.name '{name}' must be a function that returns a peerward.Task.")
    return UserSource(found)


def _attack_type(name: str) -> type[Attack]:
    found = registry.find("attack", name)
    if not (isinstance(found, type) and issubclass(found, Attack)):
        raise InputError(f"attack.name '{name}' must be a subclass of peerward.Attack.")
    return found
