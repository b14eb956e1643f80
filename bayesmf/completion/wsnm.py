"""Weighted Schatten-p norm minimisation."""

from dataclasses import dataclass
from typing import ClassVar

from bayesmf.completion.base import Completion
from bayesmf.completion.descent import Solver
from bayesmf.completion.palm import Palm
from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.runtime import options


@dataclass(frozen=True, kw_only=True)
class WSNM(Completion):
    """Weighted Schatten-p norm minimisation, by proximal alternating linearised minimisation.

    Predicts ``A[user] . B[item]``, with no biases. An unknown id takes the mean row. With ``f``
    half the squared error on the ratings and ``|A|_w`` a weighted sum of singular values, the
    objective is ``f + lambda/2 (|A|_w + |B|_w)`` for p = 1/2, and
    ``f + lambda/3 (2 |A|_w + |B|_F^2)`` for p = 2/3. The method is Pan and Hu's WSNM-PALM; these
    equations are reconstructed from its outline.

    Parameters
    ----------
    rank : int
        The most factors. The penalty removes those that the ratings do not support.
    penalty : float or "auto"
        Lambda, in a unit that follows the ratings' number and spread: 0.5 to 1 is usual.
        ``"auto"`` chooses it and the number of iterations on a slice of the training ratings,
        then fits all of them. It takes 0.7 if there are fewer than 100.
    p : {1/2, 2/3}
    accelerate : bool
        Whether to extrapolate and take longer steps, falling back on a plain step whenever the
        objective would rise. False is the paper's algorithm.

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, test = bmf.datasets.simulate().split(0.2, seed=0)
    >>> bool(bmf.WSNM().fit(train).score(test)["rmse"] < 0.8)
    True
    """

    p: float = 1 / 2
    accelerate: bool = True

    _is_baseline: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        options.choice("accelerate", self.accelerate, (True, False))
        if self.p not in (1 / 2, 2 / 3):
            raise DataError(
                f"p must be 1/2 or 2/3, written as that fraction, not {self.p!r}. The factored "
                "objective is defined for those two. For p = 1 use baselines.WNNM."
            )

    def _solver(self, ratings: Ratings) -> Solver:
        return Palm(ratings, self.rank, self.p)

    @property
    def _accelerated(self) -> bool:
        return self.accelerate
