"""gRPC links through a relay on loopback, which can be slow or stop carrying anything."""

import queue
import socket
import time

import grpc
import pytest
import torch
from relay import Relay
from support import until
from torch import nn

from peerward.core.machine import CPU
from peerward.core.refusal import Refused
from peerward.core.state import Schema
from peerward.net.codec import Codec
from peerward.net.liveness import State
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message, NetworkOptions
from peerward.net.peer_pb2 import Header, Receipt
from peerward.net.rpc import wire
from peerward.net.rpc.transport import GrpcTransport
from peerward.study.certificates import load_credentials, make_cluster

# Other tests dial ports on 127.0.0.1 that their nodes have yet to open, or have closed. A node here
# that was given such a port would count their failed handshakes.
HOST = "127.0.0.3"


@pytest.fixture
def linked(tmp_path):
    nodes, relays = [], []

    def link(values, rate=1e9, **keys):
        options, model = NetworkOptions(**keys), nn.ParameterList([torch.ones(values)])
        codec = Codec(Schema(model), options, CPU)
        make_cluster(tmp_path, 2)
        for n in range(2):
            box, keys = Mailbox([1 - n], 99, options), load_credentials(tmp_path / f"node-{n}", n)
            box.open(1)
            nodes.append(GrpcTransport(n, (1 - n,), codec, box, {}, keys))
            relays.append(Relay(nodes[n].listen(f"{HOST}:0"), rate, HOST, HOST).start())
        for node in nodes:
            node.connect({n: r.address for n, r in enumerate(relays)}, 5)

        def swap(number):
            for n, node in enumerate(nodes):
                node.open(number)
                node.publish(Message(n, number, codec.schema.read(model)))
            return [node.collect([1 - n]).missing for n, node in enumerate(nodes)]

        return swap, relays, nodes

    yield link
    for node, relay in zip(nodes, relays, strict=True):
        node.close(flush=False)
        relay.server.close()


def test_a_link_carries_states_again_once_a_partition_heals(linked):
    swap, relays, _ = linked(100, patience=3)
    assert swap(1) == [{}, {}]
    for relay in relays:
        relay.partition(True)
    for number in range(2, 6):
        assert swap(number) == [{1: "down"}, {0: "down"}]
    for relay in relays:
        relay.partition(False)
    time.sleep(3)
    assert swap(6) == [{}, {}]


def test_min_rate_decides_whether_a_slow_link_is_cut_off(linked):
    swap, _, nodes = linked(400_000, rate=250_000, patience=2, min_rate=20_000)
    assert swap(1) == [{}, {}]
    # By now a handshake that no call had followed would have been reported.
    assert not nodes[0].mailbox.refusals() and not nodes[1].mailbox.refusals()


@pytest.mark.parametrize(
    ("quorum", "sent", "is_logged"), [(0.5, 0, False), (0.5, 4096, True), (None, 0, True)]
)
def test_an_offer_that_is_withdrawn_as_it_is_accepted(linked, tmp_path, quorum, sent, is_logged):
    _, relays, (sender, receiver) = linked(10_000, quorum=quorum)
    known = sender.greeting(1)
    header = Header(protocol=known.protocol, settings=known.settings, round=1, size=40_000)
    keys, frames = load_credentials(tmp_path / "node-0", 0), queue.Queue()
    with wire.open_channel(grpc, relays[1].address, 1, keys) as channel:
        call = channel.stream_stream(f"/{wire.SERVICE}/Push")(iter(frames.get, None))
        frames.put(header.SerializeToString())
        assert Receipt.FromString(next(call)).refusal == ""
        if sent:
            frames.put(bytes(sent))
            until(lambda: receiver.mailbox.bytes_received >= sent)
        call.cancel()
        frames.put(None)
    # The receiver takes no second stream from a sender until it has dealt with the first.
    sender.publish(Message(0, 1, None))
    assert not receiver.collect([0]).missing
    assert ("truncated" in [each.reason for each in receiver.mailbox.refusals()]) == is_logged


def test_a_site_is_shut_out_until_a_call_of_its_own_is_answered(linked, monkeypatch):
    """Neighbours go on greeting a revoked site, since it may come back with a new certificate."""
    _, _, (site, neighbour) = linked(100)

    def turn_away(*_):
        raise Refused("revoked", "roster 2 revokes its certificate")

    async def exclusion_after_a_greeting():
        site.learn(neighbour.greeting(0))
        return site.exclusion()

    with monkeypatch.context() as patch:
        patch.setattr(neighbour._server, "_permit", turn_away)
        assert site.collect([1]).missing
        until(site.exclusion, 20)
        assert "revoked" in site._wait(exclusion_after_a_greeting())
    until(lambda: site.exclusion() is None, 20)


def test_a_site_that_dials_out_pulls_again_once_its_neighbour_is_back():
    """While the neighbour is away its port takes connections and never answers, so the calls that
    are waiting there are closed before they have begun."""
    options, model = NetworkOptions(patience=3, deadline=6), nn.Linear(2, 2)
    codec = Codec(Schema(model), options, CPU)

    def node(n):
        box = Mailbox([1 - n], 99, options)
        box.open(1)
        return GrpcTransport(n, (1 - n,), codec, box, {})

    first, dialler = node(0), node(1)
    port = first.listen("127.0.0.1:0")
    first.connect({1: "inbound"})
    dialler.connect({0: f"127.0.0.1:{port}"}, 5)
    first._wait(first._server.stop(0))
    with socket.create_server(("127.0.0.1", port)):
        time.sleep(5)
    second = node(0)
    second.listen(f"127.0.0.1:{port}")
    second.connect({1: "inbound"}, 10)
    until(lambda: dialler.mailbox.policy.in_state(State.UP), 10)
    second.publish(Message(0, 1, codec.schema.read(model)))
    missing = dialler.collect([0]).missing
    for each in (first, second, dialler):
        each.close(flush=False)
    assert not missing
