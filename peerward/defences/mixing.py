"""Runs any rule on a round's states, and keeps what it returns fit to load into a model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from peerward.core.blocks import NO_ROOM, Room, as_state, weighted_sum
from peerward.core.errors import RunError
from peerward.core.state import Entry, Schema
from peerward.defences.base import Decision, Round, Rule


def unchanged_buffers(schema: Schema, before: Tensor, after: Tensor) -> list[str]:
    """Buffers that training leaves alone: masks, constants and frozen running statistics."""
    return [e.name for e in schema.buffers if torch.equal(before[e.span], after[e.span])]


def mix(rule: Rule, schema: Schema, view: Round, constants: Collection[str]) -> Decision:
    """The buffers named in `constants` stay the node's own, both in the states that the rule
    audits and in its result, so that neither a neighbour nor rounding can move them."""
    entries, room = [entry for entry in schema.buffers if entry.name in constants], view.room
    inbox = {node: with_own(state, view.own, entries, room) for node, state in view.inbox.items()}
    given = replace(view, inbox=inbox)
    decision = rule.mix(given if rule.takes_held_states else _widened(rule, given))
    if decision.vector.shape != view.own.shape:
        raise RunError("The rule must return one vector as long as the node's own state.")
    vector = schema.repair(as_state(decision.vector, view.own, room.seed))
    return replace(decision, vector=with_own(vector, view.own, entries, room))


def _widened(rule: Rule, view: Round) -> Round:
    widen = rule.context.models.widened
    own = widen(view.own)
    inbox = view.inbox if own is view.own else _WhenRead(view.inbox, widen)
    return replace(view, start=widen(view.start), own=own, inbox=inbox, room=NO_ROOM)


class _WhenRead(Mapping[int, Tensor]):
    """States that are converted as they are read, so that a rule need hold only one at a time."""

    def __init__(self, states: Mapping[int, Tensor], convert: Callable[[Tensor], Tensor]) -> None:
        self._states, self._convert = states, convert

    def __getitem__(self, node: int) -> Tensor:
        return self._convert(self._states[node])

    def __iter__(self) -> Iterator[int]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)


def moved(
    schema: Schema, vector: Tensor, start: Tensor, end: Tensor, share: float, seed: int
) -> Tensor:
    """The vector plus a share of the move from `start` to `end`, but for running statistics."""
    room = Room(seed, schema.blank(vector.device))
    result = weighted_sum([end, start, vector], [share, -share, 1], room)
    for entry in schema.statistics:
        result[entry.span] = vector[entry.span]
    return result


def with_own(vector: Tensor, own: Tensor, entries: list[Entry], room: Room = NO_ROOM) -> Tensor:
    if differing := [e for e in entries if not torch.equal(vector[e.span], own[e.span])]:
        vector = room.editable(vector)
        for entry in differing:
            vector[entry.span] = own[entry.span]
    return vector
