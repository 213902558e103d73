"""SIGTERM as an exception in the main thread."""

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.01


class Stopped(BaseException):
    """SIGTERM. The round under way is dropped; every earlier one is in the checkpoint."""


def stop_on_sigterm() -> None:
    def stop(number: int, _frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise Stopped

    def signal_again(unraisable: Any) -> None:
        """Python discards an exception that is raised in a finaliser or a weak reference's
        callback, so the signal is sent once more when that has returned."""
        if not isinstance(unraisable.exc_value, Stopped):
            report(unraisable)
            return
        signal.signal(signal.SIGTERM, stop)
        threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()

    report, sys.unraisablehook = sys.unraisablehook, signal_again
    signal.signal(signal.SIGTERM, stop)
