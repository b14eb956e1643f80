"""The term that a user wrote in PyMC, which a fit has no formula for."""

from dataclasses import dataclass
from typing import Any

from bayesmf.data.pairs import Pairs
from bayesmf.model.part import Symbols
from bayesmf.model.terms.base import Term


@dataclass(frozen=True)
class ExtraScore(Term):
    """It is known for the training ratings if the trace kept it, and else has to be given."""

    kind = "extra_score"
    columns = ("extra_score",)

    def by_pair(self, values: Symbols, pairs: Pairs) -> Any:
        if "obs" in pairs.columns and "extra_score" in values:
            return values["extra_score"][:, pairs.columns["obs"]]
        if "extra_score" in pairs.columns:
            return pairs.columns["extra_score"].astype(float)
        self.warn_left_out("Give predict() a table with its values in a column 'extra_score'.")
        return 0
