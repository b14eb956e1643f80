import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real ratings. Without it a test skips, except in CI."""
    if folder := os.environ.get("BAYESMF_DATA"):
        return Path(folder)
    return pytest.skip("set BAYESMF_DATA to run the tests on real ratings")


def pytest_terminal_summary(terminalreporter):
    if _forbidden_skips(terminalreporter):
        terminalreporter.write_line("BAYESMF_NO_SKIPS is set, so a skipped test fails the run")


def pytest_sessionfinish(session):
    if _forbidden_skips(session.config.pluginmanager.get_plugin("terminalreporter")):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _forbidden_skips(reporter):
    return os.environ.get("BAYESMF_NO_SKIPS") and reporter and reporter.stats.get("skipped")
