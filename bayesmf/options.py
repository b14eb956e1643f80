"""Checks of options, and of whether a request fits in memory."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bayesmf.errors import DataError

MAX_RANK = 1000

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def whole(name: str, value: Any, low: int = 1, high: float = math.inf) -> None:
    """Require an integer from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise DataError(f"{name} must be a whole number {bounds}, not {value!r}.")


def number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, ends: bool = True
) -> None:
    """Require a finite number from ``low`` to ``high``, which are allowed only with ``ends``."""
    valid = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not valid or not low <= value <= high or (not ends and value in (low, high)):
        bounds = f"of at least {low}" if ends else f"above {low}"
        if high < math.inf:
            bounds += f" and {'at most' if ends else 'below'} {high}"
        raise DataError(f"{name} must be a number {bounds}, not {value!r}.")


def choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    """Require one of the allowed values."""
    if value not in list(allowed):
        raise DataError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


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


def generator(seed: int | None) -> np.random.Generator:
    """Return a random generator of the fit's own, leaving NumPy's global one alone."""
    if seed is not None:
        whole("seed", seed, 0)
    return np.random.default_rng(seed)
