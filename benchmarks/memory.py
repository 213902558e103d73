"""Runs a command and reports its peak memory: PSS, summed over all of its processes.

python benchmarks/memory.py peerward run launch/gtsrb.yaml --out runs/full
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def pss(pid: int) -> int:
    """Of a process and its descendants, in bytes. Shared pages count once in all."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                total += process.memory_full_info().pss
    return total


def peak(process: subprocess.Popen[bytes], every: float) -> int:
    highest = 0
    while process.poll() is None:
        highest = max(highest, pss(process.pid))
        time.sleep(every)
    return highest


if __name__ == "__main__":
    child = subprocess.Popen(sys.argv[1:])
    print(f"peak PSS: {peak(child, every=5) / 2**30:.2f} GiB")
    sys.exit(child.returncode)
