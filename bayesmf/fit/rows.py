"""What is known of the users or items that are folded in: their ratings, and their prior."""

from collections.abc import Container
from functools import cached_property
from typing import Any

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.factors import FactorPredictor
from bayesmf.model.blocks import OTHER, Side
from bayesmf.model.conditionals import Expansion, Regression, RowSystem, metropolis, times
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.means import Features, MeanFunction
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
        share, width = self.predictor.new_rows[f"{side}_factors"].share[draws], score.width(side)
        mean, precision = np.zeros((*share.shape, width)), np.zeros((*share.shape, width, width))
        for name, at in score.blocks(side).items():
            at = at if isinstance(at, slice) else slice(at, at + 1)
            mean[..., at], precision[..., at, at] = self._block(name, row, draws)
        return RowSystem.of_prior(share, mean, precision)

    def _block(self, name: str, row: int, draws: slice) -> tuple[np.ndarray, np.ndarray]:
        prior, pairs = self.predictor.new_rows[name], self.side.history_counts[row]
        count = self.side.counts[row] if prior.slope is None else pairs
        trend = np.broadcast_to(prior.trend(count), prior.mean[:, 0].shape)
        mean = prior.mean[draws] + trend[draws, None]
        apart = 0.0  # how far its features put the row from an average one
        for part, design in self._designs.get(name, []):
            own, weights = slice(*design.indptr[row : row + 2]), f"{name}_{part.kind}"
            rows = self.predictor.rows(weights, design.indices[own], draws)
            mean = mean + (shift := (design.data[own] @ np.atleast_3d(rows))[:, None])
            if isinstance(part, Features):
                rows = self.predictor.rows(weights, np.arange(design.shape[1]), draws)
                apart = shift - (design.mean(0) @ np.atleast_3d(rows))[:, None]
        scale = prior.precision_scale(count)
        precision = prior.precision[draws] * scale[draws, None, None, None]
        if not prior.few_pairs or (trust := pairs / prior.few_pairs) >= 1:
            return mean, precision
        # A short history is more likely the start of a usual one, so lean towards an unknown row.
        average, covariance = (x[draws, None] for x in self.predictor.moments[name])
        covariance = trust * np.linalg.inv(precision) + (1 - trust) * covariance
        return trust * mean + (1 - trust) * (average + apart), np.linalg.inv(covariance)

    @cached_property
    def _designs(self) -> dict[str, list[tuple[MeanFunction, Any]]]:
        means_of = self.predictor.model.means_of
        return {
            name: [(x, x.design_of(self.side).matrix) for x in means_of(name)]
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
        old = _Row(before, index, slice(None))
        (start, weight) = _fitted(histories, index, slice(None))
        system = old.prior + old.expanded(start, weight, old.working(start, weight))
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
        _, gradient, curvature = row.expansion(start, weight, working)
        system = row.prior + row.expanded(start, weight, working)
        pulls = np.linalg.solve(system.gram, row.design.mT)
        gradient = gradient + curvature * times(row.design, start - system.mode)
        leverage = curvature * np.vecdot(row.design, pulls.mT)
        asked = predictor.score.design("user", predictor.side("item", item, some), start.copy())
        parts.append(system.pick(times(pulls.mT, asked) * gradient / (1 - leverage))[:, 0])
    return np.concatenate(parts)


def _runs(histories: Histories, index: int) -> list[slice]:
    """Cut the draws into runs whose regressions fit in a block."""
    predictor, count = histories.predictor, histories.side.counts[index]
    prior = predictor.new_rows[f"{histories.side.name}_factors"]
    width, components = predictor.rank + 1, prior.share.shape[1]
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
        score, self.side, other = predictor.score, histories.side.name, OTHER[histories.side.name]
        self.likelihood: Any = predictor.likelihood
        self.prior, self.residual = histories.prior(index, draws), RowSystem()
        self.places, at = score.blocks(self.side), getattr(pairs, f"{other}s")
        self.state = {name: x[:, None] for name, x in predictor.shared(draws).items()}
        rows = predictor.side(other, at, draws)
        shape = len(self.prior.gram), len(pairs), score.width(self.side)
        self.design = score.design(self.side, rows, np.empty(shape))[:, None]
        rest = score.rest(self.side, rows) + predictor.effects(pairs, draws)[0]
        self.rest = np.full(shape[:2], rest, float)[:, None]
        weight = self.likelihood.weight_of(pairs.columns) * predictor.noise_weight(other, at, draws)
        self.other_weight = np.full(shape[:2], weight, float)[:, None]
        self.has_weight = self.side in getattr(self.likelihood.noise, "sides", ())
        self.variance = None
        if "item_factors_variance" in self.state:  # a variational fit expects the others to vary
            each = {x: predictor.rows(f"{x}_variance", at, draws) for x in score.blocks(other)}
            each["offset"] = np.zeros(())
            self.variance = score.design(self.side, each, np.empty(shape), one=0)[:, None]
            self.rest_variance = score.rest(self.side, each)

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return self.rest + times(self.design, rows)

    def working(self, row: np.ndarray | None, weight: Any, rng: Any = None) -> Working:
        """Without a row, each rating is taken at the score that it suggests."""
        likelihood = self.likelihood
        if row is None:
            scores = np.full_like(
                self.rest, likelihood.centre + likelihood.rough_scores(self.ratings)
            )
        else:
            scores = self.scores(row)
        return likelihood.working(self.state, self.ratings, scores, weight * self.other_weight, rng)

    def expansion(self, rows: np.ndarray, weight: Any, working: Working) -> Expansion:
        return self.likelihood.expansion(
            self.state, working, self.scores(rows), weight * self.other_weight
        )

    def expanded(
        self, rows: np.ndarray, weight: Any, working: Working, gram: Any = None
    ) -> RowSystem:
        """Return the ratings' system, and the error that the other side's variance adds."""
        expansion = self.expansion(rows, weight, working)
        system = RowSystem.of_ratings(self.design, times(self.design, rows), expansion, gram)
        return system + self._penalty(expansion.curvature)

    def _penalty(self, curvature: np.ndarray) -> RowSystem:
        if self.variance is None:
            return RowSystem()
        return RowSystem(
            times(self.variance.mT, curvature)[..., None] * np.eye(self.design.shape[-1])
        )

    def optimum(self, row: Any, weight: np.ndarray) -> State:
        """Alternate between the row, and the expectations of the noise weight and any latents."""
        working = self.working(row, weight)
        for _ in range(_MAX_STEPS):
            last, (modes, system) = row, self._modes(weight, working, row)
            row, variance = system.pick(modes), system.pick(1 / np.diagonal(system.gram, 0, -2, -1))
            working = self.working(row, weight)
            if self.has_weight:
                weight = self._new_weight(row, working, None, self._variance(row, variance))
            elif not self.likelihood.has_latents:
                break
            if last is not None and np.abs(row - last).max() < _TOLERANCE:
                break
        variances = {} if self.variance is None else self._named(variance, "_variance")
        return self._named(row, weight=weight) | variances

    def _variance(self, row: np.ndarray, variance: np.ndarray) -> Any:
        if self.variance is None:
            return 0.0
        own = times(self.design**2, variance) + times(self.variance, row**2 + variance)
        return own + self.rest_variance

    def draw(self, rng: np.random.Generator) -> State:
        """Draw exactly where the row is Gaussian, and by a short Markov chain where it is not."""
        weight, likelihood = np.ones((1, 1, 1)), self.likelihood
        working, row = self.working(None, weight), np.zeros_like(self.prior.linear[:, :1])
        gram = None
        if not likelihood.is_conjugate:
            system = self._modes(weight, working)[1]
            row = system.pick(system.sample(rng), rng)
        elif not np.ndim(working.weight):  # only the row's own weight will change it
            gram = self.expanded(row, weight, working).gram
        is_gaussian = likelihood.is_conjugate and not self.has_weight
        for _ in range(3 * _SWEEPS if likelihood.has_latents else 1 if is_gaussian else _SWEEPS):
            if likelihood.is_conjugate:
                known = None if gram is None else weight[..., None] * gram
                system = self.prior + self.expanded(row, weight, working, known)
                row = system.pick(system.sample(rng), rng)
            else:
                row = metropolis(row, self._approximation(row, weight, working, rng), rng, True)[0]
            working = self.working(row, weight, rng)
            if self.has_weight:
                weight = self._new_weight(row, working, rng)
        return self._named(row, weight=weight)

    def _approximation(self, row: np.ndarray, weight: Any, working: Working, rng: Any) -> Any:
        """Draw the component of a mixture, and return what `metropolis` asks for within it."""
        costs = self.prior.cost(row)
        at = (
            np.arange(len(row))[:, None],
            np.argmax(rng.gumbel(size=costs.shape) - costs, 1)[:, None],
        )
        prior = RowSystem(self.prior.gram[at], self.prior.linear[at])
        return lambda rows: Regression(prior, self.expanded(rows, weight, working), rows, rng)

    def _modes(
        self, weight: Any, working: Working, start: Any = None
    ) -> tuple[np.ndarray, RowSystem]:
        """Return each component's mode by Newton's method, and the system that touches there."""
        rows = self.prior.mode if start is None else start
        # A chain needs the mode only roughly.
        tolerance = _TOLERANCE**2 if len(rows) == 1 else 0.005
        for _ in range(_MAX_STEPS):
            system = self.prior + self.expanded(rows, weight, working)
            step = (system + self.residual).mode - rows
            if self.likelihood.is_conjugate:
                return rows + step, system
            here = self.expansion(rows, weight, working)
            quadratic = self.prior + self.residual + self._penalty(here.curvature)
            before = quadratic.cost(rows) - here.value.sum(-1)
            for _ in range(30):
                with np.errstate(all="ignore"):
                    there = self.expansion(rows + step, weight, working)
                after = quadratic.cost(rows + step) - there.value.sum(-1)
                if not (worse := ~(after <= before + tolerance)).any():
                    break
                step = np.where(worse[..., None], step / 2, step)
            rows = rows + step
            if np.max(before - after) < tolerance:
                break
        return rows, system

    def _new_weight(self, row: np.ndarray, working: Working, rng: Any, variance: Any = 0.0) -> Any:
        noise = self.likelihood.noise
        squares = self.likelihood.squares(working, self.scores(row), variance)
        total = np.sum(noise.precision(self.state) * self.other_weight * squares, -1, keepdims=True)
        return noise.update_weights(self.state, self.side, len(self.ratings), total, rng)

    def _named(self, row: np.ndarray, suffix: str = "", weight: Any = None) -> State:
        solved = {name + suffix: row[:, 0, at] for name, at in self.places.items()}
        if weight is not None and self.has_weight:
            solved[self.likelihood.noise.weight(self.side)] = weight[:, 0, 0]
        return solved
