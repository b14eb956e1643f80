"""Which reader a file goes to, and several files as one."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from bayesmf.data.files import delimited, netflix, opening, records, typed, workbook
from bayesmf.data.files.grid import Cells
from bayesmf.data.files.options import Options, Paths
from bayesmf.errors import DataError


def load(given: Paths, options: Options) -> Cells:
    """Read the cells of files and folders as one table."""
    paths: list = list(given) if isinstance(given, list | tuple) and given else [given]
    if not all(isinstance(one, str | PathLike) for one in paths):
        cause = f"Expected a path or a list of paths, not this {type(given).__name__}."
        method = "with_features" if options.features else "from_frame"
        raise DataError(cause, f"For a table use Ratings.{method}.")
    paths = [Path(one).expanduser() for one in paths]
    if len(paths) == 1 and not paths[0].is_dir():
        return _load_file(paths[0], options)
    parts = [
        _with_partitions(_load_file(file, options), file.relative_to(path).parent)
        for path in paths
        for file in (opening.data_files(path) if path.is_dir() else [path])
    ]
    first, *others = parts = [part for part in parts if len(part.frame)] or parts[:1]
    for part in others:
        if (set(part.frame) ^ set(first.frame)) - {*part.labels, *first.labels}:
            raise DataError(
                f"{part.source} has the columns {list(part.frame)[:12]}, but {first.source} has "
                f"{list(first.frame)[:12]}. Files that are read together must be alike."
            )
    frame = pd.concat([part.frame for part in parts], keys=[part.source for part in parts])
    source = str(paths[0]) if len(paths) == 1 else "The list of files"
    return replace(first, frame=frame, source=source)


def _with_partitions(cells: Cells, folder: Path) -> Cells:
    """Add the columns that Spark, Dask and pandas move into folders' names, as in ``user=7``."""
    for name, value in (map(unquote, part.split("=", 1)) for part in folder.parts if "=" in part):
        if name not in cells.frame:
            cells.frame[name] = typed.partition_value(value)
    return cells


def _load_file(path: Path, options: Options) -> Cells:
    source, (data, suffix) = str(path), opening.contents(path)
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return typed.read_parquet(data, source)
    if data.startswith(b"%%MatrixMarket") or suffix == ".mtx":
        return typed.read_matrix_market(data, source)
    if data.startswith(b"PK\x03\x04") or suffix in workbook.SUFFIXES:
        return workbook.read(data, options, source)
    data = opening.to_utf8(data, options.encoding, source)
    if records.matches(data) or suffix in (".json", ".jsonl", ".ndjson"):
        return records.read(data, options, source)
    return (netflix if netflix.matches(data) else delimited).read(data, options, source)
