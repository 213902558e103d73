"""Certificates, and what a site's file may say."""

import shutil

import pytest
from support import ROOT, write

from peerward import InputError
from peerward.launch.site import site_experiment
from peerward.net.site import load_site
from peerward.study.certificates import load_credentials, make_cluster

SITE = {"id": 0, "listen": "127.0.0.1:7400", "neighbours": {1: "localhost:7401"}, "task": "digits"}


def test_a_site_is_signed_in_without_its_key_travelling(cli, tmp_path):
    authority, site, signed = (tmp_path / name for name in ("authority", "site", "signed"))
    assert cli("certs", "authority", "--out", authority)[0] == 0
    assert cli("certs", "request", "--id", 3, "--out", site)[0] == 0
    request = shutil.copy(site / "node.csr", tmp_path)
    sign = ("certs", "sign", request, "--authority", authority, "--out", signed)
    assert "asks to be 'node-3', not node-4" in cli(*sign, "--id", 4)[2]
    assert cli(*sign, "--id", 3)[0] == 0
    assert sorted(path.name for path in signed.iterdir()) == ["authority.pem", "node.pem"]
    shutil.copytree(signed, site, dirs_exist_ok=True)
    assert load_credentials(site, 3).key == (site / "node.key").read_bytes()
    assert (site / "node.key").stat().st_mode & 0o077 == 0
    assert "never overwritten" in cli("certs", "authority", "--out", authority)[2]


@pytest.mark.parametrize(
    ("replaced", "by", "message"),
    [
        ("node.key", "a/node-1", "is not the key of"),
        ("authority.pem", "b/node-0", "was not signed by"),
        ("node.*", "a/node-1", "is for 'node-1', and this is node 0"),
    ],
)
def test_mixed_up_certificates_are_named(tmp_path, replaced, by, message):
    make_cluster(tmp_path / "a", 2), make_cluster(tmp_path / "b", 1)
    for file in (tmp_path / by).glob(replaced):
        shutil.copy(file, tmp_path / "a/node-0")
    with pytest.raises(InputError, match=message):
        load_credentials(tmp_path / "a/node-0", 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"listen": "0.0.0.0:7400"}, "certificates are needed"),
        ({"neighbours": {1: "site.example.org:7400"}}, "certificates are needed"),
        ({"tls": {"folder": "nowhere"}}, "has no authority.pem, node.pem, node.key"),
        ({"tls": {"folder": "x"}, "plaintext": True}, "both set"),
        ({"neighbours": {1: "::1:7400"}}, "is not an address"),
        ({"neighbours": {0: "localhost:1"}}, "lists itself"),
        ({"listen": None, "neighbours": {1: "Inbound"}}, "both only dial out"),
        ({"neighbours": {}}, "has no 'neighbours'"),
        ({"proxy": "socks5://localhost:1080"}, "http://host:port"),
        ({"weights": {0: 10}}, "leaves out node 1"),
        ({"roster": "roster.json"}, "Set tls.folder"),
        ({"metric": "localhost:1"}, "Did you mean 'metrics'"),
        ({"graph": "ring"}, "A site has no 'graph'"),
    ],
)
def test_bad_site_files(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        site, rest = load_site(write(tmp_path / "n.yaml", SITE | changes), {})
        site_experiment(site, rest)
        site.links(tmp_path, print)


def test_plain_text_off_loopback_takes_an_explicit_option(tmp_path):
    site, _ = load_site(
        write(tmp_path / "n.yaml", SITE), {"listen": "[::]:7400", "plaintext": True}
    )
    assert site.credentials() is None


def test_the_example_site_file_is_valid():
    site, rest = load_site(ROOT / "node/node.yaml", {})
    assert site_experiment(site, rest).network.deadline == 600 and len(site.neighbours) == 3
