"""Models whose checkpoints are large enough to be written beside training."""

import json
import os
import resource
import signal
import threading

import psutil
import pytest
import torch
from lone_sites import cross_entropy, lone_site, train
from safetensors.torch import save_file
from scripts import Script, same, sites
from support import log
from torch import nn

import peerward
from peerward.runs import checkpoint

WIDTH = 2900
MODEL_BYTES = 2 * 2 * WIDTH**2


def network():
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
    return nn.Sequential(*layers).bfloat16()


def held_back(trained, fate):
    """Each checkpoint is written only once the next round's training is over."""
    write = checkpoint.save_file

    def write_late(tensors, path, metadata):
        if "tree" in metadata:
            assert trained.acquire(timeout=60), "training waited for the checkpoint"
            if json.loads(metadata["tree"])["node"]["round"] == 3 and fate:
                path.write_bytes(b"half of it")
                fate()
        write(tensors, path, metadata)

    checkpoint.save_file = write_late


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(28, "No space left on device")


def large_script(site, momentum=0.9, is_held_back=False, fate=None):
    model, trained = network(), threading.Semaphore(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum)
    torch.manual_seed(site["id"])
    batches = [(torch.randn(2, WIDTH).bfloat16(), torch.arange(2))]
    if is_held_back:
        held_back(trained, fate)
    with peerward.join(model, site, audit=batches, loss=cross_entropy, keep=optimizer) as peer:
        first = peer.rounds_done
        for number in range(first, 4):
            train(model, optimizer, batches)
            if number > first:
                trained.release()
            peer.sync()
        trained.release()
    save_file(model.state_dict(), "weights.safetensors")
    return {"first": first}


@pytest.mark.parametrize("fate", [kill, fill_the_disk])
def test_training_goes_on_beside_a_checkpoint_and_only_that_round_can_be_lost(tmp_path, fate):
    site = {"id": 0, "defence": "alone", "out": "run"}
    whole = Script(tmp_path / "whole", large_script, site=site)
    broken = Script(tmp_path / "broken", large_script, site=site, is_held_back=True, fate=fate)
    if fate is kill:
        assert broken.status() == -signal.SIGKILL
    else:
        assert "No space left on device. Finished rounds are safe." in broken.error()
    again = Script(tmp_path / "broken", large_script, site=site)
    assert again.result()["first"] == 2 and whole.result()
    assert same(again.weights, whole.weights)
    assert [each.round for each in log(tmp_path / "broken/run", 0, "round")] == [1, 2, 3, 4]


def test_sites_end_with_one_model_and_a_checkpoint_holds_nothing_twice(tmp_path):
    keys = sites(3, closing_rounds=3)
    scripts = [Script(tmp_path / str(n), large_script, site=keys[n], momentum=0) for n in range(3)]
    assert all(each.result() and same(each.weights, scripts[0].weights) for each in scripts)
    assert all(
        v.weight for each in log(tmp_path / "0/run", 0, "round") for v in each.neighbours.values()
    )
    sizes = [file.stat().st_size for file in tmp_path.glob("*/run/nodes/*/checkpoint*")]
    assert len(sizes) == 6 and max(sizes) < 2.3 * MODEL_BYTES


def under_a_limit(site):
    model = network()
    limit = psutil.Process().memory_info().vms + 10 * MODEL_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    peerward.join(model, site)


def test_join_refuses_at_once_what_cannot_fit_in_memory(tmp_path):
    site = lone_site("run", neighbours=12, defence="mean")
    error = Script(tmp_path, under_a_limit, site=site).error()
    assert error.startswith("InputError") and "for 14 states of 33.7 MB" in error
    assert "fewer neighbours" in error and not (tmp_path / "run").exists()
