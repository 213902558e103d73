"""Finds the rule that a `defence` section names, and checks that it has enough inputs."""

from typing import Any

from peerward.core import registry
from peerward.core.errors import InputError, listed
from peerward.defences.base import Rule, RuleOptions
from peerward.defences.classic.matrix import MatrixRule, from_function


def rule_type(raw: dict[str, Any]) -> type[Rule]:
    found = registry.find("defence", raw["name"])
    if isinstance(found, type) and issubclass(found, Rule):
        return found
    if isinstance(found, type) or not callable(found):
        raise InputError(f"defence.name '{raw['name']}' must be a function or a peerward.Rule.")
    return from_function(found, raw)


def defenders_at_site(rule: type[Rule], options: RuleOptions, nodes: list[int]) -> frozenset[int]:
    """A site cannot see the whole graph, so every node audits unless the defenders are listed."""
    if rule.audits == "placed" and isinstance(options.defenders, list):
        return frozenset(options.defenders)
    return frozenset(() if rule.audits == "none" else nodes)


def check_inputs(
    rule: type[Rule], options: RuleOptions, counts: dict[int, set[int]]
) -> tuple[list[str], list[str]]:
    """Unmet preconditions and warnings, given the nodes that will have each number of inputs."""
    if not issubclass(rule, MatrixRule):
        return [], [f"defence.cache has no effect on {options.name}"] if options.cache else []
    unmet, unguarded = [], set()
    for n, nodes in sorted(counts.items()):
        if n and (problem := rule.unmet(options, n)):
            unmet.append(f"{problem} at node {listed(sorted(nodes))}")
        elif n and rule.uses_f and not rule.assumed(options, n):
            unguarded |= nodes
    warning = (
        f"f is 0 at node {listed(sorted(unguarded))}: {options.name} assumes no bad input there"
    )
    return unmet, [warning] if unguarded else []


def refuse_unmet(options: RuleOptions, unmet: list[str]) -> None:
    if unmet and options.on_unmet == "refuse":
        raise InputError(
            f"{'; '.join(unmet)}. Lower defence.beta, give those nodes more neighbours, or set "
            "defence.on_unmet to fallback or force."
        )
