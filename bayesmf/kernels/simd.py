"""Explicit 64-byte vectors for numba kernels.

A row of factors is only a few vectors long. Left to itself, LLVM spends more time on the checks
and remainders around such a loop than on the arithmetic. These operations are portable LLVM IR:
a processor with narrower registers uses several for one vector. No index is checked.
"""

import inspect
import sys
import zlib
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_jitable, register_model

BYTES = 64
VERSION = zlib.crc32(inspect.getsource(sys.modules[__name__]).encode())


# Reordering sums lets them vectorise. The flags that assume away NaN and infinity stay off.
_FAST = frozenset({"reassoc", "contract", "nsz", "arcp"})


def kernel(function: Any, fast: frozenset[str] = _FAST, **more: Any) -> Any:
    """Compile a function on first use, and keep the result on disk."""
    # numba watches only a kernel's own file, and names its cache after this.
    function.__qualname__ += f"_{VERSION:x}"
    options = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
    return numba.njit(function, fastmath=set(fast), cache=True, **options, **more)


def inner_kernel(function: Any) -> Any:
    """Like `kernel`, for one that makes no array and is called for each row.

    It does not count references to its arrays, which can take longer than its arithmetic. Its sums
    keep their order: each caller has its own copy, and the process that compiles may call another.
    """
    return kernel(function, _FAST - {"reassoc"}, _nrt=False)


class Vector(types.Type):
    """The numba type of 64 bytes of floats."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.lanes = dtype, 8 * BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    vector = context.get_value_type(Vector(array.dtype))
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """Return how many of the array's elements make a vector, as a compile-time constant."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.intp, Vector(array.dtype).lanes)

    return types.intp(array), emit


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Read the vector that starts at element ``offset`` of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args), align=4)

    return Vector(array.dtype)(array, offset), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector at element ``offset`` of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args), align=4)

    return types.none(array, offset, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring element ``offset`` of a contiguous array into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_pointer(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data

    return types.none(array, offset), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return a vector with ``value`` in every lane."""
    vector = Vector(value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        empty = ir.Constant(context.get_value_type(vector), None)
        first = builder.insert_element(empty, args[0], cgutils.int32_t(0))
        zeros = ir.Constant(ir.VectorType(cgutils.int32_t, vector.lanes), None)
        return builder.shuffle_vector(first, empty, zeros)

    return vector(value), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c`` in each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(args[0], args[1], flags=["contract"])
        return builder.fadd(product, args[2], flags=["contract"])

    return a(a, b, c), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """Return the sum of a vector's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, half = args[0], vector.lanes
        while half := half // 2:
            mask = ir.VectorType(cgutils.int32_t, half)
            low, high = (
                builder.shuffle_vector(value, value, mask(list(range(first, first + half))))
                for first in (0, half)
            )
            value = builder.fadd(low, high)
        return builder.extract_element(value, cgutils.int32_t(0))

    return vector.dtype(vector), emit


@register_jitable
def aligned_zeros(rows: int, width: int, like: np.ndarray) -> np.ndarray:
    """Return zeros whose rows are whole vectors, each on its own cache line.

    Like `aligned`, it is compiled only as part of a kernel that calls it.
    """
    step = BYTES // like.itemsize
    stride = -(-width // step) * step
    spare = np.zeros(rows * stride + step, dtype=like.dtype)
    skip = -np.intp(spare.ctypes.data) % BYTES // like.itemsize
    return spare[skip : skip + rows * stride].reshape(rows, stride)


def frozen(array: Any) -> np.ndarray:
    """Return a read-only view. numba would compile again if only some data were read-only."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def aligned(matrix: np.ndarray) -> np.ndarray:
    """Copy a matrix into `aligned_zeros`."""
    out = aligned_zeros(matrix.shape[0], matrix.shape[1], matrix)
    out[:, : matrix.shape[1]] = matrix
    return out


@overload(aligned)
def _aligned_in_a_kernel(matrix: Any) -> Any:
    def copy(matrix: Any) -> Any:
        out = aligned_zeros(matrix.shape[0], matrix.shape[1], matrix)
        for i in range(matrix.shape[0]):  # an assignment to a slice takes seconds to compile
            for d in range(matrix.shape[1]):
                out[i, d] = matrix[i, d]
        return out

    return copy
