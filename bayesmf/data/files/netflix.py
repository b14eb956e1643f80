"""The Netflix Prize's files: a line ``film:``, then a line for each user who rated it."""

import re
from dataclasses import replace

import numpy as np

from bayesmf.data.files import delimited
from bayesmf.data.files.grid import Cells
from bayesmf.data.files.options import Options

_FILMS = re.compile(rb"(?:\s*\d+:[ \t]*\n)+\s*(\d[^,\n]*(?:,[^,\n]*){0,2})$", re.MULTILINE)
_COLUMNS = (["user"], ["user", "time"], ["user", "rating", "time"])


def matches(text: bytes) -> re.Match[bytes] | None:
    """Find the first user's line, if the text is in this layout."""
    return _FILMS.match(text[:10_000])


def read(text: bytes, options: Options, source: str) -> Cells:
    """Return the cells of a training, probe or qualifying file."""
    commas = found[1].count(b",") if (found := matches(text)) else 0
    padded = re.sub(rb"(?m):[ \t]*$", b":" + b"," * commas, text)
    frame = delimited.cells(padded, ",", replace(options, header=False), source)
    frame.columns = _COLUMNS[commas]
    opens = frame["user"].str.endswith(":").to_numpy()
    films = frame["user"][opens].str.removesuffix(":").array
    return Cells(frame.assign(item=films.take(np.cumsum(opens) - 1))[~opens], source)
