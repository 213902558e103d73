"""All that can be known of an experiment without its data: graph, roles, risk, preconditions."""

import random
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from peerward.core.errors import listed
from peerward.core.seeds import derive
from peerward.defences.lookup import blocks_all, check_inputs, refuse_unmet, require_known_ids
from peerward.lab.experiment import Experiment
from peerward.lab.graphs import diffusion
from peerward.lab.graphs.layout import Layout, eclipsed, headcount, lay_out
from peerward.runs.stored import FORMAT


@lru_cache(maxsize=4)
def _participants(seed: int, number: int, nodes: int, share: float) -> frozenset[int]:
    rng = random.Random(derive(seed, number, "participation"))
    return frozenset(rng.sample(range(nodes), headcount(share, nodes)))


def role_of(node: int, attackers: frozenset[int], defenders: frozenset[int]) -> str:
    return "attacker" if node in attackers else "defender" if node in defenders else "honest"


@dataclass(frozen=True, eq=False)
class Plan:
    experiment: Experiment
    layout: Layout
    defenders: frozenset[int]

    @property
    def nodes(self) -> range:
        return range(len(self.layout.graph))

    @property
    def neighbours(self) -> dict[int, tuple[int, ...]]:
        return {node: self.layout.neighbours(node) for node in self.nodes}

    def role(self, node: int) -> str:
        return role_of(node, self.layout.attackers, self.defenders)

    def takes_part(self, node: int, number: int) -> bool:
        """One draw a round, which every node makes for itself from the seed."""
        share, seed = self.experiment.training.participation, self.experiment.seed
        return share == 1 or node in _participants(seed, number, len(self.nodes), share)

    def preconditions(self) -> tuple[list[str], list[str]]:
        """What the rule needs and will not get, and warnings."""
        experiment = self.experiment
        varies = experiment.training.participation < 1 and not experiment.defence.cache
        counts = defaultdict(set)
        for number in range(1, experiment.training.rounds + 1) if varies else [0]:
            for node in set(self.nodes) - self.layout.attackers:
                around = (node, *self.layout.graph[node])
                counts[sum(not varies or self.takes_part(n, number) for n in around)].add(node)
        unmet, warnings = check_inputs(experiment.rule_type, experiment.defence, counts)
        honest = (node for node in self.nodes if node not in self.layout.attackers)
        if alone := [n for n in honest if blocks_all(experiment.defence, self.layout.graph[n])]:
            warnings.append(f"defence.block has every neighbour of node {listed(alone)}")
        return unmet, warnings

    def require_met(self) -> None:
        refuse_unmet(self.experiment.defence, self.preconditions()[0])

    def describe(self) -> dict[str, Any]:
        layout, experiment = self.layout, self.experiment
        rule, options = experiment.rule_type, experiment.defence

        def weights(node: int) -> dict[int, float]:
            hidden = layout.attackers if rule.honest_only else ()
            heard = tuple(other for other in layout.neighbours(node) if other not in hidden)
            return rule.nominal(options, node, heard, self.defenders)

        model: dict[str, Any] = {}
        if len(self.nodes) <= diffusion.MAX_NODES:
            rounds = experiment.training.rounds
            model = asdict(
                diffusion.predict(layout, weights, self.defenders, rounds, experiment.diffusion)
            )
        columns = {
            key: model.pop(key, None) for key in ("exposure", "fixed_point", "bound", "distance")
        }
        unmet, warnings = self.preconditions()
        guards = self.defenders or layout.places
        return {
            "format": FORMAT,
            "graph": experiment.graph.name,
            "attackers": sorted(layout.attackers),
            "defenders": sorted(self.defenders),
            "eclipsed": sorted(n for n in guards if eclipsed(layout.graph, n, layout.attackers)),
            "nodes": [
                {"id": node, "role": self.role(node), "neighbours": list(layout.neighbours(node))}
                | {key: str(name) for key, name in layout.graph.nodes[node].items()}
                | {key: values[node] if values else None for key, values in columns.items()}
                for node in self.nodes
            ],
            "diffusion": model or None,
            "unmet": unmet,
            "warnings": warnings,
        }


def make_plan(experiment: Experiment) -> Plan:
    attack, defence = experiment.attack, experiment.defence
    layout = lay_out(
        experiment.graph,
        0.0 if attack.name == "none" else attack.attackers,
        defence.defenders,
        defence.placement,
        attack.eclipse,
        experiment.seed,
    )
    require_known_ids(defence, len(layout.graph))
    honest = frozenset(layout.graph) - layout.attackers
    auditors = {"none": frozenset[int](), "placed": layout.places, "all": honest}
    return Plan(experiment, layout, auditors[experiment.rule_type.audits])
