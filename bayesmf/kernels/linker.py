"""A PyTensor backend that compiles a graph's loops, and leaves the steps between them to NumPy.

numba takes far longer over a graph's views, joins and scalars than they will ever take to run,
and optimises every loop again in each function around it. Loops that are compiled on their own
are also shared by all the models that have them.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from pytensor import config, scalar
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph import Apply, Op
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key, numba_njit
from pytensor.link.numba.linker import NumbaLinker
from pytensor.link.utils import fgraph_to_python
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg import Cholesky
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from bayesmf.kernels import graph

type Step = Callable[..., Any]

# Each one's `perform` is a call or two of NumPy or of a kernel, and keeps nothing between calls.
_PERFORMED = (
    scalar.ScalarOp,
    basic.Alloc,
    basic.ExtractDiag,
    basic.Join,
    basic.MakeVector,
    basic.ScalarFromTensor,
    basic.TensorFromScalar,
    Reshape,
    Shape,
    Shape_i,
    SpecifyShape,
    subtensor.IncSubtensor,
    subtensor.Subtensor,
    CAReduce,
    CheckAndRaise,
    Cholesky,
    DeepCopyOp,
    DimShuffle,
    Dot,
    graph.PairSum,
    graph.SampledDot,
    graph.SparseDot,
)
# On NumPy's doubles these do what PyTensor's scalar Ops do, and far sooner.
_ARITHMETIC: dict[type, Any] = {
    scalar.Add: lambda *terms: sum(terms),
    scalar.Mul: lambda *factors: math.prod(factors),
    scalar.Neg: operator.neg,
    scalar.Sub: operator.sub,
    scalar.TrueDiv: operator.truediv,
}
_loops: dict[str, Step] = {}


class LoopLinker(NumbaLinker):
    """Its ``jit_fn`` keeps no state, and its loops release the GIL, so threads can share it."""

    def fgraph_convert(self, fgraph: Any, **_: Any) -> Step:
        return fgraph_to_python(fgraph, _step)

    def jit_compile(self, function: Step) -> Step:
        # Like compiled code, it overflows in silence: a line search expects to overshoot.
        return np.errstate(all="ignore")(function)


def _step(op: Op, node: Apply, **_: Any) -> Step:
    """Return a function from a node's inputs to its output, or to a sequence of several."""
    if isinstance(op, scalar.Composite):
        return fgraph_to_python(op.fgraph, _step, squeeze_output=True)
    doubles = [getattr(x.type, "dtype", None) == "float64" for x in node.inputs]
    if type(op) in _ARITHMETIC and all(doubles):
        return _ARITHMETIC[type(op)]
    if any(doubles) and (ufunc := _ufunc(op, node)):
        return ufunc if isinstance(op, scalar.ScalarOp) else _typed(ufunc, node)
    if isinstance(op, basic.Split) and op.len_splits > 1:
        return partial(_split, (slice(None),) * (op.axis % node.inputs[0].ndim))
    return _typed(_performed(op, node) if isinstance(op, _PERFORMED) else _loop(op, node), node)


def _ufunc(op: Op, node: Apply) -> np.ufunc | None:
    """Return the ufunc that does all of a node's work, if there is one."""
    core = op.scalar_op if isinstance(op, Elemwise) else op
    spec = getattr(core, "nfunc_spec", None) if isinstance(core, scalar.ScalarOp) else None
    found = getattr(np, spec[0], None) if spec else None
    return found if isinstance(found, np.ufunc) and found.nin == len(node.inputs) else None


def _split(before: tuple[slice, ...], array: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    edges = pairwise(accumulate(sizes.tolist(), initial=0))
    return [array[(*before, slice(*ends))] for ends in edges]


def _performed(op: Op, node: Apply) -> Step:
    count = len(node.outputs)

    def perform(*inputs: Any) -> Any:
        cells: list[list[Any]] = [[None] for _ in range(count)]
        op.perform(node, inputs, cells)
        return cells[0][0] if count == 1 else [cell[0] for cell in cells]

    return perform


def _loop(op: Op, node: Apply) -> Step:
    """Return PyTensor's own numba code for a node, in a form that Python can call."""
    inner, key = numba_funcify_and_cache_key(op, node=node)
    if key is not None:
        key = f"{key}_bayesmf_fastmath{int(config.numba__fastmath)}"
    if key in _loops:
        return _loops[key]
    names = ", ".join(f"x{k}" for k in range(len(node.inputs)))
    source = f"def bayesmf_loop({names}): return inner({names})"
    # numba imports this name as it loads cached code, which may outlive this file's own name.
    scope = {"inner": inner, "__name__": "bayesmf"}
    outer = compile_numba_function_src(source, "bayesmf_loop", scope, cache_key=key)
    cache = key is not None and config.numba__cache
    loop = numba_njit(outer, final_function=True, no_cfunc_wrapper=True, nogil=True, cache=cache)
    return loop if key is None else _loops.setdefault(key, loop)


def _typed(step: Step, node: Apply) -> Step:
    """Give results their declared types: NumPy and numba both return scalars of their own kind."""
    casts = [
        np.dtype(x.type.dtype).type if isinstance(x.type, scalar.ScalarType) else np.asarray
        for x in node.outputs
    ]
    if len(casts) == 1:
        cast = casts[0]
        return lambda *inputs: cast(step(*inputs))
    return lambda *inputs: [cast(x) for cast, x in zip(casts, step(*inputs), strict=True)]
