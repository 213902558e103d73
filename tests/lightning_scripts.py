"""A user's Lightning script, for tests to run in processes of their own."""

import os
import signal
from importlib import import_module

import torch
from plugins import points
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import peerward


def fit(site, part=0, killed_at=None, package="lightning.pytorch", resume=None, every=None, **keys):
    """It is killed in the hook `killed_at[0]`, at the step `killed_at[1]`."""
    pl = import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))

        def forward(self, inputs):
            return self.net(inputs)

        def on_after_batch_transfer(self, batch, _):
            return batch["x"], batch["y"]

        def training_step(self, batch):
            self.log("train", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]))
            return {"loss": loss}

        def validation_step(self, batch):
            self.log("val", nn.functional.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.02)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val"}

    def kill(self, trainer, *_):
        if trainer.global_step == killed_at[1]:
            os.kill(os.getpid(), signal.SIGKILL)

    def loader(seed, wrong, **how):
        inputs, labels = points(96, seed=seed)
        labels = torch.where(torch.arange(96) < wrong, (labels + 1) % 3, labels)
        rows = [{"x": x, "y": y} for x, y in TensorDataset(inputs, labels)]
        return DataLoader(rows, 16, **how)

    torch.manual_seed(0)
    best = pl.callbacks.ModelCheckpoint("best", monitor="val", save_last=True)
    callbacks = [best, peerward.LightningCallback(site, every=every)]
    if patience := keys.pop("patience", None):
        callbacks.append(pl.callbacks.EarlyStopping("val", patience=patience))
    if killed_at:
        callbacks.append(type("Killer", (pl.Callback,), {killed_at[0]: kill})())
    settings = {"max_epochs": 6, "accelerator": "cpu", "enable_progress_bar": False} | keys
    trainer, module = pl.Trainer(callbacks=callbacks, **settings), Module()
    # Some held-out labels are wrong, so that its loss soon rises.
    held_out = loader(9, wrong=20)
    trainer.fit(module, loader(part, wrong=0, shuffle=True), held_out, ckpt_path=resume)
    save_file(module.state_dict(), "weights.safetensors")
    result = {"steps": trainer.global_step, "best": float(best.best_model_score)}
    result["logged"] = trainer.logger.log_dir
    if trainer.world_size == 1:
        (scores,) = trainer.validate(module, held_out, best.best_model_path, verbose=False)
        result["loaded"] = scores["val"]
    return result
