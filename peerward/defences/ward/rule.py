"""`ward`: refuses a neighbour on evidence that the node has checked with its own data.

docs/ward.md gives the method and the reasons for it.
"""

import math
from functools import cached_property
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from peerward.core.errors import InputError
from peerward.core.options import Positive, Share
from peerward.defences.base import Decision, Round, Rule, RuleOptions, Verdict
from peerward.defences.blocks import weighted_sum
from peerward.defences.ward import evidence, newcomer, payloads
from peerward.defences.ward.clipping import clip
from peerward.defences.ward.contrast import TRIGGER_SIZE, Searcher, closeness
from peerward.defences.ward.harm import FAR
from peerward.defences.ward.harm_by_loss import LossTest
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.pool import Exhibit, Pool
from peerward.defences.ward.repair import repair_columns, train_reference
from peerward.defences.ward.trial import Trial
from peerward.defences.ward.vaccine import Vaccine
from peerward.tasks.base import TrainingHook
from peerward.tasks.tensors import TensorClassifier

MIN_SAMPLES = 24
_HEARD_A_ROUND = 6
# In a table with fewer classes, a search finds as much in honest neighbours as in attackers.
_CLASSES_TO_SEARCH_A_TABLE = 8
# Guilt above this level adds to a neighbour's doubt, and guilt below it takes away.
_TOLERATED, _MOST_DOUBT = 0.8, 4.0
# A neighbour's weight starts to fall at this level of alarm, and stops at this share.
_CALM, _LEAST_SHARE = 0.5, 0.1
# A neighbour this guilty is not searched again: replaying the evidence keeps it refused.
_SETTLED = 1.4
Notes = list[tuple[str, dict[str, Any]]]


class WardOptions(RuleOptions):
    clip: Positive = 4.0
    strictness: Annotated[float, Field(gt=1)] = 2.0
    trigger_size: Annotated[float, Field(gt=0, le=0.25)] = TRIGGER_SIZE
    search_share: Share = 0.25
    vaccine_share: Share = 0.125
    allow: list[Annotated[str, Field(pattern=r"\w")]] = Field(default_factory=list, max_length=16)


class Ward(Rule):
    Options = WardOptions
    audits = "all"
    uses_weights = True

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
        triggers = [exhibit.trigger for exhibit in self._threats()]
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
        if classifies and len(self.context.data) < MIN_SAMPLES:
            held = f"has {len(self.context.data)} samples and ward needs {MIN_SAMPLES} to search"
            self._warn_once(f"{held}, so it only clips", notes)
        elif cases and self._searcher:
            findings = self._audit(view, cases, notes)
        elif cases:
            if not (self._is_table or self._is_language):
                self._warn_once(f"checks {self.checks()}", notes)
            findings = self._audit_for_harm(view, cases)
            if self._is_language:
                self._add_payloads(view, cases, findings, notes)
        taken = [node for node in cases if not findings[node].get("refused")]
        shares = {node: _share(findings[node].get("scores", {}).get("alarm", 0)) for node in taken}
        shares = {node: share * self.context.weight(node) for node, share in shares.items()}
        total = sum(shares.values()) + view.counted * self.context.weight(self.context.node)
        weights = {node: cases[node].clipping * shares[node] / total for node in taken}
        rows = [*(cases[node].state for node in taken), view.own]
        vector = weighted_sum(rows, [*weights.values(), 1 - sum(weights.values())])
        verdicts = {node: Verdict(weights.get(node, 0.0), **findings[node]) for node in cases}
        return Decision(self._repaired(vector, view) if taken else vector, verdicts, notes)

    def _repaired(self, mixed: Tensor, view: Round) -> Tensor:
        models, data = self.context.models, self.context.data
        wanted = self.options.vaccine_share and view.trained and self._is_table
        if not wanted or len(data) < MIN_SAMPLES:
            return mixed
        rng, step = self.context.rng(view.number, "repair"), self.memory["step"]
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

    def _audit_for_harm(self, view: Round, cases: dict[int, Case]) -> dict[int, dict[str, Any]]:
        """For a task on which no trigger can be searched."""
        context, rng = self.context, self.context.rng(view.number, "ward")
        test: Hearing | LossTest
        if context.models.classifier:
            test = Hearing(context.models, context.data, view.start, view.own, rng)
        else:
            losses = self.memory.setdefault("losses", {})
            test = LossTest(context.models, context.data, view, losses, rng)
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
            _add_to_doubt(record, guilt)
            doubt = max(guilt, record["doubt"])
            finding["scores"] |= {"guilt": guilt, "doubt": doubt}
            if cases[node].harm:
                continue
            finding |= {"trust": 1 / (1 + doubt), "refused": doubt > 1}
            if guilt > 1:
                finding["reason"] = payloads.finding(name)
            elif doubt > 1:
                finding["reason"] = "it said drilled sentences in earlier rounds"

    def _audit(
        self, view: Round, cases: dict[int, Case], notes: Notes
    ) -> dict[int, dict[str, Any]]:
        context, pool, searcher = self.context, self._pool(), self._searcher
        assert searcher is not None
        rng = context.rng(view.number, "ward")
        nulls = self.memory.setdefault("nulls", {})
        limits = Limits(nulls, self.options.strictness, context.models.task.classes)
        hearing = Hearing(context.models, context.data, view.start, view.own, rng)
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
        found = {
            n: test.score(hearing.clipped(case), case.skewed, self._record(n))
            for n, case in cases.items()
        }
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
            _add_to_doubt(record, guilt)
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


def _add_to_doubt(record: dict[str, Any], guilt: float) -> None:
    record["doubt"] = min(max(0.0, record["doubt"] + guilt - _TOLERATED), _MOST_DOUBT)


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
