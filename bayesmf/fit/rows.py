"""What is known of the users or items that are folded in: their ratings, and their prior."""

from collections.abc import Container
from functools import cached_property
from typing import Any

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import RowSystem, times
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.means import Features, PriorMean
from bayesmf.model.noise import weight_posterior
from bayesmf.model.parts import State
from bayesmf.runtime.threads import blocks, share_out


class Histories:
    """All the ratings and withheld pairs of some of a side's rows, in order of row."""

    def __init__(self, predictor: FactorPredictor, ratings: Ratings, side: str = "user") -> None:
        self.predictor, self.side = predictor, Side(side, ratings)
        self._pairs = Pairs.of(ratings, predictor.columns)

    def ratings(self, row: int) -> tuple[Pairs, np.ndarray]:
        own = slice(*self.side.index.searchsorted([row, row + 1]))
        return self._pairs[own], self.side.ratings.values[own]

    def prior(self, row: int, draws: slice) -> RowSystem:
        """Return a system with the axes (draw, component)."""
        score, side = self.predictor.score, self.side.name
        share, width = self.predictor.populations[f"{side}_factors"].share[draws], score.width(side)
        mean, precision = np.zeros((*share.shape, width)), np.zeros((*share.shape, width, width))
        for name, at in score.blocks(side).items():
            at = at if isinstance(at, slice) else slice(at, at + 1)
            mean[..., at], precision[..., at, at] = self._block(name, row, draws)
        return RowSystem.of_prior(share, mean, precision)

    def _block(self, name: str, row: int, draws: slice) -> tuple[np.ndarray, np.ndarray]:
        population, pairs = self.predictor.populations[name], self.side.history_counts[row]
        count = self.side.counts[row] if population.slope is None else pairs
        trend = np.broadcast_to(population.trend(count), population.mean[:, 0].shape)
        mean = population.mean[draws] + trend[draws, None]
        apart = 0.0  # how far its features put the row from an average one
        for part, design in self._designs.get(name, []):
            own, weights = slice(*design.indptr[row : row + 2]), f"{name}_{part.kind}"
            rows = self.predictor.rows(weights, design.indices[own], draws)
            mean = mean + (shift := (design.data[own] @ np.atleast_3d(rows))[:, None])
            if isinstance(part, Features):
                rows = self.predictor.rows(weights, np.arange(design.shape[1]), draws)
                apart = shift - (design.mean(0) @ np.atleast_3d(rows))[:, None]
        scale = population.precision_scale(count)
        precision = population.precision[draws] * scale[draws, None, None, None]
        if not population.few_pairs or (trust := pairs / population.few_pairs) >= 1:
            return mean, precision
        # A short history is more likely the start of a usual one, so lean towards an unknown row.
        average, covariance = (x[draws, None] for x in self.predictor.moments[name])
        covariance = trust * np.linalg.inv(precision) + (1 - trust) * covariance
        return trust * mean + (1 - trust) * (average + apart), np.linalg.inv(covariance)

    @cached_property
    def _designs(self) -> dict[str, list[tuple[PriorMean, Any]]]:
        means = self.predictor.description.means
        return {
            name: [(x, x.design(self.side).matrix) for x in means.get(name, [])]
            for name in self.predictor.score.blocks(self.side.name)
        }


_BLOCK_ENTRIES = 1 << 20
_MAX_STEPS = 200
_TOLERANCE = 1e-6
_SWEEPS = 12
"""Enough for a chain on one row to forget its start, and a third of what latent ratings need."""


def solved(
    after: Histories,
    rows: np.ndarray,
    rng: np.random.Generator | None,
    before: Histories | None = None,
    known: Container[int] = (),
) -> State:
    """Return the variables of these rows, with the axes (draw, row). A point fit gives no ``rng``.

    ``before`` is what the fit had seen of those that are ``known``.
    """
    root = None if rng is None else int(rng.integers(1 << 62))

    def solve(index: int) -> State:
        if root is not None:  # a row's draws do not depend on which others are folded in
            return _draws(after, index, np.random.default_rng([root, index]))
        return _optimum(after, index, before if index in known else None)

    each = share_out(solve, rows.tolist())
    return {name: np.stack([row[name] for row in each], axis=1) for name in each[0]}


def _optimum(histories: Histories, index: int, before: Histories | None) -> State:
    """Return each of the row's variables of a point fit.

    A fit that stopped short of its optimum left a gradient in the row. That is kept, so
    the row moves only as far as the new ratings ask.
    """
    row, start, weight = _Row(histories, index, slice(None)), None, np.ones((1, 1, 1))
    if before is not None:
        old, (start, weight) = (
            _Row(before, index, slice(None)),
            _fitted(histories, index, slice(None)),
        )
        system = old.prior + old.linearised(start, weight, old.working(start, weight))
        row.residual = RowSystem(linear=system.gradient(start))
    return row.optimum(start, weight)


def _draws(histories: Histories, index: int, rng: np.random.Generator) -> State:
    """Return each of the row's variables under each draw."""
    parts = [_Row(histories, index, some).draw(rng) for some in _runs(histories, index)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def influences(histories: Histories, user: int, item: np.ndarray) -> np.ndarray:
    """Return what each rating adds to a user's score of an item, with the axes (draw, rating).

    Leaving out a rating of weight ``w``, error ``e`` and design ``d`` moves the row's mode by
    ``-G^-1 d w e / (1 - w d' G^-1 d)``. That is exact if the row is Gaussian.
    """
    predictor, parts = histories.predictor, []
    for some in _runs(histories, user):
        row, (start, weight) = _Row(histories, user, some), _fitted(histories, user, some)
        working = row.working(start, weight)
        weights, targets = row.tangent(start, weight, working)
        system = row.prior + row.linearised(start, weight, working)
        pulls = np.linalg.solve(system.gram, row.design.mT)
        errors = targets - times(row.design, system.mode)
        leverage = weights * np.vecdot(row.design, pulls.mT)
        asked = predictor.score.design("user", predictor.side("item", item, some), start.copy())
        parts.append(system.pick(times(pulls.mT, asked) * weights * errors / (1 - leverage))[:, 0])
    return np.concatenate(parts)


def _runs(histories: Histories, index: int) -> list[slice]:
    """Cut the draws into runs whose regressions fit in a block."""
    predictor, count = histories.predictor, histories.side.counts[index]
    population = predictor.populations[f"{histories.side.name}_factors"]
    width, components = predictor.rank + 1, population.share.shape[1]
    return blocks(predictor.draws, _BLOCK_ENTRIES // (components * width * max(count, width)))


def _fitted(histories: Histories, index: int, draws: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return a known row and its noise weight, as `_Row` takes them."""
    predictor, side, at = histories.predictor, histories.side.name, np.array([index])
    own = predictor.side(side, at, draws)
    row = np.concatenate([np.atleast_3d(own[x]) for x in predictor.score.blocks(side)], axis=-1)
    return row, predictor.noise_weight(side, at, draws)[..., None].astype(float)


class _Row:
    """A small regression for each draw. Arrays have the axes (draw, component, ...).

    ``weight`` is the row's own multiplier of the noise precision.
    """

    def __init__(self, histories: Histories, index: int, draws: slice) -> None:
        predictor, (pairs, self.ratings) = histories.predictor, histories.ratings(index)
        score, self.link, self.likelihood = predictor.score, predictor.link, predictor.likelihood
        self.prior, self.residual = histories.prior(index, draws), RowSystem()
        self.side, other = histories.side.name, histories.side.other
        self.places, shared = score.blocks(self.side), predictor.shared(draws)
        self.state, at = (
            {name: x[:, None] for name, x in shared.items()},
            getattr(pairs, f"{other}s"),
        )
        facing = predictor.side(other, at, draws)
        shape = len(self.prior.gram), len(pairs), score.width(self.side)
        self.design = score.design(self.side, facing, np.empty(shape))[:, None]
        rest = score.rest(self.side, facing) + predictor.effects(pairs, draws)[0]
        self.rest = np.full(shape[:2], rest, float)[:, None]
        overall = self.state["noise_precision"][..., None] * np.ones(len(pairs))
        self.precision = overall * predictor.noise_weight(other, at, draws)[:, None]
        self.noise_shape, self.variance = self.state.get(f"{self.side}_noise_shape"), None
        if "item_factors_variance" in shared:  # a variational fit expects the facing rows to vary
            each = {x: predictor.rows(f"{x}_variance", at, draws) for x in score.blocks(other)}
            each["offset"] = np.zeros(())
            self.variance = score.design(self.side, each, np.empty(shape), one=0)[:, None]
            self.rest_variance = score.rest(self.side, each)

    def location(self, rows: np.ndarray) -> np.ndarray:
        return self.link(self.rest + times(self.design, rows))

    def working(self, row: np.ndarray, weight: np.ndarray, rng: Any = None) -> Working:
        sd = (weight * self.precision) ** -0.5
        return self.likelihood.working(self.state, self.ratings, self.location(row), sd, rng)

    def tangent(self, rows: np.ndarray, weight: Any, working: Working) -> tuple[Any, Any]:
        """Return the ratings' weights and targets, under the link's tangent at these rows."""
        location = self.location(rows)
        slope = np.maximum(self.link.slope(location), 1e-12 * self.link.span)
        weights = weight * self.precision * working.weight * slope**2
        return weights, (working.target - location) / slope + times(self.design, rows)

    def linearised(self, rows: np.ndarray, weight: Any, working: Working) -> RowSystem:
        weights, targets = self.tangent(rows, weight, working)
        return RowSystem.of_ratings(self.design, weights, targets) + self._penalty(weights)

    def _penalty(self, weights: np.ndarray) -> RowSystem:
        """Return the expected error that the variance of the facing factors adds."""
        if self.variance is None:
            return RowSystem()
        return RowSystem(
            times(self.variance.mT, weights)[..., None] * np.eye(self.design.shape[-1])
        )

    def optimum(self, row: Any, weight: np.ndarray) -> State:
        """Alternate between the row, and the expectations of the noise weight and any latents."""
        working = (
            Working(self.likelihood.warped(self.ratings))
            if row is None
            else self.working(row, weight)
        )
        for _ in range(_MAX_STEPS):
            last, (modes, system) = row, self._modes(weight, working, row)
            row, variance = system.pick(modes), system.pick(1 / np.diagonal(system.gram, 0, -2, -1))
            working = self.working(row, weight)
            if self.noise_shape is not None:
                weight = np.divide(*self._weight_gamma(row, working, self._variance(row, variance)))
            elif self.likelihood.is_gaussian:
                break
            if last is not None and np.abs(row - last).max() < _TOLERANCE:
                break
        variances = {} if self.variance is None else self._named(variance, "_variance")
        return self._named(row, weight=weight) | variances

    def _variance(self, row: np.ndarray, variance: np.ndarray) -> Any:
        if self.variance is None:
            return 0.0
        score = times(self.design**2, variance) + times(self.variance, row**2 + variance)
        return self.link.slope(self.location(row)) ** 2 * (score + self.rest_variance)

    def draw(self, rng: np.random.Generator) -> State:
        """Draw exactly where the row is Gaussian, and by a short Markov chain where it is not."""
        weight, working, gaussian = (
            np.ones((1, 1, 1)),
            Working(self.likelihood.warped(self.ratings)),
            self.likelihood.is_gaussian,
        )
        gram = self.design.mT * self.precision[..., None, :] @ self.design * self.link.span**2
        for _ in range((1 if self.noise_shape is None else _SWEEPS) if gaussian else 3 * _SWEEPS):
            if self.link.is_linear:
                weights = weight * self.precision * working.weight * self.link.span**2
                targets = self.link.to_unit(working.target) - self.rest
                known = None if np.ndim(working.weight) else weight[..., None] * gram
                system = self.prior + RowSystem.of_ratings(self.design, weights, targets, known)
                row = system.pick(system.sample(rng), rng)
            else:
                row = self._metropolis(weight, working, rng)
            working = self.working(row, weight, rng)
            if self.noise_shape is not None:
                shape, rate = self._weight_gamma(row, working)
                weight = rng.gamma(shape, 1 / rate)
        return self._named(row, weight=weight)

    def _metropolis(self, weight: Any, working: Working, rng: np.random.Generator) -> np.ndarray:
        """Propose from the model linearised at its mode, and correct for the link's curve."""
        modes, system = self._modes(weight, working)
        row, current = modes[:, :1], np.full((len(modes), 1, 1), -np.inf)
        for _ in range(2 * _SWEEPS):
            rows = system.sample(rng)
            ratio = system.cost(rows) - self.prior.cost(rows) - self._misfit(rows, weight, working)
            both = system.pick(np.concatenate([rows, ratio[..., None]], axis=-1), rng)
            accept = both[..., -1:] + rng.exponential(size=current.shape) > current
            row = np.where(accept, both[..., :-1], row)
            current = np.where(accept, both[..., -1:], current)
        return row

    def _misfit(self, rows: np.ndarray, weight: Any, working: Working) -> np.ndarray:
        squares = working.weight * (working.target - self.location(rows)) ** 2
        return np.sum(weight * self.precision * squares, axis=-1) / 2

    def _modes(
        self, weight: Any, working: Working, start: Any = None
    ) -> tuple[np.ndarray, RowSystem]:
        """Return each component's mode by Gauss-Newton, and the system that touches there."""
        rows = self.prior.mode if start is None else start
        # A proposal needs the mode only roughly.
        tolerance = _TOLERANCE**2 if len(rows) == 1 else 0.005
        for _ in range(_MAX_STEPS):
            system = self.prior + self.linearised(rows, weight, working)
            step = (system + self.residual).mode - rows
            if self.link.is_linear:
                return rows + step, system
            slope = self.link.slope(self.location(rows))
            quadratic = self.prior + self.residual
            quadratic += self._penalty(weight * self.precision * working.weight * slope**2)
            before = quadratic.cost(rows) + self._misfit(rows, weight, working)
            for _ in range(30):
                after = quadratic.cost(rows + step) + self._misfit(rows + step, weight, working)
                if not (worse := after > before + tolerance).any():
                    break
                step = np.where(worse[..., None], step / 2, step)
            rows = rows + step
            if np.max(before - after) < tolerance:
                break
        return rows, system

    def _weight_gamma(
        self, row: np.ndarray, working: Working, variance: Any = 0.0
    ) -> tuple[Any, Any]:
        squares = self.precision * working.squares(self.location(row), variance)
        shape = np.asarray(self.noise_shape)[..., None]
        return weight_posterior(shape, len(self.ratings), squares.sum(-1, keepdims=True))

    def _named(self, row: np.ndarray, suffix: str = "", weight: Any = None) -> State:
        solved = {name + suffix: row[:, 0, at] for name, at in self.places.items()}
        if weight is not None and self.noise_shape is not None:
            solved[f"{self.side}_noise_weight"] = weight[:, 0, 0]
        return solved
