"""Baselines that threshold the singular values of the whole matrix."""

from dataclasses import dataclass

from bayesmf.completion.base import Completion
from bayesmf.completion.descent import Solver
from bayesmf.completion.svt import WholeMatrix
from bayesmf.data import Ratings


@dataclass(frozen=True, kw_only=True)
class SVT(Completion):
    """Singular value thresholding: every singular value shrinks by the same amount.

    Minimises half the squared error plus lambda times the nuclear norm. This is the penalised
    form for noisy ratings, also known as Soft-Impute; Cai, Candès and Shen's own iteration aims
    to match the ratings exactly. An unknown id takes the mean row.

    Parameters
    ----------
    rank, penalty
        As in `WSNM`.
    """

    def _solver(self, ratings: Ratings) -> Solver:
        return WholeMatrix(ratings, self.rank, weighted=False)


@dataclass(frozen=True, kw_only=True)
class WNNM(Completion):
    """Weighted nuclear norm minimisation: large singular values shrink least.

    Minimises half the squared error plus lambda times a weighted sum of the singular values, with
    the weights of `WSNM`. An unknown id takes the mean row.

    Parameters
    ----------
    rank, penalty
        As in `WSNM`.
    """

    def _solver(self, ratings: Ratings) -> Solver:
        return WholeMatrix(ratings, self.rank, weighted=True)
