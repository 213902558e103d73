"""Runs a cell as scripts that call `peerward.join`: one process a site, on the loopback address.

The simulator gives all its nodes one optimiser and one learning rate. A script has its own.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from common import free_ports
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import peerward
from peerward.core import registry
from peerward.core.machine import CPU
from peerward.core.seeds import derive
from peerward.core.state import State
from peerward.joining.script_peer import ScriptPeer
from peerward.lab.setup import Setup
from ward import measures
from ward.cells import Cell, Result
from ward.jobs.base import Pair
from ward.recordings import save_round

# A site whose neighbour has failed before it started gives up after this many seconds.
_STARTUP = 120


@dataclass(frozen=True)
class _Outcome:
    """A site's weights before and after the closing rounds, and its processor time in training."""

    trained: NDArray[Any]
    closed: NDArray[Any]
    seconds: float


def run_scripts(cell: Cell, setup: Setup, scratch: Path, recording: Path | None) -> Result:
    ports = free_ports(len(cell.row.optimizers))
    folders = {node: scratch / str(node) for node in range(len(ports))}
    # A worker may have used threads, so sites are forked from a process that has only imported.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "peerward.joining.join", "sklearn.datasets"])
    with ProcessPoolExecutor(len(ports), context) as pool:
        started = [
            pool.submit(_run_site, cell, node, ports, folder, recording)
            for node, folder in folders.items()
        ]
        outcomes = [site.result() for site in started]

    models = setup.models(CPU)
    extras = models.schema.read(models.model).extras
    trained = [State(torch.tensor(outcome.trained), extras) for outcome in outcomes]
    closed = [State(torch.tensor(outcome.closed), extras) for outcome in outcomes]
    result = measures.scored(setup, trained)
    measures.add_closing(result, setup, closed)
    seconds = sum(outcome.seconds for outcome in outcomes)
    measures.add_audits(result, folders, attackers=(), epochs=1, script_seconds=seconds)
    return result


def _loss(model: nn.Module, batch: Pair) -> Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


def _run_site(
    cell: Cell, node: int, ports: list[int], folder: Path, recording: Path | None
) -> _Outcome:
    torch.set_num_threads(1)
    measures.time_phases_by_processor()
    experiment = cell.experiment()
    task = registry.find("task", experiment.task.name)(**experiment.task.model_extra or {})
    torch.manual_seed(derive(cell.seed, "model"))
    model = task.model()
    torch.manual_seed(derive(cell.seed, node, "order"))
    rows = TensorDataset(*task.train(node, len(ports)))
    loader = DataLoader(rows, experiment.training.batch_size, shuffle=True)
    chosen = cell.row.optimizers[node]
    optimizer = getattr(torch.optim, chosen.name)(model.parameters(), chosen.lr)
    addresses = {other: f"127.0.0.1:{port}" for other, port in enumerate(ports)}
    site = {
        "id": node,
        "listen": addresses.pop(node),
        "neighbours": addresses,
        "out": folder,
        "defence": cell.column.defence,
        "closing_rounds": experiment.closing_rounds,
        "checkpoints": False,
        "network": {"startup": _STARTUP},
    }
    seconds = 0.0
    with (
        folder.with_suffix(".log").open("w") as log,
        redirect_stderr(log),
        peerward.join(model, site, audit=loader, loss=_loss, keep=[optimizer]) as peer,
    ):
        assert isinstance(peer, ScriptPeer)
        for number in range(1, experiment.training.rounds + 1):
            start = peer.node.state.vector
            seconds += _train_epoch(model, loader, optimizer)
            peer.sync()
            if recording:
                save_round(recording, number, peer.node, start)
        trained = peer.node.state.vector
    return _Outcome(trained.numpy(), peer.node.state.vector.numpy(), seconds)


def _train_epoch(
    model: nn.Module, loader: DataLoader[Any], optimizer: torch.optim.Optimizer
) -> float:
    """Returns its processor time."""
    began = time.thread_time()
    for batch in loader:
        optimizer.zero_grad()
        _loss(model, batch).backward()
        optimizer.step()
    return time.thread_time() - began
