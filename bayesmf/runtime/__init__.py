"""What any computation needs: checks of options and memory, threads, progress and the disk.

This file has the disk: writing a file so that a failure leaves the earlier one whole, and somewhere
for compiled code when the home folder is read-only, as in many containers.
"""

import atexit
import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from configparser import RawConfigParser
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

_DRAFTS = f".{'[0-9a-f]' * 32}.partial"


def check_target(path: Path) -> None:
    """Raise now what `replacing` would raise later, where that can be foreseen."""
    path = path.expanduser()
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", str(path))
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise OSError(errno.EACCES, "It is read-only", str(path))
    folder = path.resolve().parent
    if not folder.is_dir():
        raise OSError(errno.ENOENT, "Its folder does not exist", str(path))
    if not os.access(folder, os.W_OK):
        raise OSError(errno.EACCES, "Its folder cannot be written to", str(path))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file beside ``path``, and rename it to ``path`` once it is on the disk."""
    check_target(path)
    target = path.expanduser().resolve()
    _clear_drafts(target.parent)
    try:
        with _draft(target.parent) as (draft, file):
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # where an open file cannot be renamed
                file.close()
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def _draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Open a hidden file, and lock it as a sign of life. The lock ends with its process."""
    while True:
        draft = folder / f".{uuid.uuid4().hex}.partial"
        try:
            with draft.open("xb") as file:
                with suppress(OSError):  # where there are no locks, no draft is cleared either
                    _lock(file, writing=True)
                if draft.exists():  # another save may have cleared it just before the lock
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _clear_drafts(folder: Path) -> None:
    """Delete what killed saves left, which may hold ids that have since been removed."""
    for draft in filter(Path.is_file, folder.glob(_DRAFTS)):
        with suppress(OSError), draft.open("rb") as file:
            _lock(file, writing=False)
            if sys.platform == "win32":  # where only a live writer's open file then stops this
                file.close()
            draft.unlink()


def _lock(file: BinaryIO, *, writing: bool) -> None:
    """A writer waits for its lock. For a reader, a writer's lock is an `OSError`."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH | fcntl.LOCK_NB)


@cache
def prepare_caches() -> list[str]:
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


def cache_outlook() -> str:
    """Say whether what is being compiled will be kept."""
    forms = {"NUMBA_CACHE_DIR": "=FOLDER", "PYTENSOR_FLAGS": "=base_compiledir=FOLDER"}
    if settings := " and ".join(name + forms[name] for name in prepare_caches()):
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
