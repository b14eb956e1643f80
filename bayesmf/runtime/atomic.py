"""Writing a file so that a failure leaves the earlier one whole."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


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
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
