"""The papers' small convolutional network, and torchvision's models by name."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.errors import InputError, unknown


class SmallCnn(nn.Module):
    """Two 3×3 convolutions and two linear layers. Pooling before ReLU is the same and quicker."""

    def __init__(
        self, shape: tuple[int, ...], widths: tuple[int, int, int], classes: int, pools: int = 2
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.pools = pools
        self.conv1 = nn.Conv2d(channels, widths[0], 3, padding=1)
        self.conv2 = nn.Conv2d(widths[0], widths[1], 3, padding=1)
        self.fc1 = nn.Linear(widths[1] * (height >> pools) * (width >> pools), widths[2])
        self.fc2 = nn.Linear(widths[2], classes)

    def forward(self, x: Tensor) -> Tensor:
        # With one channel the layout is ambiguous, and torch would pick the slow one.
        x = self.conv1(x.to(memory_format=torch.channels_last))
        if self.pools == 2:
            x = functional.max_pool2d(x, 2)
        x = functional.max_pool2d(self.conv2(x.relu()), 2).relu()
        return self.fc2(self.fc1(x.flatten(1)).relu())


def torchvision_model(name: str, classes: int) -> nn.Module:
    from torchvision import models

    names = models.list_models(module=models)
    if name.lower() not in names:
        raise unknown("task.model", name, ["cnn", *names])
    # Auxiliary heads would make the output a tuple while training.
    extra = {"aux_logits": False, "init_weights": True}
    try:
        auxiliary = name.lower() in ("googlenet", "inception_v3")
        return models.get_model(name, num_classes=classes, **(extra if auxiliary else {}))
    except TypeError as error:
        raise InputError(f"torchvision cannot build task.model '{name}': {error}.") from None
