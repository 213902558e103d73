"""Scripts that call `join` at sites with certificates, and the authority that signs for them."""

import time
from pathlib import Path

import torch
from plugins import points
from safetensors.torch import save_file
from scripts import Script
from support import free_ports, log, until, write
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import peerward
from peerward.study.certificates import make_cluster
from peerward.study.roster_signing import sign_roster


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def member(site, rounds=1e9, pause=0.05, width=64, batch=32, optimizer="Adam"):
    """Trains for `rounds`, or until the file `stop` appears beside its folder."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
    loader = DataLoader(TensorDataset(*points(96, seed=site["id"])), batch, shuffle=True)
    steps = getattr(torch.optim, optimizer)(model.parameters(), 0.01)
    with peerward.join(model, site, audit=loader, loss=cross_entropy, keep=steps) as peer:
        while peer.round < rounds and not Path("../stop").exists():
            for rows in loader:
                steps.zero_grad()
                cross_entropy(model, rows).backward()
                steps.step()
            time.sleep(pause)
            peer.sync()
    save_file(model.state_dict(), "weights.safetensors")
    inputs, labels = points(300, seed=99)
    return {"accuracy": 100 * (model(inputs).argmax(1) == labels).float().mean().item()}


class Consortium:
    def __init__(self, folder, count):
        self.folder, self.certs, self.scripts = folder, folder / "certs", {}
        make_cluster(self.certs, count)
        self.addresses = dict(enumerate(f"127.0.0.1:{port}" for port in free_ports(count)))

    def sign(self, nodes, to, **keys):
        """Signs the next roster, and puts it at the sites `to`."""
        listing = {"consortium": "test", "members": {n: self.addresses[n] for n in nodes}} | keys
        file = self.folder / "roster.json"
        sign_roster(write(self.folder / "members.yaml", listing), self.certs / "authority", file)
        for node in to:
            self.hand(node, file.read_bytes())
        return file.read_bytes()

    def hand(self, node, roster):
        (self.certs / "next").write_bytes(roster)
        (self.certs / "next").replace(self.certs / f"node-{node}/roster.json")

    def site(self, node, knows=(), **keys):
        site = {"id": node, "out": "run", "tls": {"folder": str(self.certs / f"node-{node}")}}
        site |= {} if self.addresses[node] == "inbound" else {"listen": self.addresses[node]}
        return site | {"neighbours": {n: self.addresses[n] for n in knows}} | keys

    def start(self, node, knows=(), script=None, **keys):
        site = self.site(node, knows, **{"defence": "mean"} | keys)
        self.scripts[node] = Script(self.folder / str(node), member, site=site, **script or {})
        return self.scripts[node]

    def events(self, node, kind):
        return log(self.folder / str(node) / "run", node, kind)

    def heard(self, node):
        """Whose states the node was given, in each round."""
        return [set(map(int, event.data["neighbours"])) for event in self.events(node, "round")]

    def await_hearing(self, node, senders):
        before = len(self.heard(node))
        until(lambda: senders in self.heard(node)[before:], 40)

    def stop(self):
        (self.folder / "stop").touch()

    def close(self):
        for script in self.scripts.values():
            script.process.kill()
