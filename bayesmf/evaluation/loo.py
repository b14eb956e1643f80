"""Leave-one-out scores of a posterior, by Pareto smoothed importance sampling."""

from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import log_softmax, logsumexp

from bayesmf.evaluation.held_out import Scores
from bayesmf.fit import estimates, scoring
from bayesmf.fit.record import Record
from bayesmf.model.likelihoods.predictive import Levels, Predictive

MIN_DRAWS = 50
_RATINGS_FOR_EFFICIENCY = 200

_EVEN = 0.1
"""Log weights within this of each other need no smoothing. Pareto k has no scale, and would
raise an alarm at the last digits of a censored rating that every draw is sure of."""


class Loo(NamedTuple):
    """``p`` is the effective number of parameters. Above ``good_k``, ``pareto_k`` is trouble."""

    scores: Scores
    p: float
    pareto_k: np.ndarray
    good_k: float


def loo(record: Record, rows: np.ndarray, levels: Levels) -> Loo:
    """Score these training ratings, each as if it had been left out."""
    train, draws = record.train, record.predictor.draws
    pairs, values = record.training_pairs[rows], train.values[rows]
    efficiency = _efficiency(record, rows[:: -(-len(rows) // _RATINGS_FOR_EFFICIENCY)])

    # The first call loads JAX if ArviZ has found it, which fails if two threads do so at once.
    logsumexp([0.0])

    def judge(predictive: Predictive, at: np.ndarray) -> estimates.Columns:
        # Leaving a rating out undoes the model's own likelihood, whatever it is then scored by.
        own = predictive.log_likelihood(values[at], None).astype(float)
        weights, k = log_softmax(-own.T, axis=1), np.zeros(len(at))
        if (uneven := np.ptp(own, axis=0) > _EVEN).any():
            smoothed = array_stats.psislw(own.T[uneven], r_eff=efficiency, axis=-1)
            weights[uneven], k[uneven] = smoothed
        return {
            "log": logsumexp(weights + predictive.log_likelihood(values[at], levels).T, axis=1),
            "mean": np.sum(np.exp(weights) * predictive.expected.T, axis=1),
            "fitted": predictive.log_score(values[at], levels),
            "k": k,
        }

    columns = estimates.over_predictive(record, pairs, judge)
    alone = np.minimum(*record.counts_of(pairs)) == 1
    error = scoring.clipped_error(columns["mean"], values, train.scale)
    scores = Scores(columns["log"], error, int(alone.sum()))
    p = np.sum(columns["fitted"] - columns["log"])
    return Loo(scores, p, columns["k"], min(1 - 1 / np.log10(draws), 0.7))


def _efficiency(record: Record, rows: np.ndarray) -> float:
    """Return the effective share of the draws. ArviZ would ask the factors, which rotate."""
    chains = record.predictor.groups()["posterior"].sizes["chain"]
    expected = record.predictor.predictive(record.training_pairs[rows]).expected
    by_chain = expected.T.astype(float).reshape(len(rows), chains, -1)
    share = np.mean(array_stats.ess(by_chain, method="mean")) / len(expected)
    return float(np.fmin(share, 1))
