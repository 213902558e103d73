"""The simulator at a large size: mixed precision, and states that do not fit in memory."""

from pathlib import Path

import psutil
import pytest
import torch
from support import models, tiny
from torch import nn
from user_models import Custom, X, mlp, of

import peerward
from peerward.core.errors import InputError

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.mark.parametrize("autocast", [False, True])
def test_autocast_covers_training_and_no_audit(tmp_path, own_task, autocast):
    seen = set()

    def run(self, x):
        outputs = self.net(x)
        seen.add((self.training, outputs.dtype))
        return outputs

    task = own_task(lambda: of(lambda: Custom(run, net=mlp())))
    training = {"rounds": 4, "epochs": 2, "lr": 0.02, "autocast": autocast}
    settings = tiny(task=task, defence="ward", training=training)
    summary = peerward.run(settings, tmp_path, quiet=True)
    assert summary["accuracy"] > 85 and not summary["honest_refused"]
    assert {mode for mode, dtype in seen if dtype == torch.bfloat16} == (
        {True, False} if autocast else set()
    )
    assert (False, torch.float32) in seen


def test_private_training_refuses_autocast(tmp_path):
    settings = tiny(task="digits", privacy={"epsilon": 8}, training={"autocast": True})
    with pytest.raises(InputError, match=r"training\.autocast"):
        peerward.run(settings, tmp_path / "run", quiet=True)


def test_states_go_to_disk_when_memory_is_short_and_end_with_the_same_bits(
    tmp_path, own_task, monkeypatch
):
    mapped = set()

    def run(self, x):
        mapped.update(Path(each.path).parent for each in psutil.Process().memory_maps())
        return self.net(x) + self.table.weight[0, :3]

    task = own_task(lambda: of(lambda: Custom(run, net=mlp(), table=nn.Embedding(9000, 1000))))
    settings = tiny(task=task, graph={"name": "ring", "nodes": 3}, checkpoints=False)
    settings["training"] = {"rounds": 2, "batch_size": 128}
    peerward.run(settings, tmp_path / "roomy", quiet=True)
    short = psutil.virtual_memory()._replace(available=300 << 20)
    no_swap = psutil.swap_memory()._replace(free=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short)
    monkeypatch.setattr(psutil, "swap_memory", lambda: no_swap)
    peerward.run(settings, tmp_path / "short", quiet=True)
    assert tmp_path / "short" in mapped and tmp_path / "roomy" not in mapped
    assert models(tmp_path / "short") == models(tmp_path / "roomy")
    assert len(list((tmp_path / "short").iterdir())) == len(list((tmp_path / "roomy").iterdir()))


def test_a_regression_is_scored_under_autocast_with_the_users_metric(tmp_path, own_task):
    data, metrics = (X, X[:, :1] + X[:, 1:2]), {"top": lambda outputs, _: outputs.numpy().max()}

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    keys = {"loss": loss, "kind": "regression", "metrics": metrics}
    task = own_task(lambda: peerward.Task(lambda: mlp(1), data, data, **keys))
    settings = tiny(task=task, training={"rounds": 4, "epochs": 2, "lr": 0.02, "autocast": True})
    found = peerward.run(settings, tmp_path, quiet=True)["metrics"]
    assert found["top"] > 1 > found["rmse"]
