"""Tell whether two PyTensor graphs say the same."""

from collections.abc import Collection, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.compile.ops import ViewOp
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort


def signature(graphs: Sequence[Any], leaves: Collection[Any], *, typed: bool = False) -> str:
    """Return a digest of the operations and constants above ``leaves``, which count by name."""
    digests: dict[Any, str] = {}

    def digest(variable: Any) -> str:
        own = digests.get(variable, variable.name)
        if isinstance(variable, Constant) and variable not in leaves and variable.data is not None:
            own = np.asarray(variable.data).tobytes()
        return sha256(
            repr((own, typed and (variable.name, str(variable.type)))).encode()
        ).hexdigest()

    def visit(graphs: Sequence[Any]) -> str:
        for node in toposort(graphs, blockers=[*leaves, *digests]):
            if isinstance(node.op, ViewOp):  # it only names a variable, and a copied model drops it
                digests[node.out] = digests.get(node.inputs[0], digest(node.inputs[0]))
                continue
            text = f"{node.op}{list(map(digest, node.inputs))}"
            digests.update({x: f"{k}{text}" for k, x in enumerate(node.outputs) if x not in leaves})
            # Such an Op prints alike whatever its density, which is kept outside the graph.
            if isinstance(node.op, CustomDistRV | CustomSymbolicDistRV):
                variable = node.default_output()
                digests[variable] += visit([pm.logp(variable, variable.type("value"))])
        return "".join(map(digest, graphs))

    return visit(graphs)
