"""Prints the seconds that a round of 4 p2pfl nodes takes. Run with p2pfl's own Python."""

# ruff: noqa: E402

from p2pfl.settings import Settings

Settings.general.DISABLE_RAY = True  # It is read when the modules below are imported.

import functools
import itertools
import os
import statistics
import sys
import time
from typing import Any

import lightning
import torch
from datasets import Dataset, DatasetDict
from p2pfl.learning.dataset.p2pfl_dataset import P2PFLDataset
from p2pfl.learning.frameworks.pytorch.lightning_model import LightningModel
from p2pfl.node import Node
from p2pfl.utils.utils import set_standalone_settings, wait_convergence
from torch import nn

ROUNDS = 5


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, 630), nn.ReLU(), nn.Linear(630, 10))

    def training_step(self, batch: Any, _index: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch["x"].float()), batch["y"])

    def test_step(self, batch: Any, index: int) -> None:
        self.log("test_loss", self.training_step(batch, index))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)


def data() -> P2PFLDataset:
    part = Dataset.from_dict({"x": torch.randn(32, 784), "y": torch.arange(32) % 10})
    return P2PFLDataset(DatasetDict(train=part, test=part).with_format("torch"), batch_size=32)


if __name__ == "__main__":
    # Its nodes are threads, and Lightning's progress bars crash when several run at once.
    quietly = {"enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer.__init__ = functools.partialmethod(lightning.Trainer.__init__, **quietly)
    set_standalone_settings()
    Settings.ssl.USE_SSL = False
    torch.set_num_threads(1)
    nodes = [
        Node(LightningModel(Model()), data(), addr=f"127.0.0.1:{port}") for port in sys.argv[1:]
    ]
    for node in nodes:
        node.start()
    for a, b in itertools.combinations(nodes, 2):
        a.connect(b.addr)
    wait_convergence(nodes, len(nodes) - 1, only_direct=True)
    nodes[0].set_start_learning(rounds=ROUNDS, epochs=1, trainset_size=len(nodes))
    began: dict[int, float] = {}
    while ROUNDS - 1 not in began:
        began.setdefault(nodes[0].state.round or 0, time.perf_counter())
        time.sleep(0.02)
    print(
        "\nseconds",
        statistics.median(began[n + 1] - began[n] for n in range(1, ROUNDS - 1)),
        flush=True,
    )
    os._exit(0)
