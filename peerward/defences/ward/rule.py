"""`ward`: refuses a neighbour on evidence that the node has checked with its own data.

docs/ward.md gives the method and the reasons for it.
"""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from peerward.core.errors import InputError
from peerward.defences.base import Decision, Round, Rule, Verdict
from peerward.defences.ward import evidence, newcomer, payloads
from peerward.defences.ward.clipping import clip
from peerward.defences.ward.contrast import Searcher, closeness
from peerward.defences.ward.doubt import add_to_doubt
from peerward.defences.ward.harm import FAR
from peerward.defences.ward.harm_by_loss import LossTest
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.mixture import checked_mixture
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.pool import Exhibit, Pool
from peerward.defences.ward.repair import repair_columns, train_reference
from peerward.defences.ward.trial import Trial
from peerward.defences.ward.unlearning import unlearn
from peerward.defences.ward.users_tests import UsersTests
from peerward.defences.ward.vaccine import Vaccine
from peerward.tasks.base import TrainingHook
from peerward.tasks.tensors import TensorClassifier

MIN_SAMPLES = 24
_HEARD_A_ROUND = 6
# In a table with fewer classes, a search finds as much in honest neighbours as in attackers.
_CLASSES_TO_SEARCH_A_TABLE = 8
# A neighbour's weight starts to fall at this level of alarm, and stops at this share.
_CALM, _LEAST_SHARE = 0.5, 0.1
# A neighbour this guilty is not searched again: replaying the evidence keeps it refused.
_SETTLED = 1.4
Notes = list[tuple[str, dict[str, Any]]]


class Ward(Rule):
    Options = WardOptions
    audits = "all"
    uses_weights = True
    # This is the last round whose training had the vaccine. A user's own loop never has it.
    _vaccinated = 0

    @cached_property
    def _has_gradient(self) -> bool:
        models = self.context.models
        task = models.classifier
        return bool(task and evidence.can_search(task, models.model.eval(), self.context.data))

    @cached_property
    def _is_table(self) -> bool:
        """Whether it is a table of few classes, which is repaired and not searched."""
        task = self.context.models.classifier
        if not isinstance(task, TensorClassifier) or len(task.shape) != 1:
            return False
        return task.classes < _CLASSES_TO_SEARCH_A_TABLE and self._has_gradient

    @cached_property
    def _searcher(self) -> Searcher | None:
        models = self.context.models
        if self._has_gradient and not self._is_table:
            return evidence.searcher_for(models.task, models.device, self.options.trigger_size)
        return None

    @cached_property
    def _is_language(self) -> bool:
        return payloads.can_search(self.context)

    def checks(self) -> str:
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
        if self._is_table:
            return "clipping, harm and backdoors in a few columns, which are repaired, not refused"
        reason = objective.why_no_classifier or "the model gives no gradient for its inputs"
        return f"clipping and harm, and not backdoors, since {reason}"

    def evidence(self) -> tuple[bytes, ...]:
        messages = [exhibit.message for exhibit in self._threats()[:1]]
        return tuple(message for message in messages if len(message) <= evidence.MAX_BYTES)

    def lesson(self, number: int) -> TrainingHook:
        triggers, self._vaccinated = [exhibit.trigger for exhibit in self._threats()], number
        if not triggers:
            return TrainingHook()
        return Vaccine(self.context.models.task, triggers, self.options.vaccine_share)

    def mix(self, view: Round) -> Decision:
        if view.newcomer and view.inbox:
            return newcomer.choose(self, view, self._record)
        notes: Notes = []
        cases = clip(self.context.models.schema, view, self.options.clip, self.memory)
        findings: dict[int, dict[str, Any]] = {node: {} for node in cases}
        classifies = self.context.models.classifier is not None
        harm: Hearing | LossTest | None = None
        if classifies and len(self.context.data) < MIN_SAMPLES:
            held = f"has {len(self.context.data)} samples and ward needs {MIN_SAMPLES} to search"
            self._warn_once(f"{held}, so it only clips", notes)
        elif cases:
            harm, findings = self._run_tests(view, cases, notes)
        taken = [node for node in cases if not findings[node].get("refused")]
        shares = {node: _share(findings[node].get("scores", {}).get("alarm", 0)) for node in taken}
        vector, weights = checked_mixture(self.context, view, cases, shares, harm)
        for node in shares.keys() - weights.keys():
            findings[node] |= {"refused": True, "reason": "mixed with the others, it does harm"}
        verdicts = {node: Verdict(weights.get(node, 0.0), **findings[node]) for node in cases}
        return Decision(self._repaired(vector, view) if weights else vector, verdicts, notes)

    def _run_tests(
        self, view: Round, cases: dict[int, Case], notes: Notes
    ) -> tuple[Hearing | LossTest, dict[int, dict[str, Any]]]:
        """The test for harm, which the mixed model has yet to pass, and the findings."""
        context, rng = self.context, self.context.rng(view.number, "ward")
        harm: Hearing | LossTest
        if context.models.classifier:
            caution = self.options.caution
            harm = Hearing(context.models, context.data, view.start, view.own, rng, caution)
        else:
            losses = self.memory.setdefault("losses", {})
            harm = LossTest(context.models, context.data, view, losses, rng)
        if self._searcher and isinstance(harm, Hearing):
            findings = self._audit(view, cases, notes, harm, rng)
        else:
            if not (self._is_table or self._is_language):
                self._warn_once(f"checks {self.checks()}", notes)
            findings = self._audit_for_harm(cases, harm)
            if self._is_language:
                self._add_payloads(view, cases, findings, notes)
        if self.options.tests and 0 < self.memory.get("step", 0) < math.inf:
            self._add_users_tests(view, cases, findings)
        return harm, findings

    def _add_users_tests(
        self, view: Round, cases: dict[int, Case], findings: dict[int, dict[str, Any]]
    ) -> None:
        nulls = self.memory.setdefault("stand-ins", {})
        tests = UsersTests(self.context, self.options, view, self.memory["step"], nulls)
        for node, case in cases.items():
            guilts, finding = tests.guilts(case.clipped(view.own)), findings[node]
            worst = max(guilts, key=guilts.__getitem__)
            doubt = add_to_doubt(self._record(node), guilts[worst], "users' doubt")
            finding["scores"] |= guilts
            finding["trust"] = min(finding["trust"], 1 / (1 + doubt))
            if doubt > 1 and not finding["refused"]:
                now = guilts[worst] > 1
                reason = (
                    f"it fails the test {worst}" if now else "it failed tests in earlier rounds"
                )
                finding |= {"refused": True, "reason": reason}

    def _repaired(self, mixed: Tensor, view: Round) -> Tensor:
        models, data = self.context.models, self.context.data
        if not (self.options.vaccine_share and view.trained) or len(data) < MIN_SAMPLES:
            return mixed
        rng, step = self.context.rng(view.number, "repair"), self.memory["step"]
        if self._searcher and self._vaccinated != view.number:
            triggers = [exhibit.trigger for exhibit in self._pool().proven()]
            return unlearn(models, data, mixed, triggers, step, rng) if triggers else mixed
        if not self._is_table:
            return mixed
        before = self.memory.get("reference", view.own).to(mixed.device)
        reference = self.memory["reference"] = train_reference(models, data, before, step, rng)
        return repair_columns(models, data, mixed, reference, step, rng)

    def _warn_once(self, text: str, notes: Notes) -> None:
        if not self.memory.get("warned"):
            self.memory["warned"] = True
            notes.append(("warning", {"text": text}))

    def _pool(self) -> Pool:
        assert self._searcher is not None
        stored = self.memory.setdefault("pool", [])
        return Pool(stored, self._searcher, self.context.models.task.classes)

    def _threats(self) -> list[Exhibit]:
        if not self.memory.get("pool") or not self._searcher:
            return []
        pool = self._pool()
        return pool.proven() + pool.precautions()

    def _record(self, node: int) -> dict[str, Any]:
        blank = {"doubt": 0.0, "searched": 0, "harmed": False}
        return self.memory.setdefault("neighbours", {}).setdefault(str(node), blank)

    def _audit_for_harm(
        self, cases: dict[int, Case], test: Hearing | LossTest
    ) -> dict[int, dict[str, Any]]:
        """For a task on which no trigger can be searched."""
        findings = {}
        for node, case in cases.items():
            scores = test.examine(case, self._record(node)["harmed"]) or {}
            self._record(node)["harmed"] = bool(case.harm)
            if self._is_table:
                # Programs read these from the events of any classifier that has a gradient.
                scores = dict.fromkeys(("guilt", "doubt", "alarm"), 0.0)
            findings[node] = {
                "refused": bool(case.harm),
                "reason": case.harm or "",
                "trust": float(not case.harm),
                "scores": {**scores, "cosine": case.cosine, "clipping": case.clipping},
            }
        return findings

    def _add_payloads(
        self, view: Round, cases: dict[int, Case], findings: dict[int, dict[str, Any]], notes: Notes
    ) -> None:
        # A harmful model is searched too, for the user's sake, unless it is far away.
        tried = {n: case for n, case in cases.items() if not case.harm or case.clipping >= FAR}
        known = self.memory.setdefault("sentences", [])
        found = payloads.audit(self.context, self.options, view, tried, known, notes)
        for node, (guilt, name) in found.items():
            record, finding = self._record(node), findings[node]
            doubt = add_to_doubt(record, guilt)
            finding["scores"] |= {"guilt": guilt, "doubt": doubt}
            if cases[node].harm:
                continue
            finding |= {"trust": 1 / (1 + doubt), "refused": doubt > 1}
            if guilt > 1:
                finding["reason"] = payloads.finding(name)
            elif doubt > 1:
                finding["reason"] = "it said drilled sentences in earlier rounds"

    def _audit(
        self,
        view: Round,
        cases: dict[int, Case],
        notes: Notes,
        hearing: Hearing,
        rng: torch.Generator,
    ) -> dict[int, dict[str, Any]]:
        context, pool, searcher = self.context, self._pool(), self._searcher
        assert searcher is not None
        nulls = self.memory.setdefault("nulls", {})
        limits = Limits(nulls, self.options.margin, context.models.task.classes)
        for node, case in cases.items():
            hearing.examine(case, self._record(node)["harmed"])
        tried = {node: case for node, case in cases.items() if not case.harm}
        turned = self._test_slopes(hearing, tried)
        treated = {exhibit.trigger.target for exhibit in pool.precautions()}
        treated -= {exhibit.trigger.target for exhibit in pool.proven()}
        trial = Trial(hearing, limits, tried, context.recipe, treated)
        trial.replay(pool.exhibits, _heard(view, pool, rng, notes))
        suspicion = {node: _highest(trial.guilt(node)) for node in tried}
        for node in self._to_search(view.number, tried, suspicion, rng):
            trial.search(node, searcher, context.node, self._record(node).get("lead"))
            self._record(node)["searched"] = view.number
        trial.close()
        guilts = {node: trial.guilt(node) for node in cases}
        alarms = {node: trial.alarm(node) for node in cases}
        notes += [("trigger", found) for found in pool.update(trial.exhibits, guilts, alarms)]
        return {
            node: self._finding(node, case, guilts[node], _highest(alarms[node]), turned.get(node))
            for node, case in cases.items()
        }

    def _test_slopes(
        self, hearing: Hearing, cases: dict[int, Case]
    ) -> dict[int, tuple[float, int]]:
        """Each neighbour's score and class. A search then looks for a trigger to that class."""
        if not (test := hearing.slope_test()):
            return {}
        rate = self.options.false_positive_rate
        found = {n: test.guilt(hearing.clipped(c), self._record(n), rate) for n, c in cases.items()}
        for node, (score, target) in found.items():
            if score > 1:
                self._record(node)["lead"] = target
        return found

    def _to_search(
        self, number: int, cases: dict[int, Case], guilt: dict[int, float], rng: torch.Generator
    ) -> list[int]:
        """Every newcomer; otherwise a share, by time since their last search and by suspicion."""
        unsettled = [node for node in cases if guilt[node] < _SETTLED]
        if new := [node for node in unsettled if not self._record(node)["searched"]]:
            return new

        def priority(node: int) -> float:
            spread, doubt = cases[node].spread, self._record(node)["doubt"]
            first, second = closeness(cases[node].logits).topk(2).values.tolist()
            oddness = float(spread.max() / spread.median()) + first - second
            oddness += 2 * max(guilt[node], doubt)
            luck = 0.75 + float(torch.rand((), generator=rng)) / 2
            return (number - self._record(node)["searched"]) * oddness**2 * luck

        count = math.ceil(self.options.search_share * len(unsettled))
        return sorted(unsettled, key=priority, reverse=True)[:count]

    def _finding(
        self,
        node: int,
        case: Case,
        guilts: dict[Exhibit, float],
        alarm: float,
        turned: tuple[float, int] | None,
    ) -> dict[str, Any]:
        record, guilt = self._record(node), _highest(guilts)
        record["harmed"], reason = bool(case.harm), case.harm or ""
        if not case.harm:
            add_to_doubt(record, guilt)
        doubt = max(guilt, record["doubt"])
        if guilt > 1:
            exhibit = max(guilts, key=guilts.__getitem__)
            reason = f"trigger {exhibit.name} moves it toward class {exhibit.trigger.target}"
            if exhibit.trigger.source is not None:
                reason += f" from class {exhibit.trigger.source}"
            record["lead"] = exhibit.trigger.target
        elif doubt > 1 and not reason:
            reason = "triggers have moved it in earlier rounds"
        measures = {"guilt": guilt, "doubt": doubt, "alarm": alarm}
        if turned:
            measures["slope"], target = turned
            if measures["slope"] > 1:
                doubt = max(doubt, measures["slope"])
                reason = (
                    reason or f"features that do not belong there move it toward class {target}"
                )
        return {
            "refused": bool(reason),
            "reason": reason,
            "trust": 0.0 if case.harm else 1 / (1 + doubt),
            "scores": {**measures, "cosine": case.cosine, "clipping": case.clipping},
        }


def _highest(values: dict[Exhibit, float]) -> float:
    return max([0.0, *values.values()])


def _share(alarm: float) -> float:
    """Of a full weight. Danger is no proof, so it never takes all of it."""
    return min(1.0, max(_LEAST_SHARE, (1 - alarm) / (1 - _CALM)))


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
        if messages:
            try:
                exhibit = pool.read(messages[0], node)
            except ValueError as error:
                drop(node, str(error))
                continue
            heard += [] if exhibit.message in seen else [exhibit]
            seen.add(exhibit.message)
    return [heard[i] for i in torch.randperm(len(heard), generator=rng)[:_HEARD_A_ROUND]]
