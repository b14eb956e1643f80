"""Mean functions: what is known of a row apart from its ratings, which shifts its prior.

A column of features is encoded as rows of a design, each of about unit length.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack
from scipy.sparse.linalg import LinearOperator, lsqr

from bayesmf import kernels
from bayesmf.data import features
from bayesmf.errors import DataError, DataWarning, show, warn
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.parts import Data, Part, State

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


@dataclass(frozen=True, eq=False)
class Design:
    """A sparse matrix, with a row for each member of a side and a column for each of ``axis``.

    Its entries are ``matrix[rows, columns] = values``. Row ``i`` is that of ``side.ids[i]``.
    Products take a ``power`` of its entries: their squares carry variances and curvatures.
    """

    side: Side
    axis: Axis
    rows: np.ndarray
    columns: np.ndarray
    values: Any

    @cached_property
    def matrix(self) -> csr_array:
        return csr_array((self.values, (self.rows, self.columns)), (self.side.size, self.axis.size))

    def data(self) -> Data:
        name = f"{self.side.name}_{self.axis.name}"
        fields = "rows", "columns", "values"
        return {f"{name}_{x}": ((f"{name}_entry",), getattr(self, x)) for x in fields}

    def declare(self, model: Any, weights: Any) -> Any:
        rows, columns, values = (model[name] for name in self.data())
        size = model.dim_lengths[self.side.name]
        return kernels.graph.sparse_dot(values, weights, rows, columns, size)

    def times(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        return self.matrix**power @ weights

    def transposed_times(self, rows: np.ndarray, power: int = 1) -> np.ndarray:
        return (self.matrix**power).T @ rows

    @cached_property
    def average(self) -> np.ndarray:
        """The mean row, over the ratings."""
        return self.transposed_times(self.side.counts[:, None] / self.side.counts.sum())[:, 0]

    @cached_property
    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        """A column of small weights that shift every row by about 1, and the design times it."""
        operator = LinearOperator(
            (self.side.size, self.axis.size),
            matvec=lambda weights: self.times(weights[:, None]),
            rmatvec=lambda rows: self.transposed_times(rows[:, None]),
            dtype=float,
        )
        weights = lsqr(operator, np.ones(self.side.size), damp=1.0, iter_lim=30)[0][:, None]
        return weights, self.times(weights)

    @cached_property
    def by_column(self) -> tuple[Any, ...]:
        """The first arguments of `kernels.groups.draw_regression`."""
        starts, members, positions = kernels.groups.group(self.columns, self.rows, self.axis.size)
        values = self.values[positions].astype(np.float32)
        return starts, members, values, np.ones(self.side.size, np.float32)


@dataclass(frozen=True, eq=False)
class MeanFunction(Part, ABC):
    """Shifts a row's prior by ``design @ weights``. A block ``B`` has the weights ``B_<kind>``.

    `Model.with_mean` gives it the ``side`` whose rows it shifts, and the ``prior`` of its weights:
    one Gaussian at zero, with independent entries.

    A subclass needs a ``kind`` and `design_of`, whose ``axis`` is an ``Axis(name, size)`` of the
    weights. A preset takes it in its ``_model(train)``, as
    ``super()._model(train).with_mean("user", Yours(), Diagonal)``.
    """

    side: Any = field(default=None, kw_only=True)
    prior: Any = field(default=None, kw_only=True)

    @abstractmethod
    def design_of(self, side: Side) -> Design:
        """Return the design of the training rows, or of rows that are being folded in."""

    @property
    def design(self) -> Design:
        """That of the training rows, which a side's factors and biases share."""
        if self.kind not in self.side.designs:
            self.side.designs[self.kind] = self.design_of(self.side)
        return self.side.designs[self.kind]

    @property
    def name(self) -> str:
        return self.prior.block.name

    def weights(self, state: State) -> np.ndarray:
        return self.prior.rows(state)


@dataclass(frozen=True, eq=False)
class History(MeanFunction):
    """``count ** -power`` times the sum of weights over a row's rated and withheld pairs."""

    kind = "history"
    power: float

    def design_of(self, side: Side) -> Design:
        scale = np.maximum(side.history_counts, 1.0) ** -self.power
        return _PairDesign(side, side.other, side.history, side.other.history, scale)


class _PairDesign(Design):
    """The entries are the pairs, wherever they lie, and ``values`` has one for each whole row."""

    @cached_property
    def matrix(self) -> csr_array:
        return Design(self.side, self.axis, self.rows, self.columns, self.values[self.rows]).matrix

    def data(self) -> Data:
        return {
            f"history_{self.side.name}_index": (("pair",), self.rows),
            f"history_{self.side.other.name}_index": (("pair",), self.columns),
            f"{self.side.name}_history_scale": ((self.side.name,), self.values),
        }

    def declare(self, model: Any, weights: Any) -> Any:
        rows, columns, scale = (model[name] for name in self.data())
        return scale[:, None] * kernels.graph.pair_sum(weights, rows, columns, scale.shape[0])

    def times(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        return self.values[:, None] ** power * self.side.history_sums(weights)

    def transposed_times(self, rows: np.ndarray, power: int = 1) -> np.ndarray:
        return self.side.other.history_sums(self.values[:, None] ** power * rows)

    @cached_property
    def by_column(self) -> tuple[Any, ...]:
        return *self.side.other.history_groups[:2], None, self.values.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Features(MeanFunction):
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

    def design_of(self, side: Side) -> Design:
        entries = self.matrix(side.ratings._features(side.name), side.ids).tocoo()
        names = [name for encoding in self.encodings for name in encoding.names]
        axis = Axis(f"{side.name}_feature", len(names), tuple(names))
        rows, columns = (x.astype(np.int32) for x in entries.coords)
        return Design(side, axis, rows, columns, entries.data)
