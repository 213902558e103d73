"""`LightningCallback` with the real library, in real processes."""

import signal

import pytest
from lightning_scripts import fit
from scripts import Script, ranks, same, sites
from support import log

pytestmark = pytest.mark.external
LONE = {"id": 0, "defence": "alone", "out": "run"}


def rounds(folder, node=0):
    return len(log(folder / "run", node, "round"))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_best_checkpoint_has_the_loss_that_it_was_chosen_for(tmp_path, package):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    both = [
        Script(tmp_path / str(n), fit, site=site, part=n, package=package)
        for n, site in enumerate(sites(2))
    ]
    for result in (script.result() for script in both):
        assert result["loaded"] == pytest.approx(result["best"])
    assert same(both[0].weights, both[1].weights) and rounds(tmp_path / "0") == 6
    logged = EventAccumulator(str(tmp_path / "0" / both[0].result()["logged"])).Reload()
    assert {"peerward/node_1/refused", "peerward/node_1/scores/val"} <= set(
        logged.Tags()["scalars"]
    )


@pytest.mark.parametrize("resume", [None, "last"])
@pytest.mark.parametrize(
    ("killed_at", "keys"),
    [
        (("on_train_batch_start", 15), {}),
        (("on_validation_start", 12), {"patience": 2, "max_epochs": 30}),
        (("on_train_epoch_start", 6), {"accumulate_grad_batches": 4, "precision": "bf16-mixed"}),
        (("on_train_epoch_end", 36), {}),
    ],
)
def test_a_restart_ends_as_the_unbroken_run_does(tmp_path, killed_at, keys, resume):
    whole = Script(tmp_path / "whole", fit, site=LONE, **keys)
    killed = Script(tmp_path / "killed", fit, site=LONE, killed_at=killed_at, **keys)
    assert killed.status() == -signal.SIGKILL
    again = Script(tmp_path / "killed", fit, site=LONE, resume=resume, **keys)
    ours, theirs = again.result(), whole.result()
    assert (ours["steps"], ours["best"]) == (theirs["steps"], theirs["best"])
    assert same(again.weights, whole.weights)
    assert rounds(tmp_path / "killed") == rounds(tmp_path / "whole")


def test_sites_stop_early_together_and_close(tmp_path):
    stop = {"score": "val", "mode": "min", "patience": 2}
    both = [
        Script(tmp_path / str(n), fit, site=site, part=n, max_epochs=40)
        for n, site in enumerate(sites(2, early_stopping=stop, closing_rounds=5))
    ]
    assert both[0].result()["steps"] == both[1].result()["steps"] < 40 * 6
    assert same(both[0].weights, both[1].weights) and "One model" in both[0].text


def test_every_counts_optimiser_steps_and_the_last_steps_get_a_round(tmp_path):
    keys = {"every": 4, "max_steps": 10, "accumulate_grad_batches": 2}
    assert Script(tmp_path, fit, site=LONE, **keys).result()["steps"] == 10
    assert rounds(tmp_path) == 3


def test_a_ddp_job_is_one_site(tmp_path):
    keys = sites(2, defence="mean")
    keys[0]["out"] = str(tmp_path / "run")
    ddp = {"strategy": "ddp", "devices": 2, "default_root_dir": str(tmp_path)}
    job = [
        Script(tmp_path / f"rank{n}", fit, each | {"LOCAL_RANK": str(n)}, site=keys[0], **ddp)
        for n, each in enumerate(ranks(2))
    ]
    other = Script(tmp_path / "other", fit, site=keys[1], part=1)
    assert all(script.result() for script in (*job, other))
    assert same(job[0].weights, job[1].weights) and same(job[0].weights, other.weights)
