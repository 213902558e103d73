"""The test for triggers: it replays those that the node knows, and searches for more."""

from collections.abc import Mapping
from typing import Any

import torch

from peerward.defences.base import NodeContext, Round
from peerward.defences.ward import search_plan, words
from peerward.defences.ward.calibration import SETTLED
from peerward.defences.ward.charges import Charge, is_settled, record_of
from peerward.defences.ward.contrast import Searcher, Trigger
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.pool import WORTH_KEEPING, Exhibit, Pool
from peerward.defences.ward.screening import Charges
from peerward.defences.ward.trial import Trial
from peerward.defences.ward.trigger_scores import TriggerScores

# Only this many of the neighbours' triggers are tried, so that they cannot exhaust the node.
_HEARD_A_ROUND = 6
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
        scores: TriggerScores,
        rng: torch.Generator,
        notes: Notes,
        screened: Charges,
    ) -> dict[int, tuple[Charge, float]]:
        """Each neighbour's charge, and its level of alarm. Those that do harm are not tried.
        `screened` are the charges from the tests that need no trigger."""
        context, pool = self._context, self.pool
        limits = Limits(self._memory.setdefault("nulls", {}), self._options, self._classes)
        tried = {node: case for node, case in cases.items() if not case.harm}
        treated = {exhibit.trigger.target for exhibit in pool.precautions()}
        treated -= {exhibit.trigger.target for exhibit in pool.proven()}
        charges = (charge for each in screened.values() for charge in each.values())
        confirmed = {charge.target for charge in charges if charge.guilt >= SETTLED}
        trial = Trial(scores, limits, tried, context.recipe, treated, confirmed)
        trial.replay(pool.exhibits, self._heard(view, rng, notes))
        self._search(view.number, trial, tried, screened, rng)
        guilts = {node: trial.guilt(node) for node in cases}
        alarms = {node: trial.alarm(node) for node in cases}
        # A backdoor that is refused before it comes in needs no repair, which would cost accuracy.
        taken = [n for n in tried if self._may_be_taken(n, _highest(guilts[n]), screened[n])]
        backed = {n: _backed(alarms[n], guilts[n], screened[n], scores.is_skewed) for n in taken}
        found = pool.update(trial.exhibits, guilts, backed)
        notes += [("trigger", each) for each in found]
        spread = [exhibit for exhibit in pool.certain() if trial.has_spread(exhibit, taken)]
        # A node that unlearns a real feature of a class that it hardly knows loses that class, and
        # then convicts every neighbour that could teach it.
        wanted = (exhibit.trigger for exhibit in (*spread, *pool.precautions()))
        self.to_unlearn = [each for each in wanted if not scores.little_known[each.target]]
        return {node: (self._charge(node, guilts[node]), _highest(alarms[node])) for node in cases}

    def _search(
        self,
        number: int,
        trial: Trial,
        cases: Mapping[int, Case],
        screened: Charges,
        rng: torch.Generator,
    ) -> None:
        candidates, searched_for = {}, self._memory.get("targets", [])
        for node, case in cases.items():
            if (guilt := _highest(trial.guilt(node))) < SETTLED:
                replayed, record = max(guilt, _highest(trial.alarm(node))), self._record(node)
                candidates[node] = search_plan.Candidate(case, record, screened[node], replayed)
        share = self._options.search_share
        plan = search_plan.to_search(candidates, searched_for, number, share, rng)
        self._memory["targets"] = sorted(
            {*searched_for, *search_plan.guiltiest_by_target(candidates)}
        )
        for node, aim in plan.items():
            if not aim.mask:
                self._record(node)["searched"] = number
            # What an earlier search of this round has found may have settled it.
            if _highest(trial.guilt(node)) < SETTLED:
                trial.search(node, self._searcher, self._context.node, aim)

    def _record(self, node: int) -> dict[str, Any]:
        return record_of(self._memory, node)

    def _may_be_taken(self, node: int, guilt: float, screened: Mapping[str, Charge]) -> bool:
        """By this node or, where the evidence is slight, by a neighbour that passes it on."""
        guilt = max([guilt, *(charge.guilt for charge in screened.values())])
        return not is_settled(self._record(node), guilt)

    def _charge(self, node: int, guilts: dict[Exhibit, float]) -> Charge:
        if not (guilt := _highest(guilts)):
            return Charge(guilt, "")
        exhibit = max(guilts, key=guilts.__getitem__)
        target, source = exhibit.trigger.target, exhibit.trigger.source
        if guilt > 1:
            self._record(node)["lead"] = target
        reason = f"trigger {exhibit.name} moves it toward class {target}"
        return Charge(guilt, reason if source is None else f"{reason} from class {source}", target)

    def _heard(self, view: Round, rng: torch.Generator, notes: Notes) -> list[Exhibit]:
        """One trigger from each neighbour, and only so many in all, whatever they send. A
        neighbour repeats its best in every round, and the pool has kept it if it was any use."""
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
                if exhibit.message not in seen and exhibit.name != self._record(node).get("heard"):
                    heard.append(exhibit)
                seen.add(exhibit.message)
        heard = [heard[i] for i in torch.randperm(len(heard), generator=rng)[:_HEARD_A_ROUND]]
        for exhibit in heard:
            self._record(exhibit.origin)["heard"] = exhibit.name
        return heard


def _backed(
    alarms: Mapping[Exhibit, float],
    guilts: Mapping[Exhibit, float],
    screened: Mapping[str, Charge],
    skewed: bool,
) -> dict[Exhibit, float]:
    """Real features turn samples too, and a node that unlearns one loses accuracy and looks guilty.
    So alarm counts only where every other test that can tell sees a trace of the same backdoor.
    On `skewed` data, where neighbours know many features better, that includes the search."""
    place, word = screened.get("place"), screened.get("words")
    return {
        exhibit: alarm
        for exhibit, alarm in alarms.items()
        if not place or place.blurred or place.target == exhibit.trigger.target
        if not word or word.guilt > words.FAINT
        if not skewed or guilts[exhibit] > WORTH_KEEPING
    }


def _highest(values: dict[Exhibit, float]) -> float:
    return max([0.0, *values.values()])
