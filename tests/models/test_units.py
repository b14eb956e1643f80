"""Items with their own units are fitted alike, and every answer is in those units."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.data.units import Units
from tests.models.planted import amounts, ratings

RNG = np.random.default_rng(0)
SHORT = {"draws": 40, "tune": 30, "chains": 1}
CENTRE, SPREAD = np.array([0.5, 17, -44, 200, 4500, 3]), np.array([0.03, 2, 5, 14, 800, 1])
SIZE = RNG.normal(size=(300, 1))
WHOLE = pd.DataFrame(CENTRE + SPREAD * (0.9 * SIZE + RNG.normal(0, 0.4, (300, 6))))
SEEN = WHOLE.mask(RNG.random(WHOLE.shape) < 0.15)
TRAIN, HIDDEN = map(bmf.Ratings.from_dense, (SEEN, WHOLE.where(SEEN.isna())))
CHANGE = np.array([1000, 1, 0.1, 1, 0.001, 7])
MODELS = [
    *(x(rank=3) for x in (bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF, bmf.HierarchicalPMF)),
    *(x(rank=3) for x in (bmf.WSNM, bmf.baselines.SVT)),
    bmf.baselines.Biases(),
]


def errors(filled):
    """Return each column's RMSE on its hidden cells, in its own sds."""
    return np.sqrt((((np.asarray(filled) - WHOLE) / SPREAD) ** 2).where(SEEN.isna()).mean())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::bayesmf.FitWarning", "error::bayesmf.DataWarning")
@pytest.mark.parametrize("model", MODELS, ids=type)
def test_every_column_is_filled_well_whatever_its_unit(model):
    fit = model.fit(TRAIN)
    assert errors(fit.to_dense()).max() < 0.7  # and about 1 for the column's mean
    assert fit.diagnose().ok
    assert "each item in its own units" in repr(fit)
    np.testing.assert_array_equal(fit.ratings.values, TRAIN.values)
    other = model.fit(bmf.Ratings.from_dense(SEEN * CHANGE + 5)).to_dense()
    np.testing.assert_allclose(errors((other - 5) / CHANGE), errors(fit.to_dense()), rtol=0.02)


@pytest.fixture(scope="module")
def posterior():
    return bmf.HierarchicalPMF(rank=3).sample(TRAIN, **SHORT)


def test_each_items_intervals_and_densities_are_in_its_units(posterior):
    found = posterior.predict(HIDDEN)
    sds = found.groupby("item")["sd"].mean() / SPREAD
    assert sds.between(0.38, 0.58).all()
    assert posterior.score(HIDDEN)["coverage"] == pytest.approx(0.89, abs=0.05)
    z = (HIDDEN.values - found["mean"]) / found["sd"]
    gaussian = np.sum(-(z**2) / 2 - np.log(np.sqrt(2 * np.pi) * found["sd"]))
    assert posterior.score(HIDDEN)["elpd"] == pytest.approx(gaussian, abs=5)
    inner = posterior.predict(HIDDEN, include_noise=False)
    assert ((found["lower"] < inner["lower"]) & (inner["lower"] < found["mean"])).all()


def test_all_that_is_made_of_a_fit_keeps_the_units(posterior, tmp_path):
    posterior.save(tmp_path / "model.nc")
    loaded, pairs = bmf.load(tmp_path / "model.nc"), [(0, item) for item in range(6)]
    means = posterior.predict(pairs)["mean"]
    for other in loaded, loaded.resume(10), loaded.compact(), loaded.update():
        assert ((other.predict(pairs)["mean"] - means).abs() < 0.25 * SPREAD).all()
    assert posterior.explain(0, 4)["contribution"].sum() == pytest.approx(means[4])
    assert posterior.explain(0, 4)["contribution"][0] == pytest.approx(4500, abs=100)
    assert posterior.explain(0, 4, by="rating")["influence"].abs().max() > 1
    np.testing.assert_allclose(posterior.to_dense()[0], means, rtol=1e-4)
    tree = posterior.to_arviz(prior=posterior.model.sample_prior(TRAIN, draws=20))
    for group in ("prior_predictive", "posterior_predictive"):
        new = tree[group]["rating"].groupby(tree["constant_data"]["item"]).median(...)
        assert (np.abs(new - CENTRE) < SPREAD).all()


def test_new_rows_and_new_columns_are_folded_in(posterior):
    high = [("big", item, CENTRE[item] + 2 * SPREAD[item]) for item in range(1, 6)]
    found = posterior.fold_in(high).predict([("big", 0)])["mean"].item()
    assert (found - CENTRE[0]) / SPREAD[0] == pytest.approx(1.8, abs=0.4)
    column = pd.DataFrame({"user": WHOLE.index, "item": 6, "rating": 1e6 + 1e4 * SIZE[:, 0]})
    later = posterior.fold_in(column[:200], new_items=True)
    assert later.score(column[200:])["rmse"] < 0.45e4


@pytest.mark.slow
def test_validation_ratings_and_blends_count_every_item_alike():
    first, second = HIDDEN.split(0.5)
    fits = {"a": bmf.AdaptivePMF(rank=3).fit(TRAIN, validation=first), "b": MODELS[-1].fit(TRAIN)}
    assert fits["a"].history["validation_rmse"].min() == pytest.approx(0.46, abs=0.08)
    assert errors(bmf.blend(fits, second).to_dense()).max() < 0.6


def test_ratings_and_amounts_and_a_plain_matrix_of_low_rank_have_one_scale():
    low_rank = bmf.Ratings.from_dense(RNG.normal(size=(200, 2)) @ RNG.normal(size=(2, 300)))
    piled = ratings(lambda score, noise: np.minimum(3 * score + noise, 0))
    for each in bmf.datasets.simulate(), amounts(), low_rank, piled:
        assert Units.of(each) is None


def test_a_constant_column_stays_constant_and_one_with_no_value_takes_the_common_units():
    fit = bmf.baselines.Biases().fit(bmf.Ratings.from_dense(SEEN.assign(one=7.0, none=np.nan)))
    np.testing.assert_allclose(fit.to_dense()[:, -2], 7, rtol=1e-6)
    assert np.isfinite(fit.to_dense()).all()


Z = 0.8 * RNG.normal(size=(200, 1)) + 0.6 * RNG.normal(size=(200, 30))
ODD = {
    "capped percentages": np.c_[
        (90 + 8 * Z[:, :4]).clip(0, 100), 7 + Z[:, 4] / 5, 0.5 + Z[:, 5] / 99
    ],
    "rare tests": np.where(RNG.random(Z.shape) < np.r_[[1] * 5, [0.025] * 25], 5 + Z, np.nan)
    * np.resize(np.logspace(-2, 2, 5), 30),
    "seven rows": [0.5, 17, 4000] * (1 + Z[:7, :3] / 10),
    "a constant": np.c_[Z[:, :5], np.full(200, 2024)],
    "narrow columns": np.c_[Z[:, :4], Z[:, 4:6] / 50],
}


@pytest.mark.filterwarnings("ignore:.*lies apart")
@pytest.mark.parametrize("name", ODD)
def test_units_are_noticed_in_odd_tables(name):
    assert Units.of(bmf.Ratings.from_dense(ODD[name])) is not None


@pytest.mark.filterwarnings("ignore:.*lies apart")
def test_wild_values_are_no_units():
    assert Units.of(bmf.Ratings.from_dense(Z + RNG.standard_t(1, Z.shape) / 2)) is None


def test_a_constant_column_adds_no_factor_and_its_changes_move_nothing():
    fit = bmf.HierarchicalPMF().sample(bmf.Ratings.from_dense(SEEN.assign(one=1.0)), **SHORT)
    assert fit.components()["supported"].sum() == 1
    found = fit.fold_in([("new", "one", 2.0), ("new", 0, 0.5)]).predict([("new", 4)])
    assert found["mean"].item() == pytest.approx(4500, abs=400)


def test_errors_in_each_items_units_weigh_the_items_alike(posterior):
    weights = pd.DataFrame(np.ones(SEEN.shape) / SPREAD**2).iloc[:, ::-1]
    train = bmf.Ratings.from_dense(SEEN, weight=weights)
    fit = bmf.HierarchicalPMF(rank=3).sample(train, **SHORT)
    np.testing.assert_allclose(fit.predict(train)["sd"], posterior.predict(TRAIN)["sd"], rtol=0.01)
