"""Learn from validation slices how much each signal says about a user's next choice."""

from dataclasses import fields
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from bayesmf.data import Ratings
from bayesmf.fit.choices.interactions import Interactions
from bayesmf.fit.choices.logit import Layers, LogitChoices
from bayesmf.inference.choices.associations import associate
from bayesmf.inference.choices.trials import Trials, run_trials
from bayesmf.runtime.threads import blocks, in_parallel, one_blas_thread

UNITS = 8
ITERATIONS = 80
PRIOR_MEANS = {"ease": 1.0, "neighbours": 0.2, "taste": 1.0, "popularity": 0.6}
"""The direct weights that hold when there are too few pairs to learn from. The others are 0."""

PRECISION = 30.0
"""Of the Gaussian prior on each weight, for standardised signals."""

_PIECES = 4


class Learned(NamedTuple):
    """``history`` has the loss at each iteration, and ``hidden`` counts the validation pairs.

    ``share`` is that of the users who were learned from.
    """

    choices: LogitChoices
    history: pd.DataFrame
    hidden: int
    share: float = 1.0


def fit_choices(train: Ratings, threshold: float | None, rng: np.random.Generator) -> Learned:
    """Weigh the signals on validation slices, and then find them again from all the pairs."""
    with one_blas_thread:
        trials = run_trials(train, rng)
        interactions = Interactions.of(train)
        associations = associate(train, interactions, rng)
        names = associations.signals(interactions[np.zeros(1, int)])
        prior = np.array([PRIOR_MEANS.get(name, 0.0) for name in names])
        layers, losses = _posterior_mode(trials, prior, rng)
    choices = LogitChoices(
        popularity=interactions.popularity,
        threshold=threshold,
        **{field.name: getattr(associations, field.name) for field in fields(associations)},
        **layers._asdict(),
    )
    history = pd.DataFrame({"iteration": np.arange(len(losses)) + 1, "loss": np.array(losses)})
    return Learned(choices, history, sum(int(block.chosen.sum()) for block in trials))


def _posterior_mode(
    trials: list[Trials], prior: np.ndarray, rng: np.random.Generator
) -> tuple[Layers, list[float]]:
    """Return layers for the signals as they come, and the loss for a pair at each iteration."""
    width, others = len(prior), np.zeros(UNITS * (len(prior) + 2))
    if not trials:
        return Layers.unpack(np.r_[prior, others], width), []
    pieces = [_joined(trials[at]) for at in blocks(len(trials), -(-len(trials) // _PIECES))]
    whole = _joined(pieces)
    centre, spread = whole.signals.mean(1), whole.signals.std(1, dtype=float).astype(np.float32)
    spread[spread < 1e-4] = 1
    pieces = [x._replace(signals=(x.signals - centre[:, None]) / spread[:, None]) for x in pieces]
    mean = np.r_[prior * spread, others]
    pairs = whole.chosen.sum()
    scale = pairs / np.sum(np.sqrt(_hidden_counts(whole)))  # the pairs' weights average 1

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        layers, offset = Layers.unpack(vector, width), vector - mean
        losses, slopes = zip(*in_parallel(lambda x: loss(x, layers), pieces), strict=True)
        value = scale * sum(losses) + PRECISION * offset @ offset / 2
        return value / pairs, (scale * sum(slopes) + PRECISION * offset) / pairs

    losses: list[float] = []
    found = minimize(
        objective,
        mean + np.r_[np.zeros(width), rng.normal(0, 0.3, len(others))],
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": ITERATIONS},
        callback=lambda intermediate_result: losses.append(intermediate_result.fun),
    )
    direct, hidden, bias, output = Layers.unpack(found.x, width)
    return Layers(
        direct / spread, hidden / spread, bias - hidden @ (centre / spread), output
    ), losses


def loss(trials: Trials, layers: Layers) -> tuple[float, np.ndarray]:
    """Return minus the log likelihood of the hidden pairs, and its gradient.

    Each of a user's ``n`` hidden pairs has the weight ``1 / sqrt(n)``, since a list is judged by
    the user and not by the pair. Dividing an item's odds by its chance of inclusion lets a
    shortlist stand for all the items, as in sampled softmax.
    """
    starts, counts = trials.sizes.cumsum() - trials.sizes, _hidden_counts(trials)
    utilities, units = layers.apply(trials.signals)
    utilities -= np.log(trials.inclusion)
    utilities -= np.repeat(np.maximum.reduceat(utilities, starts), trials.sizes)
    odds = np.exp(utilities)
    totals, weights = np.add.reduceat(odds, starts), counts**-0.5
    observed = trials.chosen * np.repeat(weights, trials.sizes)
    value = (weights * counts) @ np.log(totals, dtype=float) - observed @ utilities.astype(float)
    residual = odds * np.repeat(weights * counts / totals, trials.sizes) - observed
    inner = (1 - units**2) * residual
    slopes = (
        trials.signals @ residual,
        (layers.output[:, None] * (inner @ trials.signals.T)).ravel(),
        layers.output * inner.sum(1),
        units @ residual,
    )
    return value, np.concatenate(slopes, dtype=float)


def _hidden_counts(trials: Trials) -> np.ndarray:
    return np.add.reduceat(trials.chosen, trials.sizes.cumsum() - trials.sizes, dtype=np.float32)


def _joined(trials: list[Trials]) -> Trials:
    return Trials(*(np.concatenate(each, axis=-1) for each in zip(*trials, strict=True)))
