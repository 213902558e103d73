"""No state reaches a revoked key or another consortium, and none leaves a site that is alone."""

import shutil

import pytest
from support import write

from peerward.study import certificates
from peerward.study.roster_signing import sign_roster

THREE = {"rounds": 3}
SOON = {"network": {"startup": 6}}


def has_had_no_state(group, node):
    return not any(event.data["bytes_received"] for event in group.events(node, "round"))


def sign(group, days, to):
    listing = {"consortium": "test", "members": {n: group.addresses[n] for n in (0, 1)}}
    listing["revoked"] = [str(group.certs / "node-2/node.pem")]
    file = write(group.folder / "members.yaml", listing)
    sign_roster(file, group.certs / "authority", group.folder / "roster.json", days)
    for node in to:
        group.hand(node, (group.folder / "roster.json").read_bytes())


def assert_the_thief_is_kept_out(group):
    group.start(2, [0, 1], network={"startup": 60}), group.start(0, [1, 2]), group.start(1, [0, 2])
    group.await_hearing(0, {1}), group.await_hearing(1, {0})
    assert not any(2 in heard for node in (0, 1) for heard in group.heard(node))
    assert has_had_no_state(group, 2)


def test_a_roster_that_has_expired_still_revokes(consortium):
    sign(group := consortium(3), -1, to=[0, 1])
    assert_the_thief_is_kept_out(group)


def test_a_revocation_that_came_from_a_neighbour_outlasts_the_run(consortium):
    sign(group := consortium(3), 90, to=[0])
    for script in (group.start(0, [], THREE), group.start(1, [0], THREE)):
        script.result()
    # Nothing is left of the roster, or of the runs.
    (group.certs / "node-0/roster.json").unlink()
    for node in "01":
        shutil.rmtree(group.folder / node)
    group.start(2, [0, 1], network={"startup": 60})
    group.start(0, [1, 2], **SOON), group.start(1, [0, 2], **SOON)
    group.await_hearing(0, {1})
    assert not any(2 in heard for heard in group.heard(0)) and has_had_no_state(group, 2)


def rename(group, node, consortium):
    shutil.rmtree(keys := group.certs / f"node-{node}")
    certificates.make_request(keys, node)
    certificates.sign(group.certs / "authority", keys / "node.csr", node, keys, 9, consortium)


def name(group, node, consortium, how):
    """Returns the site's keys."""
    if how == "certificate":
        rename(group, node, consortium)
    elif how == "roster":
        group.sign([0, 1], to=[node], consortium=consortium)
    return {"consortium": consortium} if how == "key" else {}


@pytest.mark.parametrize(
    "ways",
    [
        ("certificate", "certificate"),
        ("roster", "roster"),
        ("key", "certificate"),
        ("roster", "key"),
    ],
)
def test_no_state_passes_between_two_consortia_of_one_authority(consortium, ways):
    group = consortium(2)
    keys = [name(group, node, ["lungs", "hearts"][node], ways[node]) for node in (0, 1)]
    for script in [group.start(node, [1 - node], THREE, **keys[node]) for node in (0, 1)]:
        assert "lungs" in script.error() and "hearts" in script.error()
    assert not group.heard(0) and not group.heard(1)


def test_a_certificate_without_a_name_serves_in_any_consortium(consortium):
    rename(group := consortium(2), 0, "lungs")
    group.start(0, [1], THREE), group.start(1, [0], THREE)
    assert group.scripts[0].result() and group.heard(0) == [{1}] * 3


def test_a_certificate_carries_the_name_that_its_site_asked_for(cli, tmp_path):
    cli("certs", "authority", "--out", tmp_path / "a")
    cli("certs", "request", "--id", 0, "--out", tmp_path / "s", "--consortium", "lungs")
    sign = (
        "certs",
        "sign",
        tmp_path / "s/node.csr",
        "--id",
        0,
        "--authority",
        tmp_path / "a",
        "--out",
    )
    assert "asks to join 'lungs'" in cli(*sign, tmp_path / "s", "--consortium", "hearts")[2]
    assert "for the consortium 'lungs'" in cli(*sign, tmp_path / "s")[1]


def test_a_site_that_is_alone_sends_no_state_and_its_neighbour_is_told(consortium):
    group = consortium(2)
    group.start(0, [1], THREE, defence="alone", closing_rounds=1), group.start(1, [0], THREE)
    assert group.scripts[0].result() and "node 0 (it sent none)" in group.scripts[1].error()
    assert len(group.heard(1)) == 3 and has_had_no_state(group, 1)
