"""Runs that must not end in "done", folders that must not be resumed, and claims about rounds."""

import csv

import pytest
import torch
from support import log, models, summary_of, tiny, write

import peerward
from peerward import InputError
from peerward.core.csv_text import csv_text
from peerward.core.files import locked
from peerward.lab.experiment import load
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.lab.simulator import run_round, start_all
from peerward.net.messages import Message

pytestmark = pytest.mark.usefixtures("no_reports")


def test_a_run_in_which_every_state_is_refused_says_so_at_once_and_fails(tmp_path, cli):
    file = write(tmp_path / "e.yaml", tiny(network={"max_value": 0.1}))
    status, output, error = cli("run", file, "--out", tmp_path / "out")
    assert status == 1 and "mixed with nobody" in error and "limit of 0.1" in error
    assert "round 1: node 0 has mixed with nobody" in output
    assert summary_of(tmp_path / "out")["isolated"] == [0, 1, 2, 3]
    assert cli("run", file, "--out", tmp_path / "out", "--resume")[0] == 1
    assert cli("run", file, "--out", tmp_path / "alone", "--set", "defence=alone")[0] == 0


@pytest.mark.parametrize("damage", ["tensor", "field"])
def test_a_damaged_checkpoint_is_caught_and_the_one_before_serves(tmp_path, damage):
    peerward.run(tiny(), tmp_path)
    whole, file = models(tmp_path), tmp_path / "nodes/2/checkpoint.safetensors"
    data = file.read_bytes()
    renamed = data.replace(b'\\"round\\"', b'\\"rounD\\"')
    file.write_bytes(data[:-64] + bytes(64) if damage == "tensor" else renamed)
    with pytest.raises(InputError, match=r"checksum.*Delete it to go on from the one before"):
        peerward.run(tiny(), tmp_path, resume=True)
    file.unlink()
    peerward.run(tiny(), tmp_path, resume=True)
    assert models(tmp_path) == whole and log(tmp_path, 2, "start")[-1].round == 2


def test_an_edited_graph_file_and_a_folder_in_use_are_refused(tmp_path, cli):
    (tmp_path / "g.txt").write_text("0 1\n1 2\n")
    settings, out = tiny(graph={"name": "file", "path": str(tmp_path / "g.txt")}), tmp_path / "out"
    peerward.run(settings, out)
    (out / "cells").mkdir()
    written = (out / "plan.json").stat().st_mtime_ns
    with locked(out):
        with pytest.raises(InputError, match="Another peerward"):
            peerward.run(settings, out, resume=True)
        sweep = write(tmp_path / "s.yaml", {"base": settings})
        assert "Another peerward" in cli("sweep", sweep, "--out", out)[2]
    (tmp_path / "g.txt").write_text("0 1\n1 2\n2 0\n")
    with pytest.raises(InputError, match="node 0 were 1 and are now 1, 2"):
        peerward.run(settings, out, resume=True)
    assert (out / "plan.json").stat().st_mtime_ns == written


def test_a_lone_neighbours_claim_costs_no_round_and_widens_no_clipping(tmp_path):
    training = {"rounds": 8, "lr": 0.02}
    experiment = load(tiny(graph={"name": "ring", "nodes": 2}, defence="ward", training=training))
    workload = load_workload(experiment)
    places = assignments(make_plan(experiment), workload)
    honest, liar = start_all(Setup(experiment, workload), places, tmp_path)
    for number in (1, 2):
        run_round([honest, liar], number)
    transport, state = honest.node.transport, liar.node.state
    transport.frontier = lambda: 8
    honest.begin_and_train()
    honest.node.send()
    far = type(state)(state.vector.abs() + 3, state.extras)
    transport.mailbox.deliver(Message(1, 8, far))
    honest.mix_and_finish()
    transport.mailbox.lost(1)
    honest.run()
    rounds = log(tmp_path, 0, "round")
    assert [event.round for event in rounds] == list(range(1, 9))
    assert rounds[2].data["neighbours"]["1"]["scores"]["clipping"] < 0.1
    assert log(tmp_path, 0, "score")[-1].data["accuracy"] > 90


def test_a_label_with_a_carriage_return_stays_one_cell(tmp_path):
    with (tmp_path / "r.csv").open("w", newline="") as file:
        file.write(csv_text([["a\r=1+1"]]))
    with (tmp_path / "r.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["a\n=1+1"]]


def test_swb_stays_finite_beside_the_largest_float():
    matrix = torch.randn(5, 600, generator=torch.Generator().manual_seed(0))
    matrix[0] = 3e38
    assert peerward.aggregate("swb", matrix).abs().max() < 10


def test_a_dense_regular_graph_is_planned():
    plan = make_plan(load(tiny(graph={"name": "random-regular", "nodes": 200, "degree": 190})))
    assert {len(neighbours) for neighbours in plan.neighbours.values()} == {190}
