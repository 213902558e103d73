"""Pictures from Parquet files or class folders, decoded to one size."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from peerward.core.errors import InputError
from peerward.tasks.splits import split_of, table_files, table_splits, visible
from peerward.tasks.tables import Row

_SUFFIXES = {".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".bmp", ".webp", ".tif", ".tiff", ".gif"}


def picture_splits(
    path: Path, columns: list[str], group_column: str | None
) -> tuple[list[Row], list[Row]]:
    if any(file.suffix.lower() == ".parquet" for file in table_files(path)):
        return table_splits(path, columns, group_column)
    if not path.is_dir():
        raise InputError(f"task.data {path} is neither a Parquet file nor a folder of pictures.")
    if group_column:
        raise InputError(f"The folder {path} has no column '{group_column}' to partition by.")
    # Classes may be called "train" too; a split is told from one by the folders inside it.
    splits = {
        split_of(folder): folder
        for folder in visible(path)
        if folder.is_dir() and any(entry.is_dir() for entry in visible(folder))
    }
    if "train" not in splits:
        return _class_folders(path), []
    test = _class_folders(splits["test"]) if "test" in splits else []
    return _class_folders(splits["train"]), test


def _class_folders(root: Path) -> list[Row]:
    rows = [
        Row((file, folder.name), file)
        for folder in visible(root)
        if folder.is_dir()
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")
    ]
    if not rows:
        raise InputError(
            f"{root} holds no data. Expected train and test Parquet files, or one folder of "
            "pictures for each class."
        )
    return rows


def open_picture(source: Any, mode: str, where: str) -> Image.Image:
    """A path, encoded bytes, a Hugging Face image cell or an array of pixels, upright."""
    if isinstance(source, dict):
        source = source.get("bytes")
    if not isinstance(source, bytes | Path | np.ndarray):
        raise InputError(f"{where} holds no picture. Store the encoded picture's bytes there.")
    try:
        if isinstance(source, np.ndarray):
            return Image.fromarray(source).convert(mode)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            file.load()
            picture: Image.Image = file
            if "exif" in file.info:  # Asking every picture would double the time to read them.
                picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I;16"):  # `convert` would clip these instead of scaling.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture if picture.mode == mode else picture.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the picture {where}: {error}. Fix or remove it.") from None


def decode(
    rows: Sequence[Row], shape: tuple[int, ...], resize: Callable[[Image.Image], Any] | None = None
) -> Tensor:
    """Bytes of shape (rows, channels, height, width), channels last in memory."""
    channels, height, width = shape
    pixels = np.empty((len(rows), height, width, channels), np.uint8)
    for out, row in zip(pixels, rows, strict=True):
        picture = open_picture(row.cells[0], "RGB" if channels == 3 else "L", row.where)
        if resize:
            picture = resize(picture)
        elif picture.size != (width, height):
            picture = picture.resize((width, height), Image.Resampling.BILINEAR)
        out[:] = np.asarray(picture).reshape(out.shape)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)
