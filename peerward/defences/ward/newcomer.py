"""How a node that joins late picks its first model.

Its own model knows nothing, so it is no reference. Each neighbour's state is tested instead with
another neighbour's in the place of the node's own.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from peerward.defences.base import Decision, Round, Rule, Verdict
from peerward.defences.blocks import weighted_sum
from peerward.defences.ward.harm_by_loss import LossTest

# Every state is tested against this many others, so that the cost grows as the neighbours do.
_REFERENCES = 4
# It waits this many rounds for a second state, where it has a second neighbour.
_PATIENCE = 3
# A clean model seldom shows this much of a trigger, whatever its reference.
_CLEAR = 0.25


def choose(ward: Rule, view: Round, record: Callable[[int], dict[str, Any]]) -> Decision:
    """`record` gives what the rule remembers of a neighbour, which starts from these findings."""
    context, notes = ward.context, list[tuple[str, dict[str, Any]]]()
    if len(view.inbox) == 1:
        ward.memory["waited"] = ward.memory.get("waited", 0) + 1
        ((node, state),) = view.inbox.items()
        if len(context.neighbours) > 1 and ward.memory["waited"] <= _PATIENCE:
            return Decision(view.own, {node: Verdict(0.0, reason="it waits for a second state")})
        text = (
            f"joins with the state of node {node} alone, which it has nothing to test against. Any "
            "backdoor in that model is now its own. Give a newcomer two neighbours or more"
        )
        return Decision(state, {node: Verdict(1.0)}, [("warning", {"text": text})])
    verdicts = _compare(ward, view, notes)
    taken, findings = list(view.inbox), dict[int, Verdict]()
    # A backdoored reference makes honest states look odd, so the worst state goes first, and what
    # was found with it as the reference goes with it.
    while True:
        heard = {n: [verdicts[r][n] for r in taken if r in verdicts and r != n] for n in taken}
        findings |= {n: min(found, key=_trust) for n, found in heard.items() if found}
        suspects = [node for node in taken if any(verdict.refused for verdict in heard[node])]
        if not suspects:
            break
        taken.remove(max(suspects, key=lambda node: _suspicion(heard[node])))
    if any(findings[node].refused for node in taken):
        text = f"found fault with every neighbour's model, and joins with node {taken[0]}'s"
        notes.append(("warning", {"text": text}))
    total = sum(map(context.weight, taken))
    weights = {node: context.weight(node) / total for node in taken}
    for node in findings.keys() - weights.keys():
        record(node)["doubt"] = findings[node].scores.get("doubt", 0.0)
    outcome = {node: replace(found, weight=0.0) for node, found in findings.items()}
    outcome |= {n: Verdict(weights[n], trust=findings[n].trust) for n in taken}
    vector = weighted_sum([view.inbox[n] for n in taken], [*weights.values()])
    return Decision(vector, outcome, notes)


def _trust(verdict: Verdict) -> tuple[bool, float]:
    return not verdict.refused, verdict.trust or 0.0


def _suspicion(heard: list[Verdict]) -> tuple[float, ...]:
    """Harm comes first: beside a model that knows little, all that another has learnt looks like a
    backdoor. A trigger comes next, as the other tests find each of two models odd beside the other.
    A clean model comes near the limit of guilt beside a backdoored one, so only guilt above it
    counts, and alarm: a trigger turns samples in the backdoored model alone.
    """
    scores = [verdict.scores for verdict in heard]
    signs = [max(each.get("guilt", 0) - 1, 0) + each.get("alarm", 0) for each in scores]
    harm = sum(verdict.trust == 0 for verdict in heard)
    refusals = sum(verdict.refused for verdict in heard)
    return harm, sum(sign > _CLEAR for sign in signs), refusals, max(signs)


def _compare(
    ward: Rule, view: Round, notes: list[tuple[str, dict[str, Any]]]
) -> dict[int, Mapping[int, Verdict]]:
    """By reference, the verdict on each of the others."""
    context, nodes = ward.context, list(view.inbox)
    rng, losses = context.rng(view.number, "newcomer"), dict[str, float]()
    if context.models.classifier is None:
        # What a reference has learnt is measured from the loss of this node's first model.
        LossTest(context.models, context.data, view, losses, rng)
    verdicts = {}
    for at in torch.randperm(len(nodes), generator=rng)[:_REFERENCES]:
        reference, state = nodes[at], view.inbox[nodes[at]]
        others = {node: view.inbox[node] for node in nodes if node != reference}
        tester = type(ward)(ward.options, context)
        tester.memory |= {"losses": dict(losses), "warned": True}
        found = tester.mix(Round(view.number, state, state, others, counted=False, trained=False))
        verdicts[reference] = found.verdicts
        notes += [note for note in found.notes if note[0] == "trigger"]
    return verdicts
