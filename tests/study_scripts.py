"""Users' scripts that take part in a study, for tests to run in processes of their own."""

import asyncio
import os
import signal
import time
from pathlib import Path

import torch
from consortium import cross_entropy
from lone_sites import train
from plugins import points
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import peerward


def network(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, classes))


def site_script(
    site,
    part=0,
    rounds=6,
    pauses=(),
    scores=None,
    killed_after=0,
    linger=0,
    classes=3,
    last_score=None,
    **more,
):
    """It sleeps for `pauses[n]` in round n + 1, and reports `scores[n]`, or the last, after it."""
    model, seen, kept = network(classes), [], {}
    loader = DataLoader(TensorDataset(*points(96, seed=part)), 32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with peerward.join(
        model, site, audit=loader, loss=cross_entropy, keep=optimizer, **more
    ) as peer:
        while peer.round < rounds and not peer.should_stop:
            train(model.train(), optimizer, loader)
            time.sleep(pauses[min(peer.round, len(pauses) - 1)] if pauses else 0)
            verdicts = peer.sync()
            seen.append({"weights": sum(each.weight or 0 for each in verdicts.values())})
            kept[peer.round] = float(model[0].weight.detach().sum())
            if scores:
                peer.report(accuracy=scores[min(peer.round, len(scores)) - 1])
            if peer.round == killed_after:
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(linger)
    if last_score is not None:
        peer.report(accuracy=last_score)
    save_file(model.state_dict(), "weights.safetensors")
    final = float(model[0].weight.detach().sum())
    shared = {"round": peer.round, "scores": peer.scores, "names": peer.names}
    return shared | {"seen": seen, "kept": kept, "final": final}


def cut_off_at_goodbye(site, part):
    """Its channels are closed while its last greeting is on its way."""
    from peerward.net.rpc.routes import Dialled

    greet = Dialled.greet

    async def greet_and_close(route, greeting, timeout, is_last=False):
        call = asyncio.ensure_future(greet(route, greeting, timeout, is_last))
        if is_last:
            await asyncio.sleep(0)
            await route.disconnect()
        return await call

    Dialled.greet = greet_and_close
    return site_script(site, part)


def never_syncs(site, part):
    with peerward.join(network(), site):
        return {"joined": True}


def own_buffer(site, part):
    """Each site has its own class weights in a buffer."""
    model = network()
    model.register_buffer("class_weight", torch.tensor([1.0, 1.0 + 4 * part, 1.0]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with peerward.join(model, site) as peer:
        for _ in range(3):
            train(model, optimizer, [points(96, seed=part)])
            peer.sync()
    save_file(model.state_dict(), "weights.safetensors")
    return {"round": peer.round}


def two_folds(site, part, linger):
    first = site_script(site | {"out": "first"}, part, linger=linger)
    return {"folds": [first, site_script(site | {"out": "second"}, part + 2)]}


def equivocator(site, part):
    """It signs a second score for every round, and passes on none of the others'."""
    from peerward.study.score_relay import ScoreRelay

    add_own = ScoreRelay.add_own

    def add_two(relay, number, value):
        add_own(relay, number, value)
        if number % 2:
            relay._values.pop(number)
            add_own(relay, number, -value)

    ScoreRelay.add_own, ScoreRelay.take = add_two, lambda *_: False
    return site_script(site, part, rounds=60, scores=[1000.0 * n for n in range(60)], pauses=[0.2])


def interrupted(site, stuck):
    """Returns how long it takes to leave by Ctrl-C, beside a neighbour that is stuck."""
    torch.manual_seed(0)
    model = nn.Linear(1000, 1000)
    try:
        with peerward.join(model, site) as peer:
            for number in range(3):
                time.sleep(999 * (stuck and number == 1))
                peer.sync()
            began = time.monotonic()
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        return {"seconds": time.monotonic() - began}


def trainer_script(site, bert, part):
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            keys.update(logs)

    keys, tokenizer = set(), AutoTokenizer.from_pretrained(bert["model"])
    lines = [line.split(",") for line in Path(bert["data"]).read_text().splitlines()[1:]]
    labels = sorted({label for _, label in lines})
    rows = [{**tokenizer(text), "labels": labels.index(label)} for text, label in lines][part::8]
    # Its labels are wrong, so that its loss soon rises.
    held = [row | {"labels": (row["labels"] + 1) % 3} for row in rows]
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(bert["model"], num_labels=3)
    settings = TrainingArguments(
        "trainer",
        num_train_epochs=30,
        learning_rate=0.01,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [Logger(), peerward.PeerCallback(site)]
    trainer = Trainer(
        model,
        settings,
        train_dataset=rows,
        eval_dataset=held,
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    trainer.train()
    save_file(model.state_dict(), "weights.safetensors")
    return {"epochs": trainer.state.epoch, "keys": sorted(keys)}
