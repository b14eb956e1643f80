"""The kernels of `products` as PyTensor Ops, with their gradients."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from bayesmf.kernels import products, simd


def register(sampled_dot: Any, sparse_dot: Any, pair_sum: Any) -> None:
    """Give JAX the Ops as gathers and scatters, which its compiler fuses itself.

    This is a rewrite that only PyTensor's JAX mode applies, so it does not import JAX.
    """

    @node_rewriter([sampled_dot, sparse_dot, pair_sum])
    def gathered(_: Any, node: Any) -> list[Any]:
        if node.op == sampled_dot:
            left, right, rows, columns = node.inputs
            return [(left[rows] * right[columns]).sum(1)]
        *values, right, rows, columns, size = node.inputs
        terms = values[0][:, None] * right[columns] if values else right[columns]
        return [pt.zeros((size, right.shape[1]))[rows].inc(terms)]

    optdb.register("bayesmf_gathered", dfs_rewriter(gathered), "jax", position=0.05)


# PyTensor's disk cache does not look inside a kernel, so an edited one would be ignored.
_KERNEL_VERSION = zlib.crc32(inspect.getsource(products).encode(), simd.VERSION)


def _floats(value: Any, ndim: int) -> Variable:
    return pt.as_tensor(value, ndim=ndim).astype("float64")


def _index(value: Any) -> Variable:
    index = pt.as_tensor(value, ndim=1)
    if index.type.numpy_dtype.kind not in "iu":
        raise TypeError(f"An index must hold integers, not {index.dtype}.")
    return index


class SampledDot(Op):
    """``(left[rows] * right[columns]).sum(1)``, without the pairs x rank temporaries."""

    __props__ = ()

    def make_node(self, left: Any, right: Any, rows: Any, columns: Any) -> Apply:
        inputs = [_floats(left, 2), _floats(right, 2), _index(rows), _index(columns)]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=inputs[2].type.shape)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = products.sampled_dot(*inputs)

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[2]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [True], [False], [False]]

    def pullback(self, inputs: Sequence[Any], outputs: Any, cotangents: Any) -> list[Variable]:
        left, right, rows, columns = inputs
        return [
            sparse_dot(cotangents[0], right, rows, columns, left.shape[0]),
            sparse_dot(cotangents[0], left, columns, rows, right.shape[0]),
            disconnected_type(),
            disconnected_type(),
        ]


class SparseDot(Op):
    """``S @ right``, where ``S`` has ``size`` rows and ``S[rows, columns] = values``."""

    __props__ = ()

    def make_node(self, values: Any, right: Any, rows: Any, columns: Any, size: Any) -> Apply:
        size = pt.as_tensor(size, ndim=0).astype("int64")
        inputs = [_floats(values, 1), _floats(right, 2), _index(rows), _index(columns), size]
        shape = (None, inputs[1].type.shape[1])
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        values, right, rows, columns, size = inputs
        outputs[0][0] = products.sparse_dot(values, right, rows, columns, int(size))

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(node.inputs[4], shapes[1][1])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [True], [False], [False], [False]]

    def pullback(self, inputs: Sequence[Any], outputs: Any, cotangents: Any) -> list[Variable]:
        values, right, rows, columns, _ = inputs
        return [
            sampled_dot(cotangents[0], right, rows, columns),
            sparse_dot(values, cotangents[0], columns, rows, right.shape[0]),
            *(disconnected_type() for _ in range(3)),
        ]


class PairSum(Op):
    """`SparseDot` with every value 1."""

    __props__ = ()

    def make_node(self, right: Any, rows: Any, columns: Any, size: Any) -> Apply:
        general = sparse_dot.make_node(pt.vector(), right, rows, columns, size)
        return Apply(self, general.inputs[1:], [general.outputs[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        right, rows, columns, size = inputs
        outputs[0][0] = products.pair_sum(right, rows, columns, int(size))

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(node.inputs[3], shapes[0][1])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [False], [False]]

    def pullback(self, inputs: Sequence[Any], outputs: Any, cotangents: Any) -> list[Variable]:
        right, rows, columns, _ = inputs
        back = pair_sum(cotangents[0], columns, rows, right.shape[0])
        return [back, *(disconnected_type() for _ in range(3))]


pair_sum = PairSum()
sampled_dot = SampledDot()
sparse_dot = SparseDot()


@register_funcify_default_op_cache_key(SampledDot)
def _funcify_sampled_dot(op: Op, node: Apply, **_: Any) -> tuple[Callable[..., Any], int]:
    @numba_njit
    def sampled(left: Any, right: Any, rows: Any, columns: Any) -> Any:
        return products.sampled_dot(left, right, rows, columns)

    return sampled, _KERNEL_VERSION


@register_funcify_default_op_cache_key(SparseDot)
def _funcify_sparse_dot(op: Op, node: Apply, **_: Any) -> tuple[Callable[..., Any], int]:
    @numba_njit
    def sparse(values: Any, right: Any, rows: Any, columns: Any, size: Any) -> Any:
        return products.sparse_dot(values, right, rows, columns, size.item())

    return sparse, _KERNEL_VERSION


@register_funcify_default_op_cache_key(PairSum)
def _funcify_pair_sum(op: Op, node: Apply, **_: Any) -> tuple[Callable[..., Any], int]:
    @numba_njit
    def summed(right: Any, rows: Any, columns: Any, size: Any) -> Any:
        return products.pair_sum(right, rows, columns, size.item())

    return summed, _KERNEL_VERSION


register(sampled_dot, sparse_dot, pair_sum)
