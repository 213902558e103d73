"""DistributedDataParallel on handwritten digits. The argument, 0 or 1, picks a half of them."""

import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import peerward

part = int(sys.argv[1])
dist.init_process_group("gloo")
pixels, labels = (torch.tensor(x) for x in load_digits(return_X_y=True))
pictures = pixels.float().view(-1, 1, 8, 8) / 16
own = TensorDataset(pictures[part:1500:2], labels[part:1500:2])
sampler = DistributedSampler[Tensor](own)
loader = DataLoader(own, 16, sampler=sampler)

torch.manual_seed(0)
network = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


peer = peerward.join(model, f"site-{part}.yaml", audit=loader, loss=loss, keep=[optimizer])
for epoch in range(peer.rounds_done, 10):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    peer.sync()

hits = network(pictures[1500:]).argmax(1) == labels[1500:]
print(f"rank {dist.get_rank()}: test accuracy {100 * hits.float().mean():.1f}")
dist.destroy_process_group()
