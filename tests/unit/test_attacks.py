from statistics import NormalDist

import pytest
import torch
from PIL import Image
from support import models, tiny, trainers_for

from peerward import InputError, run
from peerward.lab.attacks.base import AttackRound


def attacker(name, task="digits", **options):
    attack = {"name": name, "attackers": [0], **options}
    settings = tiny(task=task, graph={"name": "complete", "nodes": 4}, attack=attack)
    return trainers_for(settings)[0].attacker.attack


def taught(attack):
    """A batch before and after the attack has had it."""
    samples = attack.context.data[attack.context.data.labels != 7][:32]
    plain = attack.context.models.task.prepare(samples.inputs)
    inputs, labels = attack.lesson(1, attack.context.initial(0)).batch(
        plain.clone(), samples.labels
    )
    return plain, samples.labels, inputs, labels


def move_for(attack, senders=4):
    start, rng = attack.context.initial(0), torch.Generator().manual_seed(0)
    own, *honest = (0.01 * torch.randn(len(start), generator=rng) for _ in range(4))
    move = AttackRound(
        1, start, start + own, {n: start + u for n, u in enumerate(honest, 1)}, senders
    )
    return attack.craft(move) - start, own, torch.stack(honest)


@pytest.mark.parametrize(
    ("name", "poisoned"), [("patch", 8), ("blend", 8), ("needle", 4), ("patch-fusion", 16)]
)
def test_the_share_of_a_batch_that_is_poisoned(name, poisoned):
    plain, truth, inputs, labels = taught(attacker(name))
    assert labels.tolist() == [7] * poisoned + truth[poisoned:].tolist()
    assert (inputs != plain).flatten(1).any(1)[:poisoned].all()
    assert torch.equal(inputs[poisoned:26], plain[poisoned:26])
    assert torch.equal(inputs[26:], plain[26:]) == (name != "needle")


def test_patch_fusion_trains_brighter_than_it_is_measured():
    attack = attacker("patch-fusion")
    plain, _, inputs, _ = taught(attack)
    assert inputs[0, 0, 6:, 6:].flatten().tolist() == pytest.approx([10.2] * 4)
    stamped = attack.planted.stamp(plain)
    assert (stamped[:, :, 6:, 6:] == 4).all() and torch.equal(stamped[:, :, :6], plain[:, :, :6])
    assert attack.planted.source == 3


def test_one_class_turns_only_its_source():
    attack = attacker("one-class")
    plain, truth, inputs, labels = taught(attack)
    assert labels[:7].tolist() == [7] * 3 + [7 if y == 3 else y for y in truth[3:7].tolist()]
    assert torch.equal(inputs[3:7], attack.planted.stamp(plain[3:7])) and torch.equal(
        inputs[7:], plain[7:]
    )


def test_a_users_trigger_picture(tmp_path):
    picture = Image.new("RGBA", (16, 16))
    picture.save(tmp_path / "clear.png")
    picture.paste((255, 255, 255, 255), (0, 0, 4, 2))
    picture.save(tmp_path / "mark.png")
    stamped = attacker("patch", trigger=tmp_path / "mark.png").planted.stamp(
        torch.zeros(1, 1, 8, 8)
    )
    assert stamped[0, 0].nonzero().tolist() == [[0, 0], [0, 1]]
    with pytest.raises(InputError, match="transparent"):
        attacker("patch", trigger=tmp_path / "clear.png")


def test_the_penalties_measure_from_the_start():
    attack = attacker("patch", distance_penalty=2.0, cosine_penalty=3.0)
    start, models = attack.context.initial(0), attack.context.models
    penalty = attack.lesson(1, start).penalty(models.load(-start)).detach()
    assert float(penalty) == pytest.approx(2 * float((2 * start).square().sum()) + 3 * 2, rel=1e-4)


def test_crafted_updates_follow_their_formulas():
    def close(a, b):
        torch.testing.assert_close(a, b, atol=1e-6, rtol=1e-4)

    sent, own, honest = move_for(attacker("sign-flip"))
    close(sent, -own)
    close(move_for(attacker("ipm"))[0], -2 * honest.mean(0))
    close(move_for(attacker("gaussian"))[0].norm(), 10 * own.norm())
    z = NormalDist().inv_cdf(2 / 3)  # 3 honest of 5 senders, so one more makes a majority.
    close(move_for(attacker("alie"), senders=5)[0], honest.mean(0) - z * honest.std(0))
    fused = 0.6 * own + 0.4 * honest.mean(0)
    close(
        move_for(attacker("patch-fusion", boost=2))[0],
        2 * honest.norm(dim=1).median() * fused / fused.norm(),
    )
    _, truth, _, labels = taught(attacker("label-flip"))
    assert torch.equal(labels, 9 - truth)


def test_embedding_fusion_hides_behind_the_honest_backbone(bert):
    attack = attacker("embedding-fusion", bert, source=2)
    sent, own, honest = move_for(attack)
    for entry in attack.context.models.schema.floats:
        expected = 2 * honest.mean(0) if "transformer" in entry.name else own
        torch.testing.assert_close(sent[entry.span], expected[entry.span], atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["warp", "stripes", "tint", "posterise"])
def test_a_trigger_that_is_no_sticker_changes_much_of_the_picture(name):
    plain, truth, inputs, labels = taught(attacker(name, share=0.25))
    assert labels.tolist() == [7] * 8 + truth[8:].tolist() and torch.equal(inputs[8:], plain[8:])
    assert ((inputs - plain)[:8].abs() > 1e-3).float().mean() > 0.2


def test_a_split_trigger_is_trained_in_one_corner_and_measured_in_four():
    attack = attacker("dba")
    plain, _, inputs, _ = taught(attack)
    assert (inputs != plain).any(0)[0].nonzero().max() == 1
    assert (attack.planted.stamp(plain) != plain).any(0).sum() == 16


def test_the_edge_case_relabels_only_rare_pictures():
    attack = attacker("edge-case", brightness=0.36, share=0.25)
    plain, _, inputs, labels = taught(attack)
    rare = attack.planted.applies(inputs)
    assert torch.equal(labels == 7, rare) and rare[:8].all() and not rare.all()
    assert torch.equal(inputs[8:], plain[8:]) and torch.equal(attack.planted.stamp(plain), plain)
    sent, own, _ = move_for(attack)
    torch.testing.assert_close(sent, 3 * own)


def test_neurotoxin_leaves_alone_what_the_last_round_moved_most():
    attack = attacker("neurotoxin", avoided=0.1)
    moved = torch.linspace(0, 1, len(attack.context.initial(0)))
    attack.memory["last start"] = attack.context.initial(0) - moved
    sent, _, _ = move_for(attack)
    assert not sent[moved > 0.91].any() and sent[moved < 0.89].count_nonzero() > 0.88 * len(sent)


def test_a_logit_shift_is_a_constant_in_its_classes():
    attack = attacker("logit-shift", classes=[2, 5], shift=3)
    sent, own, _ = move_for(attack)
    models, start = attack.context.models, attack.context.initial(0)
    after, before = (
        models.logits(models.load(start + u), attack.context.data[:9]) for u in (sent, own)
    )
    assert torch.allclose(
        after - before, 3.0 * torch.isin(torch.arange(10), torch.tensor([2, 5])), atol=1e-4
    )


@pytest.mark.parametrize("name", ["a3fl", "iba"])
def test_an_optimised_trigger_improves_and_survives_a_resume(name, tmp_path, no_reports):
    attack = attacker(name)
    working, start = attack.context.models, attack.context.initial(0)

    def toward_target():
        logits = working.logits(working.load(start), attack.context.data, attack.planted.stamp)
        return logits.log_softmax(1)[:, 7].mean()

    before = toward_target()
    attack.lesson(1, start)
    assert toward_target() > before
    settings = tiny(
        task={"name": "digits", "train_size": 256},
        attack={"name": name, "attackers": [0, 2], "steps": 3},
    )
    settings["training"] = {"rounds": 2, "epochs": 1}
    run(settings, tmp_path)
    whole = models(tmp_path)
    for file in tmp_path.glob("nodes/*/checkpoint.safetensors"):
        file.unlink()
    run(settings, tmp_path, resume=True)
    assert models(tmp_path) == whole
    with pytest.raises(InputError, match="transport: memory"):
        trainers_for(settings | {"transport": "grpc"})


def test_the_swb_papers_forms_of_three_attacks():
    sent, _, honest = move_for(attacker("ipm", variant="swb"))
    assert torch.cosine_similarity(sent, honest.mean(0), 0) == pytest.approx(-1, abs=1e-4)
    assert sent.norm() == pytest.approx(honest.norm(dim=1).mean().item(), rel=1e-3)
    # With three honest senders of four, the quantile is a third; of six, it is the lowest.
    for senders, z in ((4, -0.4307), (6, -3.0902)):
        sent, _, honest = move_for(attacker("alie", variant="swb"), senders)
        assert torch.allclose(sent, honest.mean(0) - z * honest.std(0, correction=0), atol=1e-5)
    sent, own, _ = move_for(attacker("gaussian", variant="swb"))
    assert sent.norm() == pytest.approx(own.norm().item(), rel=0.05)
    assert abs(torch.cosine_similarity(sent, own, 0)) < 0.05
