"""The simulator's training as one batch, which it uses on a GPU, beside one node after another."""

import pytest
import torch
from plugins import points
from stacked_rounds import simulated
from support import tiny
from torch import nn
from user_models import Custom

import peerward
from peerward.lab import cohort

TWO_ROUNDS = {"rounds": 2, "epochs": 2, "batch_size": 16}
PICTURES = {"name": "digits", "train_size": 300, "test_size": 32}


def agree(settings):
    """Returns the widths of the batches."""
    *alone, _ = simulated(settings, is_batched=False)
    *batched, widths = simulated(settings, is_batched=True)
    torch.testing.assert_close(batched, alone, rtol=1e-4, atol=2e-5)
    return widths


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_uneven_shards_and_an_attacker_agree_to_rounding(optimizer):
    training = TWO_ROUNDS | {"optimizer": optimizer, "lr_decay": 0.5, "same_init": False}
    attack, shards = {"name": "patch", "attackers": [1]}, {"name": "dirichlet", "alpha": 1}
    assert agree(tiny(task=PICTURES, partition=shards, attack=attack, training=training)) == [4, 4]


def classifier(own_task, build):
    return own_task(lambda: peerward.classifier(build, points(203), points(30, seed=9)))


def test_running_statistics_and_frozen_and_tied_weights_agree(own_task):
    def build():
        first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8)
        second.weight = first.weight
        frozen = nn.Linear(8, 8).requires_grad_(False)
        return nn.Sequential(frozen, first, nn.BatchNorm1d(8), nn.Tanh(), second, nn.Linear(8, 3))

    assert agree(tiny(task=classifier(own_task, build), training=TWO_ROUNDS)) == [4, 4]


def test_what_cannot_be_batched_trains_alone(own_task):
    def branching(self, inputs):
        return self.net(inputs if inputs.mean() > 0 else -inputs)

    task = classifier(own_task, lambda: Custom(branching, net=nn.Linear(8, 3)))
    assert agree(tiny(task=task, training=TWO_ROUNDS)) == []
    attack = {"name": "patch", "attackers": [1], "distance_penalty": 0.1}
    assert agree(tiny(task=PICTURES, attack=attack, training=TWO_ROUNDS)) == [3, 3]


def test_nodes_that_do_not_fit_in_one_batch_go_in_several(monkeypatch):
    monkeypatch.setattr(cohort, "_MEMORY", 10_000_000)
    graph = {"name": "ring", "nodes": 30}
    widths = agree(
        tiny(task=PICTURES, graph=graph, training=TWO_ROUNDS | {"optimizer": "sgd", "rounds": 1})
    )
    assert sum(widths) == 30 and len(widths) > 1
