"""Small steps add up, and sites close on one model, where weights or the wire are in bfloat16."""

import pytest
import torch
from safetensors.torch import save_file
from scripts import Script, sites
from support import log
from torch import nn
from torch.nn import functional

import peerward


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0].to(model.weight)).float(), batch[1])


def fine_tune(site, rounds, rate, dtype="float32"):
    """Its weights start on bfloat16's grid, and the best ones are a few steps of that grid away."""
    torch.manual_seed(0)
    model = nn.Linear(200, 1, bias=False).to(getattr(torch, dtype))
    model.weight.data.copy_((0.05 * torch.randn(1, 200)).bfloat16())
    inputs = torch.randn(400, 200, generator=torch.Generator().manual_seed(site["id"]))
    batch = inputs, inputs @ (model.weight.detach().float() + 0.002).T
    optimizer, first = (
        torch.optim.Adam(model.parameters(), rate),
        squared_error(model, batch).item(),
    )
    with peerward.join(model, site, audit=[batch], loss=squared_error) as peer:
        for _ in range(rounds):
            for _ in range(5):
                optimizer.zero_grad()
                squared_error(model, batch).backward()
                optimizer.step()
            peer.sync()
    save_file(model.state_dict(), "weights.safetensors")
    return {"left": squared_error(model, batch).item() / first}


def run(folder, keys, **arguments):
    return [Script(folder / str(site["id"]), fine_tune, site=site, **arguments) for site in keys]


@pytest.mark.parametrize("defence", ["mean", "ward"])
def test_steps_below_the_wires_spacing_are_sent_later(tmp_path, defence):
    left = {}
    for wire in ("exact", "bf16"):
        keys = sites(3, defence=defence, network={"wire": wire}, checkpoints=False)
        left[wire] = max(
            each.result()["left"] for each in run(tmp_path / wire, keys, rounds=50, rate=1e-5)
        )
    assert left["bf16"] < left["exact"] + 0.05 < 0.3


@pytest.mark.parametrize(("dtype", "wire"), [("bfloat16", "exact"), ("float32", "bf16")])
def test_closing_rounds_bring_a_path_to_one_model(tmp_path, dtype, wire):
    path = sites(3, network={"wire": wire}, closing_rounds=20, checkpoints=False)
    del path[0]["neighbours"][2], path[2]["neighbours"][0]
    first, *rest = scripts = run(tmp_path, path, rounds=3, rate=3e-4, dtype=dtype)
    assert all(script.result()["left"] < 0.5 for script in scripts)
    # The spacing of a usual weight is 2.4e-4.
    for other in rest:
        torch.testing.assert_close(first.weights, other.weights, atol=2e-5, rtol=0)
    assert [len(log(s.folder / "run", n, "round")) for n, s in enumerate(scripts)] == [3] * 3
