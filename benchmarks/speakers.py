"""Six sites, each with one speaker's spoken digits, scored on that speaker's held-out clips.

They train alone, share everything, or keep BatchNorm `local`, under the default defence. In the
last study one site is killed half-way and started again.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import Ratio, arguments, free_ports, report
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from ward.jobs.speakers import RECIPE, network, spectrograms_of

import peerward

SITES, SEEDS = 6, (1, 2, 3)
BATCH_NORM = ["1.*", "4.*", "7.*"]
STUDIES: dict[str, dict[str, Any]] = {
    "alone": {"defence": "alone", "closing_rounds": 0},
    "shared": {},
    "local": {"local": BATCH_NORM},
    "local, with a restart": {"local": BATCH_NORM},
}
PROCESSES = multiprocessing.get_context("forkserver")


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def clips(data: Path, split: str, speaker: int) -> tuple[Tensor, Tensor]:
    (inputs, labels), speakers = spectrograms_of(data, split)
    return inputs[speakers == speaker], labels[speakers == speaker]


def script(site: dict[str, Any], data: Path, seed: int, killed_after: int = 0) -> None:
    torch.set_num_threads(1)
    sys.stderr = Path(f"{site['out']}.log").open("a", buffering=1)  # noqa: SIM115
    torch.manual_seed(seed)
    model = network()
    loader = DataLoader(TensorDataset(*clips(data, "train", site["id"])), RECIPE.batch_size, True)
    optimizer = torch.optim.Adam(model.parameters(), RECIPE.lr)
    with peerward.join(model, site, audit=loader, loss=loss, keep=optimizer) as peer:
        while peer.round < RECIPE.rounds:
            for batch in loader:
                optimizer.zero_grad()
                loss(model.train(), batch).backward()
                optimizer.step()
            peer.sync()
            if peer.round == killed_after:
                os.kill(os.getpid(), signal.SIGKILL)
    inputs, labels = clips(data, "test", site["id"])
    hits = model.eval()(inputs).argmax(1) == labels
    Path(f"{site['out']}.json").write_text(json.dumps(100 * hits.float().mean().item()))


def accuracy(name: str, data: Path, seed: int) -> float:
    """The mean over the sites."""
    addresses = dict(enumerate(f"127.0.0.1:{port}" for port in free_ports(SITES)))
    with tempfile.TemporaryDirectory() as out:
        sites = [
            {"id": node, "listen": address, "out": f"{out}/{node}", "closing_rounds": 50}
            | {"neighbours": {n: a for n, a in addresses.items() if n != node}}
            | STUDIES[name]
            for node, address in addresses.items()
        ]
        processes = [PROCESSES.Process(target=script, args=(site, data, seed)) for site in sites]
        for process in processes[1:]:
            process.start()
        if "restart" in name:
            first = PROCESSES.Process(
                target=script, args=(sites[0], data, seed, RECIPE.rounds // 2)
            )
            first.start()
            first.join()
        processes[0].start()
        for node, process in enumerate(processes):
            process.join()
            if process.exitcode:
                raise RuntimeError(Path(f"{out}/{node}.log").read_text())
        return fmean(json.loads(Path(f"{site['out']}.json").read_text()) for site in sites)


def main() -> None:
    given = arguments(__doc__, "the folder that holds spoken-digits")
    PROCESSES.set_forkserver_preload(["torch._dynamo", "peerward.joining.join"])
    scores = {name: [accuracy(name, given.data, seed) for seed in SEEDS] for name in STUDIES}
    means = {name: fmean(each) for name, each in scores.items()}
    least = round(1 - 2 / means["alone"], 4)
    ratios = [
        Ratio(f"{name} over {other}", means[name], means[other], "%", at_least=target)
        for name in ("local", "local, with a restart")
        for other, target in (("shared", 1.0), ("alone", least))
    ]
    report(given.out, "speakers", ratios, accuracies=scores)


if __name__ == "__main__":
    main()
