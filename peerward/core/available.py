"""How much more memory this process can have, under a container's or a scheduler's limit too."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """In bytes. Other processes under the same limit are not counted, so it may be less."""
    used = psutil.Process().memory_info()
    free = [psutil.virtual_memory().available + psutil.swap_memory().free]
    # Pages of mapped files, such as a model's, give way when memory is short.
    free += [limit - used.rss + getattr(used, "shared", 0) for limit in _group_limits()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(limit - used.vms)
    return max(0, min(free))


def _group_limits() -> Iterator[int]:
    """Those of its control group and of the groups above, in either version of cgroups."""
    lines = []
    with suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for each in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                    yield int((_GROUPS / controllers / each.relative_to("/") / name).read_text())
