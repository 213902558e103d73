"""A regression on scikit-learn's diabetes data. The argument, 0 to 2, picks a third of it."""

import sys

import torch
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

part = int(sys.argv[1])
inputs, targets = (torch.tensor(x).float() for x in load_diabetes(return_X_y=True))
inputs, targets = inputs * len(inputs) ** 0.5, targets / 100
loader = DataLoader(TensorDataset(inputs[part:360:3], targets[part:360:3]), 16, shuffle=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.mse_loss(model(batch[0])[:, 0], batch[1])


for _epoch in range(20):
    for batch in loader:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

print(f"test RMSE {100 * loss(model, [inputs[360:], targets[360:]]).item() ** 0.5:.1f}")
