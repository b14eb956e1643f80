"""Standard normal numbers, in operations that NumPy vectorises. Its own method is not one."""

import math

import numpy as np

from bayesmf.runtime.threads import blocks

_CACHE_ENTRIES = 1 << 15
_FEW = 1 << 13


def standard_normals(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return draws in single precision, by Box and Muller's transform if there are many."""
    if (size := math.prod(shape)) < _FEW:
        return rng.standard_normal(shape, np.float32)
    out = np.empty(size + size % 2, np.float32)
    for at in blocks(len(out), _CACHE_ENTRIES):
        first, second = both = out[at].reshape(2, -1)
        both[:] = (
            rng.integers(2**64, size=len(first), dtype=np.uint64).view(np.uint32).reshape(2, -1)
        )
        radius = np.sqrt(-2 * np.log((first + 0.5) * 2**-32))
        angle = second * (2 * math.pi * 2**-32)
        np.multiply(radius, np.cos(angle), out=first)
        np.multiply(radius, np.sin(angle), out=second)
    return out[:size].reshape(shape)
