"""What the privacy accounting assumes of a step, and what the ledger promises."""

import copy
import json
import os
import signal

import pytest
import torch
from forks import command
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from plugins import points
from scipy import stats
from scripts import Script, sites
from support import log, models, tiny, trainers_for, write
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import peerward
from peerward import InputError
from peerward.privacy import secure
from peerward.privacy.optimizer import SecureOptimizer
from peerward.runs import checkpoint

PRIVACY = {"epsilon": 8, "delta": 1e-5, "max_norm": 0.5}


def private(**changes):
    training = {"rounds": 3, "epochs": 1, "batch_size": 64, "lr": 0.01}
    usual = {"task": "digits", "graph": {"name": "complete", "nodes": 2}, "training": training}
    return tiny(**usual | {"privacy": PRIVACY} | changes)


def summed_gradient(trainer, rows, noise=0.0):
    model, batch_size = trainer.node.spec.models.model.train(), trainer.recipe.batch_size
    for module in model.modules():
        # Dropout would differ between two batches, and Opacus needs its layers to be training.
        module.training = isinstance(module, nn.Linear | nn.Conv2d)
    trainer.private.set_gradient(model, rows, noise)
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    model.zero_grad()
    return gradient * batch_size


def ledger(out, node=0):
    return json.loads((out / f"nodes/{node}/privacy.json").read_text())


@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_one_row_moves_a_step_by_at_most_the_clipping_norm(kind, bert):
    task = "digits" if kind == "pictures" else bert | {"classes": ["fruit", "sea", "tool"]}
    trainer = trainers_for(private(task=task, privacy=PRIVACY | {"max_norm": 0.01}))[0]
    rows = trainer.data[:12]
    without = summed_gradient(trainer, rows[1:])
    assert float((summed_gradient(trainer, rows) - without).norm()) == pytest.approx(0.01, 1e-3)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("value", [1e6, 1e30, torch.inf, torch.nan])
def test_a_row_of_extreme_values_moves_a_step_no_further(value):
    inputs, labels = points(6)
    inputs[0], layer, sums = value, nn.Linear(8, 3), []
    for first in (0, 1):
        model = GradSampleModule(copy.deepcopy(layer))
        keys = {"noise_multiplier": 0, "max_grad_norm": 1, "expected_batch_size": 1}
        steps = SecureOptimizer(torch.optim.SGD(model.parameters()), **keys)
        loss(model, (inputs[first:], labels[first:])).backward()
        steps.step()
        sums.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert float((sums[0] - sums[1]).norm()) <= 1.0001


def test_the_noise_is_normal_and_has_the_accounted_size():
    trainer = trainers_for(private())[0]
    rows = trainer.data[:5]
    noise = summed_gradient(trainer, rows, 1.7) - summed_gradient(trainer, rows)
    assert len(noise) > 10_000 and stats.kstest(noise / (1.7 * 0.5), "norm").pvalue > 1e-6


def test_a_run_draws_the_noise_and_the_rows_that_its_ledger_says(tmp_path, monkeypatch, no_reports):
    used, drawn, add_noise, sample = [], [], SecureOptimizer.add_noise, secure.poisson_sample
    monkeypatch.setattr(
        SecureOptimizer, "add_noise", lambda o: used.append(o.noise_multiplier) or add_noise(o)
    )
    monkeypatch.setattr(secure, "poisson_sample", lambda *a: drawn.append(sample(*a)) or drawn[-1])
    summary = peerward.run(private(), tmp_path, quiet=True)
    entries = [entry for node in (0, 1) for entry in ledger(tmp_path, node)["entries"]]
    assert sorted(used) == sorted(e["noise"] for e in entries for _ in range(e["steps"]))
    sizes = torch.tensor([float(len(rows)) for rows in drawn])
    assert abs(sizes.mean() - 64) < 5 and sizes.std() > 3
    accountant = RDPAccountant()
    accountant.history = [(entries[0]["noise"], entries[0]["rate"], entries[0]["steps"])]
    assert summary["nodes"][0]["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), 1e-4)
    assert 7.9 < summary["nodes"][0]["epsilon"] <= 8 and summary["accuracy"] > 40
    assert not any("loss" in event.data for event in log(tmp_path, 0, "round"))


def test_a_run_that_would_start_over_on_a_spent_budget_is_refused(tmp_path, no_reports):
    settings = private(checkpoints=False, training={"rounds": 1, "epochs": 1})
    peerward.run(settings, tmp_path, quiet=True)
    before = models(tmp_path)
    with pytest.raises(InputError, match="keeps no checkpoints"):
        peerward.run(settings, tmp_path, resume=True, quiet=True)
    assert models(tmp_path) == before


def test_a_private_run_is_not_repeatable(tmp_path, no_reports):
    for name in "ab":
        peerward.run(private(training={"rounds": 1, "epochs": 1}), tmp_path / name, quiet=True)
    assert models(tmp_path / "a")["0"] != models(tmp_path / "b")["0"]


def kill_at_the_second_checkpoint():
    save = checkpoint.save_file

    def save_or_die(tensors, path, metadata):
        if "tree" in metadata and json.loads(metadata["tree"])["node"]["round"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        save(tensors, path, metadata)

    checkpoint.save_file = save_or_die


def test_epsilon_covers_a_kill_between_sending_and_checkpointing(tmp_path):
    arguments = ["run", write(tmp_path / "e.yaml", private()), "--out", out := tmp_path / "run"]
    killed = Script(tmp_path, command, arguments=arguments, prepare=kill_at_the_second_checkpoint)
    assert killed.status() == -signal.SIGKILL
    (before,) = ledger(out)["entries"]
    assert Script(tmp_path, command, arguments=[*arguments, "--resume"]).status() == 0
    # Round 2 was trained twice, which leaves nothing for round 3.
    (after,) = ledger(out)["entries"]
    assert after["steps"] == before["steps"] * 3 / 2 and 7.9 < ledger(out)["epsilon"] <= 8
    assert ["update_norm" in event.data for event in log(out, 0, "round")] == [True, True, False]
    assert "has stopped training" in log(out, 0, "warning")[0].data["text"]

    (out / "nodes/0/privacy.json").unlink()
    again = Script(tmp_path, command, arguments=[*arguments, "--resume"])
    assert again.status() and "what it has spent is not known" in again.text


def test_a_defence_sees_only_rows_that_were_declared_and_those_are_not_trained_on():
    settings = private(defence="ward", privacy=PRIVACY | {"audit_rows": 100})
    trainer = trainers_for(settings)[0]
    seen, trained = trainer.node.context.data, trainer.private._data
    assert len(seen) == 100 and len(trained) == len(trainer.data) - 100
    assert torch.cdist(*(each.inputs.flatten(1).float() for each in (seen, trained))).min() > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"defence": "ward"}, "privacy.audit_data"),
        ({"task": "plugins:blobs"}, "make_private"),
        ({"task": "text"}, "Set task.classes"),
        ({"privacy": {"epsilon": 0}}, "privacy.epsilon"),
        ({"privacy": {"epsilon": 1e-4}}, "No noise reaches"),
    ],
)
def test_what_noise_would_not_cover_is_refused(changes, message, bert):
    with pytest.raises(InputError, match=message):
        trainers_for(private(**{"task": bert} if changes == {"task": "text"} else changes))


def loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def private_loop(site, epochs=4, planned=4, norm=nn.LayerNorm, wraps=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), norm(16), nn.ReLU(), nn.Linear(16, 3))
    loader = DataLoader(TensorDataset(*points(600, seed=site["id"])), 60)
    public = DataLoader(TensorDataset(*points(60, seed=50)), 30)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with peerward.join(model, site, audit=public, loss=loss, keep=optimizer) as peer:
        if wraps:
            optimizer, loader = peer.make_private(optimizer, loader, planned)
        for _ in range(peer.rounds_done, epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
            peer.sync()
    inputs, labels = points(300, seed=99)
    return {"accuracy": (model(inputs).argmax(1) == labels).float().mean().item()}


def test_scripts_train_privately_under_ward_and_stop_at_their_budget(tmp_path):
    keys = sites(2, privacy={"epsilon": 3, "audit_is_public": True})
    for epochs in (2, 6):
        scripts = [
            Script(tmp_path / str(s["id"]), private_loop, site=s, epochs=epochs) for s in keys
        ]
        accuracies = [script.result()["accuracy"] for script in scripts]
    spent = ledger(tmp_path / "0/run")
    assert spent["entries"][0]["steps"] == 40 and 2.9 < spent["epsilon"] <= 3
    assert min(accuracies) > 0.8 and "has stopped training" in scripts[0].text


@pytest.mark.parametrize(
    ("declared", "arguments", "message"),
    [
        (True, {"norm": nn.BatchNorm1d}, "batch statistics"),
        (True, {"wraps": False}, "trained without it"),
        (False, {}, "audit_is_public"),
    ],
)
def test_a_script_that_would_leak_is_refused(tmp_path, declared, arguments, message):
    privacy = {"epsilon": 3, "audit_is_public": declared}
    site = sites(2, privacy=privacy, network={"startup": 0.01}, out=tmp_path)[0]
    with pytest.raises(InputError, match=message):
        private_loop(site, **arguments)
    assert not log(tmp_path, 0, "round")
