"""A job under FSDP2 as one site."""

import pytest
from safetensors.torch import load_file
from scripts import Script, ranks, same, sites
from sharded_scripts import sharded_loop
from support import log

ALONE = {"id": 0, "defence": "alone", "out": "run"}


def job(folder, mesh, **arguments):
    count = mesh[0] * (mesh[1] if mesh[1:] else 1)
    return [
        Script(folder / str(rank), sharded_loop, environment, mesh=mesh, **arguments)
        for rank, environment in enumerate(ranks(count))
    ]


@pytest.mark.parametrize("mesh", [[2], [2, 2]])
def test_alone_it_ends_as_without_peerward_also_across_a_kill(tmp_path, mesh):
    plain = job(tmp_path / "plain", mesh)
    assert all(each.result() for each in plain)
    assert all(each.wait() is None for each in job(tmp_path, mesh, site=ALONE, kill_at=3))
    again = job(tmp_path, mesh, site=ALONE)
    assert all(each.result()["first"] == 3 for each in again)
    assert all(same(each.weights, plain[0].weights) for each in again)
    assert same(load_file(tmp_path / "0/run/nodes/0/model.safetensors"), plain[0].weights)
    assert not (tmp_path / "1/run").exists()


def test_it_goes_on_with_another_number_of_ranks_and_undoes_a_round_of_nan(tmp_path):
    assert all(each.wait() is None for each in job(tmp_path, [2], site=ALONE, kill_at=2))
    again = job(tmp_path, [3], site=ALONE, nan_at=3)
    assert all(each.result()["accuracy"] > 0.9 for each in again)
    assert "was undone" in again[0].text and again[0].text.count("was undone") == 1


def test_it_refuses_a_hostile_site_and_ends_with_the_bits_of_an_unsharded_one(tmp_path):
    keys = sites(3, closing_rounds=20)
    sharded = job(tmp_path / "job", [2], site=keys[0], is_mixed=True)
    honest = Script(tmp_path / "honest", sharded_loop, site=keys[1], part=1)
    hostile = Script(tmp_path / "hostile", sharded_loop, site=keys[2], part=2, noise=True)
    for rank in sharded:
        assert rank.result()["refused"] == [[2]] * 5 and rank.result()["accuracy"] > 0.9
        assert honest.result() and same(rank.weights, honest.weights)
    assert all(each.neighbours[1].weight for each in log(tmp_path / "job/0/run", 0, "round"))
    hostile.wait()


@pytest.mark.parametrize(
    ("mesh", "changes", "message"),
    [
        ([1, 2], {"tensor_parallel": True}, "Tensor parallelism is not supported"),
        ([2], {"site": {"defence": "mean"}}, "give the site an 'id'"),
        ([1], {"site": ALONE | {"privacy": {"epsilon": 8}}}, "cannot train under 'privacy'"),
    ],
)
def test_what_cannot_work_is_refused_at_every_rank_before_training(
    tmp_path, mesh, changes, message
):
    assert all(message in each.error() for each in job(tmp_path, mesh, **{"site": ALONE} | changes))
