"""The difference between two vectors in about 1.5 bits a value.

Each value is rounded to a multiple of one step. Multiples from −2 to 2 are packed three to a byte,
and each ±2 has one more byte that says how much further it goes. zstd then takes both streams to
their entropy. protocol/SPEC.md gives the layout.
"""

import math
import struct
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from peerward.core.dither import wide
from peerward.core.refusal import Refused

# With zstd's overhead, this keeps a change under a twentieth of a float32 state.
_BITS = 1.5
_LARGEST = 2 + 255
# A block stays in a CPU's cache for all the passes over it.
_BLOCK = 3 << 15
_SAMPLE = 1 << 15
# These are the step, the length of the compressed multiples, and the number of further bytes.
_HEAD = struct.Struct("<fQQ")
_MULTIPLES = np.array([[b // 25, b // 5 % 5, b % 5] for b in range(125)], np.int8) - 2


def largest_size(values: int) -> int:
    """No change to so many values is longer, even where zstd can compress nothing."""
    return 2 * values + 1024


def encode(target: Tensor, base: Tensor, result: Tensor) -> bytes:
    """The change. `result` gets what `decode` makes of it, and may be `base` itself."""
    step, scratch = _step(target, base), np.empty_like(_wide(base[:_BLOCK]))
    packed, further = np.empty(-(-len(base) // 3), np.uint8), []
    for at in range(0, len(base), _BLOCK):
        span = slice(at, at + _BLOCK)
        old = _wide(base[span])
        multiples = np.subtract(_wide(target[span]), old, out=scratch[: len(old)])
        multiples /= step
        np.rint(multiples, out=multiples).clip(-_LARGEST, _LARGEST, out=multiples)
        whole = multiples.astype(np.int16)
        sizes = np.abs(whole)
        further.append((sizes[np.flatnonzero(sizes >= 2)] - 2).astype(np.uint8))
        digits = np.zeros(-(-len(whole) // 3) * 3, np.uint8)
        digits[: len(whole)] = whole.clip(-2, 2) + 2
        packed[at // 3 : (at + len(digits)) // 3] = (
            digits[::3] * 25 + digits[1::3] * 5 + digits[2::3]
        )
        # Going through integers turns −0 into 0, as it is at the receiver.
        np.multiply(whole, step, out=multiples)
        multiples += old
        result[span] = torch.from_numpy(multiples)
    extra = np.concatenate(further)
    first = _compress(packed)
    return _HEAD.pack(step, len(first), len(extra)) + first + _compress(extra)


def decode(change: memoryview, base: Tensor, result: Tensor) -> None:
    """Fills `result`. It takes memory in proportion to `base`, whatever the change claims."""
    if len(change) < _HEAD.size:
        raise _corrupt("it is too short")
    step, length, count = _HEAD.unpack_from(change)
    if not 0 < step < math.inf or count > len(base):
        raise _corrupt("its step or its counts are out of range")
    packed = _decompress(change[_HEAD.size : _HEAD.size + length], -(-len(base) // 3))
    extra = _decompress(change[_HEAD.size + length :], count)
    if packed.max() >= len(_MULTIPLES):
        raise _corrupt("it has a byte that stands for no three values")
    used = 0
    for at in range(0, len(base), _BLOCK):
        old = _wide(base[at : at + _BLOCK])
        out = np.empty_like(old)
        small = _MULTIPLES.take(packed[at // 3 : (at + _BLOCK) // 3], 0).ravel()[: len(out)]
        large = np.flatnonzero(np.abs(small) == 2)
        more, used = extra[used : used + len(large)], used + len(large)
        if used > count:
            break
        out[:] = small
        out[large] += np.copysign(more, out[large])
        with np.errstate(over="ignore", invalid="ignore"):
            out *= step
            out += old
        result[at : at + _BLOCK] = torch.from_numpy(out)
    if used != count:
        raise _corrupt("its two parts do not fit each other")


def _wide(values: Tensor) -> np.ndarray:
    return values.to(wide(values.dtype)).numpy()


def _step(target: Tensor, base: Tensor) -> np.float32:
    """The finest step at which a sample of the differences has an entropy of `_BITS`."""
    places = _places(len(base))
    sample = np.sort(_wide(target[places]) - _wide(base[places])).astype(np.float64)
    largest = max(
        float(np.abs(_wide(target[at : at + _BLOCK]) - _wide(base[at : at + _BLOCK])).max())
        for at in range(0, len(base), _BLOCK)
    )
    # A finer step than this would take many rounds to carry the largest difference.
    fine = max(largest / _LARGEST, 1e-30)
    coarse = max(fine, 2 * largest)
    while coarse > 1.01 * fine:
        middle = math.sqrt(fine * coarse)
        counts = np.diff(sample.searchsorted(middle * np.arange(-_LARGEST - 0.5, _LARGEST + 1)))
        shares = counts[counts > 0] / len(sample)
        fine, coarse = (middle, coarse) if -shares @ np.log2(shares) > _BITS else (fine, middle)
    # With so few digits, each multiple of the step is exact, and every machine gets the same sum.
    fraction, exponent = math.frexp(coarse)
    return np.float32(math.ldexp(math.ceil(fraction * 256) / 256, exponent))


@lru_cache(maxsize=1)
def _places(size: int) -> np.ndarray:
    """The draw is the same each time, so that a run can be repeated."""
    if size <= _SAMPLE:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLE))


def _compress(values: np.ndarray) -> bytes:
    import pyarrow

    return pyarrow.Codec("zstd", 1).compress(values, asbytes=True)


def _decompress(frame: memoryview, size: int) -> np.ndarray:
    import pyarrow

    try:
        return np.frombuffer(pyarrow.Codec("zstd").decompress(frame, size), np.uint8)
    except (OSError, pyarrow.ArrowInvalid):
        raise _corrupt("a part of it does not unpack to its stated size") from None


def _corrupt(cause: str) -> Refused:
    return Refused("corrupt", f"a compact change that cannot be read, as {cause}")
