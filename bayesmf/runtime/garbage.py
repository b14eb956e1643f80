"""Python's collector of cycles, for a process that is bayesmf's own."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 50_000


@contextmanager
def collected_rarely() -> Iterator[None]:
    """Spare a command the searches of all the objects that its imports leave behind.

    They are a fifth of a short fit's time, and the longest comes as the process ends.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
