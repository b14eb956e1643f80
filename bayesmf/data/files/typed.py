"""Formats whose values have types already: Parquet and MatrixMarket."""

import io
import re
from decimal import Decimal

import pandas as pd
import pyarrow as pa

from bayesmf.data.files.grid import Cells
from bayesmf.data.tables import checks, matrices
from bayesmf.errors import DataError
from bayesmf.runtime.memory import room_for


def read_parquet(data: bytes, source: str) -> Cells:
    """Return a file's table, with any pandas index as its last columns."""
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(pa.BufferReader(data))
        checks.check_size(rows := file.metadata.num_rows, source)
        room_for(24 * rows, f"The {rows:,} rows of {source}", "Use Ratings.from_dask.")
        frame = file.read().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{source} cannot be read as Parquet: {error}") from None
    labels = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    if labels and isinstance(index := labels[0], dict):  # a range lives only in the metadata
        labels = [str(index["name"] or "__index_level_0__")]
        if labels[0] not in frame:
            frame[labels[0]] = index["start"] + index["step"] * frame.index
    frame.index += 1
    return Cells(frame, source, "row", typed=True, labels=tuple(x for x in labels if x in frame))


def partition_value(text: str) -> int | Decimal | str | None:
    """Return the value that a folder's name stands for."""
    if text == "__HIVE_DEFAULT_PARTITION__":
        return None
    if re.fullmatch(r"-?(0|[1-9][0-9]*)\.[0-9]+|-?[1-9](\.[0-9]+)?[eE]-[0-9]+", text):
        return Decimal(text)  # as an id, 1.10 is not 1.1
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def read_matrix_market(data: bytes, source: str) -> Cells:
    """Return the stored entries, with the file's own 1-based coordinates as ids."""
    from scipy.io import mminfo, mmread

    try:
        _, _, entries, form, _, _ = mminfo(io.BytesIO(data))
        if form != "coordinate":
            raise ValueError("Only the coordinate form can leave gaps.")
        if entries > len(data):
            raise ValueError(f"It declares {entries:,} entries, more than it can hold.")
        matrix = mmread(io.BytesIO(data.rstrip() + b"\n"), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise DataError(f"{source} cannot be read as MatrixMarket: {error}") from None
    table = matrices.sparse_table(matrix, *(range(1, size + 1) for size in matrix.shape))
    frame = pd.DataFrame(table.columns).set_axis(pd.RangeIndex(1, matrix.nnz + 1))
    return Cells(frame, source, "entry", typed=True, whole=table.whole)
