"""Rounds a state whose vector has more bits than some of its tensors, or than the wire."""

import torch
from torch import Tensor

from peerward.core.blocks import Room, as_state
from peerward.core.state import Schema


def for_model(schema: Schema, vector: Tensor, room: Room) -> Tensor:
    """The vector as a model of several dtypes can hold it, rounded without bias."""
    if schema.is_uniform:
        return vector
    vector = room.editable(vector)
    for entry in schema.floats:
        like = vector.new_empty(0, dtype=entry.dtype)
        vector[entry.span] = as_state(vector[entry.span], like, room.seed)
    return vector


def for_wire(vector: Tensor, seed: int) -> Tensor:
    """The vector on bfloat16's values. Rounding to the nearest would leave neighbours that keep
    averaging one step apart for good."""
    return as_state(vector, vector.new_empty(0, dtype=torch.bfloat16), seed).to(vector.dtype)


def dropped_by_wire(schema: Schema, vector: Tensor) -> Tensor:
    """It is zero for running statistics, where adding it back could make a variance negative."""
    dropped = vector.bfloat16().to(vector.dtype).neg_().add_(vector)
    for entry in schema.statistics:
        dropped[entry.span] = 0
    return dropped
