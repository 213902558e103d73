"""A node's rule, and what the node remembers of its neighbours around it from round to round."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from peerward.core.state import Entry
from peerward.defences import mixing
from peerward.defences.base import Decision, NodeContext, Round, Rule, Verdict
from peerward.defences.lookup import defenders_at_site
from peerward.defences.slow_neighbours import SlowNeighbours


class Mixer:
    def __init__(
        self,
        rule: Rule,
        context: NodeContext,
        neighbours: tuple[int, ...],
        slow: SlowNeighbours,
    ) -> None:
        self.rule, self.context, self.neighbours = rule, context, neighbours
        # A newcomer has found its neighbours far ahead, and has not yet taken a model from them.
        self.is_newcomer = False
        self.distrusted: set[int] = set()
        self._schema, self._slow = context.models.schema, slow
        self._constants: list[str] = []
        # An experiment keeps some neighbours from some rules, such as attackers from `oracle`.
        self._unheard = set(neighbours) - set(context.neighbours)

    def follow(self, neighbours: tuple[int, ...], weights: Mapping[int, float]) -> bool:
        """Makes the rule anew from its memory if either has changed, and says whether it has."""
        if (neighbours, weights) == (self.neighbours, self.context.weights):
            return False
        kind, options, memory = type(self.rule), self.rule.options, self.rule.memory
        self.context = replace(self.context, weights=weights)
        if neighbours != self.neighbours:
            defenders = defenders_at_site(kind, options, [self.context.node, *neighbours])
            heard = tuple(node for node in neighbours if node not in self._unheard)
            self.context = replace(self.context, neighbours=heard, defenders=defenders)
        self.neighbours, self.rule = neighbours, kind(options, self.context)
        self.rule.memory = memory
        return True

    def note_training(self, start: Tensor, trained: Tensor) -> None:
        self._constants = mixing.unchanged_buffers(self._schema, start, trained)

    @property
    def constants(self) -> list[Entry]:
        """The buffers that stay the node's own, as its training leaves them alone."""
        return [entry for entry in self._schema.buffers if entry.name in self._constants]

    def mix(self, view: Round, gone: Collection[int], closes: bool) -> Decision:
        """`view.inbox` has every state that came, and `gone` are the neighbours that are down or
        sent an invalid one."""
        # With no training to wash a backdoor out, one lapse of the defence would stay for good.
        bars = closes and not self.rule.keeps_evidence
        barred = self.distrusted & view.inbox.keys() if bars else set()
        heard = [node for node in self.context.neighbours if node in view.inbox.keys() - barred]
        absent = set(self.context.neighbours) - view.inbox.keys() - set(gone)
        view = replace(
            view,
            inbox={node: view.inbox[node] for node in heard},
            newcomer=self.is_newcomer,
        )
        audits = self.rule.audits != "none"
        softened = self._slow.to_audit(view) if audits and view.counted else {}
        shown = replace(view, inbox={**view.inbox, **softened})
        decision = mixing.mix(self.rule, self._schema, shown, self._constants)
        decision = self._slow.with_whole_states(view, softened, decision)
        vector = self._slow.adjust(view, decision, absent)
        verdicts = dict(decision.verdicts)
        verdicts |= dict.fromkeys(barred, Verdict(0.0, True, "it was refused at the end"))
        if audits:  # Other rules refuse honest states as a matter of course.
            refused = {node for node, verdict in verdicts.items() if verdict.refused}
            self.distrusted = self.distrusted - verdicts.keys() | refused
        self.is_newcomer &= all(verdict.weight == 0 for verdict in verdicts.values())
        return Decision(vector, verdicts, decision.notes)

    def state_dict(self) -> dict[str, Any]:
        return {
            "is_newcomer": self.is_newcomer,
            "distrusted": sorted(self.distrusted),
            "slow": self._slow.memory,
            "constants": self._constants,
            "rule": self.rule.memory,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.is_newcomer, self.distrusted = saved["is_newcomer"], set(saved["distrusted"])
        self._constants, self.rule.memory = saved["constants"], saved["rule"]
        self._slow.memory = saved["slow"]
