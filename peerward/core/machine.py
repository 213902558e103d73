"""Devices, threads and the allocator."""

import ctypes
import os
import platform
import re

import torch

from peerward.core.errors import InputError
from peerward.core.log import logger

CPU = torch.device("cpu")
_COUNT_WITH_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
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


def start_device(setting: str, index: int) -> torch.device:
    """The node's device, ready for use. A process that has called this must not fork nodes."""
    # From here on torch must ask the driver, or its optimisers would use a GPU that cannot work.
    os.environ.pop(_COUNT_WITH_NVML, None)
    device = device_for(setting, index)
    if device.type == "cuda":
        try:
            torch.cuda.set_device(device)
            # A GPU is counted even where the driver or the card is too old for this torch.
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            cause = f"torch cannot use {device}: {str(error).strip().splitlines()[0]}"
            fix = "Update the driver, or install a torch that is built for it"
            if setting.strip().lower() != "auto":
                raise InputError(f"{cause} {fix}, or set 'device: cpu'.") from None
            logger().warning(f"warning: running on the CPU, as {cause} {fix}.")
            return CPU
    return device


def keep_cuda_unstarted() -> None:
    """Libraries ask torch whether there is a GPU, and whether it is capturing a graph. By default
    either starts the driver, and a child that is forked afterwards could not use it."""
    os.environ.setdefault(_COUNT_WITH_NVML, "1")
    torch.cuda.is_current_stream_capturing = _is_capturing


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.graphs.is_current_stream_capturing()


def check_nccl(setting: str, ranks: int) -> None:
    devices = {device_for(setting, rank) for rank in range(ranks)} - {torch.device("cpu")}
    if len(devices) < ranks:
        raise InputError(
            f"nccl needs a GPU for each rank, and {ranks} ranks here have {len(devices)}. "
            "Use 'transport: gloo', which stages states through host memory."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    is_of_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_of_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def keep_freed_memory() -> None:
    """Stops glibc from returning every activation to the kernel and faulting it back in."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 27)


def return_freed_memory() -> None:
    """glibc keeps the gaps that large temporary tensors leave between small lasting ones."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
