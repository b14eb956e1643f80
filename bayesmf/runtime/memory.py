"""Whether a request fits in memory."""

from pathlib import Path

import psutil

from bayesmf.errors import DataError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> int:
    """Return the bytes that this process can still take."""
    free = psutil.virtual_memory().available
    # psutil reports the host's memory inside a container.
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdecimal():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def room_for(size: float, what: str, cure: str) -> None:
    """Refuse, before anything is allocated, a request for ``size`` bytes that cannot be met."""
    if size > (free := free_memory()):
        raise DataError(
            f"{what} would need {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            f"{cure}"
        )
