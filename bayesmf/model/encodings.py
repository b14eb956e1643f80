"""How a column of features becomes rows of a design, each of about unit length."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bayesmf.data import features
from bayesmf.data.tables.table import show
from bayesmf.errors import DataError
from bayesmf.model.part import Part

MAX_LABELS = 1000
"""A column keeps its commonest labels. Each costs a row of factors in every draw."""

MAX_DIRECTIONS = 256
FURTHEST = 5.0
"""Numbers are clipped at this many sds, so that one wild value cannot set a slope."""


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
        return csr_array(((matrix - self.centre) @ self.basis).clip(-FURTHEST, FURTHEST))


def encoding_of(name: str, values: pd.Series) -> Encoding | None:
    """Return the encoding for the training rows' values, or None if nothing can be learned."""
    if (given := values.dropna()).empty:
        return None
    if features.kind(given) in ("category", "tags"):
        # A label of one row, or of all, says nothing about any other.
        labels, counts = np.unique_counts(_entries(given)[1].astype(str))
        useful = (counts > 1) & (counts < len(values))
        commonest = np.argsort(-counts[useful], kind="stable")[:MAX_LABELS]
        kept = labels[useful][np.sort(commonest)]
        return Labels(name, tuple(kept.tolist())) if len(kept) else None
    matrix = _matrix(given)
    if not np.ptp(matrix, axis=0).any():
        return None
    centre = matrix.mean(0)
    variances, directions = np.linalg.eigh((matrix - centre).T @ (matrix - centre) / len(matrix))
    count = min(np.sum(variances > 1e-9 * variances[-1]), MAX_DIRECTIONS)
    return Numbers(name, centre, directions[:, ::-1][:, :count] / np.sqrt(variances.sum()))


def _matrix(values: pd.Series) -> np.ndarray:
    cells = np.stack(values.to_list()) if values.dtype == object else values.to_numpy()[:, None]
    return cells.astype(float)


def _entries(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the text of each label, counted once in a row."""
    each = values.reset_index(drop=True).explode().dropna()
    entries = pd.DataFrame({"row": each.index, "label": features.labels(each)}).drop_duplicates()
    return entries["row"].to_numpy(), entries["label"].to_numpy()
