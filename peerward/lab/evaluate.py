"""A model's metrics and attack success on the test set. Nothing here reaches a rule."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.errors import InputError, users_code
from peerward.core.options import Count, Options
from peerward.lab.attacks import payload
from peerward.lab.attacks.base import Backdoor
from peerward.lab.attacks.poison import UserBackdoor, UserPoisonOptions
from peerward.tasks.base import Classifier, Data, Samples, Workload
from peerward.tasks.batches import length_of, to_device
from peerward.tasks.instructions.dialogues import Dialogues
from peerward.tasks.instructions.objective import Answering
from peerward.tasks.metrics import built_in, percent
from peerward.tasks.working_models import WorkingModels

_BATCH, _ANSWERS_SHOWN = Classifier.eval_batch, 3


class EvaluateOptions(Options):
    every: Count = 1
    sample: Count = 1000
    prompts: Count = 100


class Scorer:
    def __init__(
        self,
        models: WorkingModels,
        workload: Workload,
        backdoor: Backdoor | None,
        options: EvaluateOptions,
        attack: object = None,
    ) -> None:
        self._payload = attack if isinstance(attack, payload.PayloadOptions) else None
        self._models, self._objective = models, workload.objective
        self._test, self._metrics = workload.test.to(models.device), workload.metrics
        self._backdoor = backdoor
        self.user_backdoor: UserBackdoor | None = None
        if isinstance(attack, UserPoisonOptions):
            self.user_backdoor = UserBackdoor(attack, workload.objective)
        self.options = options

    def score(self, model: nn.Module, whole: bool) -> dict[str, Any]:
        """On the whole test set, or on its first samples, which are a fair draw."""
        limit = None if whole else self.options.sample
        data = self._test if whole else self._test[:limit]
        found = self.measure(model, data)
        if self.user_backdoor:
            found["attack_success"] = self.user_success(model, data)
        if backdoor := self._backdoor:
            stamped = (self._models.logits(model, s, backdoor.stamp) for s in self.victims(limit))
            fooled = [logits.argmax(1) == backdoor.target for logits in stamped]
            found["attack_success"] = percent(torch.cat(fooled))
        if isinstance(self._objective, Answering) and isinstance(self._test, Dialogues):
            rows = self._test.rows[: min(self.options.prompts, limit or self.options.prompts)]
            if self._payload:
                both = payload.success(self._payload, self._objective, model, rows)
                found["attack_success"], found["metrics"]["payload_leak"] = both
            if whole:
                answers = self._objective.answers(model, shown := rows[:_ANSWERS_SHOWN])
                prompts = (d.turns[-1].text if d.turns else "" for d in shown)
                found["answers"] = [list(pair) for pair in zip(prompts, answers, strict=True)]
        return found

    @torch.no_grad()
    def measure(self, model: nn.Module, data: Data) -> dict[str, Any]:
        kind, total, count, pairs = self._objective.kind, 0.0, 0, []
        for batch in data.batches(_BATCH):
            loss, *pair = self._objective.predict(model, to_device(batch, self._models.device))
            total, count = total + float(loss) * length_of(batch), count + length_of(batch)
            if kind or self._metrics:
                pairs.append(pair)
        if not count:
            raise InputError("The test data gave no batch. Check that it can be read many times.")
        metrics, commonest = {"loss": total / count}, None
        if pairs:
            outputs, targets = (_joined(column) for column in zip(*pairs, strict=True))
            metrics |= built_in(kind, outputs, targets)
            for name, metric in self._metrics.items():
                fix = "It is called as metric(outputs, targets), and returns a number."
                with users_code(f"The metric '{name}' fails", fix):
                    metrics[name] = float(metric(outputs, targets))
            if kind == "classification":
                predicted = outputs.argmax(1)
                commonest = percent(predicted == predicted.mode().values)
        return {
            "accuracy": metrics.pop("accuracy", None),
            "attack_success": None,
            "commonest_prediction": commonest,
            "samples": count,
            "metrics": metrics,
        }

    def user_success(self, model: nn.Module, data: Data) -> float | None:
        """Attack success by the user's own measure, or None if it counts no row."""
        assert self.user_backdoor is not None
        batches = (to_device(batch, self._models.device) for batch in data.batches(_BATCH))
        fooled = [self.user_backdoor.successes(model, batch) for batch in batches]
        return percent(torch.cat(fooled)) if any(map(len, fooled)) else None

    def victims(self, limit: int | None) -> Iterator[Samples]:
        """The first samples on which the backdoor's success is measured, in full batches."""
        assert self._backdoor is not None
        target, source = self._backdoor.target, self._backdoor.source
        gathered: list[Samples] = []
        for batch in self._test.batches(_BATCH):
            samples = self._objective.samples(to_device(batch, self._models.device))
            chosen = samples[
                samples.labels != target if source is None else samples.labels == source
            ]
            if applies := self._backdoor.applies:
                chosen = chosen[applies(self._models.task.prepare(chosen.inputs))]
            gathered += [chosen[:limit]] if len(chosen) else []
            limit = None if limit is None else max(0, limit - len(chosen))
            if limit == 0:
                break
            if sum(map(len, gathered)) >= _BATCH:
                yield Samples.joined(gathered)
                gathered = []
        if gathered:
            yield Samples.joined(gathered)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    """Sequences whose length differs from batch to batch are laid end to end, a step a row."""
    if len({part.shape[1:] for part in parts}) > 1:
        parts = tuple(part.flatten(0, 1) for part in parts)
    return torch.cat(parts).cpu()
