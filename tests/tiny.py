"""Every prior, link and likelihood on a problem small enough to check exactly."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode, optdb
from pytensor.graph import rewrite_graph, vectorize_graph

import bayesmf as bmf
from bayesmf.data.pairs import Pairs
from bayesmf.inference.objective import Transforms
from bayesmf.model.context import Periods
from bayesmf.model.declaration import build
from tests.extensions.likelihood import Slips
from tests.extensions.mean import ClannishPMF
from tests.extensions.prior import CentredPMF
from tests.extensions.term import DriftingPMF


@dataclass(frozen=True, kw_only=True)
class NoisyPMF(bmf.PMF):
    """`HierarchicalPMF`'s noise and jitter, with priors that are quick to check."""

    _has_individual_noise = True


@dataclass(frozen=True, kw_only=True)
class InformedPMF(bmf.AdaptivePMF):
    """With features, a covariate that is constant for an item, and the users' periods."""

    def _model(self, train):
        films = pd.DataFrame({"year": [1, 4, 2, None], "genre": [["a"], ["a", "b"], ["b"], None]})
        train = replace(train.with_features(items=films), context={"price": train.item_index**0.5})
        periods = Periods.of("periods", Pairs.of(train, ["time"]), "user", 0.6)
        return super()._model(train).with_effect(periods, sd=0.5)


GAMMA = bmf.Likelihood(
    lambda score, shape: pm.Gamma.dist(shape, shape / pm.math.exp(score)),
    shape=pm.LogNormal.dist(1.5, 0.5),
)
PENALTIES = {"rank": 2, "lambda_user": 0.3, "lambda_item": 0.2}
PAPER = {"rank": 2, "link": "logistic", "biases": False, "lambda_user": 0.03, "lambda_item": 0.02}

BUILT_IN = {
    "fixed": bmf.PMF(**PENALTIES),
    "fixed-logistic": bmf.PMF(**PAPER, count_power=0),
    "history": bmf.ConstrainedPMF(rank=2, lambda_user=0.4, lambda_item=0.3, lambda_similarity=0.5),
    "spherical-logistic": bmf.AdaptivePMF(rank=2, prior="spherical", link="logistic"),
    "diagonal": bmf.AdaptivePMF(rank=2),
    "full": bmf.AdaptivePMF(rank=2, prior="full"),
    "mixture": bmf.AdaptivePMF(rank=2, prior="mixture", components=2),
    "hierarchical": bmf.HierarchicalPMF(rank=2, likelihood="normal"),
    "ordinal": bmf.HierarchicalPMF(rank=2, likelihood="ordinal"),
    "student": NoisyPMF(**PENALTIES, likelihood="student"),
    "informed": InformedPMF(rank=2, prior="spherical"),
    "censored": NoisyPMF(**PENALTIES, likelihood="censored"),
    "lognormal": NoisyPMF(**PENALTIES, likelihood="lognormal"),
    "informed-poisson": InformedPMF(rank=2, prior="spherical", likelihood="poisson"),
    "negative_binomial": bmf.PMF(**PENALTIES, likelihood="negative_binomial"),
    "bernoulli": bmf.AdaptivePMF(rank=2, likelihood="bernoulli"),
    "own": bmf.PMF(**PENALTIES, likelihood=GAMMA),
}
MODELS = BUILT_IN | {
    "weighted": NoisyPMF(**PENALTIES),
    "weighted-counts": bmf.PMF(**PENALTIES, likelihood="negative_binomial"),
    "new-likelihood": DriftingPMF(**PENALTIES, likelihood=Slips.kind, biases=False),
    "new-term": DriftingPMF(**PAPER),
    "new-mean": ClannishPMF(rank=2, prior="mixture", components=2),
    "new-prior": CentredPMF(rank=2),
}

_ = np.nan
RATINGS = bmf.Ratings.from_dense(
    [[5, 4, 1, 2], [4, 5, 2, _], [1, _, 5, _], [3, _, _, _], [2, 3, 4, _]]
).with_withheld([(3, 1), (5, 0), (5, 2)])
RATINGS = replace(RATINGS, times=np.sin(np.arange(len(RATINGS))))


def ratings_of(name):
    """Return the ratings, in a form that the model's likelihood can give."""
    if name == "bernoulli":
        return replace(RATINGS, values=1.0 * (RATINGS.values > 3), scale=(0.0, 1.0))
    if name.startswith("weighted"):
        return replace(RATINGS, weights=np.resize([0.3, 1, 4.0], len(RATINGS)))
    return RATINGS


class Density:
    """A model's own ``logp``. It is interpreted, since compiling it would take far longer."""

    def __init__(self, name):
        self.model = MODELS[name]._model(ratings_of(name))
        self.declared = build(self.model)
        self.names = [rv.name for rv in self.declared.free_RVs]
        self.transforms = Transforms(self.declared, self.names)

    @cached_property
    def _terms(self):
        terms = [x.sum() for x in self.declared.logp(jacobian=False, sum=False)]
        return interpreted(self.declared.value_vars, terms)

    def without_jacobian(self, state):
        return float(sum(self._terms(*self.transforms.to_point(state).values())))

    def gradients(self, states):
        """Return each variable's unconstrained values in many states, and logp's gradient there."""
        declared, free = self.declared, self.declared.value_vars
        logp = sum(x.sum() for x in pm.pytensorf.rewrite_pregrad(declared.logp(sum=False)))
        # As plain indexing, our own Ops take all the states at once.
        logp = rewrite_graph(logp, include=(), custom_rewrite=optdb["bayesmf_gathered"])
        stacks, points = [], []
        for rv, value in zip(declared.free_RVs, free, strict=True):
            stacks.append(pt.tensor(shape=(None, *value.type.shape)))
            natural = pt.as_tensor(np.array([state[rv.name] for state in states], float))
            if transform := declared.rvs_to_transforms[rv]:
                one = rv.type()
                natural = vectorize_graph(transform.forward(one, *rv.owner.inputs), {one: natural})
            points.append(natural)
        points = interpreted([], points)()
        gradients = vectorize_graph(pytensor.grad(logp, free), dict(zip(free, stacks, strict=True)))
        found = interpreted(stacks, gradients)(*points)
        return self._named(points), self._named(found)

    def _named(self, stacks):
        return {x: y.reshape(len(y), -1) for x, y in zip(self.names, stacks, strict=True)}


def interpreted(inputs, outputs):
    return pytensor.function(inputs, outputs, mode=Mode("py", "merge"), on_unused_input="ignore")


density = cache(Density)


@cache
def prior_draws(name, draws=3):
    """Return states that PyMC draws from the prior, each with ratings simulated from it."""
    declared = density(name).declared
    rvs = [*declared.free_RVs, declared["rating"]]
    columns = pm.draw(rvs, draws=draws, random_seed=0, mode="FAST_COMPILE")
    return [
        {rv.name: np.asarray(x[k]) for rv, x in zip(rvs, columns, strict=True)}
        for k in range(draws)
    ]
