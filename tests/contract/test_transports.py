"""One suite for every transport, over real sockets: the path 0 – 1 – 2."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import until
from torch import nn

from peerward.core.state import Schema, State
from peerward.net.codec import Codec
from peerward.net.dist import DistTransport
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message, NetworkOptions
from peerward.net.rpc.transport import GrpcTransport
from peerward.net.transport import MemoryTransport
from peerward.study.certificates import load_credentials, make_cluster

PATH = {0: (1,), 1: (0, 2), 2: (1,)}
EMPTY = torch.empty(0, dtype=torch.uint8)


@pytest.fixture(params=["memory", "grpc", "grpc-tls", "gloo"])
def network(request, tmp_path, monkeypatch):
    made = []

    def make(size=16, model=None, **options):
        options = NetworkOptions(**options)
        codec = Codec(
            Schema(model or nn.ParameterList([torch.zeros(size)])), options, torch.device("cpu")
        )
        boxes = {node: Mailbox(PATH[node], 50, options) for node in PATH}
        for box in boxes.values():
            box.open(1)
        if request.param == "memory":
            made.extend(MemoryTransport(node, PATH[node], codec, boxes) for node in PATH)
        elif request.param == "gloo":
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
            store = torch.distributed.HashStore()
            with ThreadPoolExecutor(3) as pool:
                made.extend(
                    pool.map(lambda n: DistTransport(n, PATH[n], codec, boxes[n], store), PATH)
                )
        else:
            make_cluster(tmp_path, 3)
            for node in PATH:
                keys = (
                    load_credentials(tmp_path / f"node-{node}", node)
                    if "tls" in request.param
                    else None
                )
                made.append(GrpcTransport(node, PATH[node], codec, boxes[node], {}, keys))
            addresses = {node: f"127.0.0.1:{made[node].listen('127.0.0.1:0')}" for node in PATH}
            for transport in made:
                transport.connect(addresses, settle=5)
        return made

    yield make
    for transport in made:
        transport.open(50)
    for transport in made:
        transport.close()


def message(sender, number, value=1.0, size=16):
    return Message(sender, number, State(torch.full((size,), value), EMPTY))


def refusal(transport):
    refused = until(transport.mailbox.refusals, 20)[0]
    return refused.sender, refused.reason


def values(collected):
    return {node: float(each.state.vector[0]) for node, each in collected.messages.items()}


def test_states_reach_neighbours_only_whatever_the_order(network):
    a, b, c = network()
    for sender, transport in ((2, c), (1, b), (0, a)):
        transport.publish(message(sender, 1, sender + 0.5))
    assert list(values(b.collect([2, 0])).items()) == [(0, 0.5), (2, 2.5)]
    assert values(a.collect([1])) == values(c.collect([1])) == {1: 1.5}


@pytest.mark.parametrize("width", [1500, 4500])
def test_a_large_state_of_mixed_dtypes_arrives_bit_for_bit(network, width):
    model = nn.Sequential(nn.Linear(width, 1000), nn.BatchNorm1d(7).bfloat16())
    model[1].num_batches_tracked += 2**33
    a, b, _ = network(model=model)
    state = a.codec.schema.read(model)
    a.publish(Message(0, 1, state))
    b.publish(Message(1, 1, state))
    assert a.codec.size > 4000 * width
    for arrived in (b.collect([0]).messages[0].state, a.collect([1]).messages[1].state):
        assert torch.equal(arrived.vector, state.vector)
        assert torch.equal(arrived.extras, state.extras)


def test_a_message_without_a_state_is_not_waited_for(network):
    a, b, _ = network()
    a.publish(Message(0, 1, None))
    collected = b.collect([0])
    assert collected.messages[0].state is None and not collected.missing


def test_a_neighbour_one_round_ahead_does_not_overwrite_this_round(network):
    a, b, _ = network()
    a.publish(message(0, 1, 1.0))
    a.open(2), a.publish(message(0, 2, 2.0))
    first = b.collect([0])
    b.open(2)
    assert (values(b.collect([0])), values(first)) == ({0: 2.0}, {0: 1.0})


@pytest.mark.parametrize(
    ("bad", "reason"),
    [({"value": float("nan")}, "values"), ({"size": 15}, "shape"), ({"size": 99}, "shape")],
)
def test_an_invalid_state_costs_only_its_sender_that_round(network, bad, reason):
    a, b, c = network()
    a.publish(message(0, 1, **bad)), c.publish(message(2, 1))
    collected = b.collect([0, 2])
    assert (list(collected.messages), collected.missing) == ([2], {0: "invalid"})
    assert refusal(b) == (0, reason)
    a.open(2), b.open(2), a.publish(message(0, 2))
    assert values(b.collect([0])) == {0: 1.0}


def test_duplicates_and_replays_are_ignored_and_counted(network):
    a, b, _ = network()
    a.publish(message(0, 1, 1.0))
    b.collect([0])
    a.publish(message(0, 1, 9.0))
    assert refusal(b) == (0, "replay") and values(b.collect([0])) == {0: 1.0}
    b.open(3), a.publish(message(0, 1, 9.0))
    assert refusal(b) == (0, "replay")
    a.publish(message(0, 3, 3.0))
    assert values(b.collect([0])) == {0: 3.0}


def test_a_late_neighbour_is_left_out_and_then_heard_again(network):
    a, b, c = network(deadline=1.5)
    c.publish(message(2, 1))
    assert b.collect([0, 2]).missing == {0: "late"}
    waits = []
    b.open(2)
    assert b.collect([0], waits.append).missing == {0: "late"} and not waits
    a.publish(message(0, 1))
    assert refusal(b) == (0, "late")
    b.open(3), a.publish(message(0, 3))
    assert values(b.collect([0])) == {0: 1.0}


def test_a_neighbour_that_left_is_down_and_other_links_live_on(network):
    made = network()
    made.pop(0).close()
    b, c = made
    for number in (1, 2):
        waits = []
        b.open(number), c.open(number), c.publish(message(2, number))
        assert b.collect([0], waits.append).missing == {0: "down"}
        assert values(b.collect([2])) == {2: 1.0}
    assert not waits


def test_slow_is_not_taken_for_dead(network, request):
    if "memory" in request.node.name:
        pytest.skip("the simulator has no clock")
    a, b, _ = network(patience=1.5)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(b.collect, [0])
        time.sleep(3.5)
        a.publish(message(0, 1))
        assert values(waiting.result()) == {0: 1.0}
