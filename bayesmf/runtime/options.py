"""Checks of options."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from bayesmf.errors import DataError

MAX_RANK = 1000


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


def generator(seed: int | None) -> np.random.Generator:
    """Return a random generator of the fit's own, leaving NumPy's global one alone."""
    if seed is not None:
        whole("seed", seed, 0)
    return np.random.default_rng(seed)
