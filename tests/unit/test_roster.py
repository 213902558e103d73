"""Signing a roster, and which rosters a site takes."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from peerward.core.refusal import Refused
from peerward.study import certificates
from peerward.study.membership import Membership
from peerward.study.roster import MAX_BYTES, read_signed

MEMBERS = {0: "a.example:7400", 1: "b.example:7400", 2: "inbound", 3: "inbound"}


@pytest.fixture
def sign(tmp_path, cli):
    certificates.make_cluster(tmp_path, 2, days=10)

    def run(text=None, authority="authority", **keys):
        listing = tmp_path / "members.yaml"
        listing.write_text(text or yaml.safe_dump({"consortium": "c", "members": MEMBERS} | keys))
        flags = "--authority", tmp_path / authority, "--out", tmp_path / "out"
        status, _, error = cli("certs", "roster", listing, *flags)
        return error if status else (tmp_path / "out/roster.json").read_bytes()

    return run


@pytest.fixture
def site(tmp_path, sign):
    def start(consortium=None):
        keys = certificates.load_credentials(tmp_path / "node-0", 0)
        return Membership(0, keys, consortium, tmp_path / "watched", tmp_path / "kept")

    return start


def test_numbers_rise_revocations_stay_and_a_restart_remembers(sign, site, tmp_path):
    first, member = sign(revoked=["node-1/node.pem"]), site()
    member.offer(second := sign())
    assert (member.number, list(member.roster.revoked.values())) == (2, [1])
    assert member.roster.neighbours(2) == {0: MEMBERS[0], 1: MEMBERS[1]}
    with pytest.raises(Refused, match="stale roster: number 1, and this node holds 2"):
        site().offer(first)
    # An editor may lay the file out anew.
    member.offer(b"\xef\xbb\xbf" + json.dumps(json.loads(second), indent=4).encode())


def test_a_serial_number_is_taken_as_openssl_prints_it(sign, site, tmp_path):
    serial = certificates.read_certificate(tmp_path / "node-1/node.pem").serial_number
    (member := site()).offer(sign(revoked=[serial.to_bytes(20).hex(":").upper()]))
    assert member.roster.revoked == {f"{serial:x}": 1}


def test_a_members_file_as_it_is_typed(sign, site):
    text = (
        "\ufeffConsortium: c\r\n\r\nMembers:\r\n  0: a.example:7400 \r\n  '1': Inbound\r\n  2:\r\n"
    )
    (member := site()).offer(sign(text))
    assert member.roster.neighbours(0) == {1: "inbound", 2: "inbound"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"edges": [[0, 1], [0, 2], [2, 3]]}, "both only dial out"),
        ({"edges": [[0, 1], [0, 2]]}, "No edge joins node 3"),
        ({"edges": [[0, 9]]}, "does not join two members"),
        ({"members": {0: {"address": "a:1", "weight": 3}, 1: "b:1"}}, "some have none"),
        ({"members": {0: "a.example"}}, "is not an address"),
        ({"revoked": ["lost.pem"]}, "no file and no serial number"),
        ({"revoked": ["authority/authority.pem"]}, "no certificate that this authority gave"),
        ({"member": {}}, "Did you mean 'members'"),
    ],
)
def test_a_bad_members_file_is_refused(sign, keys, message):
    assert message in sign(**keys)


def test_a_site_refuses_each_bad_roster_by_name(sign, site, tmp_path):
    member, genuine = site("c"), sign()
    certificates.make_authority(tmp_path / "other")
    roster, _ = read_signed(genuine, certificates.load_credentials(tmp_path / "node-0", 0).issuer)
    expired = roster.model_copy(update={"expires": datetime.now(UTC) - timedelta(days=1)})
    bad = {
        "forged": sign(authority="other"),
        "did not sign": genuine.replace(b"b.example", b"x.example"),
        "unsigned": json.dumps(json.loads(genuine)["roster"]).encode(),
        "damaged": b"[" * 100_000,
        "oversized": genuine + bytes(MAX_BYTES),
        "expired on": expired.signed(certificates.read_key(tmp_path / "authority/authority.key")),
        "the consortium 'd'": sign(consortium="d"),
    }
    for words, file in bad.items():
        with pytest.raises(Refused, match=words):
            member.offer(file)
    assert member.roster is None and not (tmp_path / "kept").exists()


def test_a_site_is_warned_once_a_day_before_its_certificate_or_roster_expires(sign, site):
    member, warnings = site(), []
    member.warn = warnings.append
    member.offer(sign())
    member.warn_of_expiry(), member.warn_of_expiry()
    assert len(warnings) == 1 and "its certificate expires on" in warnings[0]
    soon = datetime.now(UTC) + timedelta(days=13)
    member.roster = member.roster.model_copy(update={"expires": soon})
    member.warn_of_expiry()
    assert f"roster 1 expires on {soon:%Y-%m-%d}" in warnings[1]


def test_a_roster_that_is_refused_still_revokes_for_good(sign, site, tmp_path):
    serial = certificates.read_certificate(tmp_path / "node-1/node.pem").serial_number
    roster = sign(consortium="d", revoked=["node-1/node.pem"])
    with pytest.raises(Refused, match="the consortium 'd'"):
        site("c").offer(roster)
    assert site("c").roster is None and serial in site("c").revoked


def test_a_serial_number_that_was_never_issued_is_pointed_out(sign, cli, tmp_path):
    sign(revoked=["abc123"])
    flags = "--authority", tmp_path / "authority", "--out", tmp_path / "out"
    assert (
        "no record of the serial number abc123"
        in cli("certs", "roster", tmp_path / "members.yaml", *flags)[1]
    )
