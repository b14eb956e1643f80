"""A prior mean that depends on what is known about a user or an item."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack

from bayesmf.data import features
from bayesmf.data.tables.table import show
from bayesmf.errors import DataWarning, warn
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.encodings import Encoding, encoding_of
from bayesmf.model.priors.means.base import Design, PriorMean


@dataclass(frozen=True, eq=False)
class Features(PriorMean):
    """``sum_g F_g W_g``, where ``F_g`` encodes column ``g`` of a side's table of features."""

    kind = "features"
    encodings: tuple[Encoding, ...]

    @classmethod
    def of(cls, side: Side) -> Self | None:
        """Return the mean for a side's training rows, or None if they have no usable feature."""
        if (table := side.ratings._features(side.name)) is None:
            return None
        found = {x: encoding_of(x, y) for x, y in features.rows_for(table, side.ids).items()}
        if useless := [show(name) for name, encoding in found.items() if encoding is None]:
            warn(
                f"The {side.name} features {', '.join(useless)} are left out, since the rated "
                f"{side.name}s all have the same value, or no two have.",
                DataWarning,
                "Drop them or, for free text, name them in read_features's {text}.",
            )
        encodings = tuple(x for x in found.values() if x is not None)
        return cls(encodings) if encodings else None

    @cached_property
    def groups(self) -> np.ndarray:
        """Which of the encodings each column of the design belongs to."""
        return np.array([k for k, x in enumerate(self.encodings) for _ in x.names], int)

    def matrix(self, table: pd.DataFrame, ids: pd.Index) -> csr_array:
        """Return the design's rows for these ids."""
        rows = features.rows_for(table, ids)
        return hstack([encode(rows[encode.column]) for encode in self.encodings], format="csr")

    def design(self, side: Side) -> Design:
        entries = self.matrix(side.ratings._features(side.name), side.ids).tocoo()
        names = [name for encoding in self.encodings for name in encoding.names]
        axis = Axis(f"{side.name}_feature", len(names), names)
        rows, columns = (x.astype(np.int32) for x in entries.coords)
        return Design(side, axis, rows, columns, entries.data)
