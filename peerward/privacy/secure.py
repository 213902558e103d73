"""Noise and samples from a cryptographic generator. There is no seed.

Each draw is AES-256 in counter mode, under a fresh key from the operating system, whose own
generator is many times slower. The bits become noise on the device that needs it.
"""

import os

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from peerward.core.blocks import split
from peerward.core.machine import CPU

_ZEROS = bytes(1 << 16)


def _bits(count: int) -> Tensor:
    stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
    # `update_into` wants room for one block more than it writes.
    bits = torch.empty(count + 2, dtype=torch.int64)
    memory, zeros = memoryview(bits.numpy().data).cast("B"), memoryview(_ZEROS)
    for at in range(0, 8 * count, len(zeros)):
        stream.update_into(zeros[: 8 * count - at], memory[at:])
    return bits[:count]


def _uniform(count: int, device: torch.device) -> Tensor:
    """Strictly between 0 and 1, with 52 random bits each."""
    bits = _bits(count).to(device).bitwise_and_((1 << 52) - 1)
    return bits.double().add_(0.5).mul_(2.0**-52)


def noised(values: Tensor, deviation: float) -> Tensor:
    """The values plus Gaussian noise, which is drawn and added in double precision. Rounding the
    sum then hides the gaps between the values that can be drawn, which are what attacks on
    floating-point noise read."""
    flat = values.flatten()
    result = torch.empty_like(flat)
    for target, part in zip(split(result), split(flat), strict=True):
        noise = torch.special.ndtri(_uniform(len(part), part.device))
        target.copy_(noise.mul_(deviation).add_(part))
    return result.view(values.shape)


def poisson_sample(rows: int, rate: float) -> Tensor:
    """Each row is drawn on its own, as the accounting assumes."""
    return (_uniform(rows, CPU) < rate).nonzero().flatten()
