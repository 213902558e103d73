"""What every test reports, and how the reports on one neighbour add up to a verdict."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from peerward.defences.base import Verdict
from peerward.defences.ward.calibration import MOST_GUILT, SETTLED
from peerward.defences.ward.hearing import Case

# A target is known once the findings toward it add up to this in one round, as any two do. One
# test's false alarm would otherwise lower that test's limit, and so confirm itself.
_KNOWN = 2.0


class Charge(NamedTuple):
    """One test of one neighbour. Above a `guilt` of 1 it is refused, for `reason`. Some tests name
    the `target` of the backdoor that they suspect. A `blurred` test may have missed one."""

    guilt: float
    reason: str
    target: int | None = None
    blurred: bool = False


def record_of(memory: dict[str, Any], node: int) -> dict[str, Any]:
    """What the rule remembers of a neighbour."""
    blank = {"doubt": 0.0, "searched": 0, "harmed": False}
    return memory.setdefault("neighbours", {}).setdefault(str(node), blank)


def known_targets(memory: Mapping[str, Any]) -> set[int]:
    """Those toward which a neighbour has been guilty beyond doubt. Attackers often share one, and
    a backdoor's trace fades once it has been learnt."""
    records = memory.get("neighbours", {}).values()
    return {record["target"] for record in records if "target" in record}


def next_doubt(doubt: float, guilt: float) -> float:
    """Doubt adds up guilt across rounds, as a CUSUM does. Its bound limits how long a neighbour
    that has mended stays refused."""
    return min(max(0.0, doubt + guilt - 1), MOST_GUILT)


def is_settled(record: Mapping[str, Any], guilt: float) -> bool:
    """Whether a neighbour with this round's `guilt` is refused beyond any need of a search."""
    return max(guilt, next_doubt(record["doubt"], guilt)) >= SETTLED


def _by_target(charges: Iterable[Charge]) -> dict[int, list[float]]:
    guilts = defaultdict(list)
    for each in charges:
        if each.target is not None:
            guilts[each.target].append(each.guilt)
    return guilts


def weigh(
    record: dict[str, Any],
    case: Case,
    charges: Mapping[str, Charge],
    scores: Mapping[str, float],
    even: bool = False,
) -> Verdict:
    """`scores` are further figures for the event log. On `even` data the two highest guilts toward
    one class add up as independent errors do, by their squares. A third would say little more."""
    agreed = [
        Charge(math.hypot(*sorted(guilts)[-2:]), f"two tests suspect class {target} as its target")
        for target, guilts in _by_target(charges.values() if even else ()).items()
    ]
    guilt = max((each.guilt for each in (*charges.values(), *agreed)), default=0.0)
    # Most tests skip a state that does harm, which must not clear its sender.
    if guilt > 1 or not case.harm:
        record["doubt"] = next_doubt(record["doubt"], guilt)
    record["harmed"], doubt = bool(case.harm), max(guilt, record["doubt"])
    findings = [each for each in (*charges.values(), *agreed) if each.guilt > 1]
    toward = {target: sum(guilts) for target, guilts in _by_target(findings).items()}
    if max(toward.values(), default=0.0) >= _KNOWN:
        record["target"] = max(toward, key=toward.__getitem__)
    earlier = "it has failed tests in earlier rounds" if doubt > 1 else ""
    reason = case.harm or (findings[0].reason if findings else earlier)
    scores = {name: each.guilt for name, each in charges.items()} | dict(scores)
    scores |= {"doubt": doubt} if charges else {}
    return Verdict(
        weight=0.0,
        refused=bool(reason),
        reason=reason,
        trust=0.0 if case.harm else 1 / (1 + doubt),
        scores=scores | {"cosine": case.cosine, "clipping": case.clipping},
    )
