import gc
import itertools
import os
import signal
from pathlib import Path

import matplotlib as mpl
import pytest


def pytest_configure(config):
    gc.set_threshold(50_000)  # as the command line does
    if hasattr(config, "workerinput"):  # the workers already take every core
        os.environ.setdefault("BAYESMF_THREADS", "1")
    else:  # NumPy reads this as a worker starts
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    # Slow files start first, so that the workers finish together.
    slow = {x.path for x in items if x.get_closest_marker("slow")}
    items.sort(key=lambda x: x.path not in slow)


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real ratings. Without it a test skips, except in CI."""
    if folder := os.environ.get("BAYESMF_DATA"):
        return Path(folder)
    return pytest.skip("set BAYESMF_DATA to run the tests on real ratings")


@pytest.fixture(autouse=True)
def _own_plot_style():
    """A style that one test sets must not reach the next."""
    with mpl.rc_context():
        yield


def pytest_terminal_summary(terminalreporter):
    if _forbidden_skips(terminalreporter):
        terminalreporter.write_line("BAYESMF_NO_SKIPS is set, so a skipped test fails the run")


def pytest_sessionfinish(session):
    if _forbidden_skips(session.config.pluginmanager.get_plugin("terminalreporter")):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _forbidden_skips(reporter):
    return os.environ.get("BAYESMF_NO_SKIPS") and reporter and reporter.stats.get("skipped")


@pytest.fixture
def ctrl_c():
    """Wrap a function so that Ctrl-C is pressed during one call of it."""

    def wrap(function, *, call, presses=1):
        calls = itertools.count(1)

        def wrapped(*args, **kwargs):
            if next(calls) == call:
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
            return function(*args, **kwargs)

        return wrapped

    # A test run that was started in the background inherits an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield wrap
    signal.signal(signal.SIGINT, previous)
