"""The named image tasks: each is a size, a network, a recipe and a way to find its rows."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError
from peerward.core.files import locked
from peerward.core.options import Positive
from peerward.tasks.base import (
    Classification,
    Column,
    DataOptions,
    Recipe,
    Samples,
    Source,
    Workload,
)
from peerward.tasks.networks import SmallCnn, torchvision_model
from peerward.tasks.picture_folders import picture_splits
from peerward.tasks.pictures import Decoder
from peerward.tasks.pretrained import Pretrained, hub_name
from peerward.tasks.splits import Splits, classes_of, content_of, groups_of, labels_of, sample
from peerward.tasks.tables import Row
from peerward.tasks.targets import require_classes
from peerward.tasks.tensors import TensorClassifier

_SGD = Recipe(rounds=10, epochs=2, optimizer="sgd", lr=0.01)


class ImageOptions(DataOptions):
    model: str = "cnn"
    size: Annotated[int, Field(ge=4, le=1024)] | None = None
    image_column: Column = "image"
    white: Positive | None = None
    download: bool = False


class ImageSet(Source):
    """A user's own pictures."""

    Options = ImageOptions
    size = 32
    classes: int | None = None
    # These are fixed and not measured, so that sites with different pictures normalise alike.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.25, 0.25, 0.25)
    widths = (32, 64, 128)
    pools = 2
    # This is the folder that torchvision makes within `data` when it downloads the set.
    download_place: str | None = None
    recipe = Recipe(rounds=15, epochs=2)

    def load(
        self,
        options: ImageOptions,
        group_column: str | None,
        renumber: bool = True,
        private: bool = False,
    ) -> Workload:
        splits = self.rows(options, group_column)
        require_classes(splits.train, options)
        classes = classes_of(options.classes or self.classes, splits, renumber)
        train, test = sample(splits.train, splits.test, options, content_of if private else None)
        pretrained = _pretrained(options)
        shape, mean, deviation = self._inputs(options, pretrained)
        resize = pretrained.pixels if pretrained and not options.size else None
        task = TensorClassifier(shape, classes.count, mean, deviation, classes.names)
        labels = [labels_of(rows, classes) for rows in (train, test)]
        decoder = Decoder(shape, resize, options.white)
        pixels, notes = [decoder.decode(rows) for rows in (train, test)], splits.notes
        preprocessing: dict[str, Any] = {
            "mode": "RGB" if shape[0] == 3 else "L",
            "size": list(shape[1:]),
            "resize": "processor" if resize else "bilinear",
            "mean": list(mean),
            "std": list(deviation),
        }
        if private and decoder.white and not options.white:
            raise InputError(
                "Some pictures have over 8 bits, and under 'privacy' the brightest must not set "
                "the scale of the rest. Set task.white to the value of white, such as 4095 or "
                "65535."
            )
        if decoder.white:
            preprocessing["white"] = decoder.white
            notes.append(f"In pictures of over 8 bits, {decoder.white:g} is white (task.white).")
        return Workload(
            partial(self._model, options, pretrained, classes.count),
            Classification(task),
            Samples(pixels[0], labels[0]),
            Samples(pixels[1], labels[1]),
            groups_of(train),
            classes.describe()
            | {"input": {"shape": shape, "dtype": "torch.float32"}, "preprocessing": preprocessing},
            notes=notes,
        )

    def rebuild(self, options: Any, description: Mapping[str, Any]) -> Callable[[], nn.Module]:
        return partial(self._model, options, _pretrained(options), len(description["classes"]))

    def preprocessor(self, options: ImageOptions) -> Any:
        pretrained = None if options.size else _pretrained(options)
        return pretrained and pretrained.processor

    def _inputs(
        self, options: ImageOptions, pretrained: Pretrained | None
    ) -> tuple[tuple[int, ...], tuple[float, ...], tuple[float, ...]]:
        """The shape of an input, and the mean and deviation of each channel."""
        if pretrained:
            size = (options.size, options.size) if options.size else pretrained.size
            return (3, *size), pretrained.mean, pretrained.deviation
        # torchvision's models take three channels.
        repeat = 1 if options.model.lower() == "cnn" else 3 // len(self.mean)
        side = options.size or self.size
        return (len(self.mean) * repeat, side, side), self.mean * repeat, self.deviation * repeat

    def _model(self, options: ImageOptions, pretrained: Pretrained | None, classes: int) -> Any:
        if pretrained:
            model = pretrained.build(classes)
        elif options.model.lower() == "cnn":
            model = SmallCnn(self._inputs(options, None)[0], self.widths, classes, self.pools)
        else:
            model = torchvision_model(options.model, classes)
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def rows(self, options: ImageOptions, group_column: str | None) -> Splits:
        folder, place = options.data, self.download_place
        if not options.download and not (folder and place and (folder / place).is_dir()):
            columns = [options.image_column, options.label_column]
            return picture_splits(options, columns, group_column)
        if not place:
            raise InputError(
                "Only gtsrb, cifar10 and cifar100 can be downloaded. Remove task.download."
            )
        if folder is None:
            raise InputError("task.download needs task.data, the folder to download into.")
        try:
            # One process downloads. Other ranks and sites on this disk wait, and find it there.
            with locked(folder, math.inf) if options.download else nullcontext():
                sets = [self.dataset(folder, train, options.download) for train in (True, False)]
            return Splits(_rows(sets[0], folder), _rows(sets[1], folder))
        except (OSError, RuntimeError) as error:
            action = "download" if options.download else "read the download of"
            raise InputError(
                f"Could not {action} {options.name}: {error}. Give a local copy in task.data."
            ) from None

    def dataset(self, folder: Path, train: bool, download: bool) -> Any:
        """torchvision's data set, for a task that has a `download_place`."""
        raise NotImplementedError


def _pretrained(options: ImageOptions) -> Pretrained | None:
    name = hub_name(options.model)
    return Pretrained.named(name) if name else None


def _rows(dataset: Any, folder: Path) -> list[Row]:
    return [
        Row((np.asarray(picture), label), folder, f"picture {number}")
        for number, (picture, label) in enumerate(dataset, 1)
    ]


class Digits(ImageSet):
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""

    size, classes = 8, 10
    mean, deviation = (0.305,), (0.376,)
    widths, pools = (16, 32, 64), 1
    recipe = Recipe(rounds=12, epochs=5, lr=2e-3)

    def rows(self, options: ImageOptions, group_column: str | None) -> Splits:
        if options.data is not None:
            return super().rows(options, group_column)
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images * 255 / 16).round().astype(np.uint8)
        return Splits(_rows(zip(pixels, digits.target, strict=True), Path("digits")), [])


class Gtsrb(ImageSet):
    classes = 43
    mean, deviation = (0.3337, 0.3064, 0.3171), (0.2672, 0.2564, 0.2629)
    widths = (16, 32, 128)
    recipe = Recipe(rounds=15, epochs=5)
    download_place = "gtsrb/GTSRB/Training"

    def dataset(self, folder: Path, train: bool, download: bool) -> Any:
        from torchvision.datasets import GTSRB

        return GTSRB(folder, "train" if train else "test", download=download)


class Cifar10(ImageSet):
    classes = 10
    mean, deviation = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    recipe = _SGD
    download_place = "cifar-10-batches-py"

    def dataset(self, folder: Path, train: bool, download: bool) -> Any:
        # torchvision opens these archives only once they match its pinned checksums.
        from torchvision.datasets import CIFAR10, CIFAR100

        kind = CIFAR10 if self.classes == 10 else CIFAR100
        return kind(folder, train, download=download)


class Cifar100(Cifar10):
    classes = 100
    download_place = "cifar-100-python"
    mean, deviation = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)


class Femnist(ImageSet):
    size, classes = 28, 62
    mean, deviation = (0.964,), (0.16,)
    recipe = _SGD
