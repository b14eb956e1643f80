"""Whether a request fits in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from bayesmf.errors import DataError
from bayesmf.runtime import cgroups


def free_memory() -> int:
    """Return the bytes that this process can still take."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available, cgroups.memory_limit() - used.rss]
    if psutil.LINUX:  # ulimit -v and -d
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - size)
    return max(int(min(free)), 0)


@contextmanager
def refusing_overflow(what: str) -> Iterator[None]:
    """Explain a `MemoryError` in work whose size cannot be told beforehand."""
    free = free_memory()
    try:
        yield
    except MemoryError:
        cause = f"{what} needs more than the {free / 1e9:,.1f} GB of memory that is free."
        raise DataError(cause) from None


def room_for(size: float, what: str, cure: str) -> None:
    """Refuse, before anything is allocated, a request for ``size`` bytes that cannot be met."""
    if size > (free := free_memory()):
        raise DataError(
            f"{what} would need {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            f"{cure}"
        )
