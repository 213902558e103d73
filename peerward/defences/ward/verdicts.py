"""Turns the audits' reports into verdicts, with evidence that adds up over the rounds."""

from typing import Any

from peerward.auditing.run import Report
from peerward.defences.base import Verdict
from peerward.defences.ward.options import WardOptions

# Evidence is capped, which limits how long a neighbour that has mended stays refused.
_MOST_EVIDENCE = 4.0
# From this score to 1, a state is reported as unusual, and is still mixed.
_UNUSUAL = 0.8
Notes = list[tuple[str, dict[str, Any]]]


def next_evidence(evidence: float, score: float) -> float:
    """Evidence adds up each round's score less 1, as a CUSUM does. So a run of findings is
    remembered for several rounds, and is forgotten after enough low scores."""
    return min(max(0.0, evidence + score - 1), _MOST_EVIDENCE)


def judge(node: int, report: Report, evidence: float, options: WardOptions) -> Verdict:
    """The verdict on one state, before it has a weight. A state that is mixed in spite of a high
    score has a reason too."""
    scores = report.values | {"evidence": evidence}
    trust = 1 / (1 + max(report.overall, evidence))
    finding = report.finding or ("it had findings in earlier rounds" if evidence > 1 else "")
    if finding and node in options.trust:
        return Verdict(0.0, False, f"mixed since it is trusted, though {finding}", trust, scores)
    if finding and options.mode == "watch":
        return Verdict(0.0, False, f"mixed in watch mode, though {finding}", trust, scores)
    if finding:
        return Verdict(0.0, True, finding, trust, scores)
    if report.overall > _UNUSUAL:
        name = max(report.values, key=report.values.__getitem__)
        reason = f"mixed, though its score for {name} is unusual, which other data can cause"
        return Verdict(0.0, False, reason, trust, scores)
    return Verdict(0.0, False, "", trust, scores)


def trigger_notes(origin: int, node: int, report: Report) -> Notes:
    """An event for each trigger that the node `origin` has found in the suspect `node`."""
    facts = {"target": None, "source": None, "origin": origin, "convicted": [node]}
    found = (score for score in report.scores.values() if score.value > 1)
    return [("trigger", {**facts, "power": s.value, **s.trigger}) for s in found if s.trigger]
