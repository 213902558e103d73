"""FSDP2 on handwritten digits. The argument, 0 or 1, picks a half of them."""

import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

part = int(sys.argv[1])
dist.init_process_group()
pixels, labels = (torch.tensor(x) for x in load_digits(return_X_y=True))
own = TensorDataset(pixels[part:1500:2].float() / 16, labels[part:1500:2])
sampler = DistributedSampler[Tensor](own)
loader = DataLoader(own, 16, sampler=sampler)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
for module in (model[0], model[2], model):
    fully_shard(module)
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    outputs = model(batch[0])
    return nn.functional.cross_entropy(outputs, batch[1].to(outputs.device))


for epoch in range(10):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

hits = model(pixels[1500:].float() / 16).argmax(1).cpu() == labels[1500:]
device = next(model.parameters()).device
print(f"rank {dist.get_rank()} on {device}: test accuracy {100 * hits.float().mean():.1f}")
dist.destroy_process_group()
