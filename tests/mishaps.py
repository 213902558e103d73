"""Changes that a test makes to a process before it runs the `peerward` command in it."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from peerward.lab.setup import Setup
from peerward.lab.trainer import Trainer
from peerward.launch import prepare
from peerward.net import codec, dist


def gpu_with_an_old_driver():
    """NVML counts it and the driver refuses it. Any call to the driver leaves a mark."""

    def call_driver():
        Path(f"cuda-{os.getpid()}").touch()

    def is_available():
        return os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1" or bool(call_driver())

    def start(*_, **__):
        call_driver()
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    Path("launcher").write_text(str(os.getpid()))
    torch.cuda.device_count, torch.cuda.is_available = lambda: 1, is_available
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(call_driver())
    torch.cuda._lazy_init = torch.cuda.set_device = torch.accelerator.current_stream = start


def beside_bitsandbytes():
    """Importing the real one asks the driver for the GPU's capability."""
    gpu_with_an_old_driver()
    Path("bitsandbytes.py").write_text("import torch\ntorch.cuda.get_device_capability(0)")
    sys.path.insert(0, str(Path.cwd()))


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def no_room_for_a_state():
    codec.Codec.decode = out_of_memory


def nccl_on_the_cpu():
    """Here a transfer that waits for two seconds fails, as one does at nccl's watchdog."""

    def slowly(trainer, number, *rest):
        time.sleep(4 * (trainer.node.id == 2 and number == 2))
        return train(trainer, number, *rest)

    train, Trainer.train = Trainer.train, slowly
    prepare.check_nccl, dist._NCCL_SECONDS = lambda *_: None, 2


def nccl_with_a_rank_that_never_leaves():
    """Under nccl a group's teardown then waits for good, at every other rank of the host."""

    def never():
        Path(f"teardown-{os.getpid()}").touch()
        time.sleep(3600)

    prepare.check_nccl = lambda *_: None
    torch.distributed.destroy_process_group = never


def nodes_lost_at_the_start():
    """Node 1 is killed before it has an address, node 3 is frozen then, and node 5 is killed just
    after it has given one."""

    def start(setup, assignment, device, out, connect):
        if assignment.node in (1, 3):
            os.kill(os.getpid(), signal.SIGKILL if assignment.node == 1 else signal.SIGSTOP)
        if assignment.node == 5:
            connect.keywords["pipe"].recv = lambda: os.kill(os.getpid(), signal.SIGKILL)
        return real(setup, assignment, device, out, connect)

    real, Setup.start = Setup.start, start
