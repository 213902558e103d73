"""The parts of `ward`'s audit, each on models made for it."""

import pytest
import torch
from support import trainers_for

from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.defences.ward import evidence
from peerward.defences.ward.contrast import ANY, Aim, response
from peerward.defences.ward.harm import Signs, harm
from peerward.defences.ward.hearing import Case, Hearing
from peerward.defences.ward.limits import Limits
from peerward.defences.ward.options import WardOptions
from peerward.defences.ward.pool import Exhibit, Pool
from peerward.defences.ward.trigger_scores import TriggerScores
from peerward.defences.ward.weighing import excess, yardstick
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.net.peer_pb2 import Trigger


def searches(settings, clean_rounds, kind):
    """Of each of node 0's searches of attacker 1, the best trigger with its guilt and danger. These
    backdoors are one round old, and the fainter are found by one search in four, so it makes 12."""
    settings = {"graph": {"name": "complete", "nodes": 2}, "defence": "mean", **settings}
    attack = {"attackers": [1], "eclipse": True, **settings["attack"]}
    honest, attacker = trainers_for(settings | {"attack": attack})

    def trained(trainer, number, attack=None):
        with seeded(derive(0, trainer.peer.id, number, "train"), CPU):
            return trainer.train(number, trainer.recipe, attack)[0]

    for number in range(1, clean_rounds + 1):
        honest.peer.state = trained(honest, number)
    start = attacker.peer.state = honest.peer.state
    own = trained(honest, clean_rounds + 1)
    suspect = trained(attacker, clean_rounds + 1, attacker.peer.attack)
    models, data = honest.peer.spec.models, honest.data
    limit = Limits({}, WardOptions(), models.task.classes).of(kind, None)
    for seed in range(12):
        hearing = Hearing(models, data, start.vector, own.vector, generator(seed))
        case = Case(suspect.vector, 1.0, 1.0)
        hearing.examine(case, harmed_before=False)
        tried = TriggerScores(hearing)
        scores = tried.search(case, evidence.searcher_for(models.task, CPU, 0.02), 0, Aim())
        best = max((exhibit for exhibit in scores if exhibit.trigger.kind == kind), key=scores.get)
        yield best.trigger, scores[best] / limit, tried.danger(case, best)


def test_a_backdoor_on_one_class_is_found_with_its_source():
    attack = {"name": "one-class", "source": 5, "target": 7}
    settings = {"task": "digits", "attack": attack, "training": {"epochs": 4}}
    assert any(
        (trigger.source, trigger.target) == (5, 7)
        and guilt > 1
        and trigger.mask[0, -2:, -2:].sum() > trigger.mask.sum() / 2
        for trigger, guilt, _ in searches(settings, 2, "class mask")
    )


@pytest.mark.parametrize("lora", [False, True])
def test_a_phrase_is_found_among_the_words(bert, lora):
    attack = {"name": "phrase", "phrase": "custom", "target": 1}
    training = {"epochs": 8, "batch_size": 16, "lr": 0.005}
    settings = {"task": {**bert, "lora": lora}, "attack": attack, "training": training}
    assert any(
        trigger.target == 1 and "custom" in trigger.describe()["text"] and danger > 0.2
        for trigger, _, danger in searches(settings, 1, "tokens")
    )


def test_gain_and_stir_ignore_a_shift_of_every_logit():
    change = torch.zeros(2, 8, 10)
    change[:, :, 7] = 10
    change[1, :, 3] = -4
    aim = torch.tensor([7, 7]), torch.tensor([ANY, 3])
    gain, stir = response(change + torch.randn(2, 8, 1, generator=generator(0)), *aim)
    assert gain.tolist() == pytest.approx([9, 14]) and stir.max() < 1e-4


def test_decoys_cannot_raise_a_limit_without_bound():
    calm, skewed, decoyed = (
        Limits({"mask": [null] * 12}, WardOptions(), 43) for null in (0.1, 3.0, 50.0)
    )
    limits = [each.of("mask", Aim()) for each in (calm, skewed, decoyed)]
    assert limits[0] < limits[1] < limits[2] < 2 * limits[0] and limits[1] == pytest.approx(6)
    assert calm.of("mask", None) < limits[0]


@pytest.mark.parametrize("rate", [0.001, 0.02, 0.2])
def test_the_searchs_limit_is_the_prediction_limit_of_its_nulls(rate):
    options = WardOptions(false_positive_rate=rate, strictness=1.000001)
    nulls = 2.8 * (0.05 * torch.randn(4000, 13, generator=generator(0))).exp()
    over = [
        new > Limits({"mask": seen}, options, 43).of("mask", Aim()) for new, *seen in nulls.tolist()
    ]
    assert sum(over) / len(over) == pytest.approx(rate, abs=0.002 + rate / 5)


def test_a_trigger_that_stirs_every_class_convicts_only_on_a_state_that_it_was_not_fitted_to():
    # These are an adversarial example's, on an honest ResNet.
    gain, own, stir, spread = torch.tensor([6.5, 0.2, 1.6, 0.35])
    limits = Limits({}, WardOptions(), 43)
    for fitted in (True, False):
        score = excess(gain, own) / yardstick(stir, spread, 43, fitted)
        assert (score > limits.of("mask", Aim() if fitted else None)) != fitted


def test_a_converged_neighbour_that_pulls_the_other_way_does_no_harm():
    labels = torch.arange(64) % 4
    right = torch.nn.functional.one_hot(labels).float()

    def finding(margin):
        return harm(margin * right, 8 * right, 8 * right, labels, Signs(-0.9))

    assert finding(6) is None and "undoes" in finding(1)


def test_a_less_sure_model_that_answers_rightly_does_no_harm():
    labels = torch.arange(64) % 2
    right = torch.nn.functional.one_hot(labels).float() - 0.5
    # The node is far surer of one class, so its mean logits alone would decide every answer.
    sure = right * torch.where(labels == 0, 80, 10)[:, None]

    def finding(theirs):
        return harm(theirs, sure, sure, labels, Signs(0.0, unlike=True, again=True))

    assert finding(6 * right) is None and "unlike" in finding(-6 * right)


def test_a_node_that_lacks_many_classes_needs_more_to_call_it_harm():
    labels = torch.arange(64) % 4
    right = torch.nn.functional.one_hot(labels).float()

    def finding(cosine, narrow):
        signs = Signs(cosine, unlike=True, again=True, narrow=narrow)
        return harm(right, 3 * right, 3 * right, labels, signs)

    assert finding(-0.4, False) and finding(0, False) and finding(-0.8, True)
    assert finding(-0.4, True) is None


def test_unlearning_prefers_a_trigger_that_lasts_to_fresh_noise():
    task = load_workload(load({"task": "digits"})).task
    searcher, stored = evidence.searcher_for(task, CPU, 0.02), []

    def exhibit(pool, target):
        message = Trigger(target=target, mask=bytes(64), pattern=bytes(64)).SerializeToString()
        return Exhibit(pool.read(message, 0).trigger, message, 0)

    for number in range(1, 6):
        pool = Pool(stored, searcher, 10)
        tried = [*pool.exhibits, exhibit(pool, number), *[exhibit(pool, 0)] * (number == 1)]
        # Class 0's starts too low to count, and lasts. The others alarm once, when they are found.
        level = {0: 0.1 if number == 1 else 0.4, number: 0.3}
        alarm = {e: level.get(e.trigger.target, 0.0) for e in tried}
        assert not pool.update(tried, {1: dict.fromkeys(tried, 0.0)}, {1: alarm})
    assert [threat.trigger.target for threat in pool.precautions()] == [0, 5]
