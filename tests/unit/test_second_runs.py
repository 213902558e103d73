"""A folder that is used again: no earlier run passes for a new one, or its model for the last."""

import json
import os
import signal

import psutil
import pytest
import torch
from forks import command
from lone_sites import alone, train
from safetensors.torch import load_file, save_file
from scripts import Script, same
from support import PEERWARD, log, models, tiny, until, write
from table_data import loans, save
from torch.optim import lr_scheduler
from user_models import X, Y, mlp, with_norm

import peerward
from peerward import InputError
from peerward.runs import checkpoint

SCHEDULES = {
    "none": lambda optimizer: None,
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
    "function": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 8),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], 9),
}


def script(out, rounds, rate=0.01, schedule="none", first_row=0, decay=0.0, **site):
    """Returns the learning rate of each round that it trains."""
    torch.manual_seed(0)
    model, batches = mlp(), [(X[first_row:], Y[first_row:])]
    optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
    scheduler, rates = SCHEDULES[schedule](optimizer), []
    with peerward.join(
        model, alone(out, **site), audit=batches, keep=[optimizer, scheduler]
    ) as peer:
        for _ in range(peer.rounds_done, rounds):
            rates.append(optimizer.param_groups[0]["lr"])
            assert optimizer.param_groups[0]["weight_decay"] == decay
            train(model, optimizer, batches)
            scheduler and scheduler.step()
            peer.sync()
    return rates


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_changed_rate_takes_effect_at_the_schedules_place_and_is_logged(tmp_path, schedule):
    wanted = script(tmp_path / "whole", 7, 0.5, schedule)
    script(tmp_path / "run", 2, 0.01, schedule)
    found = [rate for rounds in (4, 7) for rate in script(tmp_path / "run", rounds, 0.5, schedule)]
    assert found == pytest.approx(wanted[2:])
    (warning,) = log(tmp_path / "run", 0, "warning")
    assert "the learning rate from" in warning.data["text"]


def test_a_rate_that_the_loop_has_lowered_is_no_change(tmp_path):
    for rounds in (1, 2):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        with peerward.join(model, alone(tmp_path), keep=optimizer) as peer:
            optimizer.param_groups[0]["lr"] /= 2
            peer.sync()
        assert optimizer.param_groups[0]["lr"] == 0.1 / 2**rounds
    assert not log(tmp_path, 0, "warning")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": 0.5}, "learning rate from 0.01 to 0.5"),
        ({"first_row": 9}, "its data"),
        ({"decay": 0.1}, "weight_decay"),
    ],
)
def test_a_finished_run_does_not_pass_for_another(tmp_path, capsys, changes, message):
    script(tmp_path, 2)
    before = models(tmp_path)
    with pytest.raises(InputError, match=f"Nothing is left to train.*{message}"):
        script(tmp_path, 2, **changes)
    assert models(tmp_path) == before and log(tmp_path, 0)[-1].kind == "done"
    assert "nothing is left" not in capsys.readouterr().err
    assert not script(tmp_path, 2) and "nothing is left to train" in capsys.readouterr().err
    assert len(script(tmp_path, 3, **changes)) == 1
    assert message in log(tmp_path, 0, "warning")[0].data["text"]


def test_an_experiment_that_has_finished_says_so_and_refuses_other_data(tmp_path, cli):
    task = {
        "name": "table",
        "data": str(save(tmp_path / "t.csv", loans(90))),
        "label_column": "late",
    }
    run = "run", write(tmp_path / "e.yaml", tiny(task=task)), "--out", tmp_path / "run", "--resume"
    assert ["Nothing is left to train" in cli(*run)[1] for _ in range(2)] == [False, True]
    save(tmp_path / "t.csv", loans(90, 1))
    status, _, error = cli(*run)
    assert status == 2 and "on other data" in error
    assert "the data has changed" in cli(*run, "--set", "training.rounds=4")[1]


def test_a_sweep_does_not_pass_its_finished_cells_for_those_of_other_data(tmp_path, spawn):
    data = save(tmp_path / "t.csv", loans(90))
    task = {"name": "table", "data": str(data), "label_column": "late"}
    file = write(tmp_path / "s.yaml", {"base": tiny(task=task), "grid": {"training.rounds": [1]}})
    sweep = *PEERWARD, "sweep", file, "--out", tmp_path / "out"
    assert "1 to run" in spawn(*sweep).succeeds()
    assert "0 to run" in spawn(*sweep).succeeds()
    save(data, loans(90, 1))
    changed = spawn(*sweep)
    assert changed.wait(60) == 2 and "on other data" in changed.text
    data.unlink()
    assert "0 to run" in spawn(*sweep).succeeds()


def killed_script(kind, rounds, kill_after=None, folder=None):
    torch.manual_seed(0)
    model, batch, loss = with_norm(), (X, Y), lambda model, b: model(b[0]).square().mean()
    if folder:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
        adapters = LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
        model = get_peft_model(model, adapters) if kind == "lora" else model
        batch, loss = torch.arange(12).view(2, 6), lambda model, b: model(b).logits.square().mean()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with peerward.join(model, alone("run"), keep=optimizer) as peer:
        for _ in range(peer.rounds_done, rounds):
            train(model, optimizer, [batch], loss)
            peer.sync()
            if peer.rounds_done == kill_after:
                model.save_pretrained("last") if folder else save_file(model.state_dict(), "last")
                raise Killed


class Killed(BaseException):
    """With `close` taken away, it leaves the folder as a kill would."""


@pytest.mark.parametrize("was_finished", [False, True])
@pytest.mark.parametrize("kind", ["plain", "transformers", "lora"])
def test_export_ships_the_last_round_of_a_killed_script(
    tmp_path, cli, bert, monkeypatch, kind, was_finished
):
    monkeypatch.chdir(tmp_path)
    folder = None if kind == "plain" else bert["model"]
    if was_finished:
        killed_script(kind, 2, folder=folder)
    monkeypatch.setattr("peerward.joining.script_peer.ScriptPeer._save_model", lambda *_: None)
    monkeypatch.setattr("peerward.runs.store.Store.interrupt", lambda *_: None)
    with pytest.raises(Killed):
        killed_script(kind, 9, 5, folder)
    status, text, _ = cli("export", "run", "--out", "shipped")
    assert status == 0 and "after round 5" in text
    (shipped,), last = (tmp_path / "shipped").glob("*.safetensors"), tmp_path / "last"
    assert same(load_file(shipped), load_file(last / shipped.name if folder else last))
    assert not (tmp_path / "run/nodes/0/model.safetensors").exists()


def kill_in_the_fifth_round():
    save = checkpoint.save_file

    def save_or_die(tensors, path, metadata):
        if "tree" in metadata and json.loads(metadata["tree"])["node"]["round"] == 5:
            (path.parent / ".tmpAb12Cd").write_bytes(b"what safetensors was writing")
            os.kill(os.getpid(), signal.SIGKILL)
        save(tensors, path, metadata)

    checkpoint.save_file = save_or_die


def test_export_ships_the_last_round_of_an_extended_run_and_a_restart_tidies_up(tmp_path, cli):
    file, out = write(tmp_path / "e.yaml", tiny()), tmp_path / "run"
    peerward.run(file, out)
    peerward.run(file, tmp_path / "four", overrides={"training.rounds": 4})
    arguments = ["run", file, "--out", out, "--resume", "--set", "training.rounds=6"]
    assert Script(tmp_path, command, arguments=arguments, prepare=kill_in_the_fifth_round).status()
    assert "after round 4" in cli("export", out, "--out", tmp_path / "shipped")[1]
    wanted = load_file(tmp_path / "four/nodes/0/model.safetensors")
    assert same(load_file(tmp_path / "shipped/model.safetensors"), wanted)
    assert list(out.rglob(".*")) and cli(*arguments)[0] == 0 and not list(out.rglob(".*"))


def wide_script(rounds):
    model = torch.nn.Linear(3000, 3000)
    with peerward.join(model, alone("run")) as peer:
        for _ in range(rounds):
            peer.sync()


def test_a_kill_during_a_checkpoint_leaves_nothing_after_the_next_start(tmp_path):
    home, script = tmp_path / "run/nodes/0", Script(tmp_path, wide_script, rounds=10_000)

    def is_frozen_while_it_writes():
        os.kill(script.process.pid, signal.SIGSTOP)
        until(lambda: psutil.Process(script.process.pid).status() == psutil.STATUS_STOPPED)
        return any(home.glob(".tmp*")) or os.kill(script.process.pid, signal.SIGCONT)

    until(lambda: (home / "checkpoint.safetensors").exists() and is_frozen_while_it_writes())
    script.process.kill(), script.wait()
    assert Script(tmp_path, wide_script, rounds=0).status() == 0
    assert not [*home.glob(".*"), *home.glob("*.partial")]
