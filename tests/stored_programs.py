"""The tasks and the script that wrote the folders in stored/, under the releases that name them.

They must not change, or those folders would no longer fit them.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import peerward

ROWS = torch.arange(96 * 4.0).sin().view(96, 4)
LABELS = ROWS[:, :3].argmax(1)


def gaps():
    """The labels run from 1, so a release that takes them for indices builds four outputs."""
    pairs = ROWS, LABELS + 1
    return peerward.classifier(lambda: nn.Linear(4, 4), pairs, pairs)


def small_digits():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pictures = pixels.float().view(-1, 1, 8, 8) / 16
    return peerward.classifier(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
        (pictures[300:], labels[300:]),
        (pictures[:300], labels[:300]),
    )


def script(out, rounds, private=False):
    """It draws nothing from torch's generators, whose streams may change between versions."""
    norm = nn.LayerNorm(6) if private else nn.BatchNorm1d(6)
    model = nn.Sequential(nn.Linear(4, 6), norm, nn.ReLU(), nn.Linear(6, 3))
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).cos().view_as(parameter))
    model[0].bias.requires_grad_(False).fill_(0.25)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    loader = DataLoader(TensorDataset(ROWS, LABELS), 24)
    site = {"id": 0, "defence": "alone", "out": str(out)}
    site |= {"privacy": {"epsilon": 4}} if private else {}
    with peerward.join(model, site, keep=[optimizer, scheduler]) as peer:
        if private:
            optimizer, loader = peer.make_private(optimizer, loader, 4)
        for _ in range(peer.rounds_done, rounds):
            for inputs, labels in loader:
                optimizer.zero_grad()
                functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            scheduler.step()
            peer.sync()
    return model
