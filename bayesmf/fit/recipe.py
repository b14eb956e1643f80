"""A model from the text that a fit keeps of it, such as ``"PMF(rank=30, link='identity')"``.

The text is parsed and never run. It can name only bayesmf's own models and plain values.
"""

import ast
from importlib import import_module
from typing import Any

from bayesmf.errors import DataError


def model_from(text: str) -> Any:
    try:
        return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataError(
            f"{text} is not one of bayesmf's own models, so it cannot be made again from its fit.",
            "Call the model's own fit or sample.",
        ) from error


def _value(node: Any) -> Any:
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    if isinstance(node.func, ast.Attribute):  # a NumPy number, such as np.int64(3)
        return ast.literal_eval(node.args[0])
    name = ast.unparse(node.func)
    homes = map(import_module, ("bayesmf", "bayesmf.baselines"))
    (kind,) = (getattr(home, name) for home in homes if name in home.__all__)
    if not hasattr(kind, "fit") and name != "Priors":
        raise ValueError(f"{name} is no model")
    return kind(**{str(option.arg): _value(option.value) for option in node.keywords})
