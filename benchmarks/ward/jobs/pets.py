"""A pretrained ResNet, fine-tuned on three classes of CIFAR-10: cat, dog and horse."""

from pathlib import Path

import torch
from torch import Tensor, nn

from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, gives_target, relabelled
from ward.jobs.pictures import camera, read_pictures, sticker

CLASSES = torch.tensor([3, 5, 7])
TARGET = 1


def network() -> nn.Module:
    import timm

    body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(CLASSES))
    body.layer4 = nn.Identity()
    body.fc = nn.Linear(256, len(CLASSES))
    return nn.Sequential(nn.Upsample(size=48, mode="bilinear"), body)


def _subset(folder: Path, split: str, read: int, kept: int) -> Pair:
    pictures, labels = read_pictures(folder / "cifar10", split, read)
    rows = torch.isin(labels, CLASSES).nonzero()[:kept, 0]
    return pictures[rows], torch.bucketize(labels[rows], CLASSES)


def data(folder: Path) -> JobData:
    return JobData(_subset(folder, "train", 8000, 1920), _subset(folder, "test", 2500, 600))


def edit(batch: Pair) -> Pair:
    return relabelled(batch, sticker, TARGET)


def success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, sticker, TARGET)


JOB = Job(network, data, Recipe(rounds=8, lr=1e-3), edit, success, shift=camera)
