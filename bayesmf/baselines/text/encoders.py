"""PyTensor graphs that turn a batch of documents into one vector for each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.sparse import structured_dot

from bayesmf.model.parts import Symbols

type Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Encoder(ABC):
    """Starts with ``filters`` convolutions of each of ``widths`` over the word vectors."""

    widths: tuple[int, ...]
    filters: int
    embedding: int = 200

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of a document's vector."""

    @abstractmethod
    def __call__(self, weights: Symbols, windows: list[Any], mask: Any) -> Any:
        """Return the vectors of a `Batch`. ``weights["words"]`` has a row for each of its words."""

    def shapes(self) -> Shapes:
        """Return the shape of each weight besides the word vectors."""
        shapes: Shapes = {}
        for width in self.widths:
            shapes[f"filters_{width}"] = self.embedding, width * self.filters
            shapes[f"filter_bias_{width}"] = (self.filters,)
        return shapes

    def convolutions(self, weights: Symbols, windows: list[Any], mask: Any) -> list[Any]:
        """Return an array of (document, position, filter) for each width, before its bias.

        Each distinct word meets each filter once, in one product, and a window adds up its
        words' results. That is several times less work than a product for each position.
        """
        maps = []
        for width, matrix in zip(self.widths, windows, strict=True):
            responses = (weights["words"] @ weights[f"filters_{width}"]).reshape((-1, self.filters))
            maps.append(structured_dot(matrix, responses).reshape((*mask.shape, self.filters)))
        return maps


@dataclass(frozen=True)
class Convolutional(Encoder):
    """Each filter's largest rectified response over the document."""

    widths: tuple[int, ...] = (3, 4, 5)
    filters: int = 100

    @property
    def size(self) -> int:
        return len(self.widths) * self.filters

    def __call__(self, weights: Symbols, windows: list[Any], mask: Any) -> Any:
        pooled = []
        for width, each in zip(self.widths, self.convolutions(weights, windows, mask), strict=True):
            # Unlike that of `max`, this gradient is right when a phrase is repeated.
            best = pt.argmax(each + pt.log(mask)[:, :, None], axis=1, keepdims=True)
            largest = pt.take_along_axis(each, best, axis=1)[:, 0]
            pooled.append(pt.maximum(largest + weights[f"filter_bias_{width}"], 0))
        return pt.concatenate(pooled, axis=1)


@dataclass(frozen=True)
class Capsules(Encoder):
    """Routing by agreement, from a primary capsule at each position to a few semantic ones."""

    widths: tuple[int] = (3,)
    filters: int = 100
    capsules: int = 8
    dimensions: int = 16
    rounds: int = 3

    @property
    def size(self) -> int:
        return self.capsules * self.dimensions

    def shapes(self) -> Shapes:
        return super().shapes() | {"votes": (self.filters, self.size)}

    def __call__(self, weights: Symbols, windows: list[Any], mask: Any) -> Any:
        (maps,) = self.convolutions(weights, windows, mask)
        primary = _squash(pt.maximum(maps + weights[f"filter_bias_{self.widths[0]}"], 0))
        votes = primary.reshape((-1, self.filters)) @ weights["votes"]
        votes = votes.reshape((*mask.shape, self.capsules, self.dimensions)).transpose(0, 2, 1, 3)
        # A plain sum over a long document would squash every capsule to the same length of 1.
        share = (mask / pt.sqrt(mask.sum(1, keepdims=True)))[:, None, None, :]
        agreement = pt.zeros_like(votes[..., 0])[:, :, None, :]
        for _ in range(self.rounds):
            capsules = _squash(share * pt.special.softmax(agreement, axis=1) @ votes)
            agreement += capsules @ votes.mT
        return capsules.reshape((mask.shape[0], self.size))


def _squash(vectors: Any) -> Any:
    """Scale each vector from its length ``n`` to ``n^2 / (1 + n^2)``."""
    squares = pt.sum(vectors * vectors, axis=-1, keepdims=True)
    return vectors * (pt.sqrt(squares + pt.constant(1e-9, dtype="float32")) / (1 + squares))
