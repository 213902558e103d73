"""Pretrained vision models by name, from timm or Hugging Face, with their own preprocessing."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from peerward.core.errors import InputError
from peerward.tasks.hub import SAFELY, quiet_transformers


def hub_name(model: str) -> str | None:
    """Where a pretrained model is found. A bare name such as `resnet18` is untrained."""
    if os.path.isdir(model):
        return model
    name = model.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" in name:
        return name
    # timm names its weights architecture.tag, and keeps them on the hub under its own account.
    return f"timm/{name}" if "." in name else None


@dataclass(frozen=True, eq=False)
class Pretrained:
    name: str
    processor: Any
    size: tuple[int, int]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def named(cls, name: str) -> "Pretrained":
        transformers = quiet_transformers()
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise _unusable(name, error) from None
        # The processor's answers to black and white give its scaling, whatever its settings.
        black, white = (
            _processed(processor, Image.new("RGB", shape, shade))
            for shade, shape in (("black", (64, 48)), ("white", (48, 64)))
        )
        if black.shape != white.shape:
            raise InputError(f"task.model '{name}' takes pictures of no one size. Choose another.")
        low, high = (x[:, x.shape[1] // 2, x.shape[2] // 2].astype(float) for x in (black, white))
        deviation = 1 / (high - low)
        mean, deviation = (tuple(x.round(6).tolist()) for x in (-low * deviation, deviation))
        return cls(name, processor, (black.shape[1], black.shape[2]), mean, deviation)

    def pixels(self, picture: Image.Image) -> np.ndarray:
        """The picture as the processor resizes and crops it, in bytes with channels last."""
        values = _processed(self.processor, picture).transpose(1, 2, 0)
        return ((values * self.deviation + self.mean) * 255).round().clip(0, 255)

    def build(self, classes: int) -> nn.Module:
        """The head is new, unless it already has this many outputs."""
        transformers = quiet_transformers()
        try:
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            config.num_labels = classes
            # A folder that timm saved repeats its old number of classes among these arguments.
            (getattr(config, "model_args", None) or {}).pop("num_classes", None)
            return transformers.AutoModelForImageClassification.from_pretrained(
                self.name, config=config, ignore_mismatched_sizes=True, **SAFELY
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise _unusable(self.name, error) from None


def _processed(processor: Any, picture: Image.Image) -> np.ndarray:
    return processor(picture, return_tensors="pt")["pixel_values"][0].numpy()


def _unusable(name: str, error: Exception) -> InputError:
    cause = str(error).strip().splitlines()[0]
    return InputError(
        f"Cannot use task.model '{name}': {cause} Give a timm or Hugging Face name, or a folder "
        "with safetensors weights and the preprocessor's settings."
    )
