"""An encoder with a hidden layer on top, trained to predict each item's row from its document."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

from bayesmf.baselines.text.documents import Batch, batch, by_length
from bayesmf.baselines.text.encoders import Encoder, Shapes
from bayesmf.model.parts import State

HIDDEN = 200
DROPOUT = 0.2
BATCH_SIZE = 128
LEARNING_RATE = 0.001
WORD_SD = 0.1

_MEMORY = 0.9  # of RMSprop's mean square


class Graphs(NamedTuple):
    """Both take the weights in order, then a `Batch`'s ``mask`` and ``windows``.

    ``gradients`` also takes the hidden units' dropout factors, the targets and their importance.
    """

    outputs: Any
    gradients: Any


def _shapes(encoder: Encoder, vocabulary: int, width: int) -> Shapes:
    return encoder.shapes() | {
        "words": (vocabulary, encoder.embedding),
        "hidden": (encoder.size, HIDDEN),
        "hidden_bias": (HIDDEN,),
        "output": (HIDDEN, width),
        "output_bias": (width,),
    }


@cache
def graphs(encoder: Encoder, dtype: str = "float32") -> Graphs:
    """Compile the network, and the gradient of half its weighted squared error."""
    symbols = {
        name: pt.tensor(dtype=dtype, shape=(None,) * len(shape))
        for name, shape in _shapes(encoder, 0, 0).items()
    }
    mask, kept, targets, importance = (pt.matrix(dtype=dtype) for _ in range(4))
    windows = [pytensor.sparse.csr_matrix(dtype="float32") for _ in encoder.widths]
    hidden = pt.tanh(encoder(symbols, windows, mask) @ symbols["hidden"] + symbols["hidden_bias"])

    def outputs(units: Any) -> Any:
        return units @ symbols["output"] + symbols["output_bias"]

    loss = pt.sum(importance * pt.square(outputs(hidden * kept) - targets)) / 2
    gradients = pytensor.grad(loss, list(symbols.values()))
    # The work is all in large array operations, which NumPy does with no wait for a compiler.
    mode = Mode("py", "fast_compile").including("local_second_to_alloc")
    inputs = [*symbols.values(), mask, *windows]
    return Graphs(
        pytensor.function(inputs, outputs(hidden), mode=mode),
        pytensor.function([*inputs, kept, targets, importance], gradients, mode=mode),
    )


def start(encoder: Encoder, vocabulary: int, width: int, rng: np.random.Generator) -> State:
    """Return random weights that give every document an output of zero."""
    shapes = _shapes(encoder, vocabulary, width)
    sds = {name: shape[0] ** -0.5 if len(shape) > 1 else 0 for name, shape in shapes.items()}
    sds |= {"words": WORD_SD, "output": 0}
    weights = {name: rng.normal(0, sds[name], shape) for name, shape in shapes.items()}
    return {name: x.astype(np.float32) for name, x in weights.items()}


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
        self.weights = start(encoder, vocabulary, width, rng)
        self._squares = {name: np.zeros_like(x) for name, x in self.weights.items()}
        self._graphs = Graphs(*(x.copy() for x in graphs(encoder)))  # threads cannot share one

    def outputs(self) -> np.ndarray:
        """Return a row for each document."""
        outputs = np.empty((len(self._documents), len(self.weights["output_bias"])))
        for each in self._batches(np.arange(len(outputs))):
            outputs[each.members] = self._graphs.outputs(*self._arguments(each))
        return outputs

    def train(self, targets: np.ndarray, importance: np.ndarray) -> None:
        """Run an epoch. Each target has an ``importance``; documents with none are skipped."""
        targets, importance = targets.astype(np.float32), importance.astype(np.float32)
        for each in self._batches(np.flatnonzero(importance.any(1))):
            kept = self._rng.random((len(each.members), HIDDEN)) >= DROPOUT
            data = kept / np.float32(1 - DROPOUT), targets[each.members], importance[each.members]
            gradients = self._graphs.gradients(*self._arguments(each), *data)
            for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
                at = each.words if name == "words" else slice(None)
                squares = _MEMORY * self._squares[name][at] + (1 - _MEMORY) * gradient**2
                self._squares[name][at] = squares
                weight[at] -= LEARNING_RATE * gradient / (np.sqrt(squares) + 1e-7)

    def _batches(self, members: np.ndarray) -> list[Batch]:
        groups = by_length(self._documents, members, BATCH_SIZE, self._rng)
        return [batch(self._documents, group, self._widths) for group in groups]

    def _arguments(self, each: Batch) -> list[Any]:
        weights = self.weights | {"words": self.weights["words"][each.words]}
        return [*weights.values(), each.mask, *each.windows]
