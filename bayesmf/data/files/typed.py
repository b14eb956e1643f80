"""Formats whose values have types already: Parquet and MatrixMarket."""

import io
from pathlib import Path

import pandas as pd
import pyarrow as pa

from bayesmf.data.tables import checks
from bayesmf.errors import DataError


def read_parquet(data: bytes | Path, source: str) -> pd.DataFrame:
    """Return a file's or a folder's table, with any pandas index as columns, indexed from 1."""
    from pyarrow.parquet import ParquetFile

    try:
        if isinstance(data, Path):
            from pyarrow.dataset import dataset

            parts = dataset(data, format="parquet")
            rows, read = parts.count_rows(), parts.to_table
        else:
            file = ParquetFile(pa.BufferReader(data))
            rows, read = file.metadata.num_rows, file.read
        checks.check_size(rows, source)
        frame = read().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{source} cannot be read as Parquet: {error}") from None
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def read_matrix_market(data: bytes, source: str) -> pd.DataFrame:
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
    cells = {"user": matrix.row + 1, "item": matrix.col + 1, "rating": matrix.data}
    return pd.DataFrame(cells, index=pd.RangeIndex(1, matrix.nnz + 1))
