"""Devices, threads and the allocator."""

import ctypes
import os
import platform
import re

import torch

from peerward.core.errors import InputError

CPU = torch.device("cpu")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(setting: int | None, nodes: int) -> int:
    """The same on every transport, since results are bit-identical only at equal counts."""
    return setting or max(1, cores() // nodes)


def device_for(setting: str, index: int) -> torch.device:
    """`auto` and `cuda` deal the GPUs to the nodes in turn. This does not start CUDA."""
    setting = setting.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", setting):
        raise InputError(f"Unknown device '{setting}'. Valid: auto, cpu, cuda, cuda:N.")
    gpus = 0 if setting == "cpu" else torch.cuda.device_count()
    if setting in ("auto", "cpu") and not gpus:
        return torch.device("cpu")
    wanted = int(setting[5:]) if ":" in setting else index % max(1, gpus)
    if wanted >= gpus:
        raise InputError(f"device is '{setting}' but torch sees {gpus} GPUs. Use 'auto' or 'cpu'.")
    return torch.device("cuda", wanted)


def check_nccl(setting: str, ranks: int) -> None:
    devices = {device_for(setting, rank) for rank in range(ranks)} - {torch.device("cpu")}
    if len(devices) < ranks:
        raise InputError(
            f"nccl needs a GPU for each rank, and {ranks} ranks here have {len(devices)}. "
            "Use 'transport: gloo', which stages states through host memory."
        )


def keep_freed_memory() -> None:
    """Stops glibc from returning every activation to the kernel and faulting it back in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 27)
