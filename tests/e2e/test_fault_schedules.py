"""A quick share of the schedules that `make fault-check` runs."""

import sys

import pytest

pytestmark = pytest.mark.slow
SHARES = {"simulated": (1, 150, 1), "grpc": (1, 8, 4), "gloo": (1, 4, 4)}


@pytest.mark.parametrize(
    "network", ["simulated", *(pytest.param(n, marks=pytest.mark.alone) for n in ("grpc", "gloo"))]
)
def test_live_nodes_finish_and_lose_no_round_and_no_timely_neighbour(spawn, network):
    text = spawn(sys.executable, "-m", "faults", network, *SHARES[network]).succeeds()
    assert f"0 of {SHARES[network][1]} schedules failed" in text
