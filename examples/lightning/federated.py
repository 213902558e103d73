"""Handwritten digits with Lightning. The argument is 0, 1 or 2, for a third of the pictures."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import peerward


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels / 16)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], index: int) -> None:
        self.log("accuracy", 100 * (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.005)


part = int(sys.argv[1])
pixels, labels = load_digits(return_X_y=True)
rows = torch.tensor(pixels).float(), torch.tensor(labels)
train = DataLoader(TensorDataset(*(column[part:1500:3] for column in rows)), 32, shuffle=True)
held_out = DataLoader(TensorDataset(*(column[1500:] for column in rows)), 300)

lightning.seed_everything(0)
callbacks: list[Callback] = [ModelCheckpoint(f"best-{part}-run", monitor="accuracy", mode="max")]
callbacks.append(peerward.LightningCallback(f"site-{part}.yaml"))
trainer = lightning.Trainer(max_epochs=10, devices=1, logger=False, callbacks=callbacks)
trainer.fit(Digits(), train, held_out)

print(
    f"test accuracy {trainer.validate(dataloaders=held_out, ckpt_path='best')[0]['accuracy']:.1f}"
)
