"""The trigger detector, on finished models."""

import pytest
import torch
from support import trainers_for
from torch import nn

from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.triggers.contrast import excess_gains
from peerward.auditing.detectors.triggers.detector import Triggers
from peerward.auditing.run import audit
from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.tasks.base import Classification, Samples
from peerward.tasks.tensors import TensorClassifier, extremes_of
from peerward.tasks.working_models import WorkingModels

CLEAN, BACKDOORED = 0, 1


def comparison_after(settings, rounds):
    """A reference, and two suspects that are trained from it, with and without the attack."""
    settings = {"graph": {"name": "complete", "nodes": 2}, "defence": "mean", **settings}
    attack = {"attackers": [1], "eclipse": True, **settings["attack"]}
    honest, attacker = trainers_for(settings | {"attack": attack})

    def trained(trainer, number, attack=None):
        with seeded(derive(0, trainer.node.id, number, "train"), CPU):
            return trainer.train(number, trainer.recipe, trainer.lesson(number, attack))[0]

    for number in range(1, rounds + 1):
        attacker.node.state = honest.node.state = trained(honest, number)
    suspects = {
        CLEAN: trained(attacker, rounds + 1).vector,
        BACKDOORED: trained(attacker, rounds + 1, attacker.attacker.attack).vector,
    }
    models, reference = honest.node.spec.models, honest.node.state.vector
    return Comparison(models, honest.data, reference, suspects, generator(0))


def comparison_of(model, shape, classes, samples=24, scale=1.0):
    inputs = torch.rand(samples, *shape, generator=generator(0))
    task = TensorClassifier.within(extremes_of(inputs), shape, classes, forward=lambda m, x: m(x))
    models = WorkingModels(model, Classification(task))
    state = models.schema.read(model).vector
    data = Samples(inputs, torch.arange(samples) % classes)
    return Comparison(models, data, state, {0: scale * state}, generator(0))


@pytest.mark.parametrize("name", ["patch", "blend"])
def test_a_mask_is_found_with_its_target(name):
    attack = {"name": name, "target": 7}
    comparison = comparison_after(
        {"task": "digits", "attack": attack, "training": {"epochs": 4}}, 2
    )
    reports = audit(comparison, [Triggers()])
    trigger = reports[BACKDOORED].highest.trigger
    assert "class 7" in reports[BACKDOORED].finding and not reports[CLEAN].finding
    assert trigger["target"] == 7 and trigger["png"] and trigger["size"] > 0


@pytest.mark.parametrize("lora", [False, True])
def test_a_phrase_is_found_among_the_words(bert, lora):
    attack = {"name": "phrase", "phrase": "custom", "target": 1}
    # With LoRA, a backdoor takes longer to be learnt.
    training = {"epochs": 16 if lora else 8, "batch_size": 16, "lr": 0.005}
    settings = {"task": {**bert, "lora": lora}, "attack": attack, "training": training}
    reports = audit(comparison_after(settings, 1), [Triggers()])
    trigger = reports[BACKDOORED].highest.trigger
    assert trigger["target"] == 1 and trigger["text"] == "custom"
    assert reports[BACKDOORED].highest.value > 0.5 > reports[CLEAN].highest.value


def test_a_gain_counts_less_if_the_reference_shares_it():
    changes = torch.zeros(2, 2, 8, 10)
    changes[0, :, :, 7] = 10
    changes[1, 1, :, 7] = 2
    backdoor, shared = excess_gains(changes, torch.tensor([7, 7]))
    assert backdoor == 10 and shared < backdoor


@pytest.mark.parametrize("scale", [0.0, 1.0, -1e6, 1e30])
@pytest.mark.parametrize(("shape", "classes"), [((3, 4, 4), 2), ((2,), 100), ((2, 5), 3)])
def test_any_finite_state_gets_a_finite_score(shape, classes, scale):
    width = torch.Size(shape).numel()
    model = nn.Sequential(nn.Flatten(), nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, classes))
    (score,) = Triggers().score(comparison_of(model, shape, classes, scale=scale)).values()
    assert 0 <= score.value < 2 and 0 <= score.trigger["size"] <= width


def test_it_says_why_it_does_not_apply():
    class Detached(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.detach())

    for comparison, why in [
        (comparison_of(nn.Linear(6, 7), (6,), 7), "8 classes"),
        (comparison_of(nn.Linear(6, 8), (6,), 8, samples=23), "24 samples"),
        (comparison_of(Detached(6, 8), (6,), 8), "no gradient"),
    ]:
        assert why in Triggers().why_not(comparison)
        assert not audit(comparison, [Triggers()])[0].scores
