"""Honest sites agree on scores and on the stop, whatever under a third of the sites do."""

import json
import random
import zlib
from itertools import pairwise

import networkx as nx
import pytest

from peerward.core.refusal import Refused
from peerward.study import stopping
from peerward.study.board import Board, lines_of
from peerward.study.certificates import load_credentials, make_cluster
from peerward.study.membership import Membership
from peerward.study.options import EarlyStopping
from peerward.study.score_relay import ScoreRelay, rounds_to_settle
from peerward.study.signer import Signer
from peerward.study.status import MAX_BYTES, Status, Tally

OPTIONS = EarlyStopping(score="accuracy", mode="max", patience=2)


def relay(site, signer=None, run="", incarnation=1):
    return ScoreRelay(site, run, signer or Signer(), lambda _: incarnation)


def lies(rng, liars, number, sites):
    """Two scores each for any recent round, with any of the liars' signatures."""
    chains = []
    for liar in liars:
        for _ in range(rng.randint(0, 2)):
            score = {"run": "", "site": liar, "incarnation": 1}
            score |= {"round": max(1, number - rng.randint(1, sites))}
            score |= {"value": rng.choice([-1e308, 1e308])}
            signers = {liar, *rng.sample(liars, rng.randint(0, len(liars)))}
            chains.append({"score": score, "signatures": dict.fromkeys(signers, "")})
    return zlib.compress(json.dumps({"chains": chains}).encode())


@pytest.mark.parametrize("seed", range(60))
def test_honest_sites_stop_after_one_round_by_a_score_between_two_of_theirs(seed):
    rng = random.Random(seed)
    sites = rng.randint(4, 18)
    liars = rng.sample(range(sites), stopping.most_liars(sites))
    honest = [site for site in range(sites) if site not in liars]
    # The liars pass on nothing, so only these edges carry honest scores.
    graph = nx.relabel_nodes(
        nx.random_labeled_tree(len(honest), seed=seed), dict(enumerate(honest))
    )
    relays = {site: relay(site) for site in honest}
    tallies, given = dict.fromkeys(honest, Tally()), {}
    for number in range(1, 80):
        packets = {site: relays[site].pack(False) for site in honest}
        for site in honest:
            for other in graph[site]:
                relays[site].take(packets[other], number, sites)
            if rng.random() < 0.3:
                relays[site].take(lies(rng, liars, number, sites), number, sites)
        decisions = set()
        for _ in honest:
            claims = [rng.choice([Tally(), Tally(due=1, best=1, score=1e308)]) for _ in liars]
            decisions.add(stopping.agreed([*tallies.values(), *claims], number, sites))
        if decisions != {None}:
            (decision,) = decisions
            assert min(given[decision.best]) <= decision.score <= max(given[decision.best])
            return
        given[number] = [min(number, 6) + rng.random() for _ in honest]
        for site, value in zip(honest, given[number], strict=True):
            for scored, scores in relays[site].settle(number - rounds_to_settle(sites)):
                tallies[site] = stopping.counted(tallies[site], scored, scores, sites, OPTIONS)
            tallies[site] = stopping.checked(tallies[site], number, OPTIONS)
            relays[site].add_own(number, value)
        assert len(set(tallies.values())) == 1
    pytest.fail("they never stop")


def test_a_round_that_too_few_sites_scored_does_not_count():
    assert stopping.counted(Tally(), 1, {0: 1.0, 1: 9e9}, 4, OPTIONS) == Tally()


@pytest.fixture(scope="module")
def signers(tmp_path_factory):
    """Those of three sites, and of a site 1 under another authority."""
    found = []
    for count, nodes in ((3, range(3)), (2, [1])):
        make_cluster(folder := tmp_path_factory.mktemp("certs"), count)
        for node in nodes:
            keys = load_credentials(folder / f"node-{node}", node)
            found.append(Signer(Membership(node, keys, None, folder / "none", folder / "none")))
    return found


def packet_of(site, signer, **keys):
    sender = relay(site, signer, **keys)
    sender.add_own(1, 90.0)
    return sender.pack(False)


def test_a_signed_score_is_taken_and_a_forged_replayed_or_oversized_one_is_not(signers):
    genuine = packet_of(1, signers[1])
    bad = {
        zlib.compress(
            zlib.decompress(genuine).replace(b"90.0", b"10.0")
        ): "forged score, which node 1",
        packet_of(1, signers[2]): "forged score, which node 1",
        packet_of(1, signers[3]): "forged score, which node 1",
        packet_of(1, signers[1], run="earlier"): "replayed score of node 1, from 'earlier'",
        zlib.compress(b" " * 2**26): "oversized",
        zlib.compress(b"[" * 100_000): "not valid",
        b"plain": "not valid",
    }
    receiver = relay(0, signers[0])
    for packet, reason in bad.items():
        with pytest.raises(Refused, match=reason):
            receiver.take(packet, 2, 3)
    receiver.take(packet_of(2, signers[2], incarnation=7), 2, 3)
    receiver.take(packet_of(2, signers[2]), 3, 3)  # It has too few signatures for that round.
    receiver.take(genuine, 2, 3)
    assert list(receiver.settle(1)) == [(1, {1: 90.0})]


def status_of(site, signer, **keys):
    board = Board(Status(site=site, **keys), signer)
    board.update(scores={"accuracy": 90.0})
    return board.own_line()


def pass_on(sender, receiver):
    versions = receiver.versions()
    lines = lines_of(sender.newer_than(versions), versions).values()
    receiver.has_answered(sender.own.site)
    receiver.take(lines, sender.own.site)
    return sum(map(len, lines))


def test_a_certificate_is_sent_once(signers):
    sender, receiver = Board(Status(site=1), signers[1]), Board(Status(site=0), signers[0])
    sizes = []
    for number in (1, 2):
        sender.update(round=number)
        sizes.append(pass_on(sender, receiver))
    assert receiver.others[1].status.round == 2
    assert sizes[1] < sizes[0] - len(signers[1].certificate) / 2


def test_a_far_site_is_up_through_a_long_round_and_down_once_its_neighbours_miss_it():
    now = 0
    line = [Board(Status(site=site), Signer(), lambda: now) for site in range(4)]
    for board in line:
        board.update()
    for now in range(1, 200):
        alive = line if now < 100 else line[:3]
        for near, far in pairwise(alive):
            pass_on(near, far)
            pass_on(far, near)
        for board in alive:
            board.follow_links()
        if now > 3 and not 100 <= now < 123:
            assert line[0].is_up(2) and line[0].is_up(3) == (now < 100)
    assert line[0].others[1].at < 3


def test_a_status_passes_through_a_third_site_unchanged_or_not_at_all(signers):
    older, newer = status_of(1, signers[1], round=1), status_of(1, signers[1], round=2)
    middle, far = Board(Status(site=2), signers[2]), Board(Status(site=0), signers[0])
    middle.take([newer, older])
    pass_on(middle, far)
    assert far.others[1].status.round == 2
    latest = status_of(1, signers[1], round=3)
    bad = {
        latest.replace(b"90.0", b"10.0"): "forged status, which node 1",
        status_of(1, signers[2], round=3): "forged status, which node 1",
        status_of(1, signers[3], round=3): "forged status, which node 1",
        status_of(1, signers[1], run="earlier"): "replayed status of node 1, from 'earlier'",
        latest + b" " * MAX_BYTES: "oversized",
        latest.replace(b"accuracy", b"\\\\u001b[2J"): "not valid",
    }
    for status, reason in bad.items():
        with pytest.raises(Refused, match=reason):
            far.take([status])
    assert far.others[1].status.round == 2
