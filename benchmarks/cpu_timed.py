"""The `peerward` command, with each phase timed by its thread's CPU clock.

Where nodes outnumber cores, a phase's wall time is mostly other nodes' work.
"""

import runpy
import time
from types import SimpleNamespace

from peerward.runs import store

if __name__ == "__main__":
    clocks = SimpleNamespace(perf_counter=time.thread_time, time=time.time)
    store.time = clocks  # type: ignore[assignment]
    runpy.run_module("peerward", run_name="__main__")
