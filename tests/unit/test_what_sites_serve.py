"""What a site shows to the systems around it: Prometheus, and an ingress."""

import socket
import urllib.request

from lone_sites import lone_site
from support import free_ports
from user_models import mlp

import peerward
from peerward.study.certificates import make_cluster


def test_a_script_serves_only_the_scores_that_it_has_reported(tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def served():
        with urllib.request.urlopen(f"http://{address}/metrics") as page:
            return [line for line in page.read().decode().splitlines() if line[0] != "#"]

    site = lone_site(tmp_path, defence="mean", metrics=address)
    with peerward.join(mlp(), site) as peer:
        peer.sync()
        assert "peerward_round 1.0" in served()
        assert not [line for line in served() if "accuracy" in line or "loss" in line]
        peer.report(accuracy=91.5)
        assert 'peerward_metric{name="accuracy"} 91.5' in served()
        peer.close(finished=False)


def test_a_caller_asks_for_its_neighbour_by_the_server_name_that_the_docs_give(tmp_path):
    make_cluster(tmp_path / "certs", 2)
    site = lone_site(tmp_path / "run", defence="mean", tls={"folder": tmp_path / "certs/node-0"})
    port = int(site["neighbours"][1].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)) as ingress, peerward.join(mlp(), site):
        ingress.settimeout(30)
        with ingress.accept()[0] as caller:
            client_hello = caller.recv(1 << 16)
    # This is the extension server_name, with one host name of six bytes.
    assert b"\0\0\0\x0b\0\x09\0\0\x06node-1" in client_hello
