"""Every prior, link and likelihood on a problem small enough to check exactly."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd
import pymc as pm

import bayesmf as bmf
from bayesmf.data.pairs import Pairs
from bayesmf.inference.graphs import INTERPRETED, Transforms
from bayesmf.model.context import Periods
from bayesmf.model.declaration import build
from tests.extensions.likelihood import Slips
from tests.extensions.mean import ClannishPMF
from tests.extensions.term import DriftingPMF


@dataclass(frozen=True, kw_only=True)
class NoisyPMF(bmf.PMF):
    """`HierarchicalPMF`'s noise and blur, with priors that are quick to compile."""

    def _joined(self, layout, priors):
        return super()._joined(layout, priors, row_noise=True)


@dataclass(frozen=True, kw_only=True)
class InformedPMF(bmf.AdaptivePMF):
    """With features, a covariate that is constant for an item, and the users' periods."""

    def _model(self, train):
        films = pd.DataFrame({"year": [1, 4, 2, None], "genre": [["a"], ["a", "b"], ["b"], None]})
        train = replace(train.with_features(items=films), context={"price": train.item_index**0.5})
        periods = Periods.of("periods", Pairs.of(train, ["time"]), "user", 0.6)
        return super()._model(train).with_effect(periods, sd=0.5)


PENALTIES = {"rank": 2, "lambda_user": 0.3, "lambda_item": 0.2}

BUILT_IN = {
    "fixed": bmf.PMF(**PENALTIES),
    "fixed-logistic": bmf.PMF(
        rank=2, link="logistic", biases=False, count_power=0, lambda_user=0.03, lambda_item=0.02
    ),
    "history": bmf.ConstrainedPMF(rank=2, lambda_user=0.4, lambda_item=0.3, lambda_similarity=0.5),
    "spherical-logistic": bmf.AdaptivePMF(rank=2, prior="spherical", link="logistic"),
    "diagonal": bmf.AdaptivePMF(rank=2),
    "full": bmf.AdaptivePMF(rank=2, prior="full"),
    "mixture": bmf.AdaptivePMF(rank=2, prior="mixture", components=2),
    "hierarchical": bmf.HierarchicalPMF(rank=2),
    "ordinal": bmf.HierarchicalPMF(rank=2, likelihood="ordinal"),
    "student": NoisyPMF(**PENALTIES, likelihood="student"),
    "informed": InformedPMF(rank=2, prior="spherical"),
    "censored": NoisyPMF(**PENALTIES, likelihood="censored"),
    "lognormal": NoisyPMF(**PENALTIES, likelihood="lognormal"),
}
MODELS = BUILT_IN | {
    "new-likelihood": DriftingPMF(**PENALTIES, likelihood=Slips.kind, biases=False),
    "new-term": DriftingPMF(
        rank=2, link="logistic", biases=False, lambda_user=0.03, lambda_item=0.02
    ),
    "new-mean": ClannishPMF(rank=2, prior="mixture", components=2),
}

_ = np.nan
RATINGS = bmf.Ratings.from_dense(
    [[5, 4, 1, 2], [4, 5, 2, _], [1, _, 5, _], [3, _, _, _], [2, 3, 4, _]]
).with_withheld([(3, 1), (5, 0), (5, 2)])
RATINGS = replace(RATINGS, times=np.sin(np.arange(len(RATINGS))))


class Density:
    """A model's own ``logp``, as a function of one vector of unconstrained values."""

    def __init__(self, name):
        self.spec = MODELS[name]._model(RATINGS)
        self.model = model = build(self.spec)
        self.transforms = Transforms(model, [rv.name for rv in model.free_RVs])

    @cached_property
    def _compiled(self):
        return pm.pytensorf.compile(self.model.value_vars, self.model.logp(), trust_input=True)

    @cached_property
    def _terms(self):
        terms = [x.sum() for x in self.model.logp(jacobian=False, sum=False)]
        return pm.pytensorf.compile(self.model.value_vars, terms, mode=INTERPRETED)

    @cached_property
    def _of_ratings(self):
        term = self.model.logp(self.model["rating"])
        options = {"mode": INTERPRETED, "on_unused_input": "ignore"}
        return pm.pytensorf.compile(self.model.value_vars, term, **options)

    def values(self, state):
        return [np.array(x, dtype=float) for x in self.transforms.to_point(state).values()]

    def without_jacobian(self, state):
        return float(sum(self._terms(*self.values(state))))

    def cost_of_blur(self, state):
        """Return how far the blur lowers the log density of the state's own ratings."""
        if not (blur := self.spec.likelihood.blur):
            return 0.0
        each, values = [], self.values(state)
        for size in (0.0, blur):
            pm.set_data({"jitter": size, "rating_data": state["rating"]}, model=self.model)
            each.append(float(self._of_ratings(*values)))
        pm.set_data({"rating_data": RATINGS.values}, model=self.model)
        return each[0] - each[1]

    def slopes(self, state, names):
        """Return the named variables' unconstrained values, and central differences of logp."""
        values, where, slopes = self.values(state), [], []
        for name, value in zip(self.transforms.value_names, values, strict=True):
            for at in np.ndindex(value.shape) if name in names else ():
                where.append(centre := value[at])
                ends = []
                for step in (1e-5, -1e-5):
                    value[at] = centre + step
                    ends.append(self._compiled(*values))
                value[at] = centre
                slopes.append((ends[0] - ends[1]) / 2e-5)
        return where, slopes


density = cache(Density)


@cache
def prior_draws(name, draws=1500):
    """Return states that PyMC draws from the prior, each with ratings simulated from it."""
    model = density(name).model
    rvs = [*model.free_RVs, model["rating"]]
    columns = pm.draw(rvs, draws=draws, random_seed=0, mode="FAST_COMPILE")
    return [
        {rv.name: np.asarray(x[k]) for rv, x in zip(rvs, columns, strict=True)}
        for k in range(draws)
    ]
