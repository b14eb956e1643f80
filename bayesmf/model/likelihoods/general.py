"""Likelihoods that are any distribution of the score, and are known by their ``logp``.

A new one is a file like ``poisson.py``. The sampler then proposes each row from the likelihood's
derivatives, and corrects it by Metropolis-Hastings.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from threading import Lock
from typing import Any, ClassVar, Self

import numpy as np
from scipy.optimize import elementwise, minimize
from scipy.special import ndtri

from bayesmf.data import Ratings
from bayesmf.data.levels import Scale, boundaries, nearest
from bayesmf.errors import DataError, show
from bayesmf.model.conditionals import Expansion, update_scalar
from bayesmf.model.likelihoods.base import Family, LogLikelihood, Working
from bayesmf.model.likelihoods.predictive import Levels, Predictive
from bayesmf.model.parts import State, pm
from bayesmf.runtime.threads import compiling

_KNOTS = 256
"""The most ratings that stand for them all, where a likelihood is sized."""

_NODES = 50
"""So many draws, evenly spaced in their scores, stand for them all in an interval."""

_POINTS = 16
"""So many quantiles of a point fit's score stand for its doubt."""

_ANY_SCORE = np.sinh(np.linspace(-20, 20, 81))


@dataclass(frozen=True, eq=False, kw_only=True)
class General(Family):
    """``rating ~ distribution(score, **parameters)``, where each parameter is a number.

    A subclass needs a ``kind``, `distribution`, `frozen` and `derivatives`, and ``is_discrete`` for
    whole numbers. Any ``parameters`` also need `parameter_priors`.

    Attributes
    ----------
    knots, knot_scores
        Some ratings, and their `rough_scores`.
    initial
        The parameters that suit the ratings best when they all have one score.
    """

    knots: np.ndarray
    knot_scores: np.ndarray
    initial: tuple[float, ...]

    scale_name: ClassVar[str] = "score"
    """What summaries call the scale of the score."""

    parameters: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def distribution(self, score: Any, **parameters: Any) -> Any:
        """Return the PyMC distribution, from its ``dist``."""

    @abstractmethod
    def frozen(self, score: np.ndarray, **parameters: Any) -> Any:
        """Return the same as a SciPy distribution, so that a saved fit needs no PyMC."""

    @abstractmethod
    def derivatives(self, ratings: np.ndarray, score: np.ndarray, **parameters: Any) -> Expansion:
        """Return each log-likelihood, its derivative in the score, and minus its second.

        The first may leave out terms that have no score in them. The last only shapes proposals, so
        anything positive and near it will do.
        """

    def parameter_priors(self) -> dict[str, Any]:
        """Return the PyMC distribution of each of its ``parameters``."""
        return {}

    @classmethod
    def of(cls, ratings: Ratings, **fields: Any) -> Self:
        bare = cls(knots=np.empty(0), knot_scores=np.empty(0), initial=(), **fields)
        bare = replace(bare, initial=tuple(bare._prior.support_point))
        bare.check(ratings)
        with np.errstate(all="ignore"):
            return bare._sized(ratings)

    def _sized(self, ratings: Ratings) -> Self:
        """Fit one score to all the ratings, and then one to each that it shares equally with them.

        For an exponential family that is the link of ``(rating + mean) / 2``, as a GLM starts from.
        """
        values = ratings._local.values  # a sample of sharded ones may not vary
        knots, counts = np.unique_counts(values if np.ptp(values) else ratings._distinct_values)
        if len(knots) > _KNOTS:
            middles = (np.arange(_KNOTS) + 0.5) / _KNOTS
            knots, counts = np.unique_counts(np.quantile(values, middles, method="nearest"))
        shares, prior = counts / counts.sum(), self._prior

        def each(scores: np.ndarray, parameters: Any) -> np.ndarray:
            named = dict(zip(self.parameters, parameters, strict=True))
            logp = self._logp(self.frozen(scores[:, None], **named), knots)
            return np.nan_to_num(logp, nan=-1e300, neginf=-1e300, posinf=-1e300)

        def loss(x: np.ndarray) -> float:
            log_prior, *parameters = prior.at(x[1:])
            return -(each(x[:1], parameters)[0] @ shares) - log_prior / len(ratings)

        grid = np.r_[_ANY_SCORE, knots]
        first = np.r_[grid[np.argmax(each(grid, self.initial) @ shares)], prior.free(self.initial)]
        simplex = first + np.eye(len(first) + 1, len(first), -1) * (0.5 + 0.1 * np.abs(first))
        best = minimize(loss, first, method="Nelder-Mead", options={"initial_simplex": simplex}).x
        centre, initial = best[0], prior.at(best[1:])[1:]
        sized = replace(self, centre=float(centre), initial=tuple(map(float, initial)))
        gradient = sized.expansion(
            sized.start(), Working(knots), np.full(len(knots), centre), 1.0
        ).gradient
        grid = centre + 0.01 * np.sinh(np.linspace(-12, 12, 1201)) / np.sqrt(shares @ gradient**2)
        table = each(grid, initial)
        halves = grid[np.argmax(table + (table @ shares)[:, None], axis=0)]
        rough = 2 * (halves - shares @ halves)
        if not 0 < (score_sd := float(np.sqrt(shares @ rough**2))) < 1e100 or loss(best) > 1e100:
            raise DataError(
                f"{self._title} gives no score at which these ratings are all possible, or ignores "
                "the score. Give it a link that keeps its arguments valid, such as exp."
            )
        sd = float(ratings._sd)
        return replace(sized, sd=sd, unit=sd / score_sd, knots=knots, knot_scores=rough)

    @property
    def _title(self) -> str:
        return f"The {self.kind} likelihood"

    def impossible(self, values: np.ndarray) -> np.ndarray:
        fractional = self.is_discrete & (values != values.round())
        odd, parameters = values[~fractional], self._parameters(self.start())
        for score in (self.centre, *_ANY_SCORE):  # its support may move with the score
            with np.errstate(all="ignore"):
                odd = odd[~np.isfinite(self._logp(self.frozen(score + 0 * odd, **parameters), odd))]
        return np.r_[odd, values[fractional]]

    def bounds(self, train: Ratings) -> Scale:
        """It may end where the ratings do, or at 0 or 1."""
        low, high = train.scale
        step = 1.0 if self.is_discrete else 1e-6 * (high - low)
        lows, highs = np.array([low, min(low, 0)]), np.array([high, max(high, 1)])
        beyond = self.impossible(np.r_[lows - step, highs + step])
        low = max([train.bounds[0], *(x for x in lows if x - step in beyond)])
        return float(low), float(min([train.bounds[1], *(x for x in highs if x + step in beyond)]))

    def check(self, ratings: Ratings) -> None:
        own = ratings._local
        if len(odd := self.impossible(np.unique(np.r_[own.values, ratings._distinct_values]))):
            place = f"A rating is {odd[0]:.15g}"
            if len(rows := np.flatnonzero(np.isin(own.values, odd))):
                row = rows[0]
                user, item = own.users[own.user_index[row]], own.items[own.item_index[row]]
                where = f"In row {row}, counting from 0, the" if own is ratings else "The"
                place = (
                    f"{where} user {show(user)} gives the item {show(item)} "
                    f"the rating {own.values[row]:.15g}"
                )
            cure = "Correct it, or choose another {likelihood}."
            raise DataError(f"{place}. {self._title} cannot give that value.", cure)

    def declare(self, model: Any, scores: Any, **observed: Any) -> None:
        rating = self.distribution(scores, **_registered(model, self.parameter_priors()))
        model.register_rv(rating, "rating", **observed)
        if self.columns:
            pm.Potential(
                "repeats", (model["rating_weight"] - 1) * pm.logp(rating, observed["observed"])
            )

    def start(self) -> State:
        return dict(zip(self.parameters, map(np.array, self.initial), strict=True))

    def _parameters(self, state: State) -> State:
        return {name: np.asarray(state[name], float)[..., None] for name in self.parameters}

    def _logp(self, frozen: Any, values: np.ndarray) -> np.ndarray:
        return frozen.logpmf(values) if self.is_discrete else frozen.logpdf(values)

    def expansion(self, state: State, working: Working, scores: Any, weight: Any) -> Expansion:
        # In single precision, the log-likelihood of a large count would be mostly rounding.
        scores, parameters = np.asarray(scores, float), self._parameters(state)
        value, gradient, curvature = self.derivatives(working.target, scores, **parameters)
        each = value, gradient, np.maximum(curvature, 1e-8 / self.score_sd**2)
        return Expansion(*(x * weight if self.columns else x for x in each))

    def predictive(self, state: State, scores: np.ndarray, weight: Any) -> Predictive:
        return GeneralPredictive(self, np.asarray(scores, float), self._parameters(state))

    def score_variance(self, state: State, usual: np.ndarray) -> Callable[[Any], np.ndarray]:
        """Return the doubt of a score that gives an error sd, on pairs with ``usual`` scores.

        To first order, ``error**2 = Var(rating | score) + slope**2 * Var(score)``.
        """
        parameters = self._parameters(state)
        noise = self.frozen(usual, **parameters).var().mean()
        squares = np.mean(self._slope(usual, parameters) ** 2)
        return lambda error: np.clip((error**2 - noise) / squares, 0, self.score_sd**2)

    def of_point_fit(self, state: State, scores: np.ndarray, variance: Any) -> Predictive:
        """Return a point fit's predictive. Its scores have a ``variance``, and its mean is kept."""
        parameters = self._parameters(state)
        nodes = scores + np.sqrt(variance) * ndtri((np.arange(_POINTS)[:, None] + 0.5) / _POINTS)
        for _ in range(4):  # Newton's method
            excess = self.mean(nodes, **parameters).mean(0) - self.mean(scores, **parameters)
            slope = self._slope(nodes, parameters).mean(0)
            nodes -= excess * slope / (slope**2 + 1e-200)
        return GeneralPredictive(self, nodes, parameters)

    def _slope(self, scores: np.ndarray, parameters: State) -> np.ndarray:
        step = 1e-3 * self.score_sd
        above, below = (self.mean(scores + x, **parameters) for x in (step, -step))
        return (above - below) / (2 * step)

    def rough_scores(self, ratings: np.ndarray) -> np.ndarray:
        return np.interp(ratings, self.knots, self.knot_scores)

    def mean(self, score: np.ndarray, **parameters: Any) -> np.ndarray:
        """Return the expected rating. Overriding this saves SciPy's checks."""
        return self.frozen(score, **parameters).mean()

    def fitted(self, state: Any, scores: Any) -> Any:
        if isinstance(state, dict):
            return self.mean(scores, **self._parameters(state))
        rating = self.distribution(scores, **{name: state[name] for name in self.parameters})
        mean = symbolic_mean(rating)
        return pm.distributions.distribution.support_point(rating) if mean is None else mean

    def for_summary(self, sizes: State, gain: np.ndarray) -> State:
        return {f"{name}_of_{self.scale_name}": size for name, size in sizes.items()}

    def log_density(self, state: State, ratings: np.ndarray, scores: Any, weight: Any) -> float:
        return self.log_likelihood(state, ratings, scores, weight)(self._parameters(state))

    def log_likelihood(
        self, state: State, ratings: np.ndarray, scores: Any, weight: Any, variance: Any = 0.0
    ) -> LogLikelihood:
        scores = np.asarray(scores, float)
        # Two points average over a score's uncertainty, without which a point fit sees no noise.
        nodes = [scores + x * np.sqrt(variance) for x in (-1, 1)] if np.any(variance) else [scores]
        values, counts = np.unique_counts(ratings)
        if np.ndim(weight):
            counts = np.bincount(values.searchsorted(ratings), weight)
        return partial(self._total, ratings, weight, nodes, values, counts)

    def _total(
        self,
        ratings: Any,
        weight: Any,
        nodes: list[Any],
        values: Any,
        counts: Any,
        parameters: State,
    ) -> float:
        """The terms that `derivatives` leaves out are worked out once for each distinct rating."""
        centre = np.full(len(values), self.centre)
        with np.errstate(all="ignore"):
            rest = self._logp(self.frozen(centre, **parameters), values)
            rest -= self.derivatives(values, centre, **parameters).value
            each = (self.derivatives(ratings, x, **parameters).value for x in nodes)
            total = np.mean([np.sum(weight * x) for x in each])
        return float(
            np.nan_to_num(total + counts @ np.nan_to_num(rest, posinf=0, neginf=0), nan=-np.inf)
        )

    def update(
        self, state: State, log_likelihood: LogLikelihood, count: int, rng: Any, exact: bool
    ) -> State:
        prior, width = self._prior, min(4.0, 60 / np.sqrt(count))
        free = prior.free([state[name] for name in self.parameters])

        def log_density(k: int, value: float) -> float:
            free[k] = value
            log_prior, *parameters = prior.at(free)
            return log_prior + log_likelihood(dict(zip(self.parameters, parameters, strict=True)))

        for k, now in enumerate(free.tolist()):
            own_rng = rng if exact else None  # the mode is a quicker way to the posterior
            free[k] = update_scalar(
                partial(log_density, k), now, (now - 3, now + 3), width, own_rng
            )
        return dict(zip(self.parameters, map(np.array, prior.at(free)[1:]), strict=True))

    @cached_property
    def _prior(self) -> "_Unconstrained":
        return _Unconstrained(self.parameter_priors())

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_prior"}


def _registered(model: Any, priors: dict[str, Any]) -> dict[str, Any]:
    """Add a fresh copy of each distribution to a PyMC model."""
    fresh = pm.distributions.shape_utils.change_dist_size
    return {name: model.register_rv(fresh(x, ()), name) for name, x in priors.items()}


def symbolic_mean(rating: Any) -> Any:
    """Return a PyMC distribution's mean, or None if PyMC has no formula for it."""

    try:
        return import_module("pymc.distributions.moments").mean(rating)
    except (NotImplementedError, pm.exceptions.UndefinedMomentException):
        return None


class _Unconstrained:
    """Some numbers' prior, on the scale on which PyMC frees them of their bounds."""

    def __init__(self, priors: dict[str, Any]) -> None:
        with pm.Model(model=None) as model:
            natural = list(_registered(model, priors).values())
        numbers = [x.type() for x in natural]
        free = [
            y
            if (transform := model.rvs_to_transforms[x]) is None
            else transform.forward(y, *x.owner.inputs)
            for x, y in zip(natural, numbers, strict=True)
        ]
        points = map(pm.distributions.distribution.support_point, natural)
        self.support_point = [float(x) for x in _interpreted([], list(points))()]
        self._free = _interpreted(numbers, free)
        self._at = _interpreted(
            model.value_vars, [model.logp(), *model.replace_rvs_by_values(natural)]
        )

    def free(self, natural: Any) -> np.ndarray:
        return np.array(self._free(*natural), float)

    def at(self, free: np.ndarray) -> list[Any]:
        """Return the log density of the free numbers, and then each natural one."""
        return self._at(*free)


def _interpreted(inputs: list[Any], outputs: list[Any]) -> Callable[..., Any]:
    """Return a function that chains can share. PyTensor's own keeps its arguments in itself."""
    options, lock = {"mode": "FAST_COMPILE", "on_unused_input": "ignore"}, Lock()
    with compiling:
        function = pm.pytensorf.compile(inputs, outputs, **options)

    def call(*arguments: Any) -> Any:
        with lock:
            return function(*arguments)

    return call


@dataclass(frozen=True)
class GeneralPredictive(Predictive):
    """`cdf` and `quantile` spread a whole number's probability evenly over the unit around it.

    Intervals of whole numbers would cover far more than they claim.
    """

    family: General
    scores: np.ndarray
    parameters: State

    @cached_property
    def expected(self) -> np.ndarray:  # type: ignore[override]
        return self.family.mean(self.scores, **self.parameters)

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, State]:
        ranks = (np.arange(count := min(_NODES, len(self.scores))) + 0.5) * len(self.scores) / count
        draws = np.argsort(self.scores, axis=0)[ranks.astype(int)]
        parameters = {
            x: np.broadcast_to(y, (len(self.scores), 1))[draws, 0]
            for x, y in self.parameters.items()
        }
        return np.take_along_axis(self.scores, draws, 0), parameters

    def _at(self, pairs: Any = slice(None)) -> Any:
        scores, parameters = self._nodes
        return self.family.frozen(
            scores[:, pairs], **{x: y[:, pairs] for x, y in parameters.items()}
        )

    def sd(self) -> np.ndarray:
        return np.sqrt(self.expected.var(0) + self._at().var().mean(0))

    def cdf(self, values: np.ndarray, pairs: Any = slice(None)) -> np.ndarray:
        frozen = self._at(pairs)
        if not self.family.is_discrete:
            return frozen.cdf(values).mean(0)
        whole = np.round(values)
        return np.mean(frozen.cdf(whole) - (whole + 0.5 - values) * np.exp(frozen.logpmf(whole)), 0)

    def quantile(self, probability: float) -> np.ndarray:
        # Cantelli's inequality brackets a quantile.
        mean, sd = self.mean(), self.sd() + 0.5 * self.family.is_discrete
        odds = np.sqrt(probability / (1 - probability))
        found = elementwise.find_root(
            lambda z, at: self.cdf(mean[at] + z * sd[at], at) - probability,
            (-0.5 - 1.5 / odds, 0.5 + 1.5 * odds),
            args=(np.arange(len(mean)),),
            tolerances={"fatol": 1e-4, "xatol": 1e-6},
        )
        return mean + found.x * sd

    def log_likelihood(self, values: np.ndarray, levels: Levels) -> np.ndarray:
        logp = self.family._logp(self.family.frozen(self.scores, **self.parameters), values)
        if self.family.is_discrete or not isinstance(levels, np.ndarray):
            return logp
        return logp + np.log(np.gradient(levels))[nearest(levels, values)]  # the midpoint rule

    def level_probabilities(self, levels: np.ndarray) -> np.ndarray:
        """All draws count here, so that the chance of a 1 is the mean of zeros and ones."""
        frozen = self.family.frozen(self.scores, **self.parameters)
        edges = np.floor(boundaries(levels)) if self.family.is_discrete else boundaries(levels)
        return np.diff(np.column_stack([frozen.cdf(x).mean(0) for x in edges]), prepend=0, append=1)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.family.frozen(self.scores, **self.parameters).rvs(self.scores.shape, rng)
