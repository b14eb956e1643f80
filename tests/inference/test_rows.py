"""Draws of whole rows, at ranks where one with few ratings takes another route."""

from unittest.mock import Mock

import numpy as np
import pytest

import bayesmf as bmf
from bayesmf.inference.gibbs import sweeps
from bayesmf.inference.gibbs.sides import draw_side
from bayesmf.inference.gibbs.state import Position
from bayesmf.inference.start import dispersed, start

# Most users have a few ratings, some have more than factors, and one has none.
RATINGS = bmf.datasets.simulate(users=60, items=150, ratings=500).with_withheld([(999, 0)])
MODELS = {
    "diagonal": bmf.HierarchicalPMF(rank=20),
    "full": bmf.AdaptivePMF(rank=20, prior="full"),
    "no biases": bmf.PMF(rank=16, biases=False),
}


def users_rows(spec, state):
    return np.column_stack([state[name] for name in spec.score.blocks("user")])


def exact(spec, at):
    """Return each user's conditional mean and covariance, by dense algebra in double precision."""
    (users, items), state = spec.layout.sides, at.values
    priors = [x.spread.conditional(state, at.shift(x)) for x in spec.priors_of(users)]
    rows, rank = users_rows(spec, state), spec.layout.rank
    design = np.column_stack([state["item_factors"], np.ones(items.size)])[:, : rows.shape[1]]
    errors, weights = at.working.target - spec.products(state), at.weights_of(spec)
    for i, row in enumerate(rows):
        prior = np.diag(np.concatenate([x.diagonal()[i] for x in priors]))
        prior[:rank, :rank] = priors[0].scale[i] * priors[0].precision[0]
        own = users.index == i
        x = design[items.index[own]]
        covariance = np.linalg.inv(prior + x.T * weights[own] @ x)
        pull = prior @ (np.concatenate([x.mean[i] for x in priors]) - row)
        yield row + covariance @ (pull + x.T @ (weights * errors)[own]), covariance


@pytest.mark.parametrize("sharpness", [1, 300])
@pytest.mark.parametrize("name", MODELS)
def test_a_draw_has_the_conditionals_mean_and_covariance(name, sharpness, monkeypatch):
    spec, rng = MODELS[name]._model(RATINGS), np.random.default_rng(0)
    users = spec.layout.user
    assert np.median(users.counts) < 8 < 20 < users.counts.max()
    at = Position(dispersed(spec, start(spec, rng), rng))
    at = sweeps.sweep(spec, sweeps.due(sweeps.moves(spec), 0), at, rng)
    at.values["noise_precision"], at.weights = sharpness * at.values["noise_precision"], None
    state, (means, covariances) = at.values, map(np.array, zip(*exact(spec, at), strict=True))

    def drawn(noise):
        """A draw is linear in its noise, so unit vectors give a root of its covariance."""
        fixed = Mock(
            standard_normal=lambda shape, dtype: np.broadcast_to(noise, shape).astype(dtype, "C")
        )
        monkeypatch.setattr(np.random, "default_rng", lambda _: fixed)
        at.values = dict(state)
        draw_side(spec, users, 0.0, at, rng, True)
        return users_rows(spec, at.values)

    centre, *others = map(drawn, np.eye(means.shape[1] + 1, means.shape[1], -1))
    whiten = np.linalg.inv(np.linalg.cholesky(covariances))
    root = whiten @ np.stack([x - centre for x in others], axis=-1)
    np.testing.assert_allclose(whiten @ (centre - means)[..., None], 0, atol=0.01)
    np.testing.assert_allclose(root @ root.mT - np.eye(means.shape[1]), 0, atol=0.01)


def test_biases_that_are_held_at_zero_do_not_upset_the_shortcuts():
    held = bmf.Priors(user_sd=1e-6, item_sd=1e-6, strength=1e6)
    fit = bmf.AdaptivePMF(rank=3, priors=held).sample(RATINGS, tune=50, draws=20, chains=1)
    assert fit.history["train_rmse"].max() < 1.2 * RATINGS.values.std()


@pytest.mark.parametrize("rank", [4, 30])
def test_ratings_without_noise_are_fitted_closely(rank):
    frame = bmf.datasets.simulate(users=80, items=50, ratings=1200).to_frame()
    users, items = np.random.default_rng(0).normal(size=(2, 100, 2))
    frame["rating"] = np.vecdot(users[frame["user"]], items[frame["item"]])
    model = bmf.AdaptivePMF(rank=rank, priors=bmf.Priors(noise_sd=1e-4))
    assert model.sample(frame, tune=200, draws=20, chains=1).history["train_rmse"].max() < 0.01
