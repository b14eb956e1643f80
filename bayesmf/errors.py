"""The errors and warnings that bayesmf raises on purpose."""

import warnings
from collections.abc import Callable
from pathlib import Path
from string import Formatter
from typing import Any


class Advice:
    """A cause, and a cure whose options each interface spells in its own way.

    The cause is plain text, and the only place for the user's own. The cure is a template with a
    field for each option and any value, such as ``"Pass {rating} or {layout:'wide'}."``.
    """

    def __init__(self, cause: str = "", cure: str = "") -> None:
        self.cause, self.cure = cause, cure
        self.options = [name for _, name, _, _ in Formatter().parse(cure) if name]
        self.args: tuple[object, ...] = (self.render("{}={}".format),)

    def render(self, spell: Callable[[str, str], str]) -> str:
        """Return the message, with ``spell(option, value)`` in the place of each field."""
        parts = Formatter().parse(self.cure and f" {self.cure}")
        cure = (text + (spell(name, value or "") if name else "") for text, name, value, _ in parts)
        return f"{self.cause}{''.join(cure)}"


class DataError(Advice, ValueError):
    """Input that cannot be used. The message names the cause, the place and the cure."""


class FitError(Advice, RuntimeError):
    """A fit broke down and has no usable result."""


class FitWarning(Advice, UserWarning):
    """A fit has a result, but it is worse than Biases, collapsed or did not run to its end."""


class DataWarning(Advice, UserWarning):
    """Input was usable but looks like a mistake, such as ids that are all unknown."""


def warn(cause: str, category: type[DataWarning | FitWarning], cure: str = "") -> None:
    """Warn at the user's own line, however deep in the package the cause lies."""
    inside = (str(Path(__file__).parent),)
    warnings.warn(category(cause, cure), stacklevel=2, skip_file_prefixes=inside)


def show(value: Any) -> str:
    """Write a value for a message: short, and with control characters escaped."""
    text = repr(value.item() if getattr(value, "shape", None) == () else value)
    return text if len(text) <= 60 else text[:57] + "..."
