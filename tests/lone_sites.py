"""Sites in the test's own process, whose neighbours' messages the test supplies."""

from dataclasses import replace

import torch
from support import free_ports
from torch.nn import functional

from peerward.net.messages import Message


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def lone_site(out, neighbours=1, **keys):
    """Node 0, whose neighbours never come up."""
    own, *others = (f"127.0.0.1:{port}" for port in free_ports(1 + neighbours))
    site = {"id": 0, "listen": own, "neighbours": dict(enumerate(others, 1)), "out": out}
    return site | {"network": {"startup": 0.01, "patience": 0.05}, "attendance": 1} | keys


def alone(out, **keys):
    return {"id": 0, "defence": "alone", "out": out} | keys


def deliver(peer, vector, sender=1):
    """As if that neighbour had sent this state for the coming round."""
    state = replace(peer.node.state, vector=vector)
    peer.node.transport.mailbox.deliver(Message(sender, peer.node.next_message, state))


def flat(model):
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])


def train(model, optimizer, batches, loss=cross_entropy):
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
