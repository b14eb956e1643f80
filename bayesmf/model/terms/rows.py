"""The terms of matrix factorization: ``offset + b_i + c_j + u_i . v_j``."""

from dataclasses import dataclass
from typing import Any

from bayesmf.model.part import Symbols
from bayesmf.model.terms.base import Term


@dataclass(frozen=True)
class Offset(Term):
    kind = "offset"
    has_level = True

    def level(self, side: str, values: Symbols) -> Any:
        return values["offset"][..., None] if side == "item" else 0


@dataclass(frozen=True)
class Bias(Term):
    kind = "bias"
    has_level = True
    side: str

    def block(self, side: str) -> str | None:
        return f"{side}_bias" if side == self.side else None

    def level(self, side: str, values: Symbols) -> Any:
        return values[f"{side}_bias"] if side == self.side else 0


@dataclass(frozen=True)
class Interaction(Term):
    kind = "interaction"
    rank: int

    @property
    def width(self) -> int:
        return self.rank

    def block(self, side: str) -> str:
        return f"{side}_factors"
