"""The PMF paper's baseline without a penalty."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bayesmf.data import Ratings
from bayesmf.model.spec import Spec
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

    _default_optimizer: ClassVar[str] = "sgd"
    _fits_sharded: ClassVar[bool] = False
    _has_prior: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._as_pmf()  # checks the options

    @property
    def _must_stop_early(self) -> bool:
        return True

    def _as_pmf(self) -> PMF:
        return PMF(rank=self.rank, link=self.link, biases=False, lambda_user=0, lambda_item=0)

    def _spec(self, train: Ratings) -> Spec:
        return self._as_pmf()._spec(train)
