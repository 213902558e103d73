"""Finds the rule that a `defence` section names, and checks that its settings fit the graph."""

from collections.abc import Collection
from typing import Any

from peerward.core import registry
from peerward.core.errors import InputError, listed
from peerward.defences.base import Rule, RuleOptions
from peerward.defences.classic.matrix import MatrixRule, from_function


def rule_type(raw: dict[str, Any]) -> type[Rule]:
    if raw["name"] == "ward":
        _refuse_removed_keys(raw)
    found = registry.find("defence", raw["name"])
    if isinstance(found, type) and issubclass(found, Rule):
        return found
    if isinstance(found, type) or not callable(found):
        raise InputError(f"defence.name '{raw['name']}' must be a function or a peerward.Rule.")
    return from_function(found, raw)


def _refuse_removed_keys(raw: dict[str, Any]) -> None:
    if keys := [f"defence.{key}" for key in registry.REMOVED_WARD_KEYS if key in raw]:
        verb, pronoun = ("are", "them") if keys[1:] else ("is", "it")
        raise InputError(
            f"{listed(keys)} {verb} gone from ward. Remove {pronoun}. To have more or fewer states "
            "refused, set defence.false_positive_rate."
        )


def policy_of(options: RuleOptions) -> dict[str, Any]:
    """The keys of `ward` that may change on a resume. Other rules have none."""
    if options.name != "ward":
        return {}
    keys = options.model_dump()
    return {"mode": keys["mode"]} | {key: sorted(set(keys[key])) for key in ("trust", "block")}


def _named_outside(options: RuleOptions, nodes: Collection[int]) -> list[str]:
    """A phrase for each of `trust` and `block` that names an id outside `nodes`."""
    policy, phrases = policy_of(options), []
    for key in ("trust", "block"):
        if outside := [node for node in policy.get(key, ()) if node not in nodes]:
            phrases.append(f"defence.{key} names node {listed(outside)}")
    return phrases


def require_known_ids(options: RuleOptions, count: int) -> None:
    """Raises if `trust` or `block` names an id outside a graph of `count` nodes."""
    if phrases := _named_outside(options, range(count)):
        raise InputError(
            f"{' and '.join(phrases)}, but the nodes are 0 to {count - 1}. Correct the list."
        )


def warnings_of_ids(options: RuleOptions, neighbours: Collection[int]) -> list[str]:
    """Warnings for a site whose neighbours are fixed. Sites may share one `defence` section, so an
    id that is no neighbour is no error."""
    beside = f"this site's neighbours are node {listed(neighbours) or 'none'}"
    phrases = _named_outside(options, neighbours)
    warnings = [f"{phrase}, which has no effect, as {beside}" for phrase in phrases]
    if blocks_all(options, neighbours):
        warnings.append("defence.block has every neighbour, so this site mixes with nobody")
    return warnings


def blocks_all(options: RuleOptions, neighbours: Collection[int]) -> bool:
    return bool(neighbours) and set(neighbours) <= set(policy_of(options).get("block", ()))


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
