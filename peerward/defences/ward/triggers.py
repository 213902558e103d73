"""The test for triggers: it replays those that the node knows, and searches for more."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward.charges import Charge, record_of
from peerward.defences.ward.contrast import Searcher, Trigger, closeness
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.pool import Exhibit, Pool
from peerward.defences.ward.trial import Trial

_HEARD_A_ROUND = 6
# A neighbour this guilty is not searched again: replaying the evidence keeps it refused.
_SETTLED = 1.4
Notes = list[tuple[str, dict[str, Any]]]


class TriggerTest:
    """A view of a rule's `memory`, which holds the pool of triggers and their limits."""

    def __init__(
        self, context: NodeContext, options: WardOptions, memory: dict[str, Any], searcher: Searcher
    ) -> None:
        self._context, self._options, self._memory = context, options, memory
        self._searcher, self._classes = searcher, context.models.task.classes
        self.pool = Pool(memory.setdefault("pool", []), searcher, self._classes)
        # After `run`, these are the triggers that the mixed model should unlearn.
        self.to_unlearn: list[Trigger] = []

    def run(
        self,
        view: Round,
        cases: Mapping[int, Case],
        hearing: Hearing,
        rng: torch.Generator,
        notes: Notes,
        suspects: list[int] | None,
    ) -> dict[int, tuple[Charge, float]]:
        """Each neighbour's charge, and its level of alarm. Those that do harm are not tried.
        Given `suspects`, no others are searched."""
        context, pool = self._context, self.pool
        limits = Limits(self._memory.setdefault("nulls", {}), self._options.margin, self._classes)
        tried = {node: case for node, case in cases.items() if not case.harm}
        treated = {exhibit.trigger.target for exhibit in pool.precautions()}
        treated -= {exhibit.trigger.target for exhibit in pool.proven()}
        trial = Trial(hearing, limits, tried, context.recipe, treated)
        trial.replay(pool.exhibits, self._heard(view, rng, notes))
        suspicion = {node: _highest(trial.guilt(node)) for node in tried}
        if suspects is None:
            suspects = self._to_search(view.number, tried, suspicion, rng)
        for node in (node for node in suspects if suspicion[node] < _SETTLED):
            record = record_of(self._memory, node)
            trial.search(node, self._searcher, context.node, record.get("lead"))
            record["searched"] = view.number
        trial.close()
        guilts = {node: trial.guilt(node) for node in cases}
        alarms = {node: trial.alarm(node) for node in cases}
        notes += [("trigger", found) for found in pool.update(trial.exhibits, guilts, alarms)]
        # A backdoor that was refused before it came in needs no repair, which would cost accuracy.
        threats = [*filter(trial.has_spread, pool.proven()), *pool.precautions()]
        self.to_unlearn = [exhibit.trigger for exhibit in threats]
        return {node: (self._charge(node, guilts[node]), _highest(alarms[node])) for node in cases}

    def _charge(self, node: int, guilts: dict[Exhibit, float]) -> Charge:
        if (guilt := _highest(guilts)) <= 1:
            return Charge(guilt, "")
        exhibit = max(guilts, key=guilts.__getitem__)
        target, source = exhibit.trigger.target, exhibit.trigger.source
        record_of(self._memory, node)["lead"] = target
        reason = f"trigger {exhibit.name} moves it toward class {target}"
        return Charge(guilt, reason if source is None else f"{reason} from class {source}")

    def _to_search(
        self, number: int, cases: dict[int, Case], guilt: dict[int, float], rng: torch.Generator
    ) -> list[int]:
        """Every newcomer; otherwise a share, by time since their last search and by suspicion."""
        records = {n: record_of(self._memory, n) for n in cases if guilt[n] < _SETTLED}
        if new := [node for node, record in records.items() if not record["searched"]]:
            return new

        def priority(node: int) -> float:
            spread, record = cases[node].spread, records[node]
            first, second = closeness(cases[node].logits).topk(2).values.tolist()
            oddness = float(spread.max() / spread.median()) + first - second
            oddness += 2 * max(guilt[node], record["doubt"])
            luck = 0.75 + float(torch.rand((), generator=rng)) / 2
            return (number - record["searched"]) * oddness**2 * luck

        # A fraction of a search carries over to the next round. It does not wait while a neighbour
        # is in doubt, who would be cleared only because the evidence against it has gone stale.
        rate = self._options.search_share * len(records)
        if any(record["doubt"] > 1 for record in records.values()):
            rate = math.ceil(rate)
        count = math.ceil(rate * number) - math.ceil(rate * (number - 1))
        return sorted(records, key=priority, reverse=True)[:count]

    def _heard(self, view: Round, rng: torch.Generator, notes: Notes) -> list[Exhibit]:
        """One trigger from each neighbour, and only so many in all, whatever they send."""
        heard, seen = [], {exhibit.message for exhibit in self.pool.exhibits}

        def drop(sender: int, detail: str) -> None:
            facts = {"sender": sender, "reason": "trigger", "detail": detail, "count": 1}
            notes.append(("dropped", facts))

        for node, messages in view.evidence.items():
            if len(messages) > 1:
                drop(node, "only the first of its triggers is tried")
            if messages:
                try:
                    exhibit = self.pool.read(messages[0], node)
                except ValueError as error:
                    drop(node, str(error))
                    continue
                heard += [] if exhibit.message in seen else [exhibit]
                seen.add(exhibit.message)
        return [heard[i] for i in torch.randperm(len(heard), generator=rng)[:_HEARD_A_ROUND]]


def _highest(values: dict[Exhibit, float]) -> float:
    return max([0.0, *values.values()])
