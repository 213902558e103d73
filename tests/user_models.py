"""Models and data as users bring them. Each entry of TASKS makes a task that is easy to learn."""

import numpy as np
import torch
from plugins import points
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import peerward

X, Y = points(360)
X = X / 2 + 1.5 * torch.eye(3, 8)[Y]


def mlp(outputs=3, first=None):
    return nn.Sequential(first or nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))


class Custom(nn.Module):
    """A model from a function of itself and the inputs, and the layers that it uses."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)

    def forward(self, x):
        return self.run(self, x)


def attending(floor):
    def run(self, x):
        steps = torch.stack([x, x.flip(1)], 1)
        return self.net(self.attention(steps, steps, steps, attn_mask=self.mask)[0][:, 0])

    attention = nn.MultiheadAttention(8, 1, batch_first=True)
    return Custom(run, attention=attention, net=mlp(), mask=torch.tensor([[0, floor], [0, 0]]))


def without_gradient(self, x):
    with torch.no_grad():
        x = self.body(x)
    return self.net(x)


def with_norm():
    return nn.Sequential(nn.BatchNorm1d(8), *mlp())


def of(model, x=X, y=Y, **keys):
    return peerward.classifier(model, (x[:280], y[:280]), (x[280:], y[280:]), **keys)


class Sorted(IterableDataset):
    """A stream that is sorted by class."""

    def __init__(self, rows):
        self.rows = rows[Y[rows].argsort()]

    def __iter__(self):
        return ((X[row], int(Y[row])) for row in self.rows)


def as_dicts():
    rows = [{"path": "a.png", "pixels": x, "Label": int(y)} for x, y in zip(X, Y, strict=True)]
    return peerward.classifier(mlp, DataLoader(rows[:280], 8), DataLoader(rows[280:], 8))


def two_inputs():
    def loss(model, batch):
        return functional.cross_entropy(model(torch.cat(batch[:2], 1)), batch[2])

    train, test = (TensorDataset(X[s, :2], X[s, 2:], Y[s]) for s in (slice(280), slice(280, None)))
    return peerward.Task(mlp, train, test, loss, outputs=lambda m, b: m(torch.cat(b[:2], 1)))


def frozen_body():
    body = nn.Linear(8, 8).requires_grad_(False)
    return Custom(without_gradient, body=body, net=mlp())


TASKS = {
    "infinite mask": lambda: of(lambda: attending(-torch.inf)),
    "huge mask": lambda: of(lambda: attending(torch.finfo().min)),
    "weight norm": lambda: of(lambda: mlp(first=nn.utils.weight_norm(nn.Linear(8, 16)))),
    "parametrised": lambda: of(lambda: mlp(first=parametrizations.orthogonal(nn.Linear(8, 16)))),
    "pruned": lambda: of(
        lambda: mlp(first=prune.random_unstructured(nn.Linear(8, 16), "weight", 9))
    ),
    "scripted": lambda: of(lambda: torch.jit.script(with_norm())),
    "compiled": lambda: of(lambda: torch.compile(mlp(), backend="eager")),
    "half": lambda: of(lambda: mlp().half()),
    "bfloat16": lambda: of(lambda: mlp().bfloat16()),
    "double": lambda: of(lambda: mlp().double()),
    "frozen body": lambda: of(frozen_body),
    "recurrent": lambda: of(
        lambda: Custom(lambda s, x: s.net(s.lstm(x[None])[0][0]), lstm=nn.LSTM(8, 8), net=mlp())
    ),
    "squeeze": lambda: of(
        lambda: Custom(lambda s, x: s.net(x[..., None].squeeze()).log_softmax(1), net=mlp())
    ),
    "auxiliary head": lambda: of(
        lambda: Custom(lambda s, x: (s.net(x), x) if s.training else s.net(x), net=mlp()),
        loss=nn.CrossEntropyLoss(),
    ),
    "dict output": lambda: of(lambda: Custom(lambda s, x: {"h": x, "logits": s.net(x)}, net=mlp())),
    "token ids": lambda: of(
        lambda: nn.Sequential(nn.Embedding(3, 4), nn.Flatten(), mlp()), x=Y[:, None].repeat(1, 2)
    ),
    "numpy class count": lambda: of(mlp, classes=np.int64(3)),
    "column labels": lambda: of(mlp, y=Y[:, None].float()),
    "named labels": lambda: of(mlp, y=[["Oak", "ash", "elm"][y] for y in Y]),
    "angles": lambda: of(mlp, y=90 * Y),
    "an output for every number": lambda: of(lambda: mlp(4), y=Y + 1),
    "one logit": lambda: of(lambda: mlp(1), y=Y == 0, loss=nn.BCEWithLogitsLoss()),
    "dict samples": as_dicts,
    "sorted stream": lambda: peerward.classifier(
        mlp, Sorted(torch.arange(280)), Sorted(torch.arange(280, 360))
    ),
    "large column": lambda: of(with_norm, x=X * torch.tensor([1e7, *[1] * 7])),
    "two inputs": two_inputs,
    "complex inputs": lambda: peerward.Task(
        lambda: Custom(lambda s, x: s.net(x.imag), net=mlp()),
        (X[:280] * 1j, Y[:280]),
        (X[280:] * 1j, Y[280:]),
    ),
}

# A test may put a task of its own here, to run it in the simulator.
current = None


def task(kind=None):
    return TASKS[kind]() if kind else current()


def regression():
    return peerward.Task(lambda: mlp(1), (X, X[:, 0]), (X, X[:, 0]))
