"""Audits with private probes, trust and a bandit (active-auditing paper, algorithm 1)."""

import math
from typing import Any, Literal, Self

from pydantic import model_validator

from peerward.core.blocks import weighted_sum
from peerward.core.errors import InputError, users_code
from peerward.core.options import NonNegative, Share
from peerward.defences.base import Decision, Round, Rule, RuleOptions, Verdict
from peerward.defences.mab import bandit
from peerward.defences.mab.scores import anomalies, probe_scores
from peerward.tasks.working_models import WorkingModels

_FIRST_TRUST = 0.5


class MabOptions(RuleOptions):
    variant: Literal["code", "text"] = "code"
    audit_share: Share = 0.9
    mix_share: Share = 0.8
    threshold: Share = 0.4
    alpha: Share = 0.2
    exploration: NonNegative = 0.5
    discount: Share = 0.8
    own_weight: Share = 0.5
    defender_weight: Share = 0.45

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        if self.own_weight + self.defender_weight > 1 + 1e-9:
            raise ValueError("own_weight and defender_weight add up to more than 1")
        return self


class Mab(Rule):
    Options = MabOptions
    audits = "placed"
    takes_held_states = True

    @classmethod
    def nominal(
        cls, options: Any, node: int, neighbours: tuple[int, ...], defenders: frozenset[int]
    ) -> dict[int, float]:
        guards = [other for other in neighbours if other in defenders]
        if node in defenders or not guards:
            return super().nominal(options, node, neighbours, defenders)
        others = [other for other in neighbours if other not in defenders]
        rest = max(0.0, 1 - options.own_weight - options.defender_weight) if others else 0.0
        return {
            node: options.own_weight,
            **{other: (1 - options.own_weight - rest) / len(guards) for other in guards},
            **{other: rest / len(others) for other in others},
        }

    @classmethod
    def require_fit(cls, models: WorkingModels, sample: Any) -> None:
        fix = "Use another defence, such as ward."
        if models.classifier is None:
            assert models.objective is not None
            reason = models.objective.why_no_classifier
            raise InputError(f"mab probes classifiers, and {reason}. {fix}")
        with users_code("mab's probes do not fit this model", fix):
            probe_scores(models.task, models.model.eval(), sample, 0)

    def checks(self) -> str:
        audits = self.context.node in self.context.defenders
        return "probes for entropy, smoothing and kurtosis" if audits else super().checks()

    def mix(self, view: Round) -> Decision:
        me = self.context.node
        found: dict[int, dict[str, Any]] = {}
        if me in self.context.defenders:
            found, drawn = self._audit(view)
            weights = dict.fromkeys(drawn, 1.0) | {me: float(self.options.variant == "code")}
        else:
            weights = self.nominal(self.options, me, tuple(view.inbox), self.context.defenders)
        if not view.counted:
            weights[me] = 0.0
        if not any(weights.values()):
            weights = {me: 1.0}
        total, states = sum(weights.values()), {**view.inbox, me: view.own}
        shares = {node: weights.get(node, 0.0) / total for node in sorted(states)}
        vector = weighted_sum([states[node] for node in shares], list(shares.values()), view.room)
        return Decision(vector, {n: Verdict(shares[n], **found.get(n, {})) for n in view.inbox})

    def _audit(self, view: Round) -> tuple[dict[int, dict[str, Any]], list[int]]:
        """What was found of each neighbour, and those drawn for the average."""
        context, options = self.context, self.options
        literal = options.variant == "text"
        records = {
            node: self.memory.setdefault(str(node), {"trust": _FIRST_TRUST, "visits": 0.0})
            for node in context.neighbours
        }
        rng = context.rng(view.number, "bandit")
        wanted = round(options.audit_share * len(view.inbox), 9)
        audited = bandit.choose(
            {node: records[node]["trust"] for node in view.inbox},
            {node: record["visits"] for node, record in records.items()},
            max(1, math.ceil(wanted) if literal else round(wanted)),
            options.exploration,
            rng,
        )
        probes = context.seed(view.number, "probes")
        scores = {
            node: probe_scores(
                context.models.task, context.models.view(view.inbox[node]), context.data, probes
            )
            for node in audited
        }
        for node, record in records.items():
            record["visits"] = options.discount * record["visits"] + (node in scores)
        for node, z in anomalies(scores, literal).items():
            moved = (1 - options.alpha) * records[node]["trust"] + options.alpha * math.exp(-z)
            records[node]["trust"] = moved if math.isfinite(z) else 0.0
            scores[node]["z"] = z
        trust = {node: records[node]["trust"] for node in view.inbox}
        trusted = {node: trust[node] for node in audited if trust[node] > options.threshold}
        wanted = round(options.mix_share * len(trusted), 9)
        drawn = bandit.draw(trusted, max(1, math.ceil(wanted) if literal else int(wanted)), rng)

        def finding(node: int) -> dict[str, Any]:
            refused = trust[node] <= options.threshold
            if node in scores and not math.isfinite(scores[node]["z"]):
                reason = "an audit score is not finite"
            elif refused:
                reason = f"trust {trust[node]:.2f} is not above {options.threshold:g}"
            else:
                reason = "" if node in drawn else "not drawn" if node in scores else "not audited"
            found = scores.get(node, {})
            return {"refused": refused, "reason": reason, "trust": trust[node], "scores": found}

        return {node: finding(node) for node in view.inbox}, drawn
