"""Turns the audits' reports into verdicts, with evidence that adds up over the rounds."""

from typing import Any

from peerward.auditing.detector import MOST_SCORE
from peerward.auditing.run import Report
from peerward.defences.base import Verdict
from peerward.defences.ward.options import WardOptions

# From this score to 1, a state is reported as unusual, and is still mixed.
UNUSUAL = 0.8
Gaps = dict[int, list[float]]
Memory = dict[str, Any]
Verdicts = dict[int, Verdict]
Notes = list[tuple[str, dict[str, Any]]]


def add_evidence(memory: Memory, node: int, score: float, may_fall: bool = True) -> float:
    """Adds a score less 1 to the evidence against a neighbour, as a CUSUM does, and returns that.

    A round adds at most 1, so that one false positive costs one round. Most detectors need a round
    of training, so in a round without one the evidence should not fall.
    """
    evidence: dict[str, float] = memory.setdefault("evidence", {})
    before = evidence.get(str(node), 0.0)
    least = 0.0 if may_fall else before
    evidence[str(node)] = min(max(least, before + min(score - 1, 1)), MOST_SCORE)
    return evidence[str(node)]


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
    name = max(report.values, key=report.values.__getitem__, default="")
    unusual = f"mixed, though its score for {name} is unusual, which other data can cause"
    return Verdict(0.0, False, unusual if report.overall > UNUSUAL else "", trust, scores)


def trigger_notes(origin: int, node: int, report: Report) -> Notes:
    """An event for each trigger that the node `origin` has found in the suspect `node`."""
    facts = {"target": None, "source": None, "origin": origin, "convicted": [node]}
    found = (score for score in report.scores.values() if score.value > 1)
    return [("trigger", {**facts, "power": s.value, **s.trigger}) for s in found if s.trigger]
