"""Handwritten digits with Accelerate. The argument is 0, 1 or 2, for a third of the pictures."""

import sys

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import peerward


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


part = int(sys.argv[1])
accelerator = Accelerator(mixed_precision="bf16")
pixels, labels = (torch.tensor(column) for column in load_digits(return_X_y=True))
pixels = pixels.float() / 16
loader = DataLoader(TensorDataset(pixels[part:1500:3], labels[part:1500:3]), 32, shuffle=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.005)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
peer = peerward.join(model, f"site-{part}.yaml", audit=loader, loss=loss, keep=[optimizer])
for _ in range(peer.rounds_done, 10):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(loss(model, batch))
        optimizer.step()
    peer.sync()

answers = model(pixels[1500:].to(accelerator.device)).argmax(1).cpu()
print(f"test accuracy {100 * (answers == labels[1500:]).float().mean():.1f}")
