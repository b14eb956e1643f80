"""Predictions from a sum of terms, with one draw or many."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import gammaincinv, ndtri

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors import runs
from bayesmf.fit.predictors.base import Predictor
from bayesmf.fit.predictors.populations import by_draw, populations_in
from bayesmf.model.blocks import FACING, SIDES
from bayesmf.model.description import Description
from bayesmf.model.likelihoods.distributions import Predictive
from bayesmf.model.part import State
from bayesmf.runtime.threads import blocks

_CACHE_ENTRIES = 1 << 17
_GATHERED_ENTRIES = 1 << 18
_STACKED_ENTRIES = 1 << 21
_FEW_USERS = 16
_ALL = slice(None)


class FactorPredictor(Predictor):
    """The draws of a model's variables, and the `Description` that says what they mean.

    An unknown id takes the mean of its block's population, or zero without one; a posterior also
    spreads it over that population.
    """

    kind = "factors"
    description: Description

    def __init__(self, posterior: xr.Dataset, population: xr.Dataset) -> None:
        self._posterior, self.population = posterior, population
        self.description = parts = Description.from_dataset(population)
        self.score, self.link, self.likelihood = parts.score, parts.link, parts.likelihood
        self.draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        self.rank, self.columns = self.score.rank, self.score.columns
        self.populations = populations_in(population)

    @cached_property
    def _arrays(self) -> State:
        return by_draw(self._posterior)

    def __getstate__(self) -> dict[str, Any]:
        # These are views of the draws, which a pickle would hold a second time.
        return {name: x for name, x in vars(self).items() if name != "_arrays"}

    @property
    def posterior(self) -> xr.Dataset:
        return self._posterior

    @property
    def values(self) -> State:
        """The arrays of ``posterior``, with chains and draws on one axis."""
        return self._arrays

    def shared(self, draws: slice = _ALL) -> State:
        """Return those of `values` that have no row for each user."""
        return {name: self._arrays[name][draws] for name in self._shared}

    @cached_property
    def _shared(self) -> list[str]:
        return [str(name) for name, x in self._posterior.data_vars.items() if "user" not in x.dims]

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
        if self.likelihood.is_bounded:
            return self.predictive(pairs).mean()
        return self.link(self.scores(pairs)).mean(0, dtype=float)

    def predictive(self, pairs: Pairs, shift: Any = 0) -> Predictive:
        """``shift`` is added to each pair's score."""
        scores = self.scores(pairs)
        scores += shift
        return self._around(scores, pairs)

    def predictives(self, pairs: Pairs) -> Callable[[slice], Predictive]:
        if not self.rank or not runs.are_long(pairs):
            return super().predictives(pairs)
        products = runs.products(self.packed, pairs, self.draws, self._dtype)

        def predictive(at: slice) -> Predictive:
            some = pairs[at]
            return self._around(self._completed(products[:, at].copy(), some, spread=True), some)

        return predictive

    def _around(self, scores: np.ndarray, pairs: Pairs) -> Predictive:
        weight = self.noise_weight("user", pairs.users) * self.noise_weight("item", pairs.items)
        return self._predictive(scores, weight, _ALL)

    def expected(self, scores: np.ndarray) -> np.ndarray:
        """Return the rating to expect at scores with an axis of draws, under the usual noise."""
        if self.likelihood.is_bounded:
            return self._predictive(scores, np.ones(scores.shape), _ALL).expected
        return self.link(scores)

    def usual_occasion(self) -> Any:
        """Return what time and context add to an average training rating's score, by draw."""
        return sum(mean for mean, _ in self.averages.values())

    def _predictive(self, scores: np.ndarray, weight: np.ndarray, draws: slice) -> Predictive:
        noise = self._arrays["sigma"][draws, None] / np.sqrt(weight)
        return self.likelihood.predictive(self.shared(draws), self.link(scores), noise)

    def scores(self, pairs: Pairs, *, spread: bool = True) -> np.ndarray:
        """Return each pair's score under each draw, with shape (draw, pair).

        Without ``spread``, whatever is unknown of a pair stays at its mean.
        """
        scores = np.zeros((self.draws, len(pairs)), self._dtype)
        for side, index in zip(SIDES, (pairs.users, pairs.items), strict=True):
            scores += self._levels(side, index)
        for term in self.score.products:
            user, item = (str(term.block(side)) for side in SIDES)
            size = _GATHERED_ENTRIES // max(term.width, 1)
            for at in blocks(len(pairs), size):
                for draws in blocks(self.draws, size // max(len(pairs), 1)):
                    users = self.rows(user, pairs.users[at], draws)
                    items = self.rows(item, pairs.items[at], draws)
                    scores[draws, at] += np.einsum("spt,spt->sp", users, items)
        return self._completed(scores, pairs, spread=spread)

    def _completed(self, scores: np.ndarray, pairs: Pairs, *, spread: bool) -> np.ndarray:
        """Turn the products of the pairs' `packed` rows into their `scores`, in place."""
        effects, variance = self.effects(pairs)
        if self.score.others:
            scores += effects
        if spread and self.draws > 1:
            cold = pairs.cold
            unsure = np.flatnonzero(cold | variance.any(0))
            for some in (unsure[at] for at in blocks(len(unsure), 256) if len(unsure)):
                own = np.broadcast_to(variance, scores.shape)[:, some].astype(scores.dtype)
                if cold[some].any():
                    own[:, cold[some]] += self.cold_variance(pairs[some[cold[some]]])
                scores[:, some] += np.sqrt(own) * self._normal_quantiles[:, None]
        return scores

    def _levels(self, side: str, index: np.ndarray) -> Any:
        """Return `Score.level` for these members of a side, without fetching their factors."""
        names = (term.block(side) for term in self.score.terms if term.has_level)
        return self.score.level(side, self._arrays | {x: self.rows(x, index) for x in names if x})

    def effects(self, pairs: Pairs, draws: slice = _ALL) -> tuple[Any, Any]:
        """Return what the terms outside `Score.packed` add, and the variance of unknown groups."""
        if not self.score.others:
            return 0.0, np.zeros((1, 1))
        total = sum(term.by_pair(self.shared(draws), pairs) for term in self.score.terms)
        variance = np.zeros((1, 1))
        for effect in self.score.effects:
            if missing := set(effect.columns) - pairs.columns.keys():
                if effect.name in self.averages:
                    mean, spread = self.averages[effect.name]
                    total, variance = total + mean[draws], variance + spread[draws]
                else:
                    effect.warn_left_out(
                        f"Give predict() a table with the column {min(missing)!r}."
                    )
                continue
            index, value = effect.design(pairs)
            total = total + self.rows(effect.name, index, draws) * value
            if (index < 0).any():
                variance = (
                    variance + self.moments[effect.name][1][draws, 0] * (index < 0) * value**2
                )
        return total, variance

    @cached_property
    def averaged(self) -> frozenset[str]:  # type: ignore[override]
        effects = (x for x in self.score.effects if x.name in self.averages)
        return frozenset(name for effect in effects for name in effect.columns)

    @cached_property
    def averages(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """`Effect.on_average` under each draw, for the effects that have one."""
        each = {x.name: x.on_average(self._arrays[x.name]) for x in self.score.effects}
        return {name: moments for name, moments in each.items() if moments is not None}

    def matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        steady = len(self.averages) == len(self.score.others)
        if (
            self.link.is_linear
            and steady
            and not self.likelihood.is_bounded
            and len(users) > _FEW_USERS
        ):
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

    def _stacked_matrix(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """With draws side by side, one wide product does the sum over them at BLAS's full speed."""
        size = _STACKED_ENTRIES // (max(len(users), len(items)) * (self.rank + 2))

        def product(draws: slice) -> np.ndarray:
            left = np.hstack(list(self.packed("user", users, draws) / self.draws))
            return left @ np.hstack(list(self.packed("item", items, draws))).T

        first, *others = blocks(self.draws, size)
        total = product(first)
        for draws in others:
            total += product(draws)
        for mean, _ in self.averages.values():
            total += mean.mean()
        return self.link(total)

    def _matrix_by_draw(self, users: np.ndarray, items: np.ndarray, draws: range) -> np.ndarray:
        total = np.zeros((len(users), len(items)))
        size = _CACHE_ENTRIES // max(len(items) * len(users), len(items) * self.rank, 1)
        for part in blocks(len(draws), size):
            some = slice(draws.start + part.start, draws.start + part.stop)
            scores = self.packed("user", users, some) @ self.packed("item", items, some).mT
            shape, scores = scores.shape, scores.reshape(len(scores), -1)
            if self.score.others:
                scores += self.effects(
                    Pairs(users.repeat(len(items)), np.tile(items, len(users))), some
                )[0]
            if self.likelihood.is_bounded:
                weight = self.noise_weight("user", users, some)[..., None]
                weight = np.broadcast_to(
                    weight * self.noise_weight("item", items, some)[:, None], shape
                )
                expected = self._predictive(scores, weight.reshape(scores.shape), some).expected
            else:
                expected = self.link(scores)
            total += expected.sum(0).reshape(total.shape)
        return total / len(draws)

    def rows(self, name: str, index: np.ndarray, draws: slice = _ALL) -> np.ndarray:
        """Return a block's rows under these draws, with its population's mean for an unknown id."""
        rows = self._take(name, index, draws)
        if len(index) and index.min() < 0:
            mean = self.moments[name][0][draws] if name in self.moments else np.zeros((1, 1))
            rows[:, index < 0] = mean[:, None] if rows.ndim == 3 else mean
        return rows

    def side(self, side: str, index: np.ndarray, draws: slice = _ALL) -> State:
        """Return the values that `Score` needs of these members of a side."""
        values = {name: self.rows(name, index, draws) for name in self.score.blocks(side)}
        return values | (
            {"offset": self._arrays["offset"][draws]} if "offset" in self._arrays else {}
        )

    def _take(self, name: str, index: np.ndarray, draws: slice) -> np.ndarray:
        return self._arrays[name][draws].take(index, axis=1)

    @cached_property
    def _dtype(self) -> np.dtype:
        return self._arrays["user_factors" if self.rank else "offset"].dtype

    def packed(self, side: str, index: np.ndarray, draws: slice = _ALL) -> np.ndarray:
        """Return `Score.packed` for these members of a side, with the axes (draw, row, column)."""
        zeros = np.zeros((len(range(self.draws)[draws]), len(index)), self._dtype)
        return self.score.packed(side, self.side(side, index, draws), zeros=zeros)

    def cold_variance(self, pairs: Pairs) -> np.ndarray:
        """Return ``design' covariance design`` for each unknown id, under each draw."""
        variance, index = (
            np.zeros((self.draws, len(pairs))),
            {"user": pairs.users, "item": pairs.items},
        )
        for side in SIDES:
            cold = index[side] < 0
            design = np.empty((self.draws, cold.sum(), self.score.width(side)))
            self.score.design(side, self.side(FACING[side], index[FACING[side]][cold]), design)
            for name, at in self.score.blocks(side).items():
                own = np.atleast_3d(design[..., at])
                variance[:, cold] += np.sum(own @ self.moments[name][1] * own, axis=-1)
        both = self.moments["user_factors"][1] * self.moments["item_factors"][1]
        variance[:, (pairs.users < 0) & (pairs.items < 0)] += both.sum((1, 2))[:, None]
        return variance

    def noise_weight(self, side: str, index: np.ndarray, draws: slice = _ALL) -> np.ndarray:
        """Return what multiplies the precision of these rows' ratings. It broadcasts."""
        if f"{side}_noise_weight" not in self._arrays:
            return np.ones((1, 1), np.float32)
        weight = self._take(f"{side}_noise_weight", index, draws)
        if (index < 0).any():
            shape, strata = self._arrays[f"{side}_noise_shape"], self._strata(1 + SIDES.index(side))
            weight[:, index < 0] = (gammaincinv(shape, strata) / shape)[draws, None]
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
