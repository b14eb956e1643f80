"""Which reader a file goes to."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bayesmf.data.files import delimited, netflix, opening, records, typed, workbook
from bayesmf.data.files.options import Options


@dataclass(frozen=True)
class Cells:
    """A file's cells, with an index that counts its lines or other units."""

    frame: pd.DataFrame
    source: str
    unit: str = "line"
    typed: bool = False

    def place(self, row: int) -> str:
        """Name the place in the file of the row at this position."""
        label = self.frame.index[row]
        return (
            f"{label[0]}, line {label[1]}" if isinstance(label, tuple) else f"{self.unit} {label}"
        )


def load(path: Path, options: Options) -> Cells:
    """Read the cells of a file in any of the formats."""
    source = str(path)
    if path.is_dir():
        if any(path.glob("*.parquet")):
            return Cells(typed.read_parquet(path, source), source, "row", typed=True)
        return Cells(netflix.read_folder(path, options.encoding), source)
    data, suffix = opening.contents(path)
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return Cells(typed.read_parquet(data, source), source, "row", typed=True)
    if data.startswith(b"%%MatrixMarket") or suffix == ".mtx":
        return Cells(typed.read_matrix_market(data, source), source, "entry", typed=True)
    if data.startswith(b"PK\x03\x04") or suffix in workbook.SUFFIXES:
        frame, sheet = workbook.read(data, options, source)
        return Cells(frame, f"{source}, sheet {sheet!r}", "row")
    text = opening.to_utf8(data, options.encoding, source)
    del data
    if records.matches(text) or suffix in (".json", ".jsonl", ".ndjson"):
        frame, unit = records.read(text, options, source)
        return Cells(frame, source, unit)
    if netflix.matches(text):
        return Cells(netflix.read(text, source), source)
    return Cells(delimited.read(text, options, source), source)
