"""Sites behind firewalls, and members that come and go while the others run."""

import json
import shutil
from base64 import b64encode

import pytest
from consortium import member
from relay import Proxy
from scripts import Script, sites
from support import until

from peerward.study import certificates
from peerward.study.membership import Membership
from peerward.study.roster import MAX_BYTES


def port(address):
    return int(address.rpartition(":")[2])


@pytest.mark.parametrize("wire", ["exact", "compact"])
def test_a_site_that_only_dials_out_swaps_states_through_a_proxy(consortium, wire):
    group = consortium(3)
    group.addresses[2] = "inbound"
    proxy = Proxy([port(group.addresses[0]), port(group.addresses[1])]).start()
    # A state of this width takes several frames.
    keys = {"script": {"rounds": 5, "width": 40_000}, "network": {"wire": wire}}
    group.start(0, [1, 2], **keys), group.start(1, [0, 2], **keys)
    group.start(2, [0, 1], proxy=f"http://ada:secret@%2F@{proxy.address}", **keys)
    for node, script in group.scripts.items():
        assert script.result()["accuracy"] > 80 and "secret" not in script.text
        assert group.heard(node) == [{0, 1, 2} - {node}] * 5
        assert not group.events(node, "dropped")
    login = f"Basic {b64encode(b'ada:secret@/').decode()}\r\n"
    assert all(login in request for request in proxy.requests) and proxy.requests


def test_a_proxy_that_refuses_is_named(consortium):
    group = consortium(2)
    group.addresses[1] = "inbound"
    script = group.start(1, [0], proxy=Proxy([]).start().address, network={"patience": 1})
    until(lambda: group.events(1, "dropped"), 40)
    assert "(proxy)" in script.text and "403" in script.text


def test_either_end_of_a_link_that_only_one_can_dial_comes_back_after_a_kill(consortium):
    group = consortium(2)
    group.addresses[1] = "inbound"
    keys = {"network": {"patience": 2}, "attendance": 1}
    group.start(0, [1], **keys), group.start(1, [0], **keys)
    for killed, other in ((1, 0), (0, 1)):
        group.await_hearing(other, {killed})
        group.scripts[killed].process.kill()
        group.await_hearing(other, set())
        group.start(killed, [other], **keys)
        group.await_hearing(other, {killed}), group.await_hearing(killed, {other})


def test_two_sites_that_only_dial_out_get_a_message(consortium):
    group = consortium(2)
    group.addresses = {0: "inbound", 1: "inbound"}
    assert "neither can reach the other" in group.start(0, [1]).error()


def test_a_site_joins_and_another_leaves_with_no_restart_of_the_rest(consortium):
    group = consortium(4)
    group.sign([0, 1, 2], to=[0])
    group.start(0), group.start(1, [0]), group.start(2, [0])
    group.await_hearing(2, {0, 1})
    # The newcomer's one contact is not among its neighbours.
    group.sign([0, 1, 2, 3], to=[1], edges=[[0, 1], [0, 2], [1, 2], [3, 1], [3, 2]])
    until(lambda: len(group.events(0, "roster")) == 2, 40)
    group.start(3, [0])
    group.await_hearing(3, {1, 2}), group.await_hearing(1, {0, 2, 3})

    group.sign([1, 2, 3], to=[3])
    group.await_hearing(1, {2, 3})
    # It is shut out only once both of its neighbours have answered so.
    answer = "(unwelcome): it answered 'unlisted: node 0 is no member in roster 3'"
    until(lambda: all(f"node {n} {answer}" in group.scripts[0].text for n in (1, 2)), 40)
    group.stop()
    assert "is shut out by all its neighbours" in group.scripts[0].error()
    for node in (1, 2, 3):
        assert group.scripts[node].result()["accuracy"] > 85
        assert len(group.events(node, "start")) == 1
        kept = group.folder / f"{node}/run/nodes/{node}/roster.json"
        assert json.loads(kept.read_text())["roster"]["number"] == 3


def ignoring_rosters(**arguments):
    """The holder of a stolen key does not stop when a roster tells it to."""
    Membership.offer = lambda *_: None
    return member(**arguments)


@pytest.mark.parametrize("address", ["listens", "inbound"])
def test_a_revoked_certificate_is_cut_off_and_a_renewed_one_let_in(consortium, address):
    group = consortium(3)
    group.addresses[2] = group.addresses[2] if address == "listens" else address
    group.sign([0, 1, 2], to=[0, 1])
    group.start(0), group.start(1)
    site = group.site(2, [0, 1], defence="mean")
    group.scripts[2] = thief = Script(group.folder / "2", ignoring_rosters, site=site)
    group.await_hearing(0, {1, 2}), group.await_hearing(2, {0, 1})

    group.sign([0, 1, 2], to=[0], revoked=[str(group.certs / "node-2/node.pem")])
    arrived = {n: until(lambda n=n: group.events(n, "roster")[1:], 40)[0].round for n in (0, 1)}
    until(lambda: len(group.heard(0)) > max(arrived.values()) + 30, 40)
    for node, number in arrived.items():
        assert group.heard(node)[number:] and not any(2 in s for s in group.heard(node)[number:])
        assert "(revoked)" in group.scripts[node].text
    # It is sent nothing either, though it still listens under its name.
    given = [event.round for event in group.events(2, "round") if event.data["neighbours"]]
    assert max(given) <= max(arrived.values()) + 1
    thief.process.kill()

    keys = group.certs / "node-2"
    shutil.rmtree(keys)
    certificates.make_request(keys, 2)
    certificates.sign(group.certs / "authority", keys / "node.csr", 2, keys)
    group.start(2, [0])
    group.await_hearing(0, {1, 2}), group.await_hearing(2, {0, 1})


def test_bad_rosters_are_refused_by_name_and_the_run_goes_on(consortium):
    group = consortium(2)
    stale, genuine = group.sign([0, 1], to=[]), group.sign([0, 1], to=[0, 1])
    script, _ = group.start(0), group.start(1)
    forged = genuine.replace(b'"number": 2', b'"number": 3')
    unsigned = json.dumps(json.loads(forged)["roster"]).encode()
    bad = {"stale": stale, "forged": forged, "unsigned": unsigned}
    for word, roster in (bad | {"oversized": genuine + b" " * MAX_BYTES}).items():
        group.await_hearing(0, {1})
        group.hand(0, roster)
        until(lambda word=word: word in script.text, 40)
    group.await_hearing(0, {1})
    assert [event.data["number"] for event in group.events(0, "roster")] == [2]


def test_no_proxy_does_not_skip_the_proxy(tmp_path):
    keys, bypass = sites(2, defence="mean"), {"no_proxy": "127.0.0.1"}
    proxy = Proxy([port(keys[0]["listen"])]).start()
    keys[1]["proxy"] = proxy.address
    both = [Script(tmp_path / str(n), member, bypass, site=keys[n], rounds=2) for n in (0, 1)]
    assert all(script.result() for script in both) and proxy.requests
