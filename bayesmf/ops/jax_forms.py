"""The Ops of `graph` as gathers and scatters, for JAX, whose compiler fuses those itself.

This is a rewrite that only PyTensor's JAX mode applies, so it does not import JAX.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter


def register(sampled_dot: Any, sparse_dot: Any, pair_sum: Any) -> None:
    @node_rewriter([sampled_dot, sparse_dot, pair_sum])
    def gathered(_: Any, node: Any) -> list[Any]:
        if node.op == sampled_dot:
            left, right, rows, columns = node.inputs
            return [(left[rows] * right[columns]).sum(1)]
        *values, right, rows, columns, size = node.inputs
        terms = values[0][:, None] * right[columns] if values else right[columns]
        return [pt.zeros((size, right.shape[1]))[rows].inc(terms)]

    optdb.register("bayesmf_gathered", dfs_rewriter(gathered), "jax", position=0.05)
