"""The logger through which the library speaks to its user."""

import logging
import sys
from functools import cache

from peerward.core.errors import PREFIX


class _Stderr(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, as progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{PREFIX}{self.format(record)}", file=sys.stderr, flush=True)


@cache
def logger() -> logging.Logger:
    """The logger `peerward`. A level or a handler that the user has given it by its first use
    stands. Otherwise it writes everything from INFO up to stderr."""
    found = logging.getLogger("peerward")
    if found.level == logging.NOTSET:
        found.setLevel(logging.INFO)
    if not found.handlers:
        found.addHandler(_Stderr())
        # Some libraries give the root logger a handler, which would print each line again.
        found.propagate = False
    return found
