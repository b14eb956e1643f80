"""Whether a request fits in memory, and the limits that a container or a job scheduler sets.

Those are in control groups, of which psutil and `os` know nothing.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache, wraps
from math import inf
from pathlib import Path

import psutil

from bayesmf.errors import DataError

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Return the bytes that this process can still take."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available, _memory_limit() - used.rss]
    if psutil.LINUX:  # ulimit -v and -d
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - size)
    return max(int(min(free)), 0)


def refusing_overflow[**P, R](read: Callable[P, R]) -> Callable[P, R]:
    """Explain a `MemoryError` in a reader, whose needs cannot be told beforehand."""

    @wraps(read)
    def guarded(*args: P.args, **options: P.kwargs) -> R:
        free = f"{free_memory() / 1e9:,.1f} GB"
        try:
            return read(*args, **options)
        except MemoryError:
            path = args[0] if args else options["path"]
            raise DataError(
                f"Reading {path} needs more than the {free} of memory that is free."
            ) from None

    return guarded


def room_for(size: float, what: str, cure: str) -> None:
    """Refuse, before anything is allocated, a request for ``size`` bytes that cannot be met."""
    if size > (free := free_memory()):
        raise DataError(
            f"{what} would need {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            f"{cure}"
        )


def _memory_limit() -> float:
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
