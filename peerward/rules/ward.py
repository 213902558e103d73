"""`ward`: refuses a neighbour on evidence that the node has checked with its own data.

docs/ward.md gives the method and the reasons for it.
"""

import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from peerward.audit import evidence
from peerward.audit.contrast import Contrast, Trigger, excess
from peerward.audit.harm import harm
from peerward.audit.pool import Exhibit, Pool
from peerward.audit.trial import Trial, disagreement
from peerward.options import Positive, Share
from peerward.rules.base import Decision, Round, Rule, RuleOptions, Seat, Verdict
from peerward.rules.blocks import gram, weighted_sum
from peerward.tasks.base import Batch, Lesson, Task

MIN_SAMPLES = 24
_PLAIN_SAMPLES, _STAMPED_SAMPLES = 64, 24
_CLASSES_A_SEARCH = 64
_HEARD_A_ROUND = 6
_NULLS_KEPT = 12
# The limit never rests on a null below this, which a very poor search could otherwise give.
_LEAST_NULL = 1.5
# Toward a class that the node holds none of, a real feature looks this much more like a backdoor.
_UNSEEN = 1.6
_DOUBT_KEPT = 0.75
# A neighbour this doubted is not searched again: replaying the evidence keeps it refused.
_SETTLED = 1.5


class WardOptions(RuleOptions):
    clip: Positive = 4.0
    strictness: Annotated[float, Field(gt=1)] = 2.0
    trigger_size: Annotated[float, Field(gt=0, le=0.25)] = 0.02
    search_share: Share = 0.25
    vaccine_share: Share = 0.125


@dataclass(eq=False)
class _Case:
    """One neighbour in one round."""

    record: dict[str, float]  # What is remembered of it: its doubt, and its last search.
    state: Tensor
    clipping: float
    cosine: float
    logits: Tensor = field(init=False)
    spread: Tensor = field(init=False)
    harm: str | None = None
    scores: dict[Exhibit, float] = field(default_factory=dict)

    @property
    def unit(self) -> float:
        return float(self.spread.median())

    @property
    def best(self) -> tuple[float, Exhibit | None]:
        exhibit = max(self.scores, key=self.scores.__getitem__, default=None)
        return (max(0.0, self.scores[exhibit]), exhibit) if exhibit else (0.0, None)


class Ward(Rule):
    Options = WardOptions
    audits = "all"

    def __init__(self, options: WardOptions, seat: Seat) -> None:
        super().__init__(options, seat)
        self._searcher = evidence.searcher_for(
            seat.bench.task, seat.bench.device, options.trigger_size
        )
        classes = seat.bench.task.classes
        held = seat.data.labels.bincount(minlength=classes) * classes / len(seat.data)
        self._leeway = (1 + (_UNSEEN - 1) * (1 - 2 * held).clamp(min=0)).tolist()

    def _pool(self) -> Pool:
        return Pool(
            self.memory.setdefault("pool", []), self._searcher, self.seat.bench.task.classes
        )

    def evidence(self) -> tuple[bytes, ...]:
        messages = [exhibit.message for exhibit in self._pool().proven()[:1]]
        return tuple(message for message in messages if len(message) <= evidence.MAX_BYTES)

    def lesson(self, number: int) -> Lesson:
        triggers = [exhibit.trigger for exhibit in self._pool().proven()]
        return (
            _Vaccine(self.seat.bench.task, triggers, self.options.vaccine_share)
            if triggers
            else Lesson()
        )

    def mix(self, view: Round) -> Decision:
        notes: list[tuple[str, dict[str, Any]]] = []
        cases = self._open_cases(view)
        if len(self.seat.data) < MIN_SAMPLES:
            if not self.memory.get("warned"):
                self.memory["warned"] = True
                text = f"has {len(self.seat.data)} samples and ward needs {MIN_SAMPLES} to search, so it only clips"
                notes.append(("warning", {"text": text}))
            findings = {node: dict[str, Any]() for node in cases}
        else:
            findings = self._audit(view, cases, notes) if cases else {}
        taken = [node for node in cases if not findings[node].get("refused")]
        weights = {node: cases[node].clipping / (len(taken) + view.counted) for node in taken}
        rows = [*(cases[node].state for node in taken), view.own]
        vector = weighted_sum(rows, [*weights.values(), 1 - sum(weights.values())])
        verdicts = {node: Verdict(weights.get(node, 0.0), **findings[node]) for node in cases}
        return Decision(vector, verdicts, notes)

    def _open_cases(self, view: Round) -> dict[int, _Case]:
        """Each neighbour's distance and direction, and so how far it is clipped."""
        geometry = {}
        for node, state in view.inbox.items():
            (theirs, shared), (_, own) = gram([state, view.own], view.start)
            cosine = shared / math.sqrt(theirs * own) if theirs * own > 0 else 0.0
            geometry[node] = math.sqrt(max(0.0, theirs - 2 * shared + own)), cosine
            if view.trained:
                self.memory["step"] = math.sqrt(own)
        radius = self.options.clip * self.memory.get("step", 0.0)
        if (
            geometry and not view.counted
        ):  # Its own state is stale, so distance from it is no fault.
            radius = max(radius, statistics.median_low(gap for gap, _ in geometry.values()))
        records = self.memory.setdefault("neighbours", {})
        return {
            node: _Case(
                records.setdefault(str(node), {"doubt": 0.0, "searched": 0}),
                view.inbox[node],
                radius / gap if gap > radius else 1.0,
                cosine,
            )
            for node, (gap, cosine) in geometry.items()
        }

    def _suspect(self, view: Round, case: _Case) -> nn.Module:
        """The neighbour's model as it would be mixed in: clipped."""
        clipped = case.state if case.clipping == 1 else view.own.lerp(case.state, case.clipping)
        return self.seat.bench.load_scratch(clipped)

    def _audit(
        self, view: Round, cases: dict[int, _Case], notes: list[tuple[str, dict[str, Any]]]
    ) -> dict[int, dict[str, Any]]:
        seat, bench = self.seat, self.seat.bench
        rng = seat.rng(view.number, "ward")
        trial = Trial(bench, seat.data.draw(_PLAIN_SAMPLES, rng), _STAMPED_SAMPLES)
        before = trial.plain(bench.load_scratch(view.start))
        own = bench.load(view.own)
        mine = trial.plain(own)
        pool = self._pool()

        def try_on(chosen: list[_Case], exhibits: list[Exhibit]) -> None:
            triggers = [exhibit.trigger for exhibit in exhibits]
            natural = trial.gains(own, mine, triggers).tolist()
            # A vaccine lowers the node's own gain. It must not turn a real feature into a crime.
            natural = [
                exhibit.natural(gain) for exhibit, gain in zip(exhibits, natural, strict=True)
            ]
            leeway = torch.tensor([self._leeway[trigger.target] for trigger in triggers])
            for case in chosen if exhibits else ():
                gains = trial.gains(self._suspect(view, case), case.logits, triggers).cpu()
                scores = excess(gains, torch.tensor(natural)) / (case.unit * leeway)
                case.scores |= dict(zip(exhibits, scores.tolist(), strict=True))

        for case in cases.values():
            case.logits = trial.plain(self._suspect(view, case))
            case.spread = disagreement(case.logits, mine)
            far = case.clipping < 0.5
            case.harm = harm(case.logits, before, mine, trial.samples.labels, case.cosine, far)
        tried = [case for case in cases.values() if not case.harm]
        known = [*pool.exhibits, *self._heard(view, pool, rng, notes)]
        try_on(tried, known)

        fresh = []
        for case in self._to_search(view.number, tried, rng):
            contrast = Contrast(bench.task, own, self._suspect(view, case), seat.data, rng)
            found = self._searcher.search(contrast, _likely_targets(case.spread, rng))
            exhibits = [Exhibit.of(trigger, seat.node) for trigger in found]
            try_on([case], exhibits)
            fresh.append(self._calibrate(case, exhibits))
            case.record["searched"] = view.number
        limit = self._limit()
        for exhibit in fresh:  # Attackers share a trigger, so what convicts one is tried on all.
            if any(case.scores.get(exhibit, 0) > limit for case in tried):
                try_on([case for case in tried if exhibit not in case.scores], [exhibit])

        guilt = {
            node: {e: score / limit for e, score in case.scores.items()}
            for node, case in cases.items()
        }
        notes += [("trigger", found) for found in pool.update([*known, *fresh], guilt)]
        return {node: _finding(case, limit) for node, case in cases.items()}

    def _heard(
        self, view: Round, pool: Pool, rng: torch.Generator, notes: list[tuple[str, dict[str, Any]]]
    ) -> list[Exhibit]:
        """One trigger from each neighbour, and only so many in all, whatever they send."""
        heard, seen = [], {exhibit.message for exhibit in pool.exhibits}
        for node, messages in view.evidence.items():
            try:
                if len(messages) > 1:
                    notes.append(_dropped(node, "only the first of its triggers is tried"))
                if messages and messages[0] not in seen:
                    seen.add(messages[0])
                    heard.append(pool.read(messages[0], node))
            except ValueError as error:
                notes.append(_dropped(node, str(error)))
        return [heard[i] for i in torch.randperm(len(heard), generator=rng)[:_HEARD_A_ROUND]]

    def _to_search(self, number: int, cases: list[_Case], rng: torch.Generator) -> list[_Case]:
        """Every newcomer; otherwise a share, by time since their last search and by suspicion."""
        limit = self._limit() if self.memory.get("nulls") else math.inf
        unsettled = [case for case in cases if case.best[0] < _SETTLED * limit]
        if new := [case for case in unsettled if not case.record["searched"]]:
            return new

        def priority(case: _Case) -> float:
            oddness = float(case.spread.max()) / case.unit + 2 * case.best[0] / limit
            luck = 0.75 + float(torch.rand((), generator=rng)) / 2
            return (number - case.record["searched"]) * oddness**2 * luck

        count = math.ceil(self.options.search_share * len(unsettled))
        return sorted(unsettled, key=priority, reverse=True)[:count]

    def _calibrate(self, case: _Case, exhibits: list[Exhibit]) -> Exhibit:
        """Returns the search's best. Its runner-up class shows what a search finds in a model
        that has no backdoor toward that class, on this task and this node's data."""
        ranked = sorted(exhibits, key=case.scores.__getitem__, reverse=True)
        others = [e for e in ranked if e.trigger.target != ranked[0].trigger.target]
        if others:
            self.memory["nulls"] = [*self.memory.get("nulls", []), case.scores[others[0]]][
                -_NULLS_KEPT:
            ]
        for exhibit in ranked[1:]:
            del case.scores[exhibit]
        return ranked[0]

    def _limit(self) -> float:
        return self.options.strictness * max(
            _LEAST_NULL, statistics.median(self.memory.get("nulls") or [0])
        )


def _finding(case: _Case, limit: float) -> dict[str, Any]:
    score, exhibit = case.best
    guilt = score / limit
    if not case.harm:
        case.record["doubt"] = max(
            guilt, _DOUBT_KEPT * case.record["doubt"] + (1 - _DOUBT_KEPT) * guilt
        )
    doubt = case.record["doubt"]
    reason = case.harm or ""
    if not reason and doubt > 1:
        reason = "a trigger convicted it in an earlier round"
        if exhibit and guilt > 1:
            reason = f"trigger {exhibit.name} moves it toward class {exhibit.trigger.target}"
    return {
        "refused": bool(reason),
        "reason": reason,
        "trust": 0.0 if case.harm else 1 / (1 + doubt),
        "scores": {
            "doubt": doubt,
            "score": score,
            "limit": limit,
            "cosine": case.cosine,
            "clipping": case.clipping,
        },
    }


def _likely_targets(spread: Tensor, rng: torch.Generator) -> Tensor:
    """With many classes: half on which the models disagree most, and half at random."""
    order = spread.cpu().argsort(descending=True, stable=True)
    half = _CLASSES_A_SEARCH // 2
    return torch.cat(
        [order[:half], order[half:][torch.randperm(len(order[half:]), generator=rng)[:half]]]
    )


def _dropped(sender: int, detail: str) -> tuple[str, dict[str, Any]]:
    return "dropped", {"sender": sender, "reason": "trigger", "detail": detail, "count": 1}


class _Vaccine(Lesson):
    """Stamps a few samples of each batch with a proven trigger, and keeps their true labels."""

    def __init__(self, task: Task, triggers: list[Trigger], share: float) -> None:
        self._task, self._share = task, share
        self._triggers = itertools.cycle(triggers)

    def batch(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        rows = torch.arange(len(labels), device=labels.device) < self._share * len(labels)
        return self._task.choose(rows, next(self._triggers)(inputs), inputs), labels
