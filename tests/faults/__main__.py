"""`python -m faults NETWORK FIRST LAST JOBS`, in tests/, runs those seeds and prints each failure.

NETWORK is simulated, grpc or gloo.
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import torch._dynamo

from faults import processes, simulated
from faults.schedules import Schedule


def outcome(network, seed):
    rng = random.Random(seed)
    schedule = Schedule.draw(rng, *processes.ON_GLOO if network == "gloo" else ())
    if network != "gloo":
        schedule = schedule.among_sites(rng, *[[1]] * (network == "grpc"))
    run = simulated.run if network == "simulated" else partial(processes.run, network)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as out:
        try:
            run(schedule, Path(out), rng)
            held = schedule.check_logs(Path(out), 1 if network == "simulated" else processes.SCALE)
        except simulated.Unnamed:
            return "unnamed"
        except AssertionError as error:
            print(f"seed {seed}: {error}: {schedule}", flush=True)
            return "failed"
    return "held" if held else "passed"


if __name__ == "__main__":
    torch.set_num_threads(1)
    network, (first, last, jobs) = sys.argv[1], map(int, sys.argv[2:])
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:
        found = Counter(pool.map(partial(outcome, network), range(first, last + 1)))
    print(f"{network}: {found['failed']} of {found.total()} schedules failed")
    print(f"in {found['held']}, a node was dropped that was held for two deadlines or among liars")
    print(f"in {found['unnamed']}, sites that had never met mixed two runs that had no name")
    sys.exit(found["failed"] > 0)
