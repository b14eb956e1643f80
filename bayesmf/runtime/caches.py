"""Somewhere for compiled code when the home folder is read-only, as in many containers."""

import atexit
import os
import shutil
import sys
import tempfile
from configparser import RawConfigParser
from functools import cache
from pathlib import Path


@cache
def prepare() -> list[str]:
    """Give a temporary folder to each library that has no other, and return the settings made.

    They read these as they are imported, so this comes first.
    """
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  (Path.home raises for a nameless user)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    flags, kernels = os.environ.get("PYTENSOR_FLAGS", ""), Path(__file__).parents[1] / "kernels"
    settled = {
        "NUMBA_CACHE_DIR": "NUMBA_CACHE_DIR" in os.environ
        or any(map(_is_writable, (kernels / "__pycache__", user_cache / "numba"))),
        "PYTENSOR_FLAGS": _is_writable(home / ".pytensor") or _has_base_compiledir(flags),
    }
    if not (needed := [name for name in settled if not settled[name]]):
        return needed
    try:
        folder = tempfile.mkdtemp(prefix="bayesmf-")
    except OSError:
        return []  # a saved model still loads and serves
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    values = {"NUMBA_CACHE_DIR": folder, "PYTENSOR_FLAGS": f"base_compiledir={folder},{flags}"}
    os.environ.update({name: values[name] for name in needed})
    os.environ.setdefault("MPLCONFIGDIR", folder)
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()
    return needed


def outlook() -> str:
    """Say whether what is being compiled will be kept."""
    forms = {"NUMBA_CACHE_DIR": "=FOLDER", "PYTENSOR_FLAGS": "=base_compiledir=FOLDER"}
    if settings := " and ".join(name + forms[name] for name in prepare()):
        return f"The home folder is read-only, so to keep it for later runs, set {settings}."
    return "Later runs reuse it."


def _has_base_compiledir(flags: str) -> bool:
    """PyTensor keeps numba's code under that folder, even if it is given a ``compiledir``."""
    files, settings = os.environ.get("PYTENSORRC", "~/.pytensorrc"), RawConfigParser()
    settings.read(map(os.path.expanduser, files.split(os.pathsep)))
    return "base_compiledir" in flags or settings.has_option("global", "base_compiledir")


def _is_writable(folder: Path) -> bool:
    nearest = next(
        path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK)
    )
    return nearest.is_dir() and os.access(nearest, os.W_OK)
