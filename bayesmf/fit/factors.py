"""The group that holds a model's description, and a new row of each block, under each draw.

A user's pairs are cut into groups of one size. A group's products are then a small matrix times
a vector, and a draw's rows are fetched from memory once for all the pairs.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors import Predictor, posterior_in
from bayesmf.model.blocks import OTHER, SIDES
from bayesmf.model.likelihoods.predictive import Predictive
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.priors.base import NewRowPrior
from bayesmf.runtime import memory
from bayesmf.runtime.threads import blocks, share_out

type NewRows = dict[str, NewRowPrior]

_AXES = {
    "share": ("component",),
    "mean": ("component", "row"),
    "precision": ("component", "row", "column"),
    "count_power": (),
    "slope": ("row",),
    "average_mean": ("row",),
    "average_covariance": ("row", "column"),
}


def new_rows_of(model: Model, state: State, mean_terms: State | None = None) -> NewRows:
    """Return what each prior says about a new row. ``mean_terms`` holds any that are known."""
    known = mean_terms or {}
    return {x.block.name: x.of_unknown_row(state, known.get(x.block.name)) for x in model.priors}


def population_group(chains: list[list[NewRows]]) -> xr.Dataset:
    """Return the group that holds each block's `NewRowPrior` under each draw."""
    group = xr.Dataset()
    for name, first in chains[0][0].items():
        for field, axes in _AXES.items():
            if getattr(first, field) is not None:
                values = [[getattr(draw[name], field) for draw in chain] for chain in chains]
                dims = "chain", "draw", *(f"{name}_{axis}" for axis in axes)
                group[f"{name}_{field}"] = dims, np.array(values, dtype=float)
        if first.few_pairs is not None:
            group.attrs[f"{name}_few_pairs"] = first.few_pairs
    return group


def _new_rows_in(group: xr.Dataset) -> NewRows:
    """Undo `population_group`, with chains and draws on one axis."""
    arrays: Any = by_draw(group)
    return {
        name: NewRowPrior(
            **{field: arrays.get(f"{name}_{field}") for field in _AXES},
            few_pairs=group.attrs.get(f"{name}_few_pairs"),
        )
        for name in (x.removesuffix("_share") for x in arrays if x.endswith("_share"))
    }


def by_draw(group: xr.Dataset) -> dict[str, np.ndarray]:
    """Return views of a group's arrays, with chains and draws on one axis."""
    return {
        str(name): x.to_numpy().reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        for name, x in group.data_vars.items()
    }


_GROUP = 16
_GROUPS_AT_ONCE = 256
_DRAWS_A_TASK = 16
_FEW_PAIRS = 4096

type Packed = Callable[[str, np.ndarray, slice], np.ndarray]


def are_long(pairs: Pairs) -> bool:
    """Return whether there are enough pairs for each user and item for `products` to pay."""
    if len(pairs) < _FEW_PAIRS:
        return False
    users, items = (len(np.unique(index)) for index in (pairs.users, pairs.items))
    return len(pairs) >= max(_GROUP // 2 * users, 2 * items)


def products(packed: Packed, pairs: Pairs, draws: int, dtype: np.dtype) -> np.ndarray:
    """Return the products of ``packed`` rows, with shape (draw, pair), for pairs in user order."""
    users, firsts, counts = np.unique(pairs.users, return_index=True, return_counts=True)
    items, places = np.unique(pairs.items, return_inverse=True)
    groups = -(-counts // _GROUP)
    owners = np.arange(len(users)).repeat(groups)
    slots = np.arange(len(pairs)) + ((groups.cumsum() - groups) * _GROUP - firsts).repeat(counts)
    members = np.zeros((len(owners), _GROUP), np.intp)  # any item will do to fill a last group
    members.flat[slots] = places
    result = np.empty((draws, len(pairs)), dtype)

    def fill(some: slice) -> None:
        padded = np.empty((*members.shape, 1), dtype)
        for draw in range(some.start, some.stop):
            left = packed("user", users, slice(draw, draw + 1))[0].take(owners, 0)[..., None]
            right = packed("item", items, slice(draw, draw + 1))[0]
            for at in blocks(len(owners), _GROUPS_AT_ONCE):
                np.matmul(right.take(members[at], 0), left[at], out=padded[at])
            result[draw] = padded.take(slots)

    share_out(fill, blocks(draws, _DRAWS_A_TASK))
    return result


_CACHE_ENTRIES = 1 << 17
_GATHERED_ENTRIES = 1 << 18
_STACKED_ENTRIES = 1 << 21
_FEW_USERS = 16
_ALL = slice(None)


class FactorPredictor(Predictor):
    """The draws of a model's variables, with the `Model` that says what they mean.

    An unknown id takes the mean of its block's prior, or zero without one; a posterior also spreads
    it over that prior.
    """

    kind = "factors"
    model: Model

    def __init__(self, model: Model, posterior: xr.Dataset, population: xr.Dataset) -> None:
        self._posterior, self.population = posterior, population
        self.model, self.score, self.likelihood = model, model.score, model.likelihood
        self.draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        self.rank, self.columns = self.score.rank, self.score.columns + self.likelihood.columns
        self.new_rows = _new_rows_in(population)

    @classmethod
    def from_draws(
        cls, model: Model, draws: State, new_rows: list[list[NewRows]] | None = None
    ) -> Self:
        """Return the predictor for arrays that start with a chain and a draw axis.

        ``new_rows`` holds the `new_rows_of` each draw of each chain, if they are known.
        """
        chains, count = draws["user_factors"].shape[:2]
        new_rows = new_rows or [
            [new_rows_of(model, {name: x[c, d] for name, x in draws.items()}) for d in range(count)]
            for c in range(chains)
        ]
        draws = draws | model.likelihood.derived(draws)
        dims = model.dims | {f"{block.name}_variance": block.dims for block in model.blocks}
        posterior = xr.Dataset({x: (("chain", "draw", *dims.get(x, ())), draws[x]) for x in draws})
        coords = {
            dim: model.coords.get(str(dim), np.arange(n)) for dim, n in posterior.sizes.items()
        }
        return cls(model.detached(), posterior.assign_coords(coords), population_group(new_rows))

    def with_posterior(self, posterior: xr.Dataset) -> "FactorPredictor":
        return FactorPredictor(self.model, posterior, self.population)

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
        model = self.model.to_dataset()
        population = self.population.assign_coords(model.coords).assign_attrs(model.attrs)
        return {"posterior": self.posterior, "population": population}

    @classmethod
    def restore(cls, tree: xr.DataTree, train: Ratings) -> Self:
        posterior, population = posterior_in(tree, train), tree["population"].to_dataset()
        if any(x.dims[:2] != ("chain", "draw") for x in posterior.data_vars.values()):
            raise ValueError("a variable has no draws")
        return cls(
            Model.from_dataset(population), posterior, population.drop_vars(population.coords)
        )

    def mean(self, pairs: Pairs) -> np.ndarray:
        return self.expected(self.scores(pairs), pairs).mean(0, dtype=float)

    def predictive(self, pairs: Pairs, shift: Any = 0) -> Predictive:
        """``shift`` is added to each pair's score."""
        scores = self.scores(pairs)
        scores += shift
        return self._around(scores, pairs)

    def predictives(self, pairs: Pairs) -> Callable[[slice], Predictive]:
        if not self.rank or not are_long(pairs):
            return super().predictives(pairs)
        shared = products(self.packed, pairs, self.draws, self._dtype)

        def predictive(at: slice) -> Predictive:
            some = pairs[at]
            return self._around(self._completed(shared[:, at].copy(), some, spread=True), some)

        return predictive

    def _around(self, scores: np.ndarray, pairs: Pairs) -> Predictive:
        return self.likelihood.predictive(self.shared(), scores, self.pair_weight(pairs))

    def expected(self, scores: np.ndarray, pairs: Pairs | None = None) -> np.ndarray:
        """Return the rating to expect at scores with an axis of draws, under some pairs' noise."""
        weight = 1.0 if pairs is None or self.likelihood.line else self.pair_weight(pairs)
        return self.likelihood.expected(self.shared(), scores, weight)

    def pair_weight(self, pairs: Pairs) -> np.ndarray:
        weight = self.noise_weight("user", pairs.users) * self.noise_weight("item", pairs.items)
        return weight * self.likelihood.weight_of(pairs.columns)

    def usual_occasion(self) -> Any:
        """Return what time and context add to an average training rating's score, by draw."""
        return sum(mean for mean, _ in self.averages.values())

    def scores(self, pairs: Pairs, *, spread: bool = True) -> np.ndarray:
        """Return each pair's score under each draw, with shape (draw, pair).

        Without ``spread``, whatever is unknown of a pair stays at its mean.
        """
        scores = np.zeros((self.draws, len(pairs)), self._dtype)
        for side, index in zip(SIDES, (pairs.users, pairs.items), strict=True):
            scores += self._intercepts(side, index)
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

    def _intercepts(self, side: str, index: np.ndarray) -> Any:
        """Return `Score.intercept` for these members of a side, without fetching their factors."""
        names = (term.block(side) for term in self.score.terms if term.has_intercept)
        return self.score.intercept(
            side, self._arrays | {x: self.rows(x, index) for x in names if x}
        )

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
        if self.likelihood.line and steady and len(users) > _FEW_USERS:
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
        return self.expected(total)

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
            weight: Any = 1.0
            if not self.likelihood.line:
                weight = self.noise_weight("user", users, some)[..., None]
                weight = weight * self.noise_weight("item", items, some)[:, None]
                weight = np.broadcast_to(weight, shape).reshape(scores.shape)
            expected = self.likelihood.expected(self.shared(some), scores, weight)
            total += expected.sum(0).reshape(total.shape)
        return total / len(draws)

    def rows(self, name: str, index: np.ndarray, draws: slice = _ALL) -> np.ndarray:
        """Return a block's rows under these draws, with its prior's mean for an unknown id."""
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
        variance = np.zeros((self.draws, len(pairs)))
        index = {"user": pairs.users, "item": pairs.items}
        for side in SIDES:
            cold = index[side] < 0
            design = np.empty((self.draws, cold.sum(), self.score.width(side)))
            self.score.design(side, self.side(OTHER[side], index[OTHER[side]][cold]), design)
            for name, at in self.score.blocks(side).items():
                own = np.atleast_3d(design[..., at])
                variance[:, cold] += np.sum(own @ self.moments[name][1] * own, axis=-1)
        both = self.moments["user_factors"][1] * self.moments["item_factors"][1]
        variance[:, (pairs.users < 0) & (pairs.items < 0)] += both.sum((1, 2))[:, None]
        return variance

    def noise_weight(self, side: str, index: np.ndarray, draws: slice = _ALL) -> np.ndarray:
        """Return what multiplies the precision of these rows' ratings. It broadcasts."""
        if (noise := self.likelihood.noise) is None or side not in noise.sides:
            return np.ones((1, 1), np.float32)
        weight = self._take(noise.weight(side), index, draws)
        if (index < 0).any():
            strata = self._strata(1 + SIDES.index(side))
            weight[:, index < 0] = noise.new_weights(self._arrays, side, strata)[draws, None]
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
        """The mean and covariance of a new row of each block, under each draw."""
        return {name: population.moments() for name, population in self.new_rows.items()}


class FoldedPredictor(FactorPredictor):
    """Keeps the new rows apart, so that every other user's draws are shared and not copied.

    ``rows`` holds, for each user variable, the draws of the users at the sorted ``positions``.
    """

    def __init__(
        self,
        base: FactorPredictor,
        users: pd.Index,
        positions: np.ndarray,
        rows: dict[str, np.ndarray],
    ) -> None:
        super().__init__(base.model, base._posterior, base.population)
        if isinstance(base, FoldedPredictor):
            # Where a user is in both, `unique` keeps the first: the newer row.
            both = np.concatenate([positions, base._positions])
            positions, keep = np.unique(both, return_index=True)
            rows = {name: np.hstack([x, base._rows[name]])[:, keep] for name, x in rows.items()}
        self._users = users
        self._positions: np.ndarray = positions
        self._rows: dict[str, np.ndarray] = {
            name: x.astype(self._arrays[name].dtype) for name, x in rows.items()
        }

    @cached_property
    def posterior(self) -> xr.Dataset:
        return widened(self._posterior, "user", self._users, self._positions, self._rows)

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        return by_draw(self.posterior)

    def _take(self, name: str, index: np.ndarray, draws: slice) -> np.ndarray:
        if name not in self._rows:
            return super()._take(name, index, draws)
        slot = np.searchsorted(self._positions, index).clip(max=len(self._positions) - 1)
        folded = self._positions[slot] == index
        rows = super()._take(name, np.where(folded, 0, index), draws)
        rows[:, folded] = self._rows[name][draws, slot[folded]]
        return rows


def widened(
    old: xr.Dataset, side: str, ids: pd.Index, positions: np.ndarray, rows: dict[str, np.ndarray]
) -> xr.Dataset:
    """Return a posterior with these ids for a side, and the draws of ``rows`` at ``positions``."""
    by_row = {str(name): x for name, x in old.data_vars.items() if side in x.dims}
    size = sum(x.nbytes for x in by_row.values()) * len(ids) / old.sizes[side]
    memory.room_for(size, f"A copy of every {side}'s draws", "Free some memory.")
    merged = old.drop_dims(side).assign_coords({side: ids})
    for name, variable in by_row.items():
        # Zero is right for the rest: a newcomer has no weight in the other side's history.
        widths = [(0, 0)] * variable.ndim
        widths[2] = 0, len(ids) - old.sizes[side]
        whole = np.pad(variable.to_numpy(), widths)
        if name in rows:
            whole[:, :, positions] = rows[name].reshape(*whole.shape[:2], -1, *whole.shape[3:])
        merged[name] = variable.dims, whole
    return merged
