"""`ward`: refuses a neighbour on evidence that the node has checked with its own data.

docs/ward.md gives the method and the reasons for it.
"""

import math
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from peerward.core.errors import InputError
from peerward.defences.base import Decision, Round, Rule, Verdict
from peerward.defences.ward import evidence, idle, newcomer, payloads, withholding
from peerward.defences.ward.charges import record_of, weigh
from peerward.defences.ward.clipping import clip
from peerward.defences.ward.contrast import Searcher, Trigger
from peerward.defences.ward.harm import FAR
from peerward.defences.ward.harm_by_loss import LossTest
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.mixture import checked_mixture
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.rare_classes import is_skewed
from peerward.defences.ward.screening import Charges, layers_to_read, screen
from peerward.defences.ward.trigger_scores import TriggerScores
from peerward.defences.ward.triggers import Notes, TriggerTest
from peerward.defences.ward.unlearning import unlearn
from peerward.defences.ward.users_tests import UsersTests
from peerward.tasks.tensors import TensorClassifier

# A trigger is scored on this many samples, so a node that has fewer cannot judge one.
MIN_SAMPLES = 24
# In a table with fewer classes, a search finds as much in honest neighbours as in attackers.
_CLASSES_TO_SEARCH_A_TABLE = 8


class Ward(Rule):
    Options = WardOptions
    audits = "all"
    uses_weights = True
    _audits_once = False

    @cached_property
    def _has_gradient(self) -> bool:
        models = self.context.models
        task = models.classifier
        return bool(task and evidence.can_search(task, models.model.eval(), self.context.data))

    @property
    def _is_table_of_few_classes(self) -> bool:
        task = self.context.models.classifier
        is_table = isinstance(task, TensorClassifier) and len(task.shape) == 1
        return bool(task and is_table and task.classes < _CLASSES_TO_SEARCH_A_TABLE)

    @property
    def _has_few_samples(self) -> bool:
        return self.context.models.classifier is not None and len(self.context.data) < MIN_SAMPLES

    @cached_property
    def _searcher(self) -> Searcher | None:
        models = self.context.models
        if not self._is_table_of_few_classes and self._has_gradient:
            return evidence.searcher_for(models.task, models.device, self.options.trigger_size)
        return None

    @cached_property
    def _is_language(self) -> bool:
        return payloads.can_search(self.context)

    def checks(self) -> str:
        if self._has_few_samples:
            held = len(self.context.data)
            return f"only clipping, since it has {held} samples and ward needs {MIN_SAMPLES}"
        own = f"{', '.join(self.options.tests)}, " if self.options.tests else ""
        return own + self._built_in_checks()

    def _built_in_checks(self) -> str:
        objective = self.context.models.objective
        assert objective is not None
        if self._searcher:
            return "clipping, harm and backdoors"
        if objective.language and self.options.allow and not objective.language.tokenizer:
            raise InputError("defence.allow holds text, so give join the model's tokenizer=.")
        if self._is_language:
            return f"clipping, harm and {payloads.CHECKED}"
        if objective.language:
            return f"clipping and harm, and not backdoors, which need {payloads.PROMPTS} answers"
        reason = objective.why_no_classifier or "the model gives no gradient for its inputs"
        if self._is_table_of_few_classes:
            reason = f"a search of a table needs {_CLASSES_TO_SEARCH_A_TABLE} classes"
        return f"clipping and harm, and not backdoors, since {reason}"

    def evidence(self) -> tuple[bytes, ...]:
        test = self._trigger_test() if self.memory.get("pool") else None
        best = test.pool.strongest() if test else None
        return (best.message,) if best and len(best.message) <= evidence.MAX_BYTES else ()

    def mix(self, view: Round) -> Decision:
        if view.newcomer and view.inbox:
            return newcomer.choose(self, view, partial(record_of, self.memory))
        notes: Notes = []
        cases = clip(self.context.models.schema, view, self.options.clip, self.memory)
        untrained = idle.to_leave_out(cases, self.memory) if view.trained else []
        left_out = {node: self._left_out(node, cases.pop(node), notes) for node in untrained}
        verdicts = dict.fromkeys(cases, Verdict(0.0))
        harm: Hearing | LossTest | None = None
        triggers = None
        if self._has_few_samples:
            self._warn_once(f"checks {self.checks()}", notes)
        elif cases:
            triggers = self._trigger_test()
            harm, verdicts = self._run_tests(view, cases, triggers, notes)
        taken = {node: cases[node] for node, verdict in verdicts.items() if not verdict.refused}
        to_unlearn = triggers.to_unlearn if triggers else []
        vector, weights = self._mixed_and_repaired(view, taken, harm, to_unlearn)
        for node, case in cases.items():
            withholding.remember(record_of(self.memory, node), case, node in weights)
        for node in taken:
            if node in weights:
                verdicts[node] = replace(verdicts[node], weight=weights[node])
            else:
                reason = "mixed with the others, it does harm"
                verdicts[node] = replace(verdicts[node], refused=True, reason=reason)
        return Decision(vector, dict(sorted((verdicts | left_out).items())), notes)

    def _left_out(self, node: int, case: Case, notes: Notes) -> Verdict:
        record = record_of(self.memory, node)
        if not record.get("warned"):
            record["warned"] = True
            notes.append(("warning", {"text": f"leaves out node {node} until it trains"}))
        scores = {"cosine": case.cosine, "clipping": case.clipping}
        return Verdict(0.0, False, "it does not train", 1 / (1 + record["doubt"]), scores)

    def _run_tests(
        self, view: Round, cases: dict[int, Case], triggers: TriggerTest | None, notes: Notes
    ) -> tuple[Hearing | LossTest, dict[int, Verdict]]:
        """The test for harm, which the mixed model has yet to pass, and the verdicts."""
        context, rng = self.context, self.context.rng(view.number, "ward")
        records = {node: record_of(self.memory, node) for node in cases}
        harm: Hearing | LossTest
        if triggers:
            harm, charges, scores = self._test_for_triggers(view, cases, triggers, rng, notes)
        else:
            harm = self._harm_test(view, rng)
            scores = {n: harm.examine(c, records[n]["harmed"]) or {} for n, c in cases.items()}
            charges = self._test_for_payloads(view, cases, notes)
        if self.options.tests and 0 < self.memory.get("step", 0) < math.inf:
            nulls = self.memory.setdefault("stand-ins", {})
            tests = UsersTests(context, self.options, view, self.memory["step"], nulls)
            for node, case in cases.items():
                charges[node] |= tests.charges(case.clipped(view.own))
        # Skew, or a long training apart, makes one real feature stand out in every test.
        even = view.trained and isinstance(harm, Hearing) and not is_skewed(harm.counts)
        return harm, {
            n: weigh(records[n], case, charges[n], scores[n], even) for n, case in cases.items()
        }

    def _test_for_triggers(
        self,
        view: Round,
        cases: dict[int, Case],
        triggers: TriggerTest,
        rng: torch.Generator,
        notes: Notes,
    ) -> tuple[Hearing, Charges, dict[int, dict[str, float]]]:
        """The test for harm, each neighbour's charges, and its further scores."""
        context, layers = self.context, layers_to_read(self.context, view)
        how = rng, self.options.caution, layers.names
        hearing = Hearing(context.models, context.data, view.start, view.own, *how)
        screened = screen(view, cases, hearing, layers, self.memory, self.options)
        scores = TriggerScores(hearing, self.memory.get("rare", []), self._audits_once)
        results = triggers.run(view, cases, scores, rng, notes, screened)
        charges = {n: {"guilt": charge, **screened[n]} for n, (charge, _) in results.items()}
        return hearing, charges, {node: {"alarm": alarm} for node, (_, alarm) in results.items()}

    def _harm_test(self, view: Round, rng: torch.Generator) -> Hearing | LossTest:
        models, data = self.context.models, self.context.data
        if models.classifier:
            return Hearing(models, data, view.start, view.own, rng, self.options.caution)
        return LossTest(models, data, view, self.memory.setdefault("losses", {}), rng)

    def _test_for_payloads(self, view: Round, cases: dict[int, Case], notes: Notes) -> Charges:
        """Of the tasks with no trigger to search for, only a language model has a further test."""
        charges: Charges = {node: {} for node in cases}
        if self._is_language:
            # A harmful model is searched too, for the user's sake, unless it is far away.
            tried = {n: case for n, case in cases.items() if not case.harm or case.clipping >= FAR}
            known = self.memory.setdefault("sentences", [])
            found = payloads.audit(self.context, self.options, view, tried, known, notes)
            charges |= {node: {"guilt": charge} for node, charge in found.items()}
        else:
            self._warn_once(f"checks {self.checks()}", notes)
        return charges

    def _mixed_and_repaired(
        self,
        view: Round,
        taken: dict[int, Case],
        harm: Hearing | LossTest | None,
        triggers: list[Trigger],
    ) -> tuple[Tensor, dict[int, float]]:
        """The new state, and the weight of each neighbour in it."""
        context = self.context
        mixed, weights = checked_mixture(context, view, taken, harm)
        if self.options.vaccine_share and view.trained and weights and triggers:
            steps, rng = self.options.repair_steps, context.rng(view.number, "repair")
            length = self.memory["step"]
            mixed = unlearn(context.models, context.data, mixed, triggers, steps, length, rng)
        return mixed, weights

    def _warn_once(self, text: str, notes: Notes) -> None:
        if not self.memory.get("warned"):
            self.memory["warned"] = True
            notes.append(("warning", {"text": text}))

    def _trigger_test(self) -> TriggerTest | None:
        searcher = self._searcher
        return TriggerTest(self.context, self.options, self.memory, searcher) if searcher else None
