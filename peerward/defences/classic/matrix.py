"""Rules that are a formula over n states: their preconditions, their cache and their verdicts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import ConfigDict
from torch import Tensor

from peerward.core.blocks import NO_ROOM, Room, blocks, in_parts, weighted_sum
from peerward.core.dither import round_into
from peerward.core.errors import RunError
from peerward.core.options import call_with
from peerward.defences.base import Decision, Round, Rule, RuleOptions, Verdict
from peerward.defences.classic.ordering import middle_mean


@dataclass(frozen=True, eq=False)
class Inputs:
    """n states, of which f are assumed bad. `own` is the node's; `own_row` its row, if any."""

    rows: Sequence[Tensor]
    f: int
    start: Tensor
    own: Tensor
    own_row: int | None
    rng: torch.Generator
    progress: float = 0.0
    sizes: Sequence[float] | None = None
    room: Room = NO_ROOM

    def moved(self, weights: np.ndarray, origin: Tensor) -> "Mixed":
        """`origin` plus the weighted sum of the rows' differences from it."""
        shares = [*weights, 1 - weights.sum()]
        return Mixed(weighted_sum([*self.rows, origin], shares, self.room), weights)

    def weighted(self, weights: np.ndarray) -> "Mixed":
        return Mixed(weighted_sum(self.rows, weights, self.room), weights)


@dataclass(frozen=True, eq=False)
class Mixed:
    vector: Tensor
    weights: np.ndarray | None = None


def trimmed(rows: Sequence[Tensor], trim: int, room: Room = NO_ROOM) -> Tensor:
    """The mean of each coordinate without its extremes. Trimming all it can, it is the median."""
    result = room.result_like(rows[0])

    def fill(part: Sequence[Tensor], span: slice) -> None:
        for columns, matrix in blocks(part):
            values = middle_mean(matrix, min(trim, (len(rows) - 1) // 2))
            round_into(result[span][columns], values, room.seed)

    in_parts(rows, fill)
    return result


class MatrixRule(Rule):
    takes_held_states = True
    # This is the reason given for an input whose weight is zero.
    refusal: ClassVar[str] = ""
    # These say whether the formula uses f, and whether it measures against the node's own update.
    uses_f: ClassVar[bool] = False
    needs_own: ClassVar[bool] = False
    # This says whether its result depends on which input is the node's own.
    measures_against_own: ClassVar[bool] = False
    # A formula that treats each coordinate apart measures no distances between states.
    by_coordinate: ClassVar[bool] = False

    @classmethod
    def combine(cls, inputs: Inputs, options: Any) -> Mixed:
        raise NotImplementedError

    @classmethod
    def fewest(cls, f: int) -> int:
        """How many inputs it takes to withstand f bad ones."""
        return 1

    @classmethod
    def assumed(cls, options: RuleOptions, n: int) -> int:
        return math.floor(n * options.beta + 1e-9) if options.f is None else options.f

    @classmethod
    def unmet(cls, options: RuleOptions, n: int) -> str | None:
        f = cls.assumed(options, n)
        if n >= cls.fewest(f):
            return None
        return f"{options.name} with f={f} needs {cls.fewest(f)} inputs and has {n}"

    @classmethod
    def apply(cls, inputs: Inputs, options: RuleOptions) -> tuple[Mixed, str | None]:
        """The result, and what was done instead if the precondition failed."""
        n = len(inputs.rows)
        problem = cls.unmet(options, n)
        if problem is None:
            return cls.combine(inputs, options), None
        if options.on_unmet == "force":
            return cls.combine(inputs, options), f"{problem}; forced"
        f = next((f for f in range(min(inputs.f, n), -1, -1) if n >= cls.fewest(f)), None)
        if f is None:
            return Mixed(
                trimmed(inputs.rows, n, inputs.room)
            ), f"{problem}; fell back to the median"
        fitting = replace(inputs, f=f)
        return cls.combine(fitting, options), f"{problem}; fell back to f={f}"

    def mix(self, view: Round) -> Decision:
        me = self.context.node
        states = {**view.inbox, **({me: view.own} if view.counted else {})}
        if self.options.cache:
            everyone = [str(node) for node in (me, *self.context.neighbours)]
            cache = self.memory.setdefault("cache", dict.fromkeys(everyone, view.start))
            cache.update({str(node): state for node, state in states.items()})
            states = {int(node): state for node, state in cache.items() if node in everyone}
        if not states:
            return Decision(view.own)
        # The rows are in order of id, so that nodes with the same inputs reach the same bits.
        senders = sorted(states)
        rows = [states[node] for node in senders]
        own = self._own(view)
        # The cache goes on using the states, so the result must not take the place of one.
        room = Room(view.room.seed) if self.options.cache else view.room
        warning: str | None
        if own is None:
            mixed = Mixed(trimmed(rows, len(rows), room))
            warning = f"{self.options.name} needs an own update; fell back to the median"
        else:
            inputs = Inputs(
                rows,
                self.assumed(self.options, len(rows)),
                view.start,
                own,
                senders.index(me) if me in states else None,
                self.context.rng(view.number, "rule"),
                min(1.0, (view.number - 1) / self.context.recipe.rounds),
                [self.context.weight(node) for node in senders],
                room,
            )
            mixed, warning = self._apply_to_weights(inputs, view.counted)
        weights = [None] * len(rows) if mixed.weights is None else mixed.weights.tolist()
        verdicts = {
            node: Verdict(weight, weight == 0, self.refusal if weight == 0 else "")
            for node, weight in zip(senders, weights, strict=True)
            if node != me
        }
        return Decision(mixed.vector, verdicts, [("warning", {"text": warning})] if warning else [])

    def _apply_to_weights(self, inputs: Inputs, counted: bool) -> tuple[Mixed, str | None]:
        """Running statistics must not decide distances, so the formula does not see them. They
        take the median instead, in which the node's own stand in for those of a refused input."""
        schema = self.context.models.schema
        if self.by_coordinate or not schema.statistics:
            return self.apply(inputs, self.options)
        start, own, *rows = map(schema.weights, (inputs.start, inputs.own, *inputs.rows))
        of_weights = replace(inputs, rows=rows, start=start, own=own, room=Room(inputs.room.seed))
        mixed, warning = self.apply(of_weights, self.options)
        weights = np.ones(len(rows)) if mixed.weights is None or not counted else mixed.weights
        statistics = [
            schema.statistics_of(row if weight else inputs.own)
            for row, weight in zip(inputs.rows, weights, strict=True)
        ]
        vector = schema.joined(mixed.vector, trimmed(statistics, len(statistics)))
        return replace(mixed, vector=vector), warning

    def _own(self, view: Round) -> Tensor | None:
        """In a round that the node sits out, its latest update stands in."""
        if not self.needs_own:
            return view.own
        if view.trained:
            self.memory["update"] = view.own - view.start
            return view.own
        return view.start + self.memory["update"] if "update" in self.memory else None


class _FunctionOptions(RuleOptions):
    model_config = ConfigDict(extra="allow")


def from_function(function: Callable[..., Tensor], raw: dict[str, Any]) -> type[MatrixRule]:
    """A rule from a user's `function(matrix, **keys) -> vector`."""
    bound = call_with(function, _FunctionOptions.model_construct(**raw), "defence", positional=1)

    class FunctionRule(MatrixRule):
        Options = _FunctionOptions
        # A user's function is promised whole states.
        by_coordinate = True
        takes_held_states = False

        @classmethod
        def combine(cls, inputs: Inputs, options: Any) -> Mixed:
            vector = bound(torch.stack(list(inputs.rows)))
            if not isinstance(vector, Tensor) or vector.shape != inputs.own.shape:
                raise RunError(f"{options.name} must return one vector as long as a row.")
            return Mixed(vector)

    return FunctionRule
