"""A neural network, in PyTensor, that predicts each item's row from the words that describe it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.sparse import structured_dot
from scipy import sparse

from bayesmf.model.parts import Symbols
from bayesmf.runtime.threads import blocks

MAX_WORDS = 300
MAX_VOCABULARY = 8000
MAX_DOCUMENT_SHARE = 0.5
HIDDEN = 200
DROPOUT = 0.2
BATCH_SIZE = 128
LEARNING_RATE = 0.001
WORD_SD = 0.1
_MEMORY = 0.9  # of RMSprop's mean square

BLANK = 0
"""The word that pads a description at its end."""

type Shapes = dict[str, tuple[int, ...]]


def number_words(
    texts: Sequence[Sequence[str]], learned: np.ndarray
) -> tuple[list[np.ndarray], int]:
    """Return each text as numbers from 1, and the size of the vocabulary with `BLANK`.

    Only the texts that are ``learned`` from choose the vocabulary, since no other word's vector
    would be trained. A word of one text alone could only memorise it, and is left out.
    """
    sources = [text for text, used in zip(texts, learned, strict=True) if used and len(text)]
    counts = Counter(word for text in sources for word in dict.fromkeys(text))
    most = max(MAX_DOCUMENT_SHARE * len(sources), 2)
    words = [word for word, count in counts.most_common() if 2 <= count <= most][:MAX_VOCABULARY]
    numbers = {word: number for number, word in enumerate(words, BLANK + 1)}
    documents = [[numbers[word] for word in text if word in numbers][:MAX_WORDS] for text in texts]
    return [np.array(each, np.int32) for each in documents], len(words) + 1


class Batch(NamedTuple):
    """Some documents, padded to one length.

    ``words`` are their distinct words. A window starts at each position; ``mask`` is 1 for those
    that start in the document, or at the start of an empty one. ``windows`` has a matrix for each
    width, with a row for each (document, position) and a column for each (word, offset).
    """

    members: np.ndarray
    words: np.ndarray
    mask: np.ndarray
    windows: list[sparse.csr_matrix]


def batch(documents: list[np.ndarray], members: np.ndarray, widths: Sequence[int]) -> Batch:
    lengths = np.array([max(len(documents[at]), 1) for at in members])
    padded = np.full((len(members), lengths.max() + max(widths) - 1), BLANK)
    for row, at in zip(padded, members, strict=True):
        row[: len(documents[at])] = documents[at]
    words, slots = np.unique(padded, return_inverse=True)
    windows = []
    for width in widths:
        each = np.lib.stride_tricks.sliding_window_view(slots, width, axis=1)[:, : lengths.max()]
        columns = (each * width + np.arange(width)).ravel()
        starts = np.arange(0, len(columns) + 1, width)
        entries = np.ones(len(columns), np.float32), columns, starts
        windows.append(sparse.csr_matrix(entries, (len(starts) - 1, len(words) * width)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    return Batch(members, words, mask.astype(np.float32), windows)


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


def _shapes(encoder: Encoder, vocabulary: int, width: int) -> Shapes:
    return encoder.shapes() | {
        "words": (vocabulary, encoder.embedding),
        "hidden": (encoder.size, HIDDEN),
        "hidden_bias": (HIDDEN,),
        "output": (HIDDEN, width),
        "output_bias": (width,),
    }


@cache
def graphs(encoder: Encoder) -> tuple[Any, Any]:
    """Compile the network's outputs, and the gradients of half its weighted squared error.

    Both take the weights in order, then a `Batch`'s ``mask`` and ``windows``. The second also
    takes the hidden units' dropout factors, the targets and their importance.
    """
    symbols = {
        name: pt.tensor(dtype="float32", shape=(None,) * len(shape))
        for name, shape in _shapes(encoder, 0, 0).items()
    }
    mask, kept, targets, importance = (pt.fmatrix() for _ in range(4))
    windows = [pytensor.sparse.csr_matrix(dtype="float32") for _ in encoder.widths]
    hidden = pt.tanh(encoder(symbols, windows, mask) @ symbols["hidden"] + symbols["hidden_bias"])

    def outputs(units: Any) -> Any:
        return units @ symbols["output"] + symbols["output_bias"]

    loss = pt.sum(importance * pt.square(outputs(hidden * kept) - targets)) / 2
    gradients = pytensor.grad(loss, list(symbols.values()))
    # The work is all in large array operations, which NumPy does with no wait for a compiler.
    mode = Mode("py", "fast_compile").including("local_second_to_alloc")
    inputs = [*symbols.values(), mask, *windows]
    return (
        pytensor.function(inputs, outputs(hidden), mode=mode),
        pytensor.function([*inputs, kept, targets, importance], gradients, mode=mode),
    )


class Network:
    """The weights of a network of ``documents``, and RMSprop's memory of their gradients."""

    def __init__(
        self,
        encoder: Encoder,
        documents: list[np.ndarray],
        vocabulary: int,
        width: int,
        rng: np.random.Generator,
    ) -> None:
        self._widths, self._documents, self._rng = encoder.widths, documents, rng
        shapes = _shapes(encoder, vocabulary, width)
        sds = {name: shape[0] ** -0.5 if len(shape) > 1 else 0 for name, shape in shapes.items()}
        sds |= {"words": WORD_SD, "output": 0}  # so every document starts with an output of zero
        self.weights = {x: rng.normal(0, sds[x], shapes[x]).astype(np.float32) for x in shapes}
        self._squares = {name: np.zeros_like(x) for name, x in self.weights.items()}
        # Threads cannot share a compiled function.
        self._outputs, self._gradients = (function.copy() for function in graphs(encoder))

    def outputs(self) -> np.ndarray:
        """Return a row for each document."""
        outputs = np.empty((len(self._documents), len(self.weights["output_bias"])))
        for each in self._batches(np.arange(len(outputs))):
            outputs[each.members] = self._outputs(*self._arguments(each))
        return outputs

    def train(self, targets: np.ndarray, importance: np.ndarray) -> None:
        """Run an epoch. Each target has an ``importance``; documents with none are skipped."""
        targets, importance = targets.astype(np.float32), importance.astype(np.float32)
        for each in self._batches(np.flatnonzero(importance.any(1))):
            kept = self._rng.random((len(each.members), HIDDEN)) >= DROPOUT
            data = kept / np.float32(1 - DROPOUT), targets[each.members], importance[each.members]
            gradients = self._gradients(*self._arguments(each), *data)
            for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
                at = each.words if name == "words" else slice(None)
                squares = _MEMORY * self._squares[name][at] + (1 - _MEMORY) * gradient**2
                self._squares[name][at] = squares
                weight[at] -= LEARNING_RATE * gradient / (np.sqrt(squares) + 1e-7)

    def _batches(self, members: np.ndarray) -> list[Batch]:
        """Deal ``members`` at random into batches of like length, which need little padding."""
        lengths = np.array([len(self._documents[at]) for at in members])
        ordered = members[np.argsort(lengths + 3 * self._rng.random(len(members)))]
        runs = blocks(len(members), BATCH_SIZE)
        groups = (ordered[runs[at]] for at in self._rng.permutation(len(runs)))
        return [batch(self._documents, group, self._widths) for group in groups]

    def _arguments(self, each: Batch) -> list[Any]:
        weights = self.weights | {"words": self.weights["words"][each.words]}
        return [*weights.values(), each.mask, *each.windows]
