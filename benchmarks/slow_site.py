"""Eight scripts under `ward` and a quorum. The last alone holds two classes, and is run once as
fast as the rest and once ten times slower."""

import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from statistics import fmean
from typing import Any

import torch
from common import Ratio, arguments, free_ports, report
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import peerward
from peerward.launch.children import Children
from peerward.tasks.pictures.networks import SmallCnn

SITES, ROUNDS, SEED, RARE = 8, 80, 11, torch.tensor([2, 6])
# Eight sites share this machine, so a pause stands for the rest of an epoch on their own hardware.
EPOCH_SECONDS = 1.5
NETWORK = {"quorum": 0.75, "grace": 1.0, "slow_sites": [SITES - 1]}


def loss(model: nn.Module, batch: Any) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def script(site: dict[str, Any], rounds: int, pause: float, pipe: Connection) -> None:
    torch.manual_seed(SEED)
    pixels, labels = (torch.tensor(column) for column in load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    pictures, labels = pixels[order].float().view(-1, 1, 8, 8) / 16, labels[order]
    is_rare, is_test = torch.isin(labels, RARE), torch.arange(len(labels)) < 360
    own = (torch.where(is_rare, SITES - 1, order % SITES) == site["id"]) & ~is_test
    model = SmallCnn((1, 8, 8), (16, 32, 64), 10, 1)
    loader = DataLoader(TensorDataset(pictures[own], labels[own]), 32, shuffle=True)
    optimizer, refusals = torch.optim.Adam(model.parameters(), 0.002), []
    with peerward.join(model, site, audit=loader, loss=loss) as peer:
        began = time.perf_counter()
        while peer.round < rounds:
            for batch in loader:
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
            time.sleep(pause)
            refusals += [(n == SITES - 1, found.refused) for n, found in peer.sync().items()]
        took = (time.perf_counter() - began) / peer.rounds_done
    hits = 100.0 * (model(pictures).argmax(1) == labels)
    scores = [float(hits[is_test & rows].mean()) for rows in (is_rare, ~is_rare)]
    pipe.send((took, refusals, *scores))


def run(rounds: int, last_pause: float) -> list[Any]:
    addresses = dict(enumerate(f"127.0.0.1:{port}" for port in free_ports(SITES)))
    with tempfile.TemporaryDirectory() as out, Children() as group:
        children = []
        for node, address in addresses.items():
            site = {"id": node, "listen": address, "out": f"{out}/{node}", "network": NETWORK}
            site["neighbours"] = {n: other for n, other in addresses.items() if n != node}
            pause = last_pause if node == SITES - 1 else EPOCH_SECONDS
            children.append(group.fork(partial(script, site, rounds, pause)))
        results = [child.receive() for child in children]
    if None in results:
        raise SystemExit(f"A site failed: {[child.error for child in children]}")
    return results


if __name__ == "__main__":
    out = arguments(__doc__).out
    torch.set_num_threads(1)
    even = fmean(took for took, *_ in run(20, EPOCH_SECONDS)[:-1])
    *rest, slow = run(ROUNDS, 10 * even)
    took, refusals, rare, common = zip(*rest, strict=True)
    its, theirs = ([r for each in refusals for of, r in each if of == last] for last in (1, 0))
    ratios = [
        Ratio("a round without a slow site / with one", even, fmean(took), "s", at_least=0.8),
        Ratio("the slow site's round / the others'", slow[0], fmean(took), "s"),
        Ratio("its states refused / given", sum(its), len(its), "", at_most=0.05),
        Ratio("the others' states refused / given", sum(theirs), len(theirs), ""),
        Ratio("accuracy on its classes / on the rest", fmean(rare), fmean(common), "%"),
    ]
    report(out, "slow_site", ratios)
