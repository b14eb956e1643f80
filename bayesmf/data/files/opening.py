"""From paths to files, from a file to bytes, and from bytes to UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Any

from bayesmf.errors import DataError
from bayesmf.runtime.memory import room_for

MAX_BYTES = 8 * 2**30
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_NOT_DATA = re.compile(r"(?i)(^|/)([._~](?![^/]*=)|readme|licen[cs]e)|(\.(bak|tmp|log|md)|~)$")


def data_files(folder: Path) -> list[Path]:
    """Return the data files under a folder as their writer numbered them: part 2, then part 10."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    data = [name for name in names if not _NOT_DATA.search(name) and (folder / name).stat().st_size]
    data = [name for name in data if name.endswith(".parquet")] or data
    if not data:
        raise DataError(f"{folder} is an empty folder, or holds no data files.")
    data.sort(key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))
    return [folder / name for name in data]


def contents(path: Path) -> tuple[bytes, str]:
    """Return a file's bytes and its suffix, both after any decompression."""
    suffix = path.suffix.lower()
    try:
        _check_size(path.stat().st_size, path)
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                member = _member(archive, path)
                _check_size(member.file_size, path)
                return archive.read(member), PurePath(member.filename).suffix.lower()
        if suffix not in _COMPRESSED:
            return path.read_bytes(), suffix
        with _COMPRESSED[suffix](path) as stream, io.BytesIO() as data:
            while data.write(stream.read(2**24)):
                _check_size(data.tell(), path)
            return data.getvalue(), PurePath(path.stem).suffix.lower()
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read: {cause}.") from None


def to_utf8(data: bytes, encoding: str, source: str) -> bytes:
    """Return the text as UTF-8, with no byte-order mark and with one kind of line end."""
    try:
        if not (encoding == "utf-8" and data.isascii()):  # which would be copied twice for nothing
            data = data.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{source}, line {line}: this is not {encoding} text.",
            "Pass the file's {encoding}, such as 'latin-1', 'cp1252' or 'utf-16'.",
        ) from None
    except (LookupError, UnicodeError) as error:
        raise DataError(f"{source}: the encoding {encoding!r} cannot be used ({error}).") from None
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    names = {
        member: name.lower()
        for member in archive.infolist()
        if not member.is_dir() and not (name := PurePath(member.filename).name).startswith(".")
    }
    usual = [m for m, name in names.items() if name.startswith("ratings.") or name == "u.data"]
    if len(chosen := usual or list(names)) != 1:
        raise DataError(
            f"{path} holds {len(names)} files: {[m.filename for m in names][:8]}. "
            "Unzip it and pass the one to read."
        )
    return chosen[0]


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB.")
    what = f"{path} holds at least {size / 1e9:,.1f} GB, and reading that"
    room_for(3 * size, what, "Read a part of it, or use Ratings.from_dask.")
