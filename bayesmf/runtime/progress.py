"""What a long fit shows while it runs, and how it is interrupted."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event
from tqdm import tqdm

from bayesmf.runtime import cache_outlook
from bayesmf.runtime.threads import Shared, one_blas_thread

_log = logging.getLogger("bayesmf")


def progress_bar(label: str, total: int | None, shown: bool | None) -> tqdm:
    """Return a bar. If ``shown`` is None, it appears in a terminal or notebook after a moment."""
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    if shown is None:
        return tqdm(desc=label, total=total, disable=not watched, leave=False, delay=1)
    return tqdm(desc=label, total=total, disable=not shown, leave=False)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a flag, so that the step under way can end. A second one raises."""
    pressed = threading.Event()
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield pressed
        return

    def note(*_: Any) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _CompileNotice(event.Listener):
    said = False

    def on_start(self, compiling: Any) -> None:
        # PyTensor's lookups of SciPy's routines take a moment in every process, and are not cached.
        lookup = compiling.data["dispatcher"].py_func.__name__.endswith(("_pointer", "_ptr_func"))
        if not _CompileNotice.said and not lookup:
            _CompileNotice.said = True
            _log.warning(f"bayesmf is compiling code for this model. {cache_outlook()}")

    def on_end(self, _: Any) -> None:
        pass


def _in_doubles() -> Any:
    import pytensor

    return pytensor.config.change_flags(floatX="float64")


double_precision = Shared(_in_doubles)
"""Enter this to make or compile a graph, whatever ``floatX`` the user has set for other work."""


@contextmanager
def _fitting() -> Iterator[None]:
    with (
        one_blas_thread,
        double_precision,
        event.install_listener("numba:compile", _CompileNotice()),
    ):
        yield


fitting = Shared(_fitting)
"""Enter this around a fit, for one BLAS thread, double precision and a notice of compiling."""
