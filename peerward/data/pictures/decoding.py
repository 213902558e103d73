"""Pictures as a person sees them, decoded to one size."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from peerward.core.errors import InputError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".bmp", ".webp", ".tif", ".tiff", ".gif"}
_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
# Scanners and cameras store values of these many bits in a wider file.
_DEPTHS = (1, 8, 10, 12, 14, 16)
# Ink that is lighter than this would not show on a white ground.
_LIGHT_INK = 200


def is_picture(file: Path) -> bool:
    """A file that is named as a picture counts as one, so that damage is reported."""
    if file.suffix.lower() in _SUFFIXES:
        return True
    try:
        with Image.open(file) as picture:
            # Pillow only recognises the first few, and would run another program for EPS.
            return picture.format not in ("MPEG", "HDF5", "BUFR", "GRIB", "WMF", "EPS")
    except _FAILURES:
        return False


def open_picture(source: Any, mode: str, where: str) -> Image.Image:
    """A path, encoded bytes, a Hugging Face image cell or an array of pixels, upright."""
    picture = _opened(source, where)
    return _in_mode(picture, mode, _white_for(picture) if _is_deep(picture) else 0)


def thumbnail(pixels: Tensor, side: int) -> str:
    """Bytes of shape (channels, height, width) as a PNG of at most this size, in base 64."""
    picture = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())
    picture.thumbnail((side, side))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _opened(source: Any, where: str) -> Image.Image:
    if isinstance(source, dict):
        source = source.get("bytes")
    if not isinstance(source, bytes | Path | np.ndarray):
        raise InputError(f"{where} holds no picture. Store the encoded picture's bytes there.")
    try:
        if isinstance(source, np.ndarray):
            return Image.fromarray(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            file.load()
            # Asking every picture would double the time to read them.
            return ImageOps.exif_transpose(file) if "exif" in file.info else file
    except _FAILURES as error:
        raise InputError(f"Cannot read the picture {where}: {error}. Fix or remove it.") from None


def _is_deep(picture: Image.Image) -> bool:
    """Whether it has more than 8 bits a pixel, which `convert` would clip and not scale."""
    return picture.mode.startswith(("I", "F"))


def _white_for(picture: Image.Image) -> float:
    brightest = float(np.nan_to_num(np.asarray(picture), posinf=0).max())
    return next((2**bits - 1 for bits in _DEPTHS if brightest < 2**bits), brightest)


def _in_mode(picture: Image.Image, mode: str, white: float) -> Image.Image:
    if _is_deep(picture):
        scale = 256 / (white + 1) if white > 255 else 255 / white
        values = np.nan_to_num(np.asarray(picture, np.float64)) * scale
        picture = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    elif mode != "RGBA" and picture.has_transparency_data:
        picture = picture.convert("RGBA")
        grey, opacity = np.asarray(picture.convert("LA")).transpose(2, 0, 1)
        is_light = (grey[opacity > 0] > _LIGHT_INK).all()
        ground = Image.new("RGBA", picture.size, "black" if is_light else "white")
        picture = Image.alpha_composite(ground, picture)
    return picture if picture.mode == mode else picture.convert(mode)


class Decoder:
    """Pictures of more than 8 bits share one value for white, so that a darker one stays darker.
    Unless it is given, it is the top of the least depth that holds the brightest pixel."""

    def __init__(
        self,
        shape: tuple[int, ...],
        resize: Callable[[Image.Image], Any] | None,
        white: float | None,
    ) -> None:
        self._shape, self._resize, self.white = shape, resize, white

    def decode(self, sources: Sequence[Any], where: Callable[[int], str]) -> Tensor:
        """Bytes of shape (pictures, channels, height, width), channels last in memory."""
        channels, height, width = self._shape
        pixels, whites = np.empty((len(sources), height, width, channels), np.uint8), {}
        for at, source in enumerate(sources):
            picture = _opened(source, where(at))
            if self.white is None and _is_deep(picture):
                whites[at] = _white_for(picture)
            else:
                pixels[at] = self._fitted(picture)
        # These are read a second time, as they need not fit in memory at their full size.
        for at in whites:
            self.white = self.white or max(whites.values())
            pixels[at] = self._fitted(_opened(sources[at], where(at)))
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def _fitted(self, picture: Image.Image) -> np.ndarray:
        channels, height, width = self._shape
        picture = _in_mode(picture, "RGB" if channels == 3 else "L", self.white or 0)
        if self._resize:
            picture = self._resize(picture)
        elif picture.size != (width, height):
            picture = picture.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(picture).reshape(height, width, channels)
