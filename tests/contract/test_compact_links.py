"""Compact links over real sockets: repair after a loss, its rate, and corrupt changes."""

from dataclasses import replace

import pytest
import torch
from support import until
from torch import nn

from peerward.core.machine import CPU
from peerward.core.state import Schema, State
from peerward.net.codec import Codec
from peerward.net.copies import Copies
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message, NetworkOptions
from peerward.net.rpc.transport import GrpcTransport

SIZE = 30_000
SCHEMA = Schema(nn.ParameterList([torch.zeros(SIZE)]))


@pytest.fixture
def linked():
    nodes = []

    def link(wires=("compact", "compact")):
        for node, wire in enumerate(wires):
            options = NetworkOptions(wire=wire)
            copies = Copies(SCHEMA, torch.zeros(SIZE), [1 - node]) if wire == "compact" else None
            box = Mailbox([1 - node], 99, options)
            box.open(1)
            codec = Codec(SCHEMA, options, CPU, copies)
            nodes.append(GrpcTransport(node, (1 - node,), codec, box, {}))
        addresses = {n: f"127.0.0.1:{node.listen('127.0.0.1:0')}" for n, node in enumerate(nodes)}
        for node in nodes:
            node.connect(addresses, 5)
        return nodes

    yield link
    for node in nodes:
        node.close(flush=False)


def send(nodes, number, edit=lambda change: change):
    """What node 0 sent, what node 1 got, and the bytes that this took."""
    sender, receiver = nodes
    state, before = State(torch.randn(SIZE), torch.empty(0).byte()), receiver.mailbox.bytes_received
    message = Message(0, number, state, change=edit(sender.codec.copies.advance(state.vector)))
    sender.open(number), receiver.open(number), sender.publish(message)
    got = receiver.collect([0]).messages.get(0)
    return message, got and got.state, receiver.mailbox.bytes_received - before


def test_a_lost_change_costs_one_whole_copy(linked):
    nodes, sizes = linked(), []
    for number in range(1, 5):
        if number == 2:
            nodes[0].codec.copies.advance(torch.randn(SIZE))
        sent, got, size = send(nodes, number)
        assert torch.equal(got.vector, sent.change.copy)
        sizes.append(size)
    assert sizes.pop(1) == 4 * SIZE and max(sizes) < 4 * SIZE / 20


def test_a_neighbour_that_always_lacks_the_copy_gets_it_once_in_four_rounds(linked):
    nodes, whole = linked(), []
    for number in range(1, 25):
        nodes[1].codec.copies.keep_only([])
        whole.append(send(nodes, number)[1] is not None)
    assert whole[:2] == [True, True] and sum(whole[8:]) == 4


def test_a_corrupt_change_is_refused_by_name_and_the_link_recovers(linked):
    nodes = linked()
    assert not send(nodes, 1, lambda change: replace(change, payload=change.payload[:-40]))[1]
    (refusal,) = until(nodes[1].mailbox.refusals, 10)
    assert (refusal.sender, refusal.reason) == (0, "corrupt")
    sent, got, _ = send(nodes, 2)
    assert torch.equal(got.vector, sent.change.copy)


def test_a_link_is_exact_unless_both_ends_are_compact_and_says_so_once(linked):
    nodes = linked(("compact", "exact"))
    for number in (1, 2):
        sent, got, _ = send(nodes, number)
        assert torch.equal(got.vector, sent.state.vector)
    (warning,) = nodes[0].mailbox.notes()
    assert warning.kind == "warning" and "is not compact" in warning.text
