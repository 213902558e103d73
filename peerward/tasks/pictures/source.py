"""The named image tasks: each is a size, a network, a recipe and a way to find its rows."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError, listed
from peerward.core.files import locked
from peerward.core.options import Positive
from peerward.data.labels import tidy
from peerward.data.options import Column, DataOptions, Reading
from peerward.data.pictures.decoding import Decoder, is_picture
from peerward.data.pictures.folders import is_parquet, picture_splits, pictures_in, table_of_files
from peerward.data.splits import Splits, data_path
from peerward.data.tables.reader import read_table
from peerward.data.tables.table import Table, text_cells
from peerward.data.targets import class_of, classes_in, kind_of, labels_in
from peerward.tasks.base import Classification, Recipe, Samples, Source, Workload
from peerward.tasks.contents import of_tensors, rows_to_use
from peerward.tasks.pictures.networks import SmallCnn, torchvision_model
from peerward.tasks.pictures.pretrained import Pretrained, hub_name
from peerward.tasks.predictions import Predictions, in_batches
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

    def load(self, options: ImageOptions, reading: Reading) -> Workload:
        splits, sources = self.read(options)
        is_folders = bool(sources) and isinstance(sources[0], Path)
        if not is_folders and (kind := kind_of(splits, options)) != "classification":
            raise InputError(
                f"{splits.table.where(splits.train[0])}: the labels are for {kind}, and this task "
                "takes one class a row. List the classes in task.classes, or write a peerward.Task "
                f"with kind='{kind}'."
            )
        classes = classes_in(splits, options.classes or self.classes, reading, declared=is_folders)
        labels, content = class_of(splits, classes), partial(_content, splits, sources)
        # The embedded digits keep one split, as a benchmark does.
        strata = None if options.data is None else labels
        train, test, groups = rows_to_use(splits, options, reading, strata, content)
        decoder, task = self._decoder_and_task(options, options.white, classes.count, classes.names)
        data = [
            Samples(_decoded(decoder, splits.table, sources, rows), torch.from_numpy(labels[rows]))
            for rows in (train, test)
        ]
        preprocessing: dict[str, Any] = {
            "mode": "RGB" if task.shape[0] == 3 else "L",
            "size": list(task.shape[1:]),
            "resize": "processor" if self.preprocessor(options) else "bilinear",
            "mean": list(task.mean),
            "std": list(task.deviation),
        }
        if reading.private and decoder.white and not options.white:
            raise InputError(
                "Some pictures have over 8 bits, and under 'privacy' the brightest must not set "
                "the scale of the rest. Set task.white to the value of white, such as 4095 or "
                "65535."
            )
        if decoder.white:
            preprocessing["white"] = decoder.white
            splits.notes.append(
                f"In pictures of over 8 bits, {decoder.white:g} is white (task.white)."
            )
        description = classes.describe() | {"preprocessing": preprocessing}
        description["input"] = {"shape": task.shape, "dtype": "torch.float32"}
        return Workload(
            self.rebuild(options, description),
            Classification(task),
            data[0],
            data[1],
            groups,
            description,
            notes=splits.notes,
            contents=of_tensors(data[0].inputs, data[0].labels, description),
        )

    def predict(
        self, options: ImageOptions, description: Mapping[str, Any], model: nn.Module
    ) -> Predictions:
        path, others = data_path(options), list[Path]()
        if path.is_file() and is_parquet(path):
            table = read_table(path, options, [options.image_column])
            sources = table.column(options.image_column).data.to_pylist()
        else:
            sources = pictures_in(path, others) if path.is_dir() else [path] * is_picture(path)
            names = [
                os.fsencode(file.relative_to(path) if path.is_dir() else file.name)
                for file in sources
            ]
            table = table_of_files(path, sources)
            table = replace(
                table, columns=[text_cells("file", [n.decode(errors="replace") for n in names])]
            )
        white = options.white or description["preprocessing"].get("white")
        decoder, task = self._decoder_and_task(options, white, len(description["classes"]), ())

        def logits(rows: torch.Tensor) -> torch.Tensor:
            pixels = _decoded(decoder, table, sources, rows.cpu().numpy()).to(rows.device)
            return task.logits(model, task.prepare(pixels))

        outputs = in_batches(logits, torch.from_numpy(table.rows), model)
        notes = [f"Skipped {len(others):,} files that are no pictures: {listed(others, 3)}."]
        return Predictions.of(table, outputs, description, notes * bool(others))

    def _decoder_and_task(
        self, options: ImageOptions, white: float | None, classes: int, names: tuple[str, ...]
    ) -> tuple[Decoder, TensorClassifier]:
        pretrained = _pretrained(options)
        shape, mean, deviation = self._inputs(options, pretrained)
        resize = pretrained.pixels if pretrained and not options.size else None
        return Decoder(shape, resize, white), TensorClassifier(
            shape, classes, mean, deviation, names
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

    def read(self, options: ImageOptions) -> tuple[Splits, list[Any]]:
        """The rows, and each one's picture."""
        folder, place = options.data, self.download_place
        if not options.download and not (folder and place and (folder / place).is_dir()):
            return picture_splits(options, options.image_column)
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
            return _of_arrays(folder, *sets)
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


def _of_arrays(folder: Path, train: Iterable[Any], test: Iterable[Any]) -> tuple[Splits, list[Any]]:
    """From pairs of a picture and its label."""
    pairs = [(np.asarray(picture), str(label)) for picture, label in train]
    count = len(pairs)
    pairs += [(np.asarray(picture), str(label)) for picture, label in test]
    labels, rows = text_cells("label", [label for _, label in pairs]), np.arange(len(pairs))
    table = Table(folder, [labels], rows, lambda at: f"{folder}, picture {at + 1}")
    return Splits(table, rows[:count], rows[count:], labels), [picture for picture, _ in pairs]


def _decoded(decoder: Decoder, table: Table, sources: list[Any], rows: np.ndarray) -> torch.Tensor:
    return decoder.decode([sources[row] for row in rows], lambda at: table.where(rows[at]))


def _content(splits: Splits, sources: list[Any], row: int) -> bytes:
    """A row's picture and its label, for its hash."""
    given = sources[row]
    if isinstance(given, dict):
        given = given.get("bytes")
    elif isinstance(given, Path):
        with suppress(OSError):  # The decoder names what is wrong with the file.
            given = given.read_bytes()
    data = bytes(given) if isinstance(given, bytes | np.ndarray) else b""
    return data + tidy(labels_in(splits).data[row].as_py()).encode()


class Digits(ImageSet):
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""

    size, classes = 8, 10
    mean, deviation = (0.305,), (0.376,)
    widths, pools = (16, 32, 64), 1
    recipe = Recipe(rounds=12, epochs=5, lr=2e-3)

    def read(self, options: ImageOptions) -> tuple[Splits, list[Any]]:
        if options.data is not None:
            return super().read(options)
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images * 255 / 16).round().astype(np.uint8)
        return _of_arrays(Path("digits"), zip(pixels, digits.target, strict=True), [])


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
