"""The number of factors, their shares and their loadings, and the draws of ratings."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ortho_group

import bayesmf as bmf
from bayesmf.cli import main
from bayesmf.fit.components import varimax

RUN = {"draws": 40, "tune": 80}
NOISE = 0.6


def survey(truth, generosity=0.0):
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(400, truth.shape[1]))
    answers = rng.normal(traits @ truth.T + rng.normal(0, generosity, (400, 1)), NOISE)
    answers[rng.random(answers.shape) < 0.1] = np.nan
    return bmf.Ratings.from_dense(answers, items=[f"q{k}" for k in range(len(truth))]), traits


TRUTH = np.diag([1.0, 0.8, 0.6]).repeat(5, 0) * np.resize([1, 1, 0.8, -0.9, 1], (15, 1))
TRAIN, TRAITS = survey(TRUTH)


@pytest.fixture(scope="module")
def posterior():
    return bmf.HierarchicalPMF().sample(TRAIN, **RUN)


def test_varimax_undoes_a_rotation_of_a_simple_structure():
    turned = TRUTH @ ortho_group.rvs(3, random_state=0)
    found = np.abs(turned @ varimax(turned))
    np.testing.assert_allclose(np.sort(found), np.sort(np.abs(TRUTH)), atol=1e-4)


def test_the_shares_are_those_of_the_planted_factors(posterior):
    table, variances = posterior.components(), np.mean(TRUTH**2, axis=0)
    assert table["supported"].tolist() == [True] * 3 + [False] * 12
    planted = variances / (variances.sum() + NOISE**2)
    np.testing.assert_allclose(table["share"][:3], planted, atol=0.025)
    assert ((table["lower"] <= table["share"]) & (table["share"] <= table["upper"])).all()


def test_the_shares_follow_the_eigenvalues_of_the_matrix_itself():
    fit = bmf.AdaptivePMF(rank=5).fit(
        bmf.Ratings.from_dense(TRAITS @ TRUTH.T + np.sin(np.arange(6000) ** 2).reshape(400, 15) / 3)
    )
    values = np.linalg.eigvalsh(np.cov(fit.to_dense().T, ddof=0))[::-1]
    exact = values / (values.sum() + 15 * fit.idata.attrs["error_sd"] ** 2)
    np.testing.assert_allclose(fit.components()["share"], exact[:5], atol=1e-6)


def test_loadings_are_aligned_labelled_and_in_rating_units(posterior):
    found = posterior.loadings()
    assert dict(found.sizes) == {"chain": 2, "draw": 40, "item": 15, "factor": 3}
    assert found["item"].values.tolist() == TRAIN.items.tolist()
    np.testing.assert_allclose(found.mean(("chain", "draw")), TRUTH, atol=0.15)
    assert az.rhat(found).median() < 1.05
    assert az.summary(found).shape[0] == 45
    scores = posterior.loadings("user").mean(("chain", "draw")).to_numpy()
    assert np.diagonal(np.corrcoef(scores.T, TRAITS.T), 3).min() > 0.85
    assert posterior.loadings(factors=5).sizes["factor"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("model", [bmf.PMF(), bmf.AdaptivePMF(), bmf.WSNM()], ids=type)
def test_a_point_fit_gives_the_same_without_intervals(model):
    fit = model.fit(TRAIN)
    assert list(table := fit.components()) == ["share", "supported"]
    assert table["supported"].sum() == 3
    (found,) = fit.loadings().to_numpy()[0]
    assert np.diagonal(np.corrcoef(found.T, TRUTH.T), 3).min() > 0.97


def test_what_all_items_share_is_a_factor_only_if_it_is_a_sum_of_traits():
    alike = np.eye(3).repeat(5, 0) * 0.8
    dense = np.random.default_rng(1).normal(0, 0.6, (30, 3))
    for train, _ in survey(alike), survey(dense, generosity=0.7):
        assert bmf.AdaptivePMF().fit(train).components()["supported"].sum() == 3


def test_what_has_no_such_factors_is_refused(posterior):
    noise = bmf.AdaptivePMF().sample(survey(0 * TRUTH)[0], **RUN)
    assert not noise.components()["supported"].any()
    for call, message in (
        (noise.loadings, "support no factor"),
        (bmf.baselines.Biases().fit(TRAIN).components, "has no factors"),
        (lambda: posterior.loadings(factors=99), "factors must be a whole number from 1 to 1"),
        (lambda: posterior.loadings("question"), "side must be one of"),
    ):
        with pytest.raises(bmf.DataError, match=message):
            call()


def test_the_heat_map_groups_the_items_by_their_factor(posterior):
    ax = bmf.plots.loadings(posterior, titles={"q0": "$5 or $6"})
    assert np.abs(ax.images[0].get_array()).argmax(1).tolist() == [0] * 5 + [1] * 5 + [2] * 5
    assert "$5 or $6" in [x.get_text() for x in ax.get_yticklabels()]
    assert len(bmf.plots.loadings(posterior, "user").get_yticklabels()) <= 60


def test_the_commands_list_them(posterior, tmp_path):
    posterior.save(model := str(tmp_path / "model.nc"))
    assert main(["components", model, "--out", out := str(tmp_path / "out.csv")]) == 0
    assert pd.read_csv(out)["supported"].sum() == 3
    assert main(["loadings", model, "item", "--factors", "2", "--out", out]) == 0
    assert list(pd.read_csv(out)) == ["item", "factor_0", "factor_1"]


def test_draws_are_those_behind_the_predictions(posterior):
    pairs = pd.DataFrame({"user": np.r_[399:0:-1, -5], "item": np.resize(["q3", "q1"], 400)})
    inner, new = (posterior.draws(pairs, include_noise=x) for x in (False, True))
    assert new.dims == ("chain", "draw", "pair")
    assert (new["user"].values.tolist(), new["item"].values.tolist()) == tuple(
        map(list, pairs.T.values)
    )
    for found, noise, error in (inner, False, 1e-4), (new, True, 0.35):
        told = posterior.predict(pairs, include_noise=noise)
        np.testing.assert_allclose(found.mean(("chain", "draw")), told["mean"], atol=error)
    assert (new < told["lower"].to_numpy()).mean() == pytest.approx(0.055, abs=0.005)
    assert new.equals(posterior.draws(pairs))
    assert not new.equals(posterior.draws(pairs, seed=1))
    assert posterior.draws(pairs[:0]).sizes["pair"] == 0


def test_draws_of_stars_are_stars_and_a_point_fit_has_none():
    stars = bmf.datasets.simulate(users=40, items=30, ratings=600)
    fit = bmf.HierarchicalPMF(rank=2).sample(stars, draws=20, tune=20)
    assert set(np.unique(fit.draws(stars))) == {1, 2, 3, 4, 5}
    with pytest.raises(bmf.DataError, match="no draws"):
        bmf.baselines.Biases().fit(stars).draws(stars)
