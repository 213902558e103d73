"""A Flower app whose server prints the seconds that a round of 4 clients takes."""

import time

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

client = ClientApp()
server = ServerApp()
ROUNDS = 2


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 630), nn.ReLU(), nn.Linear(630, 10))


@client.train()
def train(message: Message, _context: Context) -> Message:
    model = network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    nn.functional.cross_entropy(model(torch.randn(32, 784)), torch.arange(32) % 10).backward()
    with torch.no_grad():  # A step of SGD, without the seconds that importing an optimiser takes.
        for parameter in model.parameters():
            parameter.sub_(parameter.grad, alpha=1e-3)  # type: ignore[arg-type]
    reply = {"arrays": ArrayRecord(model.state_dict()), "m": MetricRecord({"num-examples": 32})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid: Grid, _context: Context) -> None:
    marks: list[float] = []
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=4, min_available_nodes=4)
    initial = ArrayRecord(network().state_dict())
    result = strategy.start(grid, initial, ROUNDS, evaluate_fn=lambda *_: marks.append(time.time()))
    if len(result.train_metrics_clientapp) == ROUNDS:
        print("\nseconds", marks[-1] - marks[-2], flush=True)
