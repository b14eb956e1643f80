"""Predictions that are a linear combination of other predictors'."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.base import BLOCK_ENTRIES, Predictor
from bayesmf.runtime.threads import blocks


class BlendPredictor(Predictor):
    """``rating = offset + weight @ members' predictions``. All members number ids alike."""

    kind = "blend"

    def __init__(self, posterior: xr.Dataset, members: Sequence[Predictor]) -> None:
        self.posterior, self.members = posterior, members
        self._offset = posterior["offset"].item()
        weights = posterior["weight"].to_numpy()[0, 0]
        self._used = [(weight, x) for weight, x in zip(weights, members, strict=True) if weight]
        self.columns = tuple(sorted({name for member in members for name in member.columns}))

    def coefficients(self) -> dict[str, float]:
        """Return the offset and each member's weight, by name."""
        weights = self.posterior["weight"][0, 0].to_series()
        return {"offset": self._offset} | {f"weight[{name}]": x for name, x in weights.items()}

    def groups(self) -> dict[str, xr.Dataset]:
        groups = {"posterior": self.posterior}
        for k, member in enumerate(self.members):
            groups[f"member_{k}"] = xr.Dataset(attrs={"predictor": member.kind})
            groups |= {f"member_{k}/{name}": group for name, group in member.groups().items()}
        return groups

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior = tree["posterior"].to_dataset()
        nodes = [tree.children[f"member_{k}"] for k in range(posterior.sizes["member"])]
        return cls(posterior, [Predictor.of(node, train) for node in nodes])

    def mean(self, pairs: Pairs) -> np.ndarray:
        total = np.full(len(pairs), self._offset)
        for weight, member in self._used:
            for at in blocks(len(pairs), BLOCK_ENTRIES // member.draws):
                total[at] += weight * member.mean(pairs[at])
        return total

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        total = np.full((len(users), len(items)), self._offset)
        for weight, member in self._used:
            total += weight * member.matrix(users, items)
        return total
