"""How a node that joins late picks its first model: by auditing states against each other."""

from dataclasses import replace

import torch

from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.harm import Harm
from peerward.auditing.detectors.sentences.detector import Sentences
from peerward.auditing.detectors.triggers.detector import Triggers
from peerward.auditing.run import Report, audit
from peerward.defences.base import Rule, Verdict
from peerward.defences.ward.verdicts import Notes, Verdicts, add_evidence, judge, trigger_notes

# Every state is audited against this many others, so that the cost grows as the neighbours do.
_REFERENCES = 4
# It waits this many rounds for a second state, where it has a second neighbour.
_PATIENCE = 3


def choose(ward: Rule, comparison: Comparison, verdicts: Verdicts, notes: Notes) -> list[int]:
    """The senders whose states pass. A bad reference makes honest states look odd, so the worst
    state is refused first, and the reports that had it as their reference are dropped."""
    taken = list(comparison.suspects)
    if len(taken) == 1:
        return _wait_or_take(ward, taken[0], verdicts, notes)
    reports = _reports(comparison, ward.options.allow)
    while True:
        worst = {n: max((reports.get((n, r), Report({})) for r in taken), key=_rank) for n in taken}
        verdicts |= {node: judge(node, worst[node], 0.0, ward.options) for node in taken}
        if not (refused := [node for node in taken if verdicts[node].refused]):
            break
        node = max(refused, key=lambda node: _rank(worst[node]))
        taken.remove(node)
        add_evidence(ward.memory, node, worst[node].overall)
        notes += trigger_notes(ward.context.node, node, worst[node])
        if len(taken) == 1 and taken[0] in refused:
            text = f"found fault with every neighbour's model, and joins with node {taken[0]}'s"
            notes.append(("warning", {"text": text}))
    notes += [("unusual", {"sender": n, "text": why}) for n in taken if (why := verdicts[n].reason)]
    return taken


def _wait_or_take(ward: Rule, node: int, verdicts: Verdicts, notes: Notes) -> list[int]:
    ward.memory["waited"] = ward.memory.get("waited", 0) + 1
    if len(ward.context.neighbours) > 1 and ward.memory["waited"] <= _PATIENCE:
        verdicts[node] = Verdict(0.0, reason="it waits for a second state")
        return []
    text = (
        f"joins with the state of node {node} alone, which it has nothing to test against. Any "
        "backdoor in that model is now its own. Give a newcomer two neighbours or more"
    )
    notes.append(("warning", {"text": text}))
    verdicts[node] = Verdict(1.0)
    return [node]


def _reports(comparison: Comparison, allowed: list[str]) -> dict[tuple[int, int], Report]:
    """By suspect and reference."""
    nodes, reports = list(comparison.suspects), dict[tuple[int, int], Report]()
    for at in torch.randperm(len(nodes), generator=comparison.rng)[:_REFERENCES]:
        others = dict(comparison.suspects)
        pair = replace(comparison, reference=others.pop(nodes[at]), suspects=others, start=None)
        found = audit(pair, [Harm(), Sentences(allowed), Triggers()])
        reports |= {(node, nodes[at]): report for node, report in found.items()}
    return reports


def _rank(report: Report) -> tuple[bool, float]:
    """Harm comes first: beside a model that knows little, all learning looks like a backdoor."""
    return report.values.get(Harm.name, 0.0) > 1, report.highest.value
