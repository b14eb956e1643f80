"""A short repr for a set of options."""

from dataclasses import fields
from typing import Any


class Brief:
    """A base for dataclasses, whose repr is then the shortest call that makes an equal one."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__repr__" not in vars(cls):  # `dataclass` would write its own over an inherited one
            cls.__repr__ = _call  # type: ignore[method-assign]


def _call(self: Any) -> str:
    given = ((x, getattr(self, x.name)) for x in fields(self) if x.repr)
    listed = ", ".join(f"{x.name}={value!r}" for x, value in given if value != x.default)
    return f"{type(self).__name__}({listed})"
