"""Two new likelihoods: one that latent variables make Gaussian, and one that has only a logp."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import expit, log_ndtr

from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.likelihoods.general import General
from bayesmf.model.likelihoods.location_scale import LocationScale
from bayesmf.model.likelihoods.predictive import NormalPredictive

SHARE, WIDER = 0.1, 3.0


def mixed(usual, wide, xp=np):
    return xp.logaddexp(np.log(1 - SHARE) + usual, np.log(SHARE) + wide)


def logp(value, location, sd):
    return mixed(*(pm.logp(pm.Normal.dist(location, k * sd), value) for k in (1, WIDER)), pm.math)


def simulate(location, sd, size):
    return pm.Normal.dist(location, sd * WIDER ** pm.Bernoulli.dist(SHARE, size=size))


class SlipPredictive(NormalPredictive):
    def _log_cdf(self, z):
        return mixed(log_ndtr(z), log_ndtr(z / WIDER))

    def _cdf(self, z):
        return np.exp(self._log_cdf(z))

    def _log_pdf(self, z):
        return mixed(super()._log_pdf(z), super()._log_pdf(z / WIDER) - np.log(WIDER))

    def sd(self):
        return NormalPredictive(
            self.expected, self.noise * (1 + SHARE * (WIDER**2 - 1)) ** 0.5
        ).sd()

    def sample(self, rng):
        scale = WIDER ** (rng.random(self.expected.shape) < SHARE)
        return NormalPredictive(self.expected, self.noise * scale).sample(rng)


@dataclass(frozen=True, eq=False, kw_only=True)
class Slips(LocationScale):
    """One rating in ten has three times the noise."""

    kind = "slips"

    def observe(self, model, location, sd, **observed):
        pm.CustomDist("rating", location, sd, dist=simulate, logp=logp, **observed)

    def augment(self, state, ratings, location, sd, rng):
        squares = ((ratings - location) / sd) ** 2
        slip = expit(np.log(SHARE / (1 - SHARE) / WIDER) + squares * (1 - WIDER**-2) / 2)
        slip = slip if rng is None else rng.random(slip.shape) < slip
        return Working(ratings, 1 - slip * (1 - WIDER**-2))

    def around(self, state, location, sd):
        return SlipPredictive(location, sd)


@dataclass(frozen=True, eq=False, kw_only=True)
class Waits(General):
    """``rating ~ Exponential(mean=exp(score))``."""

    kind = "waits"

    def distribution(self, score):
        return pm.Exponential.dist(scale=pm.math.exp(score))

    def frozen(self, score):
        return stats.expon(scale=np.exp(score))

    def derivatives(self, ratings, score):
        ratio = ratings * np.exp(-score)
        return Expansion(-score - ratio, ratio - 1, ratio)
