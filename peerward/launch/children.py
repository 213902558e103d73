"""Forked children that never outlive their parent.

Forking after torch and the data are loaded shares both, where fresh interpreters would each take
seconds and hundreds of megabytes.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Self

import torch

from peerward.core.errors import InputError, RunError
from peerward.core.signals import Stopped, stop_on_sigterm

_GRACE = 3.0
_FAILED = "failed"
_PR_SET_PDEATHSIG = 1


class Child:
    """Runs `work(pipe)`. An exception in it becomes `error`; a death by signal does not."""

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.error: str | None = None
        self.process = multiprocessing.get_context("fork").Process(
            target=_main, args=(work, theirs, os.getpid())
        )
        self.process.start()
        theirs.close()

    def receive(self) -> object | None:
        """The next thing it sent, or None if it has ended or failed."""
        try:
            item = self.pipe.recv()
        except (EOFError, OSError):
            return None
        if isinstance(item, tuple) and item[0] == _FAILED:
            self.error = item[1]
            return None
        return item

    def ended(self) -> bool:
        alive = self.process.is_alive()
        # Read even while it lives: a long traceback would otherwise fill the pipe and block it.
        if self.error is None and self.pipe.poll():
            self.receive()
        return not alive


class Children:
    """Ends every child on the way out, whether by return, error or Ctrl-C."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def __enter__(self) -> Self:
        # The first optimiser imports this. Importing it here saves every child from doing so.
        import torch._dynamo  # noqa: F401

        return self

    def fork(self, work: Callable[[Connection], None]) -> Child:
        # Each child's garbage collector would otherwise write to, and so copy, every shared page.
        gc.freeze()
        self._children = [child for child in self._children if child.process.is_alive()]
        self._children.append(Child(work))
        return self._children[-1]

    def __exit__(self, *_: object) -> None:
        processes = [child.process for child in self._children]
        try:
            for process in processes:
                process.terminate()
            ends = time.monotonic() + _GRACE
            for process in processes:
                process.join(max(0.0, ends - time.monotonic()))
        finally:
            for process in processes:
                process.kill()
                process.join()
            gc.unfreeze()


def _main(work: Callable[[Connection], None], pipe: Connection, parent: int) -> None:
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides, and sends SIGTERM.
        stop_on_sigterm()
        _die_with_parent(parent)
        # After a fork, torch rebuilds its thread pool at first use, without a lock. Threads that
        # load a model's weights would race for that, and one would find no pool.
        torch.set_num_threads(torch.get_num_threads())
        work(pipe)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is leaving already.
        status = 0
    except Stopped:
        pass
    except Exception as error:
        known = isinstance(error, InputError | RunError)
        with suppress(OSError):
            pipe.send((_FAILED, str(error) if known else traceback.format_exc(-8).strip()))
    finally:
        sys.stdout.flush()
        os._exit(status)  # Transport threads may be blocked on a frozen peer.


def _die_with_parent(parent: int) -> None:
    """Children that noticed one by one would take each other for dead, and finish a round without
    their neighbours. Linux ends them all at once, and `_follow` serves elsewhere."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform != "linux" or os.getppid() != parent:
        threading.Thread(target=_follow, args=(parent,), daemon=True).start()


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
