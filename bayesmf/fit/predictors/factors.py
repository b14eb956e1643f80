"""Predictions from factors and biases, with one draw or many."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import gammaincinv, ndtri

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.base import Predictor
from bayesmf.model.likelihoods.distributions import (
    NormalPredictive,
    OrdinalPredictive,
    Predictive,
    expected_level,
)
from bayesmf.model.links import IDENTITY, LINKS
from bayesmf.model.priors.population import Population
from bayesmf.runtime.threads import blocks

_CACHE_ENTRIES = 1 << 17
_STACKED_ENTRIES = 1 << 21
_FEW_USERS = 16
_FAR_FROM_ZERO = 16
"""Beyond this many spans from zero, single precision blurs the differences between ratings."""

# The fields of a `Population` that differ between draws, and those that do not.
_AXES = {
    "share": ("component",),
    "mean": ("component", "row"),
    "precision": ("component", "row", "column"),
    "count_power": (),
    "slope": ("row",),
    "average_mean": ("row",),
    "average_covariance": ("row", "column"),
}
_CONSTANTS = ("history_power", "few_pairs")


def population_group(
    chains: list[list[dict[str, Population]]], *, link: str, low: float, span: float
) -> xr.Dataset:
    """Store each block's population under each draw, and how a score becomes a rating."""
    group = xr.Dataset(attrs={"link": link, "low": low, "span": span})
    for name, first in chains[0][0].items():
        for field, axes in _AXES.items():
            if getattr(first, field) is not None:
                values = [[getattr(draw[name], field) for draw in chain] for chain in chains]
                dims = "chain", "draw", *(f"{name}_{axis}" for axis in axes)
                group[f"{name}_{field}"] = dims, np.array(values, dtype=float)
        for field in _CONSTANTS:
            if getattr(first, field) is not None:
                group.attrs[f"{name}_{field}"] = getattr(first, field)
    return group


class FactorPredictor(Predictor):
    """``rating = low + span * link(offset + user_bias + item_bias + user_factors . item_factors)``.

    Any term may be missing from ``posterior``. An unknown id takes the mean of its block's
    population, or zero without one; a posterior also spreads it over that population.
    """

    kind = "factors"

    def __init__(self, posterior: xr.Dataset, population: xr.Dataset) -> None:
        self._posterior, self.population = posterior, population
        self.link = LINKS[population.attrs["link"]]
        self.low, self.span = float(population.attrs["low"]), float(population.attrs["span"])
        self.draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        self.rank = posterior.sizes.get("factor", 0)
        self.populations = {
            name.removesuffix("_share"): self._population(name.removesuffix("_share"))
            for name in map(str, population.data_vars)
            if name.endswith("_share")
        }

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {str(name): self._by_draw(x) for name, x in self._posterior.data_vars.items()}

    def __getstate__(self) -> dict[str, Any]:
        # These are views of the draws, which a pickle would hold a second time.
        return {name: x for name, x in vars(self).items() if name != "_arrays"}

    @property
    def posterior(self) -> xr.Dataset:
        return self._posterior

    @property
    def values(self) -> dict[str, np.ndarray]:
        """The arrays of ``posterior``, with chains and draws on one axis."""
        return self._arrays

    def shared(self, name: str) -> np.ndarray | None:
        """Return one of `values` that has no row for each user, or None if the model lacks it."""
        return self._arrays.get(name)

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": self.posterior, "population": self.population}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior = tree["posterior"].to_dataset()
        if any(x.dims[:2] != ("chain", "draw") for x in posterior.data_vars.values()):
            raise ValueError("a variable has no draws")
        for side, known in (("user", train.users), ("item", train.items)):
            if side in posterior.dims and not known.equals(posterior.indexes[side]):
                raise ValueError(f"its {side}s are not those of its ratings")
        return cls(posterior, tree["population"].to_dataset())

    def mean(self, pairs: Pairs) -> np.ndarray:
        if "cutpoints" in self._arrays:
            return self.predictive(pairs).mean()
        return self.response(self.scores(pairs)).mean(0, dtype=float)

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        linear = self.link is IDENTITY and "cutpoints" not in self._arrays
        if linear and len(users) > _FEW_USERS:
            expected = self._stacked_matrix(users, items)
        else:
            expected = self._matrix_by_draw(users, items, range(self.draws))
        if len(unknown := np.flatnonzero(users < 0)):
            for some in blocks(len(items), _STACKED_ENTRIES // self.draws):
                expected[unknown, some] = self.mean(
                    Pairs(np.full_like(items[some], -1), items[some])
                )
        return expected

    def matrix_under(self, draw: int, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return self._matrix_by_draw(users, items, range(draw, draw + 1))

    def predictive(self, pairs: Pairs) -> Predictive:
        expected = self.response(self.scores(pairs))
        weight = self.noise_weight("user", pairs.users) * self.noise_weight("item", pairs.items)
        noise = self._arrays["sigma"][:, None] / np.sqrt(weight)
        if "cutpoints" in self._arrays:
            levels = self.population.attrs["levels"]
            return OrdinalPredictive(expected, noise, self._arrays["cutpoints"], levels)
        return NormalPredictive(expected, noise)

    def response(self, scores: np.ndarray) -> np.ndarray:
        return self.low + self.span * self._widened(self.link.apply(scores))

    def _widened(self, values: np.ndarray) -> np.ndarray:
        """Return values in a type that keeps their precision when ``low`` is added."""
        far = abs(self.low) > _FAR_FROM_ZERO * self.span
        return values.astype(float, copy=False) if far else values

    def scores(self, asked: Pairs) -> np.ndarray:
        """Return each pair's score under each draw, with shape (draw, pair)."""
        users, items = asked.users, asked.items
        scores = self.level("user", users) + self.level("item", items)
        if rank := self.rank:
            for pairs in blocks(len(users), _CACHE_ENTRIES // rank):
                for draws in blocks(self.draws, _CACHE_ENTRIES // rank // max(len(users), 1)):
                    left = self.rows("user_factors", users[pairs], draws)
                    right = self.rows("item_factors", items[pairs], draws)
                    scores[draws, pairs] += np.einsum("spt,spt->sp", left, right)
        if self.draws > 1 and len(at := np.flatnonzero((users < 0) | (items < 0))):
            for cold in blocks(len(at), 256):
                doubt = self._doubt(users[at[cold]], items[at[cold]])
                scores[:, at[cold]] += np.sqrt(doubt) * self._normal_quantiles[:, None]
        return scores

    def rows(self, name: str, index: np.ndarray, draws: slice = slice(None)) -> np.ndarray:
        """Return a block's rows under these draws, with its population's mean for an unknown id."""
        rows = self._take(name, index, draws)
        if len(index) and index.min() < 0:
            mean = self.moments[name][0][draws] if name in self.moments else np.zeros((1, 1))
            rows[:, index < 0] = mean[:, None] if rows.ndim == 3 else mean
        return rows

    def _take(self, name: str, index: np.ndarray, draws: slice) -> np.ndarray:
        return self._arrays[name][draws].take(index, axis=1)

    def _packed(self, side: str, index: np.ndarray, draws: slice) -> np.ndarray:
        """Return rows whose dot products with the other side's are the scores."""
        level = self.level(side, index, draws)[..., None]
        ends = [level, np.ones_like(level)][:: 1 if side == "user" else -1]
        factors = [self.rows(f"{side}_factors", index, draws)] if self.rank else []
        return np.concatenate([*factors, *ends], axis=2)

    def _stacked_matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """With draws side by side, one wide product does the sum over them at BLAS's full speed."""
        size = _STACKED_ENTRIES // (max(len(users), len(items)) * (self.rank + 2))

        def product(draws: slice) -> np.ndarray:
            left = np.hstack(list(self._packed("user", users, draws) * (self.span / self.draws)))
            return left @ np.hstack(list(self._packed("item", items, draws))).T

        first, *others = blocks(self.draws, size)
        total = product(first)
        for draws in others:
            total += product(draws)
        total = self._widened(total)
        total += self.low
        return total

    def _matrix_by_draw(self, users: np.ndarray, items: np.ndarray, draws: range) -> np.ndarray:
        total = np.zeros((len(users), len(items)))
        size = _CACHE_ENTRIES // max(len(items) * len(users), len(items) * self.rank, 1)
        for part in blocks(len(draws), size):
            some = slice(draws.start + part.start, draws.start + part.stop)
            scores = self.level("user", users, some)[..., None]
            scores = scores + self.level("item", items, some)[:, None]
            if self.rank:
                right = self.rows("item_factors", items, some)
                scores += self.rows("user_factors", users, some) @ right.mT
            expected = self.response(scores)
            if "cutpoints" in self._arrays:
                weight = self.noise_weight("user", users, some)[..., None]
                weight = weight * self.noise_weight("item", items, some)[:, None]
                noise = self._arrays["sigma"][some, None, None] / np.sqrt(weight)
                cuts, levels = self._arrays["cutpoints"][some], self.population.attrs["levels"]
                expected = expected_level(expected, noise, cuts, levels)
            total += expected.sum(0)
        return total / len(draws)

    def level(self, side: str, index: np.ndarray, draws: slice = slice(None)) -> np.ndarray:
        """Return a side's biases, with the offset on the items' side."""
        dtype = next(iter(self._arrays.values())).dtype
        level = np.zeros((len(range(self.draws)[draws]), len(index)), dtype)
        if f"{side}_bias" in self._arrays:
            level += self.rows(f"{side}_bias", index, draws)
        if side == "item" and "offset" in self._arrays:
            level += self._arrays["offset"][draws, None]
        return level

    def _doubt(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the variance that unknown ids add to each score under each draw."""
        doubt = np.zeros((self.draws, len(users)))
        for side, index, other, facing in (
            ("user", users, "item", items),
            ("item", items, "user", users),
        ):
            known = self.rows(f"{other}_factors", facing[index < 0])
            doubt[:, index < 0] += np.sum(known @ self.moments[f"{side}_factors"][1] * known, -1)
            if f"{side}_bias" in self.moments:
                doubt[:, index < 0] += self.moments[f"{side}_bias"][1][:, 0]
        both = self.moments["user_factors"][1] * self.moments["item_factors"][1]
        doubt[:, (users < 0) & (items < 0)] += both.sum((1, 2))[:, None]
        return doubt

    def noise_weight(self, side: str, index: np.ndarray, draws: slice = slice(None)) -> np.ndarray:
        """Return what multiplies the precision of these rows' ratings. It broadcasts."""
        if f"{side}_noise_weight" not in self._arrays:
            return np.ones((1, 1), np.float32)
        weight = self._take(f"{side}_noise_weight", index, draws)
        if (index < 0).any():
            shape = self._arrays[f"{side}_noise_shape"]
            weight[:, index < 0] = (
                gammaincinv(shape, self._strata(1 if side == "user" else 2)) / shape
            )[draws, None]
        return weight

    def _strata(self, seed: int) -> np.ndarray:
        """Evenly spaced probabilities, one a draw: less noisy than random ones, and repeatable."""
        return (np.random.default_rng(seed).permutation(self.draws) + 0.5) / self.draws

    @cached_property
    def _normal_quantiles(self) -> np.ndarray:
        quantiles = ndtri(self._strata(0))
        return quantiles / quantiles.std()

    @cached_property
    def moments(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The mean and covariance of each block's population under each draw."""
        return {name: population.moments() for name, population in self.populations.items()}

    def _population(self, name: str) -> Population:
        fields: dict[str, Any] = {
            field: self._by_draw(self.population[f"{name}_{field}"])
            for field in _AXES
            if f"{name}_{field}" in self.population
        }
        fields |= {field: self.population.attrs.get(f"{name}_{field}") for field in _CONSTANTS}
        return Population(**fields)

    def _by_draw(self, variable: xr.DataArray) -> np.ndarray:
        return variable.to_numpy().reshape(self.draws, *variable.shape[2:])
