"""Draws of whole rows, at ranks where one with few ratings takes another route."""

from unittest.mock import Mock

import numpy as np
import pytest

import bayesmf as bmf
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs import sides
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.start import dispersed, start
from bayesmf.model.conditionals import Expansion, Regression, RowSystem

# Most users have a few ratings, some have more than factors, and one has none.
RATINGS = bmf.datasets.simulate(users=60, items=150, ratings=500).with_withheld([(999, 0)])
MODELS = {
    "diagonal": bmf.HierarchicalPMF(rank=20, likelihood="normal"),
    "full": bmf.AdaptivePMF(rank=20, prior="full"),
    "no biases": bmf.PMF(rank=16, biases=False),
}


def after_a_sweep(preset):
    model, rng = preset._model(RATINGS), np.random.default_rng(0)
    at = ChainState(model, dispersed(model, start(model, rng), rng))
    return gibbs.sweep(gibbs.due(gibbs.moves(model), 0), at, rng)


def users_rows(at):
    return np.column_stack([at.values[name] for name in at.model.score.blocks("user")])


def regressions(at):
    """Yield each user's row, their prior's mean and precision, their ratings and their design."""
    (users, items), rank = at.model.sides, at.model.score.rank
    priors, rows = [at.row_prior(x) for x in at.model.priors_of(users)], users_rows(at)
    design = np.column_stack([at.values["item_factors"], np.ones(items.size)])[:, : rows.shape[1]]
    for i, row in enumerate(rows):
        precision = np.diag(np.concatenate([x.diagonal()[i] for x in priors]))
        precision[:rank, :rank] = priors[0].scale[i] * priors[0].precision[0]
        own, mean = users.index == i, np.concatenate([x.mean[i] for x in priors])
        yield row, mean, precision, own, design[items.index[own]]


def exact(at):
    """Yield each user's conditional mean and covariance, by dense algebra in double precision."""
    errors = at.working.target - at.model.scores(at.values)
    for row, mean, prior, own, x in regressions(at):
        covariance = np.linalg.inv(prior + x.T * at.weights[own] @ x)
        gradient = prior @ (mean - row) + x.T @ (at.weights * errors)[own]
        yield row + covariance @ gradient, covariance


@pytest.mark.parametrize("sharpness", [1, 300])
@pytest.mark.parametrize("name", MODELS)
def test_a_draw_has_the_conditionals_mean_and_covariance(name, sharpness, monkeypatch):
    at = after_a_sweep(MODELS[name])
    assert np.median(at.model.user.counts) < 8 < 20 < at.model.user.counts.max()
    at.values["noise_precision"], at.sums = sharpness * at.values["noise_precision"], {}
    means, covariances = map(np.array, zip(*exact(at), strict=True))

    def drawn(noise):
        """A draw is linear in its noise, so unit vectors give a root of its covariance."""
        monkeypatch.setattr(
            sides, "standard_normals", lambda _, shape: np.full(shape, noise, np.float32)
        )
        sides.draw_side("user", new := at.copy(), np.random.default_rng(0), exact=False)
        return users_rows(new)

    centre, *others = map(drawn, np.eye(means.shape[1] + 1, means.shape[1], -1))
    whiten = np.linalg.inv(np.linalg.cholesky(covariances))
    root = whiten @ np.stack([x - centre for x in others], axis=-1)
    np.testing.assert_allclose(whiten @ (centre - means)[..., None], 0, atol=0.01)
    np.testing.assert_allclose(root @ root.mT - np.eye(means.shape[1]), 0, atol=0.01)


@pytest.mark.parametrize(
    "preset",
    [
        bmf.HierarchicalPMF(rank=20, likelihood="poisson"),
        bmf.AdaptivePMF(rank=20, prior="full", likelihood="negative_binomial"),
        bmf.PMF(rank=16, biases=False, link="logistic"),
    ],
    ids=MODELS,
)
def test_the_kernels_metropolis_proposal_is_numpys(preset, monkeypatch):
    at, rng = after_a_sweep(preset), np.random.default_rng(0)
    users, rows = at.model.user, users_rows(at)
    noise, inertia = rng.standard_normal(rows.shape, np.float32), rng.uniform(0, 0.99, len(rows))
    monkeypatch.setattr(sides, "standard_normals", lambda *_: noise)
    single = sides.whole_rows(at, users)
    kernel = sides._Approximation(at, users, sides.row_priors(at, users, rng), rng, True, single)
    ends, forth = kernel.step(single, None, inertia)
    back = kernel.step(ends, single, inertia)[1]
    expansion = np.broadcast_arrays(*at.model.expansion(at.values))
    for i, (row, mean, precision, own, x) in enumerate(regressions(at)):
        prior = RowSystem.of_prior(np.ones(1), mean[None], precision[None])
        ratings = RowSystem.of_ratings(x[None], x @ row, Expansion(*(y[own] for y in expansion)))
        same = Mock(standard_normal=lambda _, i=i: noise[[i]].astype(float))
        numpy = Regression(prior, ratings, row[None], same)
        end, density = numpy.step(row[None], None, inertia[[i]])
        np.testing.assert_allclose(ends[i], end[0], atol=1e-3)
        found = kernel.log_likelihood[i], forth[i], back[i]
        expected = numpy.log_likelihood, density, numpy.step(end, row[None], inertia[[i]])[1]
        np.testing.assert_allclose(found, np.ravel(expected), atol=0.01)


def test_biases_that_are_held_at_zero_do_not_upset_the_extra_moves():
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
