"""What every test reports, and how the reports on one neighbour add up to a verdict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from peerward.defences.base import Verdict
from peerward.defences.ward.calibration import MOST_GUILT
from peerward.defences.ward.hearing import Case

# Guilt above this adds to a neighbour's doubt, and guilt below it takes away.
_TOLERATED = 0.8
# Or this, once doubt alone refuses it. Its model then drifts from the node's, and its guilt fades
# though nothing has been mended.
_TOLERATED_IN_DOUBT = 0.5


class Charge(NamedTuple):
    """One test of one neighbour. Above a `guilt` of 1 it is refused, for `reason`. A score that is
    `averaged` over rounds has counted them already, and adds no doubt."""

    guilt: float
    reason: str
    averaged: bool = False


def record_of(memory: dict[str, Any], node: int) -> dict[str, Any]:
    """What the rule remembers of a neighbour."""
    blank = {"doubt": 0.0, "searched": 0, "harmed": False}
    return memory.setdefault("neighbours", {}).setdefault(str(node), blank)


def weigh(
    record: dict[str, Any], case: Case, charges: Mapping[str, Charge], scores: Mapping[str, float]
) -> Verdict:
    """Doubt adds up guilt across rounds, as a CUSUM does. Its bound limits how long a neighbour
    that has mended stays refused. `scores` are further figures for the event log."""
    guilt = max((each.guilt for each in charges.values() if not each.averaged), default=0.0)
    # Most tests skip a state that does harm, which must not clear its sender.
    if guilt > 1 or not case.harm:
        tolerated = _TOLERATED_IN_DOUBT if record["doubt"] > 1 else _TOLERATED
        record["doubt"] = min(max(0.0, record["doubt"] + guilt - tolerated), MOST_GUILT)
    record["harmed"], doubt = bool(case.harm), max(guilt, record["doubt"])
    findings = [each for each in charges.values() if each.guilt > 1]
    earlier = "it has failed tests in earlier rounds" if doubt > 1 else ""
    reason = case.harm or (findings[0].reason if findings else earlier)
    scores = {name: each.guilt for name, each in charges.items()} | dict(scores)
    scores |= {"doubt": doubt} if charges else {}
    return Verdict(
        weight=0.0,
        refused=bool(reason),
        reason=reason,
        trust=0.0 if case.harm else 1 / (1 + max([doubt, *(each.guilt for each in findings)])),
        scores=scores | {"cosine": case.cosine, "clipping": case.clipping},
    )
