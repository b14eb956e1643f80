"""A likelihood that the user writes in PyMC, from which all else is derived."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib import import_module
from threading import Lock
from typing import Any

import numpy as np

from bayesmf.errors import DataError
from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.general import General, symbolic_mean
from bayesmf.model.parts import KINDS, pm, pt
from bayesmf.runtime.threads import compiling

GIVEN: ContextVar["Likelihood | None"] = ContextVar("likelihood", default=None)
"""The one that `load` was given, while it reads a file."""

FUNCTION = "user's function"
"""The kind of part that stands for a `Likelihood` in a file."""

_TAKEN = (
    r"(user|item|noise|time|context)(_.*)?|offset|rating.*|score|chain|draw|obs|factor|cutpoints"
)
_SIMULATIONS = 20_000


class Likelihood:
    """Any PyMC distribution of a rating given its score, for a model's ``likelihood=``.

    The score is ``offset + b_i + c_j + u_i . v_j``, and can be any real number, so your function
    holds the link. The priors on the score are sized to suit it and your ratings. A file holds no
    code, so `load` must be given the likelihood again.

    Parameters
    ----------
    distribution : callable
        Takes the score and then each parameter by name, and returns a distribution of one number,
        from its ``dist``.
    **priors : PyMC distributions
        The prior of each parameter, from its ``dist``. A parameter is one continuous number.

    Examples
    --------
    >>> import bayesmf as bmf, pymc as pm
    >>> own = bmf.Likelihood(
    ...     lambda score, shape: pm.Gamma.dist(shape, shape / pm.math.exp(score)),
    ...     shape=pm.HalfNormal.dist(5),
    ... )
    >>> bmf.AdaptivePMF(likelihood=own).likelihood
    Likelihood(Gamma, shape)
    """

    def __init__(self, distribution: Callable[..., Any], /, **priors: Any) -> None:
        for name, prior in priors.items():
            if re.fullmatch(_TAKEN, name):
                raise DataError(f"The model has its own use for the name {name!r}. Choose another.")
            if not _is_distribution(prior) or prior.ndim or prior.dtype != "float64":
                raise DataError(
                    f"{name} needs the prior of one continuous number, such as "
                    f"pm.HalfNormal.dist(1), not {prior!r}."
                )
        self.distribution, self.priors = distribution, priors
        try:
            with pm.Model(model=None):
                rating = self._graph[2]
        except TypeError as error:
            raise DataError(
                f"The likelihood must be a function of the score and of {list(priors)}: {error}"
            ) from error
        if not _is_distribution(rating) or rating.ndim != 1:
            raise DataError(
                "The likelihood's function must return the distribution of one number for each "
                "score, from its dist, such as pm.Poisson.dist(pm.math.exp(score))."
            )
        self._is_discrete = not rating.dtype.startswith("float")
        with compiling:
            self._check_link()

    def _check_link(self) -> None:
        score, parameters, rating = self._graph
        typical = pm.distributions.distribution.support_point
        given = {
            x: np.full(3, typical(self.priors[name]).eval(mode="FAST_COMPILE"), float)
            for name, x in parameters.items()
        }
        try:
            logp = pm.logp(rating, pt.ones_like(score, dtype=rating.dtype))
            given[score] = np.array([-5, 0.5, 5])
            logp.eval(given, mode="FAST_COMPILE", on_unused_input="ignore")
        except pm.logprob.utils.ParameterValueError as error:
            raise DataError(
                f"{self} needs {error}. Give the score a link, such as pm.math.exp(score), and "
                "each parameter a prior that keeps it valid."
            ) from error
        except (AssertionError, TypeError, ValueError) as error:
            raise DataError(
                "The likelihood's function must suit any number of scores, so it cannot hold an "
                "array, such as one of exposures. Give those as context."
            ) from error
        except NotImplementedError as error:
            raise DataError(f"PyMC has no logp for {self}.") from error

    def __repr__(self) -> str:
        op = self._graph[2].owner.op
        return f"Likelihood({', '.join([getattr(op, '_print_name', [op.name])[0], *self.priors])})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, (self.distribution, self.priors)  # without its compiled code

    @cached_property
    def _graph(self) -> tuple[Any, dict[str, Any], Any]:
        score, parameters = pt.dvector("score"), {name: pt.dvector(name) for name in self.priors}
        return score, parameters, self.distribution(score, **parameters)

    @lru_cache(maxsize=32)  # noqa: B019
    def _compiled(self, what: str) -> tuple[Any, Lock]:
        """Return a function of values, scores and parameters, or None if PyMC has no formula."""
        (score, parameters, rating), value = self._graph, pt.dvector("value")
        try:
            outputs = [rating]
            if what == "expansion":
                logp = pm.pytensorf.rewrite_pregrad(pm.logp(rating, value.astype(rating.dtype)))
                flat = {"disconnected_inputs": "ignore"}
                gradient = pt.grad(logp.sum(), score, **flat)
                outputs = [logp, gradient, _compilable(-pt.grad(gradient.sum(), score, **flat))]
            elif what == "cdf":
                outputs = [pt.exp(pm.logcdf(rating, value.astype(rating.dtype)))]
            elif what == "mean":
                outputs = [symbolic_mean(rating)]
        except NotImplementedError as error:
            if what == "expansion":
                raise DataError(
                    f"PyTensor cannot differentiate {self} twice in the score."
                ) from error
            outputs = [None]
        if outputs[0] is None:
            return None, Lock()
        inputs = [value, score, *parameters.values()]
        # PyMC's checks would make every rating impossible as soon as one score overflowed.
        with compiling, pm.Model(check_bounds=False, model=None):
            return pm.pytensorf.compile(inputs, outputs, on_unused_input="ignore"), Lock()

    def _call(
        self, what: str, value: Any, score: Any, parameters: dict[str, Any], rng: Any = None
    ) -> Any:
        """Return a list of arrays, for arguments that broadcast, or None."""
        function, lock = self._compiled(what)
        if function is None:
            return None
        arrays = np.broadcast_arrays(value, score, *(parameters[name] for name in self.priors))
        with lock:  # a compiled function keeps its arguments in itself
            for generator in function.get_shared() if rng else ():
                if isinstance(generator.get_value(borrow=True), np.random.Generator):
                    generator.set_value(rng.spawn(1)[0], borrow=True)
            found = function(*(np.array(x, float).ravel() for x in arrays))
        return [x.reshape(arrays[0].shape) for x in found]


def _compilable(curvature: Any) -> Any:
    """numba leaves the trigamma function to Python, and a curvature can do with its series."""
    rewriting = import_module("pytensor.graph.rewriting.basic")

    @rewriting.node_rewriter([pt.tri_gamma])
    def series(_: Any, node: Any) -> list[Any]:
        x = node.inputs[0]
        y = 1 / (x + np.float64(1))
        return [(1 / x**2 + y + y**2 / 2 + y**3 / 6).astype(node.out.dtype)]

    rewrite = import_module("pytensor.graph").rewrite_graph
    return rewrite(curvature, include=(), custom_rewrite=rewriting.dfs_rewriter(series))


def _is_distribution(value: Any) -> bool:
    op = getattr(getattr(value, "owner", None), "op", None)
    return isinstance(op, pm.logprob.abstract.MeasurableOp) and value.name is None


def _remade(distribution: Callable[..., Any], priors: dict[str, Any]) -> Likelihood:
    return Likelihood(distribution, **priors)


def given_again(text: str) -> Likelihood:
    """Return the likelihood that `load` was given, for the one that a file names."""
    if repr(given := GIVEN.get()) != text or given is None:
        raise DataError(
            f"This model has a likelihood of your own, {text}, and a file holds no code. "
            "Give the same one again, as bmf.load(path, likelihood=own)."
        )
    return given


KINDS[FUNCTION] = given_again


@dataclass(frozen=True, eq=False, kw_only=True)
class Own(General):
    """The family of a `Likelihood`. PyTensor differentiates it, and PyMC predicts from it.

    ``fingerprint`` is its log density and its priors' at some points, by which another is noticed.
    """

    kind, _title = "own", "Your likelihood"
    given: Likelihood
    fingerprint: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        vars(self).update(parameters=tuple(self.given.priors), is_discrete=self.given._is_discrete)
        if not len(self.knots) or (self.fingerprint and GIVEN.get() is None):
            return
        some = slice(None, None, 1 + len(self.knots) // 5)
        scores = self.centre + self.knot_scores[some] / 2
        found = self.derivatives(self.knots[some], scores, **self.start()).value
        found = np.r_[
            found, [self._prior.at(np.full(len(self.initial), x))[0] for x in (-1.0, 1.0)]
        ]
        if self.fingerprint and not np.allclose(found, self.fingerprint, rtol=1e-6):
            raise DataError("This likelihood is not the one that the model was fitted with.")
        vars(self)["fingerprint"] = tuple(found.tolist())

    def saved(self) -> dict[str, Any]:
        return super().saved() | {"given": {"kind": FUNCTION, "text": repr(self.given)}}

    def parameter_priors(self) -> dict[str, Any]:
        return self.given.priors

    def distribution(self, score: Any, **parameters: Any) -> Any:
        return self.given.distribution(score, **parameters)

    def frozen(self, score: np.ndarray, **parameters: Any) -> "_Frozen":
        return _Frozen(self, score, parameters)

    def derivatives(self, ratings: np.ndarray, score: np.ndarray, **parameters: Any) -> Expansion:
        """Where it is not concave, the gradient's square stands in, whose mean is the same."""
        value, gradient, curvature = self.given._call("expansion", ratings, score, parameters)
        return Expansion(value, gradient, np.where(curvature > 0, curvature, gradient**2))

    @lru_cache(maxsize=8)  # noqa: B019
    def simulated(self, parameters: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return a grid of scores, and sorted ratings that are simulated at each."""
        grid = self.centre + self.score_sd * np.sinh(np.linspace(-2.5, 2.5, 101))
        named, zeros = dict(zip(self.parameters, parameters, strict=True)), np.zeros(_SIMULATIONS)
        each = [
            self.given._call("draw", zeros, x, named, np.random.default_rng(0))[0] for x in grid
        ]
        return grid, np.sort(each, axis=1)


@dataclass(frozen=True)
class _Frozen:
    """As much of a SciPy distribution as a predictive needs.

    What PyMC has no formula for is interpolated between simulations at typical parameters.
    """

    family: Own
    score: np.ndarray
    parameters: dict[str, Any] = field(default_factory=dict)

    def _call(self, what: str, value: Any = 0.0, rng: Any = None) -> Any:
        found = self.family.given._call(what, value, self.score, self.parameters, rng)
        return found and found[0]

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        return self.family.simulated(
            tuple(float(f"{np.median(x):.2g}") for x in self.parameters.values())
        )

    def logpdf(self, values: np.ndarray) -> np.ndarray:
        return self._call("expansion", values)

    logpmf = logpdf

    def rvs(self, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return self._call("draw", np.zeros(size), rng)

    def mean(self) -> np.ndarray:
        if (exact := self._call("mean")) is not None:
            return exact
        grid, ratings = self._table
        return np.interp(self.score, grid, ratings.mean(1))

    def var(self) -> np.ndarray:
        grid, ratings = self._table
        return np.interp(self.score, grid, ratings.std(1)) ** 2

    def cdf(self, values: np.ndarray) -> np.ndarray:
        if (exact := self._call("cdf", values)) is not None:
            return exact
        grid, ratings = self._table
        values, at = np.broadcast_arrays(values, np.interp(self.score, grid, np.arange(len(grid))))
        below = np.zeros(values.shape)
        for k, row in enumerate(ratings):
            near = np.abs(at - k) < 1
            below[near] += (1 - np.abs(at[near] - k)) * row.searchsorted(values[near], "right")
        return below / _SIMULATIONS
