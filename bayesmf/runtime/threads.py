"""Run independent pieces of work on several threads.

Kernels release the GIL and are called from plain Python threads that end with the call. Unlike
numba's own thread pools, that is safe after a fork and when several fits run at once.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from bayesmf.errors import DataError
from bayesmf.runtime.memory import cpu_limit

_worker = threading.local()

compiling = threading.RLock()
"""Hold this to compile a graph. PyTensor changes the process's mode meanwhile, and two threads that
overlapped would leave it changed."""


def thread_count() -> int:
    """Return ``$BAYESMF_THREADS``, or else the number of cores that this process may use."""
    if setting := os.environ.get("BAYESMF_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise DataError(f"BAYESMF_THREADS must be a positive whole number, not {setting!r}.")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cpu_limit()))


def in_parallel[T, R](
    task: Callable[[T], R], pieces: Iterable[T], *, worthwhile: bool = True
) -> list[R]:
    """Return ``task(piece)`` for each piece, in order. Nested calls share the threads."""
    pieces = list(pieces)
    budget = getattr(_worker, "budget", None) or thread_count()
    workers = min(budget, len(pieces))
    if workers <= 1 or not worthwhile:
        return [task(piece) for piece in pieces]
    share = (_worker, "budget", budget // workers)
    with ThreadPoolExecutor(workers, initializer=setattr, initargs=share) as pool:
        return list(pool.map(task, pieces))


def call_all[R](calls: Iterable[Callable[[], R]], *, worthwhile: bool = True) -> list[R]:
    return in_parallel(lambda call: call(), calls, worthwhile=worthwhile)


@contextmanager
def limited_to(budget: int) -> Iterator[None]:
    """Let the work that this thread starts use at most so many threads."""
    before, _worker.budget = getattr(_worker, "budget", None), min(budget, thread_count())
    try:
        yield
    finally:
        _worker.budget = before


def share_out[T, R](task: Callable[[T], R], pieces: Sequence[T]) -> list[R]:
    """Like `in_parallel`, for tasks that multiply matrices."""
    if len(pieces) == 1:
        return [task(pieces[0])]
    with one_blas_thread:
        return in_parallel(task, pieces)


class Shared:
    """A process-wide setting that holds for as long as any thread is inside it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting, self._undo = setting, ExitStack()
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._undo.enter_context(self._setting())
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy loads a BLAS of its own)

    return ThreadpoolController()


one_blas_thread = Shared(lambda: _libraries().limit(limits=1, user_api="blas"))
"""BLAS's threads would fight ours, and would make sums depend on their number.

Apple's Accelerate cannot be limited in this way.
"""


def blocks(length: int, size: int) -> list[slice]:
    """Cut ``range(length)`` into slices of at most ``size``. There is always at least one."""
    size = max(size, 1)
    return [slice(start, min(start + size, length)) for start in range(0, max(length, 1), size)]
