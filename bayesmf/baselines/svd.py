"""The PMF paper's baseline without a penalty."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bayesmf.data import Ratings
from bayesmf.model.model import Model
from bayesmf.presets.base import FactorModel
from bayesmf.presets.pmf import PMF


@dataclass(frozen=True, kw_only=True)
class SVD(FactorModel):
    """Least squares on the observed ratings: `PMF` with no penalty and no biases.

    Only stopping early keeps it from overfitting, so `fit` uses the paper's SGD and sets a tenth
    of the ratings aside unless it is given ``validation``. It has no prior to sample.

    Parameters
    ----------
    rank : int
    link : {"logistic", "identity"}
    """

    link: Literal["logistic", "identity"] = "logistic"

    _has_prior: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._as_pmf()  # checks the options

    def _as_pmf(self) -> PMF:
        return PMF(rank=self.rank, link=self.link, biases=False, lambda_user=0, lambda_item=0)

    def _model(self, train: Ratings) -> Model:
        return self._as_pmf()._model(train)
