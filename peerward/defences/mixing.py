"""Runs any rule on a round's states, and keeps what it returns fit to load into a model."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from peerward.core.errors import RunError
from peerward.core.state import Entry, Schema
from peerward.defences.base import Decision, Round, Rule


def unchanged_buffers(schema: Schema, before: Tensor, after: Tensor) -> list[str]:
    """Buffers that training leaves alone: masks, constants and frozen running statistics."""
    return [e.name for e in schema.buffers if torch.equal(before[e.span], after[e.span])]


def mix(rule: Rule, schema: Schema, view: Round, constants: Collection[str]) -> Decision:
    """The buffers named in `constants` stay the node's own, both in the states that the rule
    audits and in its result, so that neither a neighbour nor rounding can move them."""
    entries = [entry for entry in schema.buffers if entry.name in constants]
    inbox = {node: with_own(state, view.own, entries) for node, state in view.inbox.items()}
    decision = rule.mix(replace(view, inbox=inbox))
    if decision.vector.shape != view.own.shape:
        raise RunError("The rule must return one vector as long as the node's own state.")
    vector = schema.repair(as_state(decision.vector, view.own))
    return replace(decision, vector=with_own(vector, view.own, entries))


def moved(schema: Schema, vector: Tensor, start: Tensor, end: Tensor, share: float) -> Tensor:
    """The vector plus a share of the move from `start` to `end`, but for running statistics."""
    result = vector.add(end - start, alpha=share)
    for entry in schema.statistics:
        result[entry.span] = vector[entry.span]
    return result


def as_state(vector: Tensor, like: Tensor) -> Tensor:
    """A rule's or an attack's result, in the form in which states are kept."""
    return vector.detach().to(like).flatten().contiguous()


def with_own(vector: Tensor, own: Tensor, entries: list[Entry]) -> Tensor:
    if differing := [e for e in entries if not torch.equal(vector[e.span], own[e.span])]:
        vector = vector.clone()
        for entry in differing:
            vector[entry.span] = own[entry.span]
    return vector
