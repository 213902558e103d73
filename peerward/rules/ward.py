"""`ward`: refuses a neighbour on evidence that the node has checked with its own data.

docs/ward.md gives the method and the reasons for it.
"""

import itertools
import math
import statistics
from collections import Counter
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from peerward.audit import evidence
from peerward.audit.contrast import TRIGGER_SIZE, Trigger
from peerward.audit.hearing import Case, Hearing
from peerward.audit.pool import Exhibit, Pool
from peerward.options import Positive, Share
from peerward.rules.base import Decision, Round, Rule, RuleOptions, Seat, Verdict
from peerward.rules.blocks import gram, weighted_sum
from peerward.tasks.base import Batch, Lesson, Task

MIN_SAMPLES = 24
_HEARD_A_ROUND = 6
_NULLS_KEPT = 12
# By kind of trigger, the least null that a limit rests on: a few poor searches could give any.
# A choice among rare words has little freedom to fit noise, and a free vector has much.
_LEAST_NULL = {"mask": 1.5, "tokens": 0.75, "vector": 2.0}
_DOUBT_KEPT = 0.75
# A neighbour this guilty is not searched again: replaying the evidence keeps it refused.
_SETTLED = 1.5
Notes = list[tuple[str, dict[str, Any]]]


class WardOptions(RuleOptions):
    clip: Positive = 4.0
    strictness: Annotated[float, Field(gt=1)] = 2.0
    trigger_size: Annotated[float, Field(gt=0, le=0.25)] = TRIGGER_SIZE
    search_share: Share = 0.25
    vaccine_share: Share = 0.125


class Ward(Rule):
    Options = WardOptions
    audits = "all"

    def __init__(self, options: WardOptions, seat: Seat) -> None:
        super().__init__(options, seat)
        bench = seat.bench
        self._searcher = evidence.searcher_for(bench.task, bench.device, options.trigger_size)

    def evidence(self) -> tuple[bytes, ...]:
        messages = [exhibit.message for exhibit in self._pool().proven()[:1]]
        return tuple(message for message in messages if len(message) <= evidence.MAX_BYTES)

    def lesson(self, number: int) -> Lesson:
        triggers = [exhibit.trigger for exhibit in self._pool().proven()]
        if not triggers:
            return Lesson()
        return _Vaccine(self.seat.bench.task, triggers, self.options.vaccine_share)

    def mix(self, view: Round) -> Decision:
        notes: Notes = []
        cases = self._clip(view)
        findings: dict[int, dict[str, Any]] = {node: {} for node in cases}
        if len(self.seat.data) < MIN_SAMPLES:
            if not self.memory.setdefault("warned", False):
                self.memory["warned"] = True
                held = f"has {len(self.seat.data)} samples and ward needs {MIN_SAMPLES} to search"
                notes.append(("warning", {"text": f"{held}, so it only clips"}))
        elif cases:
            findings = self._audit(view, cases, notes)
        taken = [node for node in cases if not findings[node].get("refused")]
        weights = {node: cases[node].clipping / (len(taken) + view.counted) for node in taken}
        rows = [*(cases[node].state for node in taken), view.own]
        vector = weighted_sum(rows, [*weights.values(), 1 - sum(weights.values())])
        verdicts = {node: Verdict(weights.get(node, 0.0), **findings[node]) for node in cases}
        return Decision(vector, verdicts, notes)

    def _pool(self) -> Pool:
        stored = self.memory.setdefault("pool", [])
        return Pool(stored, self._searcher, self.seat.bench.task.classes)

    def _record(self, node: int) -> dict[str, Any]:
        blank = {"doubt": 0.0, "searched": 0, "harmed": False}
        return self.memory.setdefault("neighbours", {}).setdefault(str(node), blank)

    def _limit(self, kind: str) -> float:
        null = statistics.median(self.memory.get("nulls", {}).get(kind) or [0])
        return self.options.strictness * max(_LEAST_NULL[kind], null)

    def _calibrate(self, found: dict[Exhibit, float]) -> list[Exhibit]:
        """Returns a search's best of each kind. The runner-up class shows what a search finds
        where there is no backdoor, on this task and with this node's data."""
        best, nulls = [], self.memory.setdefault("nulls", {})
        for kind in sorted({exhibit.trigger.kind for exhibit in found}):
            first, *rest = sorted(
                (e for e in found if e.trigger.kind == kind), key=lambda e: -found[e]
            )
            others = [found[e] for e in rest if e.trigger.target != first.trigger.target]
            nulls[kind] = [*nulls.get(kind, []), *others[:1]][-_NULLS_KEPT:]
            best.append(first)
        return best

    def _clip(self, view: Round) -> dict[int, Case]:
        gaps, cosines = {}, {}
        for node, state in view.inbox.items():
            (theirs, shared), (_, own) = gram([state, view.own], view.start).tolist()
            gaps[node] = math.sqrt(max(0.0, theirs - 2 * shared + own))
            cosines[node] = shared / math.sqrt(theirs * own) if theirs * own > 0 else 0.0
            if view.trained:
                self.memory["step"] = math.sqrt(own)
        radius = self.options.clip * self.memory.get("step", 0.0)
        if gaps and not view.counted:  # Its own state is stale, so distance from it is no fault.
            radius = max(radius, statistics.median_low(gaps.values()))
        return {
            node: Case(view.inbox[node], radius / gap if gap > radius else 1.0, cosines[node])
            for node, gap in gaps.items()
        }

    def _audit(
        self, view: Round, cases: dict[int, Case], notes: Notes
    ) -> dict[int, dict[str, Any]]:
        seat, pool = self.seat, self._pool()
        rng = seat.rng(view.number, "ward")
        hearing = Hearing(seat.bench, seat.data, view.start, view.own, rng)
        for node, case in cases.items():
            hearing.examine(case, self._record(node)["harmed"])
        tried = {node: case for node, case in cases.items() if not case.harm}
        exhibits = [*pool.exhibits, *_heard(view, pool, rng, notes)]

        def guilt(node: int) -> dict[Exhibit, float]:
            case = cases[node]
            tested = (exhibit for exhibit in exhibits if exhibit in case.gains)
            return {e: hearing.score(case, e) / self._limit(e.trigger.kind) for e in tested}

        def convicting() -> list[Exhibit]:
            found = Counter(e for node in tried for e, g in guilt(node).items() if g > 1)
            return [exhibit for exhibit in exhibits if found[exhibit]]

        hearing.try_on(list(tried.values()), exhibits)
        hearing.appeal([e for e in convicting() if not e.appealed], seat.recipe)
        suspicion = {node: max([0.0, *guilt(node).values()]) for node in tried}
        for node in self._to_search(view.number, tried, suspicion, rng):
            exhibits += self._calibrate(hearing.search(cases[node], self._searcher, seat.node))
            self._record(node)["searched"] = view.number
        hearing.appeal([e for e in convicting() if not e.appealed], seat.recipe)
        for (
            exhibit
        ) in convicting():  # Attackers share a trigger: what convicts one is tried on all.
            if rest := [case for case in tried.values() if exhibit not in case.gains]:
                hearing.try_on(rest, [exhibit])

        verdicts = {node: guilt(node) for node in cases}
        notes += [("trigger", found) for found in pool.update(exhibits, verdicts)]
        return {node: self._finding(node, case, verdicts[node]) for node, case in cases.items()}

    def _to_search(
        self, number: int, cases: dict[int, Case], guilt: dict[int, float], rng: torch.Generator
    ) -> list[int]:
        """Every newcomer; otherwise a share, by time since their last search and by suspicion."""
        unsettled = [node for node in cases if guilt[node] < _SETTLED]
        if new := [node for node in unsettled if not self._record(node)["searched"]]:
            return new

        def priority(node: int) -> float:
            oddness = (
                float(cases[node].spread.max() / cases[node].spread.median()) + 2 * guilt[node]
            )
            luck = 0.75 + float(torch.rand((), generator=rng)) / 2
            return (number - self._record(node)["searched"]) * oddness**2 * luck

        count = math.ceil(self.options.search_share * len(unsettled))
        return sorted(unsettled, key=priority, reverse=True)[:count]

    def _finding(self, node: int, case: Case, guilts: dict[Exhibit, float]) -> dict[str, Any]:
        record, guilt = self._record(node), max([0.0, *guilts.values()])
        record["harmed"], reason = bool(case.harm), case.harm or ""
        if not case.harm:
            record["doubt"] = max(guilt, _DOUBT_KEPT * record["doubt"] + (1 - _DOUBT_KEPT) * guilt)
        if guilt > 1:
            exhibit = max(guilts, key=guilts.__getitem__)
            reason = f"trigger {exhibit.name} moves it toward class {exhibit.trigger.target}"
        elif record["doubt"] > 1 and not reason:
            reason = "a trigger convicted it in an earlier round"
        measures = {"guilt": guilt, "doubt": record["doubt"]}
        return {
            "refused": bool(reason),
            "reason": reason,
            "trust": 0.0 if case.harm else 1 / (1 + record["doubt"]),
            "scores": {**measures, "cosine": case.cosine, "clipping": case.clipping},
        }


def _heard(view: Round, pool: Pool, rng: torch.Generator, notes: Notes) -> list[Exhibit]:
    """One trigger from each neighbour, and only so many in all, whatever they send."""
    heard, seen = [], {exhibit.message for exhibit in pool.exhibits}

    def drop(sender: int, detail: str) -> None:
        notes.append(
            ("dropped", {"sender": sender, "reason": "trigger", "detail": detail, "count": 1})
        )

    for node, messages in view.evidence.items():
        if len(messages) > 1:
            drop(node, "only the first of its triggers is tried")
        if messages and messages[0] not in seen:
            try:
                heard.append(pool.read(messages[0], node))
                seen.add(messages[0])
            except ValueError as error:
                drop(node, str(error))
    return [heard[i] for i in torch.randperm(len(heard), generator=rng)[:_HEARD_A_ROUND]]


class _Vaccine(Lesson):
    """Stamps a few samples of each batch with a proven trigger, and keeps their true labels."""

    def __init__(self, task: Task, triggers: list[Trigger], share: float) -> None:
        self._task, self._share = task, share
        self._triggers = itertools.cycle(triggers)

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        rows = torch.arange(len(labels), device=labels.device) < self._share * len(labels)
        return self._task.choose(rows, next(self._triggers)(inputs), inputs), labels
