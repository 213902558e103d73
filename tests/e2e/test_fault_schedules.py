"""A quick share of the schedules that `make fault-check` runs."""

import random
import sys

import pytest
from faults import simulated
from faults.schedules import Schedule

pytestmark = pytest.mark.slow
SHARES = {"simulated": (1, 150, 1), "grpc": (1, 8, 4), "gloo": (1, 4, 4)}


@pytest.mark.parametrize(
    "network", ["simulated", *(pytest.param(n, marks=pytest.mark.alone) for n in ("grpc", "gloo"))]
)
def test_live_nodes_finish_and_lose_no_round_and_no_timely_neighbour(spawn, network):
    text = spawn(sys.executable, "-m", "faults", network, *SHARES[network]).succeeds()
    assert f"0 of {SHARES[network][1]} schedules failed" in text


@pytest.mark.parametrize(("sites", "seed"), [(4, 3), (4, 6), (4, 8), (6, 1)])
def test_sites_on_a_path_close_on_one_model(tmp_path, sites, seed):
    rng = random.Random(seed)
    path = {n: tuple(m for m in (n - 1, n + 1) if 0 <= m < sites) for n in range(sites)}
    schedule = Schedule(path, {n: rng.choice([1, 1.5, 2]) for n in path}, [], closing_rounds=40)
    simulated.run(schedule, tmp_path, rng)
    schedule.check_logs(tmp_path, 1)


@pytest.mark.parametrize(
    "seed",
    [794, 1641, 3648],
    ids=["halves that never meet", "a forgotten site", "a join in round 1"],
)
def test_rare_schedules(tmp_path, seed):
    rng = random.Random(seed)
    schedule = Schedule.draw(rng).among_sites(rng)
    simulated.run(schedule, tmp_path, rng)
    schedule.check_logs(tmp_path, 1)
