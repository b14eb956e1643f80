"""The model, and its fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayesmf.baselines.margin.objective import MarginProblem
from bayesmf.baselines.stopping import stop_early
from bayesmf.data import Ratings
from bayesmf.data.feedback import training_ratings
from bayesmf.data.levels import levels_or_quantiles
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import ThresholdPredictor
from bayesmf.inference.iterations import Iterate
from bayesmf.inference.optimize.lbfgs import lbfgs
from bayesmf.inference.validation import Validation
from bayesmf.model.parts import State
from bayesmf.runtime import memory, options

_TOLERANCE = 0.003
_DIMS = {
    "user_factors": ("user", "factor"),
    "item_factors": ("item", "factor"),
    "item_bias": ("item",),
    "user_thresholds": ("user", "threshold"),
    "thresholds": ("threshold",),
}


@dataclass(frozen=True, kw_only=True)
class MaxMargin:
    """Maximum-margin matrix factorization (Rennie and Srebro, ICML 2005).

    A pair's score is ``x_ij = c_j + u_i . v_j``, and user ``i`` has a threshold
    ``t_ik = t_k - b_i + d_ik`` between levels ``k`` and ``k + 1``. The prediction is the level
    just above as many thresholds as the score reaches. It aims at the median rating, so judge it
    by MAE. L-BFGS minimises::

        sum_ij sum_k h(s_ijk (x_ij - t_ik)) / z
            + penalty / 2 * (sum_i sqrt(n_i) |u_i|^2 + sum_j sqrt(n_j) |v_j|^2)
            + |b|^2 + |c|^2 + 8 |d|^2

    ``s_ijk`` is 1 if the rating is above level ``k`` and -1 if not, ``n`` counts ratings, and
    ``z`` is the sd of the ratings' positions among the levels, or 1/2 if that is more. The smooth
    hinge ``h(m)`` is ``1/2 - m`` up to 0, then ``(1 - m)^2 / 2`` up to 1, then 0.

    Unlike the original, it has item biases, shrinks users' thresholds towards shared ones, and
    weights each row's penalty. An unknown id has zero factors and biases. Continuous ratings are
    rounded to 21 of their quantiles. In a list, items of one level are in order of score.

    Parameters
    ----------
    rank : int
    penalty : float
        On the factors.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate().split()
    >>> fit = bmf.baselines.MaxMargin().fit(train)
    >>> sorted(set(fit.predict(test)["mean"]))
    [1.0, 2.0, 3.0, 4.0, 5.0]
    """

    rank: int = 30
    penalty: float = 1.6

    def __post_init__(self) -> None:
        options.whole("rank", self.rank, high=options.MAX_RANK)
        options.number("penalty", self.penalty, 0, 10**12, ends=False)

    def fit(
        self,
        train: Any,
        *,
        seed: int | None = 0,
        validation: Any = None,
        progress: bool | None = None,
        max_iter: int = 300,
        patience: int | None = 30,
    ) -> Fit:
        """Minimise the objective. Ctrl-C returns the fit so far.

        Parameters
        ----------
        train : Ratings or DataFrame
        seed, validation, progress, patience
            As in `RBM.fit`.
        max_iter : int
            The most iterations of L-BFGS.

        Returns
        -------
        Fit
        """
        train, rng = training_ratings(train), options.generator(seed)
        levels = levels_or_quantiles(train)
        rows = len(train.users) + len(train.items)
        size = 8 * (20 * rows * (self.rank + len(levels)) + 4 * len(train) * len(levels))
        memory.room_for(size, f"A fit of rank {self.rank}", "Lower the rank.")

        def iterates(ratings: Ratings, held_out: Validation | None) -> Iterator[Iterate[State]]:
            problem = MarginProblem(ratings, levels, self.rank, self.penalty, rng)
            for vector, evaluation, converged in lbfgs(problem, _TOLERANCE):
                state, error = problem.state(vector), evaluation.squared_error / len(ratings)
                row = {"objective": evaluation.loss, "train_rmse": np.sqrt(error)}
                if held_out is not None:
                    row |= held_out.errors(_predictor(state, train, levels).mean(held_out.pairs))
                yield Iterate(state, row, "converged" if converged else None)

        stopped = stop_early(
            iterates,
            lambda state: _predictor(state, train, levels),
            train,
            validation,
            rng,
            label="MaxMargin",
            max_iter=max_iter,
            patience=patience,
            progress=progress,
        )
        return stopped.fit(_predictor(stopped.outcome.value, train, levels), train, self, "L-BFGS")


def _predictor(state: State, train: Ratings, levels: np.ndarray) -> ThresholdPredictor:
    point = xr.Dataset(
        {name: (dims, state[name]) for name, dims in _DIMS.items()},
        {"user": train.users, "item": train.items, "level": levels},
    )
    numbered = {dim: np.arange(point.sizes[dim]) for dim in ("factor", "threshold")}
    return ThresholdPredictor(point.assign_coords(numbered).expand_dims(chain=[0], draw=[0]))
