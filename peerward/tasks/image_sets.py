"""The named image tasks: each is a size, a network, a recipe and a way to find its rows."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from peerward.core.errors import InputError
from peerward.tasks.base import DataOptions, Recipe, Samples, Source, Workload
from peerward.tasks.images import ImageTask
from peerward.tasks.labels import Classes
from peerward.tasks.networks import SmallCnn, torchvision_model
from peerward.tasks.pictures import decode, picture_splits
from peerward.tasks.splits import data_path, groups_of, labels_of, sample
from peerward.tasks.tables import Row

_SGD = Recipe(rounds=10, epochs=2, optimizer="sgd", lr=0.01)


class ImageOptions(DataOptions):
    model: str = "cnn"
    size: Annotated[int, Field(ge=4, le=1024)] | None = None
    image_column: str = "image"
    download: bool = False


class ImageSet(Source):
    """A user's own pictures."""

    Options = ImageOptions
    size = 32
    classes: int | None = None
    # Fixed, not measured, so that sites with different pictures normalise alike.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.25, 0.25, 0.25)
    widths = (32, 64, 128)
    pools = 2
    recipe = Recipe(rounds=15, epochs=2)

    def load(self, options: ImageOptions, group_column: str | None) -> Workload:
        train, test = self.rows(options, group_column)
        classes = Classes(options.classes or self.classes, [row.cells[1] for row in train])
        train, test = sample(train, test, options)
        small = options.model.lower() == "cnn"
        repeat = 1 if small else 3 // len(self.mean)  # torchvision's models take three channels.
        shape = (len(self.mean) * repeat, options.size or self.size, options.size or self.size)
        model = (
            partial(SmallCnn, shape, self.widths, classes.count, self.pools)
            if small
            else partial(torchvision_model, options.model, classes.count)
        )
        mean, deviation = self.mean * repeat, self.deviation * repeat
        task = ImageTask(model, shape, classes.count, mean, deviation, classes.names)
        labels = [labels_of(rows, classes) for rows in (train, test)]
        return Workload(
            task,
            Samples(decode(train, shape), labels[0]),
            Samples(decode(test, shape), labels[1]),
            groups_of(train),
        )

    def rows(self, options: ImageOptions, group_column: str | None) -> tuple[list[Row], list[Row]]:
        if not options.download:
            columns = [options.image_column, options.label_column]
            return picture_splits(data_path(options), columns, group_column)
        if options.data is None:
            raise InputError("task.download needs task.data, the folder to download into.")
        try:
            return self.download(options.data, True), self.download(options.data, False)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Could not download {options.name}: {error}. Give a local copy in task.data."
            ) from None

    def download(self, folder: Path, train: bool) -> list[Row]:
        raise InputError(
            "Only gtsrb, cifar10 and cifar100 can be downloaded. Remove task.download."
        )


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

    def rows(self, options: ImageOptions, group_column: str | None) -> tuple[list[Row], list[Row]]:
        if options.data is not None:
            return super().rows(options, group_column)
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images * 255 / 16).round().astype(np.uint8)
        return _rows(zip(pixels, digits.target, strict=True), Path("digits")), []


class Gtsrb(ImageSet):
    classes = 43
    mean, deviation = (0.3337, 0.3064, 0.3171), (0.2672, 0.2564, 0.2629)
    widths = (16, 32, 128)
    recipe = Recipe(rounds=15, epochs=5)

    def download(self, folder: Path, train: bool) -> list[Row]:
        from torchvision.datasets import GTSRB

        return _rows(GTSRB(folder, "train" if train else "test", download=True), folder)


class Cifar10(ImageSet):
    classes = 10
    mean, deviation = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    recipe = _SGD

    def download(self, folder: Path, train: bool) -> list[Row]:
        # torchvision opens these archives only once they match its pinned checksums.
        from torchvision.datasets import CIFAR10, CIFAR100

        kind = CIFAR10 if self.classes == 10 else CIFAR100
        return _rows(kind(folder, train, download=True), folder)


class Cifar100(Cifar10):
    classes = 100
    mean, deviation = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)


class Femnist(ImageSet):
    size, classes = 28, 62
    mean, deviation = (0.964,), (0.16,)
    recipe = _SGD
