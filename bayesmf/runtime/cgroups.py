"""The limits that a container or a job scheduler sets, which psutil and `os` do not report."""

import os
from collections.abc import Iterator
from functools import cache
from math import inf
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """Return the bytes that this process's groups allow."""
    limits = (_read(group, "memory.max", "memory.limit_in_bytes") for group in _groups("memory"))
    return min((int(words[0]) for words in limits if words and words[0].isdecimal()), default=inf)


@cache
def cpu_limit() -> float:
    """Return the number of cores' worth of time that this process's groups allow."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    quotas = (_read(group, *names) for group in _groups("cpu"))
    return min((int(x[0]) / int(x[1]) for x in quotas if x and x[0].isdecimal()), default=inf)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group and of each above it, in versions 1 and 2."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_MOUNT / (controllers and controller) / x for x in (own, *own.parents))


def _read(group: Path, *names: str) -> list[str]:
    files = [group / name for name in names]
    return [word for x in files if os.access(x, os.R_OK) for word in x.read_text().split()]
