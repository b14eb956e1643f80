"""How a column of features becomes rows of a design, each of about unit length."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bayesmf.data import features
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.model.parts import Part

MAX_LABELS = 1000
"""A column keeps its commonest labels. Each costs a row of factors in every draw."""

MAX_DIRECTIONS = 256
FURTHEST = 5.0
"""Numbers are clipped at this many sds, so that a long tail cannot set a slope."""

WILD = 4.0
"""A number so many times as far from the middle as the ordinary ones reach counts as a gap."""


@dataclass(frozen=True, eq=False)
class Encoding(Part, ABC):
    """It is learned from the training rows' features, and then applies to any row."""

    column: str

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """A name for each column of the design."""

    def __call__(self, values: pd.Series) -> csr_array:
        """Return a row for each value. A gap's is empty."""
        present = np.flatnonzero(values.notna())
        rows = (
            self._encode(values.iloc[present]).tocoo()
            if len(present)
            else csr_array((0, 0)).tocoo()
        )
        return csr_array((rows.data, (present[rows.row], rows.col)), (len(values), len(self.names)))

    @abstractmethod
    def _encode(self, values: pd.Series) -> csr_array: ...


@dataclass(frozen=True, eq=False)
class Labels(Encoding):
    """A column for each category, tag or word. A row with ``n`` has entries ``n ** -0.5``."""

    kind = "labels"
    labels: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [f"{self.column}: {label}" for label in self.labels]

    def _encode(self, values: pd.Series) -> csr_array:
        rows, labels = _entries(values)
        columns = pd.Index(self.labels).get_indexer(labels)
        rows, columns = rows[columns >= 0], columns[columns >= 0]
        sizes = np.bincount(rows)[rows] ** -0.5
        return csr_array((sizes, (rows, columns)), (len(values), len(self.labels)))


@dataclass(frozen=True, eq=False)
class Numbers(Encoding):
    """``(x - centre) @ basis``: a standardised number, or an embedding's principal components.

    Those are uncorrelated, so that their weights can be drawn one at a time.
    """

    kind = "numbers"
    centre: np.ndarray
    basis: np.ndarray
    reach: float = np.inf

    @property
    def names(self) -> list[str]:
        count = self.basis.shape[1]
        return [self.column] if count == 1 else [f"{self.column}: {k}" for k in range(count)]

    def _encode(self, values: pd.Series) -> csr_array:
        numeric = features.kind(values) in ("number", "embedding")
        if not numeric or (matrix := _matrix(values)).shape[1] != len(self.centre):
            size = "a number" if len(self.centre) == 1 else f"{len(self.centre)} numbers"
            raise DataError(
                f"The feature {show(self.column)} was {size} in training, and is now like "
                f"{show(values.iloc[0])}."
            )
        offsets = tamed(matrix, self.centre, self.reach, self.column)
        return csr_array((offsets @ self.basis).clip(-FURTHEST, FURTHEST))


def encoding_of(name: str, values: pd.Series) -> Encoding | None:
    """Return the encoding for the training rows' values, or None if nothing can be learned."""
    if (given := values.dropna()).empty:
        return None
    if features.kind(given) in ("category", "tags"):
        # A label of one row, or of all, says nothing about any other.
        labels, counts = np.unique(_entries(given)[1].astype(str), return_counts=True)
        useful = (counts > 1) & (counts < len(values))
        commonest = np.argsort(-counts[useful], kind="stable")[:MAX_LABELS]
        kept = labels[useful][np.sort(commonest)]
        return Labels(name, tuple(kept.tolist())) if len(kept) else None
    matrix = _matrix(given)
    if not np.ptp(matrix, axis=0).any():
        return None
    centre, size, offsets = ordinary(matrix)
    variances, directions = np.linalg.eigh(offsets.T @ offsets / len(offsets))
    count = min(np.sum(variances > 1e-9 * variances[-1]), MAX_DIRECTIONS)
    basis = directions[:, ::-1][:, :count] / np.sqrt(variances.sum()) / size
    return Numbers(name, centre, basis, WILD * size)


def ordinary(matrix: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the centre and the size of the rows that are not wild, and their offsets.

    The wild ones are the farthest few, beyond an empty stretch, so a long tail holds none. The
    offsets are in units of the size, since the square of 1e200 or 1e-200 is not a float.
    """
    distances = np.abs(matrix - np.median(matrix, axis=0)).max(1)
    apart = np.sort(distances[distances > 0])
    few = apart[-2 - len(apart) // 20 :] if len(apart) >= 5 else apart[-1:]
    size = float(few[np.append(few[1:] > WILD * few[:-1], True).argmax()])
    kept = matrix[distances <= size]
    centre = kept.mean(0)
    return centre, size, (kept - centre) / size


def tamed(matrix: np.ndarray, centre: np.ndarray, reach: float, column: str) -> np.ndarray:
    """Return each row less the centre, and zeros for a wild one."""
    offsets = matrix - centre
    if (wild := np.abs(offsets).max(1) > reach).any():
        value = matrix[wild][0, np.abs(offsets[wild][0]).argmax()]
        warn(
            f"The value {value:g} of {show(column)} lies far from those that the model learns "
            "from, so it counts as a gap.",
            DataWarning,
            "If it is right, give the column on another scale, such as its logarithm.",
        )
    return np.where(wild[:, None], 0, offsets)


def _matrix(values: pd.Series) -> np.ndarray:
    cells = np.stack(values.to_list()) if values.dtype == object else values.to_numpy()[:, None]
    return cells.astype(float)


def _entries(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the text of each label, counted once in a row."""
    each = values.reset_index(drop=True).explode().dropna()
    entries = pd.DataFrame({"row": each.index, "label": features.labels(each)}).drop_duplicates()
    return entries["row"].to_numpy(), entries["label"].to_numpy()
