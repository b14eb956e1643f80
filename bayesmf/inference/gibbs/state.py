"""Where a chain stands."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bayesmf.kernels.groups import add_by_group, outer_at
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.noise import side_weights
from bayesmf.model.means import MeanFunction
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.priors.base import Prior, RowPrior

SINGLE = np.float32


@dataclass
class ChainState:
    """A draw of every variable of a model, in ``values``, and what follows from them.

    A move that changes the values keeps ``mean_terms`` and ``sums`` true, or drops them. It reaches
    the ratings, and rows that may be users', through `each`, `total` and `summed`. Those run
    ``task(state, *arguments)`` wherever the rows of an axis lie, which here is here.

    Attributes
    ----------
    extra
        What the user's own term adds to each score.
    mean_terms
        Each block's `Prior.mean_term`.
    sums
        Those of `scores`, `weights`, `noise_weight` and the effects' share of the scores that are
        worked out.
    working
        The ratings given this sweep's latent variables.
    row_sums
        What `sum_rows` last found.
    accepted
        The share of the rows that moved in this sweep.
    """

    model: Model
    values: State
    extra: Any = 0
    mean_terms: State = field(default_factory=dict)
    sums: State = field(default_factory=dict)
    working: Working = Working(np.empty(0))  # noqa: RUF009
    row_sums: Any = None
    accepted: float = 0.0

    def copy(self) -> Self:
        """Return a state whose dicts can be changed."""
        values, mean_terms, sums = dict(self.values), dict(self.mean_terms), dict(self.sums)
        return replace(self, values=values, mean_terms=mean_terms, sums=sums)

    def lead(self, task: Callable[..., None], *arguments: Any) -> None:
        """Run a task that makes many calls of `each` and `total`, from near the rows."""
        task(self, *arguments)

    def each(self, axis: Axis, task: Callable[..., None], *arguments: Any) -> None:
        """Run a task that changes the state."""
        task(self, *arguments)

    def total(self, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Any:
        """Return a task's sum over the rows: a number, an array or a tuple of arrays."""
        return task(self, *arguments)

    def summed(self, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
        """Like `total`, for a task that returns a function whose results are such sums."""
        return task(self, *arguments)

    def sum_rows(
        self, side: Side, task: Callable[..., Any], *arguments: Any, mean_term: str = ""
    ) -> None:
        """Keep each row's sums where the row lies, as ``row_sums`` or a mean term."""
        if side is self.model.user:
            self.each(side, _keep_own, mean_term, task, *arguments)
        else:
            _keep(self, mean_term, self.total(self.model.user, task, *arguments))

    def whole(self) -> "ChainState":
        """Return the state with all its values in this process."""
        return self

    def plain(self) -> Self:
        """Leave only contiguous arrays, as a file gives back. Other forms can round otherwise."""
        self.values, self.mean_terms = (
            {name: np.asarray(x, order="C") for name, x in arrays.items()}
            for arrays in (self.values, self.mean_terms)
        )
        return self

    def mean_term(self, prior: Prior) -> Any:
        if prior.means and prior.block.name not in self.mean_terms:
            self.mean_terms[prior.block.name] = prior.mean_term(self.values)
        return self.mean_terms.get(prior.block.name, 0.0)

    def renew_mean_term(self, prior: Prior) -> None:
        """Work it out from the weights. Multiplying it would compound its errors."""
        name = prior.block.name
        self.sum_rows(
            self.model.user.named(prior.block.axis.name), _mean_term, name, mean_term=name
        )

    def share_of_mean(self, prior: Prior, mean: MeanFunction) -> np.ndarray:
        """Return one mean function's share of `mean_term`."""
        is_all = len(prior.means) == 1
        return self.mean_term(prior) if is_all else mean.design.times(mean.weights(self.values))

    def row_prior(self, prior: Prior, rng: Any = None) -> RowPrior:
        return prior.of_rows(self.values, self.mean_term(prior), rng)

    def deviations(self, prior: Prior) -> np.ndarray:
        """Return a block's rows less their `mean_term`."""
        rows = prior.rows(self.values)
        return rows - self.mean_term(prior) if prior.means else rows

    @property
    def scores(self) -> np.ndarray:
        if "scores" not in self.sums:
            self.sums["scores"] = self.model.products(self.values, SINGLE)
            if np.ndim(others := self.others):
                self.sums["scores"] += others
        return self.sums["scores"]

    @property
    def others(self) -> Any:
        """What the effects and the user's own term add to each score."""
        if not self.model.effects:
            return self.extra
        if "effects" not in self.sums:
            self.sums["effects"] = self.model.by_pair(self.values).astype(SINGLE)
        return self.sums["effects"] + self.extra if np.ndim(self.extra) else self.sums["effects"]

    @property
    def weights(self) -> np.ndarray:
        """The precision of each working target, under a likelihood with a noise."""
        if "weights" not in self.sums:
            overall = self.model.likelihood.precision(self.values) * self.working.weight
            self.sums["weights"] = np.full(len(self.model.ratings), overall, SINGLE)
            self.sums["weights"] *= self.noise_weight
        return self.sums["weights"]

    @property
    def noise_weight(self) -> Any:
        """The `Model.noise_weight`, in single precision."""
        noise = self.model.likelihood.noise
        if not (noise and noise.sides) and not self.model.likelihood.columns:
            return 1.0
        if "noise_weight" not in self.sums:
            own = [side_weights(self.values, x).astype(SINGLE) for x in self.model.sides]
            self.sums["noise_weight"] = outer_at(*own, *(x.index for x in self.model.sides))
            if np.ndim(self.model.weights):
                self.sums["noise_weight"] *= self.model.weights
        return self.sums["noise_weight"]

    def add_to_effect(self, name: str, step: np.ndarray, *, offset: bool = False) -> None:
        """Move an effect's coefficients. If that is ``offset``, another term makes up for it."""
        self.values[name] = self.values[name] + step
        for total in self.sums.keys() & ({"effects"} if offset else {"effects", "scores"}):
            add_by_group(self.sums[total], *self.model.effects[name], step)


def forget(at: ChainState, *names: str) -> None:
    """A task for `ChainState.each`, once a move has left some of its ``sums`` out of date."""
    for name in names:
        at.sums.pop(name, None)


def _mean_term(at: ChainState, name: str) -> np.ndarray:
    return at.model.prior_of[name].mean_term(at.values)


def _keep_own(at: ChainState, mean_term: str, task: Callable[..., Any], *arguments: Any) -> None:
    _keep(at, mean_term, task(at, *arguments))


def _keep(at: ChainState, mean_term: str, sums: np.ndarray) -> None:
    if mean_term:
        at.mean_terms[mean_term] = sums
    else:
        at.row_sums = sums
