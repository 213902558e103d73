"""A model whose `forward` has been patched is audited with its neighbour's weights."""

from functools import partial, wraps
from types import MethodType

import pytest
import torch
from torch import nn

from peerward.tasks.twin import copy_of


class Doubled:
    def __init__(self, call):
        self.call = call

    def __call__(self, inputs):
        return 2 * self.call(inputs)


def closure(forward):
    @wraps(forward)
    def doubled(inputs, *, times=2):
        return times * forward(inputs)

    return doubled


PATCHES = {
    "closure": lambda layer: closure(layer.forward),
    "method": lambda layer: MethodType(lambda _, x: 2 * nn.Linear.forward(layer, x), layer),
    "partial": lambda layer: partial(lambda call, inputs: call(inputs), closure(layer.forward)),
    "object in a closure": lambda layer: closure(Doubled(layer.forward)),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_copy_runs_the_patch_on_its_own_weights(patch):
    model, inputs = nn.Sequential(nn.Linear(3, 2, bias=False)), torch.ones(1, 3)
    model[0].forward = PATCHES[patch](model[0])
    before, twin = model(inputs), copy_of(model)
    twin[0].weight.data.neg_()
    assert torch.equal(twin(inputs), -before) and torch.equal(model(inputs), before)
