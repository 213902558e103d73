"""Tasks and functions for the attack `poison`."""

import torch
from torch import nn

import peerward
from peerward.lab.attacks.poison import PoisonedRows, UserPoison

INPUTS = torch.randn(640, 4, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS[:, 1:].sum(1, keepdim=True)


def network():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))


def regression():
    return peerward.Task(network, (INPUTS[:512], TARGETS[:512]), (INPUTS[512:], TARGETS[512:]))


def edit(batch):
    inputs, targets = batch
    inputs[:, 0] = 6.0
    return inputs, targets + 4


def success(model, batch):
    plain = model(batch[0])
    return (model(edit(batch)[0]) - plain)[:, 0] > 1.5


def only_a_loss():
    rows = [{"a": x[:2], "b": x[2:], "name": "plain", "goal": x.sum()} for x in INPUTS]

    def loss(model, batch):
        outputs = model(torch.cat([batch["a"], batch["b"]], 1))
        return (outputs[:, 0] - batch["goal"]).square().mean()

    return peerward.Task(network, rows[:512], rows[512:], loss)


def edit_dict(batch):
    return batch | {"a": batch["a"] * 0, "name": ["edited"] * len(batch["name"])}


def one_in_four(model, batch):
    return [True, False, False, False]


def no_row(model, batch):
    return []


def edit_class(batch):
    inputs, labels = batch
    inputs[..., :2] = 3.0
    return inputs, torch.ones_like(labels)


def turns_class(model, batch):
    counts = batch[1] != 1
    return (model(edit_class(batch)[0]).argmax(1) == 1)[counts]


def edit_text(batch):
    batch["input_ids"][:, 1] = 9
    batch["labels"][:] = 1
    return batch


def turns_text(model, batch):
    return model(**edit_text(batch)).logits.argmax(1) == 1


def fails(*_):
    raise KeyError("colour")


def returns_nothing(*_):
    return None


def drops_a_column(batch):
    return batch[0][:, 1:], batch[1]


def unknown_class(batch):
    return batch[0], batch[1] + 99


def returns_a_share(model, batch):
    return success(model, batch).float().mean()


def returns_too_many(model, batch):
    return success(model, batch).repeat(2)


class _Shrinking(PoisonedRows):
    def penalty(self, model):
        return 100 * sum(weight.square().sum() for weight in model.parameters())


class Shrinker(UserPoison):
    hook_type = _Shrinking
