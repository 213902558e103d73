"""`ward`: the policy above the audit. docs/ward.md gives the method.

A round leaves out the blocked and the idle, audits the rest, refuses those with findings, and
averages the others within a clipping radius.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from peerward.auditing.comparison import Comparison
from peerward.auditing.detector import Detector
from peerward.auditing.detectors.harm import Harm
from peerward.auditing.detectors.sentences.detector import Sentences
from peerward.auditing.detectors.slopes.detector import Slopes
from peerward.auditing.detectors.triggers.detector import Triggers
from peerward.auditing.detectors.users import UsersTest
from peerward.auditing.detectors.weights.detector import Weights
from peerward.auditing.detectors.words import Words
from peerward.auditing.run import Report, audit
from peerward.core.blocks import weighted_sum
from peerward.core.errors import listed
from peerward.defences.base import Decision, Round, Rule, Verdict
from peerward.defences.ward import newcomer
from peerward.defences.ward.clipping import clip_statistics, distances, in_yardsticks
from peerward.defences.ward.drift import add_drift
from peerward.defences.ward.idle import idle_neighbours
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.verdicts import Notes, Verdicts, add_evidence, judge, trigger_notes

# A node whose loss is under this share of an untrained model's has nothing left to learn. Beside
# its update, a neighbour that learns its last few samples looks like one that learns a trigger.
_FITTED = 1e-4
# Training explains a distance of this many yardsticks. Beyond it, a higher loss counts as harm.
_FAR = 3.0


class Ward(Rule):
    Options = WardOptions
    audits = "all"
    uses_weights = True
    keeps_evidence = True
    takes_held_states = True

    def detectors(self) -> list[Detector]:
        """The detectors of a round, in the order in which their findings are named."""
        users = [UsersTest(name, len(self.options.tests)) for name in self.options.tests]
        return [Harm(), Sentences(self.options.allow), Words(), Slopes(), Weights(), *users]

    def checks(self) -> str:
        # Which detectors apply does not depend on the states, so empty ones will do.
        states = dict.fromkeys(self.context.neighbours, Tensor())
        comparison = self._comparison(Round(0, Tensor(), Tensor(), states), states)
        names = [each.name for each in self.detectors() if not each.why_not(comparison)]
        return f"clipping, and the detectors {listed(names, len(names))}"

    def mix(self, view: Round) -> Decision:
        blocked = Verdict(0.0, True, "it is in defence.block", 0.0)
        verdicts = {node: blocked for node in view.inbox if node in self.options.block}
        states = {node: state for node, state in view.inbox.items() if node not in verdicts}
        schema, notes = self.context.models.schema, Notes()
        if math.isfinite(first_loss := self._comparison(view, {}).untrained_loss):
            self.memory["first_loss"] = first_loss
        if view.newcomer and states:
            taken = newcomer.choose(self, self._comparison(view, states), verdicts, notes)
            return self._average(view, dict.fromkeys(taken, 1.0), verdicts, notes)
        for node in idle_neighbours(schema, view, states, self.memory, notes):
            verdicts[node] = Verdict(0.0, False, "it does not train")
            del states[node]
        if schema.statistics and view.counted:
            states = {n: clip_statistics(schema, state, view) for n, state in states.items()}
        comparison = self._comparison(view, states)
        yardsticks = self.memory.setdefault("yardsticks", {})
        gaps = {node: distances(comparison, state) for node, state in states.items()}
        lengths, clip = in_yardsticks(comparison, gaps, yardsticks), self.options.clip
        factors = {node: clip / max(clip, length) for node, length in lengths.items()}
        comparison.far.update(node for node in states if lengths[node] > _FAR)
        reports = self._audit(comparison)
        if view.trained and len(states) > 1:  # Beside one neighbour, the node may be what drifts.
            add_drift(reports, gaps, yardsticks["own"][0], self.memory)
        for node, report in reports.items():
            verdict = self._verdict(view, node, report, notes)
            if verdict.scores["evidence"] > 1 and report.values.get(Harm.name, 0) <= 1:
                notes += self._search_once(comparison, node)
            verdicts[node] = replace(verdict, scores={**verdict.scores, "clipping": factors[node]})
        factors = {node: factors[node] for node in states if not verdicts[node].refused}
        return self._average(replace(view, inbox=states), factors, verdicts, notes)

    def _comparison(self, view: Round, states: Mapping[int, Tensor]) -> Comparison:
        return Comparison(
            self.context.models,
            self.context.data,
            reference=view.own,
            suspects=states,
            rng=self.context.rng(view.number, "ward"),
            start=view.start if view.trained else None,
            first_loss=self.memory.get("first_loss"),
            rounds=view.number,
            false_positive_rate=self.options.false_positive_rate,
            seed=self.context.seed(0, "losses"),
            distrusted={n for n in states if self.memory.get("evidence", {}).get(str(n), 0) > 1},
        )

    def _audit(self, comparison: Comparison) -> dict[int, Report]:
        detectors, saved = self.detectors(), self.memory.get("detectors", {})
        for detector in detectors:
            detector.state = saved.get(detector.name, {})
        self.memory["detectors"] = {detector.name: detector.state for detector in detectors}
        reports = audit(comparison, detectors)
        is_fitted = abs(comparison.start_loss) < _FITTED * abs(comparison.untrained_loss)
        for node, report in reports.items():
            if is_fitted and not self.memory.get("evidence", {}).get(str(node)):
                reports[node] = report.without(Words.name, Weights.name)
        return reports

    def _verdict(self, view: Round, node: int, report: Report, notes: Notes) -> Verdict:
        evidence = add_evidence(self.memory, node, report.overall, view.trained)
        verdict = judge(node, report, evidence, self.options)
        told = self.memory.setdefault("told", {})
        if verdict.reason and not verdict.refused and told.get(str(node)) != bool(report.finding):
            told[str(node)] = bool(report.finding)
            notes.append(("unusual", {"sender": node, "text": verdict.reason}))
        notes += trigger_notes(self.context.node, node, report)
        return verdict

    def _search_once(self, comparison: Comparison, node: int) -> Notes:
        """Looks for a trigger to show the user, in the first neighbour whose evidence builds up.
        The search costs more than all the detectors together, and decides nothing."""
        if self.memory.get("has_searched"):
            return []
        self.memory["has_searched"] = True
        alone = replace(comparison, suspects={node: comparison.suspects[node]})
        return trigger_notes(self.context.node, node, audit(alone, [Triggers()])[node])

    def _average(
        self, view: Round, factors: Mapping[int, float], verdicts: Verdicts, notes: Notes
    ) -> Decision:
        """Mixes the states that have a clipping factor, and gives their verdicts their weights."""
        context = self.context
        total = sum(map(context.weight, factors)) + view.counted * context.weight(context.node)
        weights = {node: factors[node] * context.weight(node) / total for node in factors}
        for node, weight in weights.items():
            verdicts[node] = replace(verdicts[node], weight=weight)
        terms = {node: (view.inbox[node], weights[node]) for node in factors}
        terms[context.node] = view.own, 1 - sum(weights.values())
        # Summed in order of id, nodes that take the same states whole get the same bits.
        rows, shares = zip(*(terms[node] for node in sorted(terms)), strict=True)
        vector = weighted_sum(rows, shares, view.room)
        return Decision(vector, dict(sorted(verdicts.items())), notes)
