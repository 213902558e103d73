"""The Hugging Face Trainer as a peer: mixed precision, restarts, and sites that differ."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from language import rows as questions
from language import tiny_llama
from lone_sites import alone, cross_entropy, deliver, flat, lone_site, train
from peft import LoraConfig, get_peft_model
from scripts import sites
from torch import nn
from user_models import Custom, X, Y, mlp

import peerward
from peerward import InputError

WORDS = ["apple", "saw", "wave", "old pear", "red axe", "big reef", "a plum"]


def classifier(bert, **config):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert["model"])
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    rows = [{**tokenizer(WORDS[n % 7]), "labels": n % 7 % 3} for n in range(52)]
    return load(bert["model"], **config or {"num_labels": 3}), tokenizer, rows


def causal_with_lora(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="</s>")
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = []
    for row in questions(64):
        prompt, answer = (tokenizer(row[key])["input_ids"] for key in ("instruction", "output"))
        rows.append(
            {"input_ids": [*prompt, *answer, 1], "labels": [-100] * len(prompt) + [*answer, 1]}
        )
    adapters = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return get_peft_model(base, adapters), tokenizer, rows


def trainer_of(parts, folder, callbacks, collator=None, **settings):
    model, tokenizer, rows = parts
    usual = {"learning_rate": 0.01, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), report_to=[], **usual | settings)
    data = {"train_dataset": rows, "eval_dataset": rows[:9], "processing_class": tokenizer}
    return transformers.Trainer(model, arguments, collator, callbacks=callbacks, **data)


class Neighbours(transformers.TrainerCallback):
    """Node 1 sends the node's own update. From round 3, node 2 sends it with its last layers
    negated."""

    def __init__(self, peer_callback, negated):
        self.own, self.negated = peer_callback, negated

    def on_epoch_end(self, args, state, control, model, **_):
        peer = self.own.peer
        honest = peer.node.schema.read(model).vector
        hostile = honest.clone()
        for entry in peer.node.schema.floats if peer.round >= 2 else ():
            hostile[entry.span] *= -1 if self.negated in entry.name else 1
        deliver(peer, honest, 1), deliver(peer, hostile, 2)


@pytest.mark.parametrize("kind", ["classifier", "causal"])
def test_a_hostile_neighbour_gets_the_same_verdict_with_bf16(tmp_path, bert, kind):
    found = {}
    folder = tiny_llama(tmp_path)["model"]
    for bf16 in (False, True):
        parts = classifier(bert) if kind == "classifier" else causal_with_lora(folder)
        collator = None if kind == "classifier" else transformers.DataCollatorForSeq2Seq(parts[1])
        callback = peerward.PeerCallback(lone_site(tmp_path / str(bf16), 2))
        neighbours = Neighbours(
            callback, "pre_classifier.weight" if kind == "classifier" else "lora_B"
        )
        trainer = trainer_of(parts, tmp_path, [neighbours, callback], collator, bf16=bf16)
        trainer.train()
        assert (trainer.accelerator.mixed_precision == "bf16") == bf16
        found[bf16] = {node: verdict.reason for node, verdict in callback.verdicts.items()}
    assert found[True] == found[False] and not found[True][1] and found[True][2]


@pytest.mark.parametrize("needs_it", [False, True])
def test_a_model_with_its_own_autocast_is_audited_on_each_neighbours_weights(tmp_path, needs_it):
    cast = torch.autocast("cpu")(lambda self, x: self.net(x.bfloat16() if needs_it else x).float())
    torch.manual_seed(0)
    model, batches = Custom(cast, net=mlp()), list(zip(X.split(30), Y.split(30), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with peerward.join(model, lone_site(tmp_path, 2), audit=batches, loss=cross_entropy) as peer:
        for _ in range(2):
            train(model, optimizer, batches)
            deliver(peer, flat(model), 1), deliver(peer, flat(model), 2)
            peer.sync()
        train(model, optimizer, batches)
        hostile = copy.deepcopy(model)
        hostile.net[2].weight.data.neg_()
        deliver(peer, flat(model), 1), deliver(peer, flat(hostile), 2)
        with torch.autocast("cpu"):
            assert [verdict.refused for verdict in peer.sync().values()] == [False, True]
            assert torch.is_autocast_enabled("cpu")


class Killed(Exception):
    pass


class Watch(transformers.TrainerCallback):
    """Stops the run at a step, or just after the round at a step."""

    def __init__(self, at=None, after_round=None):
        self.at, self.after_round = at, after_round

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.at:
            raise Killed

    def on_epoch_end(self, args, state, control, **_):
        if state.global_step == self.after_round:
            raise Killed


def run(bert, folder, every=None, kill=None, resume=None, **settings):
    """An epoch has four steps, of which the last is short."""
    callback = peerward.PeerCallback(alone(folder / "run"), every=every)
    settings = {"num_train_epochs": 4, "gradient_accumulation_steps": 2} | settings
    trainer = trainer_of(classifier(bert), folder, [callback, kill or Watch()], **settings)
    try:
        trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))
    except Killed:
        callback.peer.close(finished=False)
    return trainer


@pytest.mark.parametrize(
    ("every", "kill_at", "resume"),
    [
        (None, 14, 3),
        (None, 10, 6),
        (None, 14, 12),
        (None, 11, 9),
        (5, 12, None),
        (5, 12, 3),
        (5, 12, 9),
        (5, 16, 12),
    ],
)
def test_a_restart_from_any_checkpoint_ends_as_the_unbroken_run(
    tmp_path, bert, every, kill_at, resume
):
    saving = {"save_strategy": "steps", "save_steps": 3}
    whole = run(bert, tmp_path / "whole", every)
    run(bert, tmp_path / "broken", every, Watch(kill_at), **saving)
    resumed = run(bert, tmp_path / "broken", every, resume=resume, **saving)
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert (resumed.state.global_step, resumed.state.epoch) == (16, 4)


@pytest.mark.parametrize("kill", [Watch(at=10), Watch(after_round=4), Watch(after_round=12)])
def test_a_restart_keeps_the_best_checkpoint(tmp_path, bert, kill):
    """The highest loss counts as best, so that the best checkpoint is the first."""
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}
    whole = run(bert, tmp_path / "whole", **settings)
    run(bert, tmp_path / "broken", kill=kill, **settings)
    resumed = run(bert, tmp_path / "broken", **settings)
    assert Path(resumed.state.best_model_checkpoint).name == "checkpoint-4"
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_it_says_that_closing_takes_the_place_of_the_trainers_best_model(tmp_path, bert, capsys):
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    for closing_rounds in (0, 2):
        site = alone(tmp_path / str(closing_rounds), closing_rounds=closing_rounds)
        trainer_of(classifier(bert), tmp_path, [peerward.PeerCallback(site)], **settings).train()
        assert ("one model, which takes its place" in capsys.readouterr().err) == closing_rounds / 2


def test_a_second_train_says_that_nothing_is_left_and_does_not_pass_for_another(
    tmp_path, bert, capsys
):
    trainer = run(bert, tmp_path)
    first = flat(trainer.model)
    trainer.train()
    assert "nothing is left to train" in capsys.readouterr().err
    assert torch.equal(flat(trainer.model), first)
    with pytest.raises(InputError, match=r"Nothing is left to train.*learning rate"):
        run(bert, tmp_path, learning_rate=0.5)
    model, tokenizer, rows = classifier(bert)
    callbacks = [peerward.PeerCallback(alone(tmp_path / "run"))]
    with pytest.raises(InputError, match=r"Nothing is left to train.*its data"):
        trainer_of((model, tokenizer, rows[:20]), tmp_path, callbacks).train()


def test_the_trainer_is_refused_under_privacy_before_it_trains(tmp_path, bert):
    site = alone(tmp_path, privacy={"epsilon": 8, "audit_is_public": True})
    trainer = trainer_of(classifier(bert), tmp_path, [peerward.PeerCallback(site)])
    with pytest.raises(InputError, match="cannot train under 'privacy'"):
        trainer.train()
    assert not trainer.state.global_step


def with_lora(bert, **settings):
    adapters = LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], **settings)
    return {"model": get_peft_model(classifier(bert)[0], adapters)}


def with_labels(bert, *names, **config):
    return {"model": classifier(bert, id2label=dict(enumerate(names)), **config)[0]}


def with_tokenizer(bert, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert["model"])
    tokenizer.add_tokens(settings["added"])
    return {"model": classifier(bert)[0], "tokenizer": tokenizer}


def plain(activation=nn.ReLU, classes=("ash", "elm", "oak")):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(X, Y)
    data.classes, data.class_to_idx = list(classes), {}
    return {"model": nn.Sequential(nn.Linear(8, 4), activation(), nn.Linear(4, 3)), "audit": data}


PAIRS = {
    "class 0 is '[ab]'": lambda bert: [with_labels(bert, *names) for names in ("abc", "bac")],
    "lora_alpha": lambda bert: [with_lora(bert, lora_alpha=alpha) for alpha in (8, 32)],
    "use_rslora": lambda bert: [with_lora(bert, use_rslora=flag) for flag in (False, True)],
    "tokenizer is": lambda bert: [with_tokenizer(bert, added=w) for w in (["x", "y"], ["y", "x"])],
    "config.n_heads": lambda bert: [with_labels(bert, *"abc", n_heads=count) for count in (2, 4)],
    "layer 1 is": lambda _: [plain(nn.ReLU), plain(nn.Tanh)],
    "class 1 is": lambda _: [plain(), plain(classes=("ash", "oak"))],
}


def join_both(pair, out):
    def start(site, arguments):
        try:
            with peerward.join(site=site | {"out": out}, **arguments) as peer:
                return list(peer.sync())
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, sites(2, defence="mean"), pair))


@pytest.mark.parametrize("message", PAIRS)
def test_sites_whose_tensors_mean_other_things_are_both_told(tmp_path, bert, message):
    for error in join_both(PAIRS[message](bert), tmp_path):
        assert re.search(f"No neighbour agrees.*({message})", str(error))


def test_what_only_training_uses_or_only_one_site_knows_is_no_difference(tmp_path, bert):
    pair = [with_labels(bert, *"ABC", dropout=0.3), with_labels(bert, *"abc")]
    pair[0]["tokenizer"] = classifier(bert)[1]
    assert join_both(pair, tmp_path) == [[1], [0]]


def test_a_checkpoint_is_not_loaded_under_another_scaling(tmp_path, bert):
    with peerward.join(site=alone(tmp_path), **with_lora(bert, lora_alpha=8)) as peer:
        peer.sync()
    with pytest.raises(InputError, match=r"lora_alpha.* was '1' and is now '4'"):
        peerward.join(site=alone(tmp_path), **with_lora(bert, lora_alpha=32))
