"""A real node, in a process of its own, against peers that break the protocol in every way.

Each case uses a neighbour id of its own. The node waits in round 1 until the last two tests, for
the neighbours that have not come up.
"""

import random
import struct
import time
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import grpc
import psutil
import pytest
import xxhash
from support import PEERWARD, free_ports, log, summary_of, until, write

from peerward.net.peer_pb2 import Greeting, Header, Receipt
from peerward.net.rpc import wire
from peerward.study.certificates import Credentials, load_credentials, make_cluster

NEIGHBOURS, HONEST, STRANGER = range(1, 18), 17, 18


@pytest.fixture(scope="module")
def node(tmp_path_factory, spawn):
    folder = tmp_path_factory.mktemp("node")
    make_cluster(folder / "certs", STRANGER + 1), make_cluster(folder / "foreign", 2)
    port, metrics, nobody = free_ports(3)
    site = {
        "id": 0,
        "listen": f"127.0.0.1:{port}",
        "neighbours": dict.fromkeys(NEIGHBOURS, f"127.0.0.1:{nobody}"),
        "tls": {"folder": "certs/node-0"},
        "metrics": f"127.0.0.1:{metrics}",
        "out": "run",
        "task": {"name": "plugins:blobs", "width": 4096},
        "defence": "mean",
        "attendance": 1,
        "training": {"rounds": 4},
        "network": {"patience": 2, "min_rate": 100_000, "deadline": 5},
        "threads": 1,
    }
    file = write(folder / "node.yaml", site)
    process = spawn(*PEERWARD, "node", file)
    until(lambda: "listens" in process.text or process.poll() is not None)
    this = SimpleNamespace(folder=folder, file=file, process=process, site=site, settings={})
    this.keys = lambda who: load_credentials(folder / "certs" / f"node-{who}", who)
    this.channel = lambda who: wire.open_channel(grpc, site["listen"], 0, this.keys(who))
    this.settings = dict(greet(this, this.channel(1), 1).settings)
    # The model's floats, then batch normalisation's counter.
    this.state = struct.pack("<f", 0.01) * int(this.settings["model"].split()[0]) + bytes(8)
    this.memory = psutil.Process(process.pid).memory_info().rss
    return this


def greet(node, channel, sender, **fields):
    greeting = Greeting(**{"protocol": 2, "sender": sender, "settings": node.settings} | fields)
    call = channel.unary_unary(f"/{wire.SERVICE}/Greet")
    return Greeting.FromString(call(greeting.SerializeToString(), timeout=30))


def header(node, sender, state, **fields):
    usual = {"protocol": 2, "sender": sender, "settings": node.settings, "round": 1}
    sized = {"size": len(state), "checksum": xxhash.xxh3_64_intdigest(state)}
    return Header(**usual | sized | fields).SerializeToString()


def push(channel, frames):
    """The last receipt's refusal, or None if the call broke off."""
    with suppress(grpc.RpcError):
        receipts = list(channel.stream_stream(f"/{wire.SERVICE}/Push")(iter(frames), timeout=30))
        return Receipt.FromString(receipts[-1]).refusal


def refused(node, sender, reason):
    def logged():
        found = log(node.folder / "run", 0, "dropped")
        return [e.data for e in found if (e.data["sender"], e.data["reason"]) == (sender, reason)]

    found = until(logged, 40)
    assert node.process.poll() is None
    return found


def test_no_certificate_and_another_authoritys(node):
    ours, theirs = node.keys(1), load_credentials(node.folder / "foreign/node-1", 1)
    anonymous = Credentials(ours.authority, None, None)
    for keys in (anonymous, Credentials(ours.authority, theirs.certificate, theirs.key), None):
        with (
            wire.open_channel(grpc, node.site["listen"], 0, keys) as channel,
            pytest.raises(grpc.RpcError),
        ):
            greet(node, channel, 1)
    until(lambda: sum(found["count"] for found in refused(node, None, "tls")) >= 3, 30)


def test_a_caller_accepts_only_the_node_that_it_meant(node):
    with (
        wire.open_channel(grpc, node.site["listen"], 5, node.keys(1)) as channel,
        pytest.raises(grpc.RpcError),
    ):
        greet(node, channel, 1)


def endless(first):
    yield first
    yield from (bytes(1 << 20) for _ in range(2000))


def trickled(first, state, step, pause):
    yield first
    for at in range(0, min(len(state), 40 * step), step):
        time.sleep(pause)
        yield state[at : at + step]


def poisoned(node, value):
    return struct.pack("<f", value) + node.state[4:]


CASES = {
    "another node's id": (2, "identity", lambda n, me: [header(n, HONEST, n.state), n.state]),
    "not a neighbour": (STRANGER, "stranger", lambda n, me: [header(n, me, n.state), n.state]),
    "oversized": (3, "shape", lambda n, me: endless(header(n, me, n.state, size=1 << 60))),
    "endless": (4, "oversized", lambda n, me: endless(header(n, me, n.state))),
    "truncated": (5, "truncated", lambda n, me: [header(n, me, n.state), n.state[:50_000]]),
    "trickled bytes": (6, "slow", lambda n, me: trickled(header(n, me, n.state), n.state, 1, 0.01)),
    "trickled chunks": (
        7,
        "slow",
        lambda n, me: trickled(header(n, me, n.state), n.state, 4096, 0.5),
    ),
    "far future": (
        8,
        "future",
        lambda n, me: [header(n, me, n.state, round=4_000_000_000), n.state],
    ),
    "checksum": (9, "checksum", lambda n, me: [header(n, me, n.state), n.state[::-1]]),
    "nan": (10, "values", lambda n, me: [header(n, me, s := poisoned(n, float("nan"))), s]),
    "huge": (11, "values", lambda n, me: [header(n, me, s := poisoned(n, 3e38)), s]),
    "garbage": (12, "malformed", lambda n, me: [b"\xff" * 99]),
    "one giant frame": (13, "truncated", lambda n, me: [header(n, me, n.state), bytes(64 << 20)]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_stream_is_refused_with_an_event(node, case):
    sender, reason, frames = CASES[case]
    with node.channel(sender) as channel:
        # On a busy machine this test can itself take longer than `patience` to send a large frame.
        for _ in range(3):
            answer = push(channel, frames(node, sender))
            if answer != "slow" or reason == "slow":
                break
    assert answer in (reason, None)
    refused(node, sender, reason)


def test_a_replay(node):
    with node.channel(14) as channel:
        frames = [header(node, 14, node.state), node.state]
        assert push(channel, frames) == ""
        assert push(channel, frames) in ("replay", None)
    refused(node, 14, "replay")


def test_a_flood_is_cut_off_and_counted_in_few_lines(node):
    with node.channel(15) as channel:
        for _ in range(1000):
            push(channel, [header(node, 15, b"", round=99)])
    assert len(refused(node, 15, "flood")) < 60


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"protocol": 1}, "protocol is 2 at node 0 and 1 at node 1. Upgrade peerward at node 1"),
        ({"seed": "9"}, "seed is '0' at node 0 and '9'"),
        ({"model": "x"}, "model is '"),
    ],
)
def test_a_difference_in_settings_is_named(node, fields, message):
    fields = fields if "protocol" in fields else {"settings": node.settings | fields}
    with node.channel(1) as channel:
        receipts = channel.stream_stream(f"/{wire.SERVICE}/Push")(
            iter([header(node, 1, b"", **fields)])
        )
        assert message in Receipt.FromString(next(receipts)).detail
    refused(node, 1, "settings")


def test_header_fuzz(node):
    rng, answers = random.Random(0), set()
    with node.channel(16) as channel:
        for _ in range(120):
            frame = bytearray(header(node, 16, node.state, round=3))
            for _ in range(rng.randint(1, 4)):
                frame[rng.randrange(len(frame))] = rng.randrange(256)
            answers.add(
                push(channel, [bytes(frame[: rng.choice([None, rng.randrange(len(frame))])])])
            )
    assert {"malformed", "settings"} <= answers and "" not in answers


def test_it_is_healthy_and_has_not_swollen(node, spawn):
    assert "serving" in spawn(*PEERWARD, "health", node.file).succeeds()
    with urllib.request.urlopen(f"http://{node.site['metrics']}/metrics") as page:
        text = page.read().decode()
    assert 'peerward_dropped_total{reason="values",sender="10"} 1.0' in text
    assert 'reason="stranger",sender="other"' in text
    # Much of this is torch, which the node was still loading when it was first measured.
    assert psutil.Process(node.process.pid).memory_info().rss < node.memory + (250 << 20)


def test_it_still_takes_an_honest_state(node):
    # This is field 7, of 2 ** 14 bytes, in which earlier releases send a trigger.
    trigger = b"\x3a\x80\x80\x01" + bytes(1 << 14)
    with node.channel(HONEST) as channel:
        assert push(channel, [header(node, HONEST, node.state) + trigger, node.state]) == ""


def test_one_neighbour_cannot_make_it_skip_rounds(node):
    """It does end the wait for those that have not come up, so round 1 may close after this."""
    with node.channel(2) as channel:
        greet(node, channel, 2, round=4)
        assert greet(node, channel, 2).round == 1


def test_it_mixes_the_honest_state_and_finishes(node):
    for sender in NEIGHBOURS:  # Each has now been up, so its silence is no longer a late start.
        with node.channel(sender) as channel, suppress(grpc.RpcError):  # It may finish meanwhile.
            greet(node, channel, sender)
    node.process.succeeds()
    out = node.folder / "run"
    assert summary_of(out)["nodes"][0]["rounds_done"] == 4
    assert set(log(out, 0, "round")[0].data["neighbours"]) == {"14", str(HONEST)}
