"""Predictions from factors and biases, with one draw or many."""

from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr
from scipy.special import gammaincinv, ndtri

from bayesmf.data import Ratings
from bayesmf.links import IDENTITY, LINKS
from bayesmf.population import Population
from bayesmf.results.predictive import NormalPredictive, OrdinalPredictive, Predictive
from bayesmf.results.predictor import Predictor
from bayesmf.threads import blocks

_CACHE_ENTRIES = 1 << 17


def population_group(
    chains: list[list[dict[str, Population]]], *, link: str, low: float, span: float
) -> xr.Dataset:
    """Store each block's population under each draw, and how a score becomes a rating."""
    group = xr.Dataset(attrs={"link": link, "low": low, "span": span})
    for name, first in chains[0][0].items():
        dims = ("chain", "draw", f"{name}_component", f"{name}_row", f"{name}_column")
        for field in ("share", "mean", "precision"):
            values = np.array([[getattr(draw[name], field) for draw in chain] for chain in chains])
            group[f"{name}_{field}"] = dims[: values.ndim], values
        group.attrs[f"{name}_count_power"] = first.count_power
        if first.history_power is not None:
            group.attrs[f"{name}_history_power"] = first.history_power
    return group


class FactorPredictor(Predictor):
    """``rating = low + span * link(offset + user_bias + item_bias + user_factors . item_factors)``.

    Any term may be missing from ``posterior``. An unknown id takes the mean of its block's
    population, or zero without one; a posterior also spreads it over that population.
    """

    kind = "factors"

    def __init__(self, posterior: xr.Dataset, population: xr.Dataset) -> None:
        self.posterior, self.population = posterior, population
        self.link = LINKS[population.attrs["link"]]
        self.low, self.span = float(population.attrs["low"]), float(population.attrs["span"])
        self.draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        self.values = {str(name): self._by_draw(x) for name, x in posterior.data_vars.items()}
        self.populations = {
            name.removesuffix("_share"): self._population(name.removesuffix("_share"))
            for name in map(str, population.data_vars)
            if name.endswith("_share")
        }

    def groups(self) -> dict[str, xr.Dataset]:
        return {"posterior": self.posterior, "population": self.population}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        return cls(tree["posterior"].to_dataset(), tree["population"].to_dataset())

    def mean(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        if "cutpoints" in self.values:
            return self.predictive(users, items).mean()
        return self.response(self.scores(users, items)).mean(0, dtype=float)

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        if "cutpoints" in self.values or (self.link is not IDENTITY and self.draws > 1):
            rows = [self.mean(np.full(len(items), user), items) for user in users]
            return np.reshape(rows, (len(users), len(items)))
        total = np.zeros((len(users), len(items)))
        for draw in blocks(self.draws, 1):
            if "user_factors" in self.values:
                total += (
                    self.rows("user_factors", users, draw)[0]
                    @ self.rows("item_factors", items, draw)[0].T
                )
            total += self._level("user", users, draw)[0, :, None]
            total += self._level("item", items, draw)[0]
        return self.response(total / self.draws)

    def predictive(self, users: np.ndarray, items: np.ndarray) -> Predictive:
        expected = self.response(self.scores(users, items))
        weight = self._noise_weight("user", users) * self._noise_weight("item", items)
        noise = self.values["sigma"][:, None] / np.sqrt(weight)
        if "cutpoints" in self.values:
            levels = self.population.attrs["levels"]
            return OrdinalPredictive(expected, noise, self.values["cutpoints"], levels)
        return NormalPredictive(expected, noise)

    def response(self, scores: np.ndarray) -> np.ndarray:
        return self.low + self.span * self.link.apply(scores)

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return each pair's score under each draw, with shape (draw, pair)."""
        scores = self._level("user", users) + self._level("item", items)
        if rank := self.posterior.sizes.get("factor", 0):
            for pairs in blocks(len(users), _CACHE_ENTRIES // rank):
                for draws in blocks(self.draws, _CACHE_ENTRIES // rank // max(len(users), 1)):
                    left = self.rows("user_factors", users[pairs], draws)
                    right = self.rows("item_factors", items[pairs], draws)
                    scores[draws, pairs] += np.einsum("spt,spt->sp", left, right)
        if self.draws > 1:
            for cold in blocks(len(at := np.flatnonzero((users < 0) | (items < 0))), 256):
                doubt = self._doubt(users[at[cold]], items[at[cold]])
                scores[:, at[cold]] += np.sqrt(doubt) * self._normal_quantiles[:, None]
        return scores

    def rows(self, name: str, index: np.ndarray, draws: slice = slice(None)) -> np.ndarray:
        """Return a block's rows under these draws, with its population's mean for an unknown id."""
        rows = self.values[name][draws].take(index, axis=1)
        if len(index) and index.min() < 0:
            mean = self._moments[name][0][draws] if name in self._moments else np.zeros((1, 1))
            rows[:, index < 0] = mean[:, None] if rows.ndim == 3 else mean
        return rows

    def _level(self, side: str, index: np.ndarray, draws: slice = slice(None)) -> np.ndarray:
        """Return a side's biases, with the offset on the items' side."""
        dtype = next(iter(self.values.values())).dtype
        level = np.zeros((len(range(self.draws)[draws]), len(index)), dtype)
        if f"{side}_bias" in self.values:
            level += self.rows(f"{side}_bias", index, draws)
        if side == "item" and "offset" in self.values:
            level += self.values["offset"][draws, None]
        return level

    def _doubt(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the variance that unknown ids add to each score under each draw."""
        doubt = np.zeros((self.draws, len(users)))
        for side, index, other, facing in (
            ("user", users, "item", items),
            ("item", items, "user", users),
        ):
            known = self.rows(f"{other}_factors", facing[index < 0])
            doubt[:, index < 0] += np.sum(known @ self._moments[f"{side}_factors"][1] * known, -1)
            if f"{side}_bias" in self._moments:
                doubt[:, index < 0] += self._moments[f"{side}_bias"][1][:, 0]
        both = self._moments["user_factors"][1] * self._moments["item_factors"][1]
        doubt[:, (users < 0) & (items < 0)] += both.sum((1, 2))[:, None]
        return doubt

    def _noise_weight(self, side: str, index: np.ndarray) -> np.ndarray:
        if f"{side}_noise_weight" not in self.values:
            return np.ones((1, 1), self.values["sigma"].dtype)
        weight = self.values[f"{side}_noise_weight"].take(index, axis=1)
        if (index < 0).any():
            shape = self.values[f"{side}_noise_shape"]
            weight[:, index < 0] = (
                gammaincinv(shape, self._strata(1 if side == "user" else 2)) / shape
            )[:, None]
        return weight

    def _strata(self, seed: int) -> np.ndarray:
        """Evenly spaced probabilities, one a draw: far less noisy than random ones, and repeatable."""
        return (np.random.default_rng(seed).permutation(self.draws) + 0.5) / self.draws

    @cached_property
    def _normal_quantiles(self) -> np.ndarray:
        quantiles = ndtri(self._strata(0))
        return quantiles / quantiles.std()

    @cached_property
    def _moments(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The mean and covariance of each block's population under each draw."""
        moments = {}
        for name, population in self.populations.items():
            share = population.share[..., None]
            mean = np.sum(share * population.mean, axis=1)
            apart = population.mean - mean[:, None]
            each = np.linalg.inv(population.precision) + apart[..., None] * apart[..., None, :]
            moments[name] = mean, np.sum(share[..., None] * each, axis=1)
        return moments

    def _population(self, name: str) -> Population:
        share, mean, precision = (
            self._by_draw(self.population[f"{name}_{field}"])
            for field in ("share", "mean", "precision")
        )
        attrs = self.population.attrs
        powers = attrs[f"{name}_count_power"], attrs.get(f"{name}_history_power")
        return Population(share, mean, precision, *powers)

    def _by_draw(self, variable: xr.DataArray) -> np.ndarray:
        return variable.to_numpy().reshape(self.draws, *variable.shape[2:])
