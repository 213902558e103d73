"""SIGTERM as an exception in the main thread."""

import signal
from types import FrameType


class Stopped(BaseException):
    """SIGTERM. The round under way is dropped; every earlier one is in the checkpoint."""


def stop_on_sigterm() -> None:
    def stop(number: int, _frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise Stopped

    signal.signal(signal.SIGTERM, stop)
