"""The Netflix Prize's files: a line ``film:``, then a line for each user who rated it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from bayesmf.data.files import delimited, opening
from bayesmf.errors import DataError

_FILMS = re.compile(rb"(?:\s*\d+:[ \t]*\n)+\s*(\d.*)")
_COLUMNS = {1: ["user"], 2: ["user", "time"], 3: ["user", "rating", "time"]}


def matches(text: bytes) -> bool:
    """Tell whether the text is in this layout."""
    return bool(_FILMS.match(text[:10_000]))


def read(text: bytes, source: str) -> pd.DataFrame:
    """Return the cells of a training, probe or qualifying file, indexed by line."""
    start = _FILMS.match(text[:10_000])
    if not start or (width := start[1].count(b",") + 1) not in _COLUMNS:
        raise DataError(
            f"{source} is not in the Netflix Prize's layout, the only text read from a folder or "
            "with 'film:' lines. Pass a file with a row for each rating."
        )
    model = (text.count(b"\n", 0, start.start(1)) + 1, _COLUMNS[width])
    padded = re.sub(rb"(?m):[ \t]*$", b":" + b"," * (width - 1), text)
    frame = delimited.cells(padded, ",", 1, model, source).set_axis(_COLUMNS[width], axis=1)
    opens = frame["user"].str.endswith(":").to_numpy()
    films = frame["user"][opens].str.removesuffix(":").array
    return frame.assign(item=films.take(np.cumsum(opens) - 1))[~opens]


def read_folder(folder: Path, encoding: str) -> pd.DataFrame:
    """Return the cells of every file in a folder, indexed by file and line."""
    frames = {
        path.name: read(opening.to_utf8(opening.contents(path)[0], encoding, str(path)), str(path))
        for path in sorted(folder.glob("[!.]*"))
    }
    if not frames:
        raise DataError(f"{folder} is an empty folder.")
    return pd.concat(frames)
