"""Scripts whose model is under FSDP2, for tests to run as the ranks of a job."""

import os
import signal
from contextlib import nullcontext

import torch
import torch.distributed as dist
from plugins import points
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import peerward


class Awkward(nn.Module):
    """It has a frozen layer, a tied one, a buffer, and tensors that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 17).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(17, 17), nn.ReLU(), nn.Dropout(0.1), nn.Linear(17, 17))
        self.body[3].weight = self.body[0].weight
        self.gain = nn.Parameter(torch.ones(1))
        self.head = nn.Linear(17, 3)
        self.register_buffer("offset", torch.linspace(0, 0.1, 3))

    def forward(self, inputs):
        return self.head(self.body(self.frozen(inputs)) * self.gain) + self.offset


def loss(model, batch):
    outputs = model(batch[0]).float()
    return nn.functional.cross_entropy(outputs, batch[1].to(outputs.device))


def sharded_loop(
    site=None,
    part=0,
    mesh=None,
    is_mixed=False,
    kill_at=None,
    nan_at=None,
    noise=False,
    tensor_parallel=False,
):
    """Gradients are accumulated across epochs. Without `mesh`, the model is not sharded."""
    torch.manual_seed(0)
    model, rank = Awkward(), 0
    if mesh:
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        grid = init_device_mesh("cpu", tuple(mesh), mesh_dim_names=("outer", "inner")[-len(mesh) :])
        if tensor_parallel:
            parallelize_module(model.head, grid["inner"], ColwiseParallel())
            grid = grid["outer"]
        policy = MixedPrecisionPolicy(torch.bfloat16 if is_mixed else None)
        for module in (model.body, model.head, model):
            fully_shard(module, mesh=grid, mp_policy=policy)
    torch.manual_seed(10 * part + rank)
    batches = list(
        zip(*(each.split(16) for each in points(80, seed=10 * part + rank)), strict=True)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    keep = [optimizer, scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)]
    counter, refused = CommDebugMode(), []
    joined = site and peerward.join(model, site, audit=batches, loss=loss, keep=keep)
    with joined or nullcontext() as peer:
        first = peer.rounds_done if peer else 0
        for epoch in range(first, 5):
            for step, (inputs, labels) in enumerate(batches, epoch * len(batches)):
                loss(
                    model.train(), (inputs * (torch.nan if epoch == nan_at else 1), labels)
                ).backward()
                if step % 2:
                    optimizer.step(), optimizer.zero_grad()
            scheduler.step()
            if epoch == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            for parameter in model.parameters():
                if noise and parameter.requires_grad:
                    parameter.data.normal_(0, 3)
            with torch.no_grad():  # This leaves the root's parameters unsharded.
                loss(model.eval(), batches[0])
            with counter:
                verdicts = peer.sync() if peer else {}
            assert not counter.get_total_counts(), "a tensor was gathered on the device"
            refused.append([node for node, verdict in verdicts.items() if verdict.refused])
    inputs, labels = points(300, seed=99)
    with torch.no_grad():
        accuracy = (model.eval()(inputs).argmax(1).cpu() == labels).float().mean().item()
    tensors = model.state_dict()
    whole = {
        n: (t.full_tensor() if isinstance(t, DTensor) else t).clone() for n, t in tensors.items()
    }
    save_file(whole, "weights.safetensors")
    return {
        "first": first,
        "refused": refused,
        "accuracy": accuracy,
    }
