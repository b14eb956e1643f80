"""Whether a request fits in memory."""

from collections.abc import Callable
from functools import wraps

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
