import io

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from matplotlib.backends.backend_agg import RendererAgg

import bayesmf as bmf
from bayesmf.runtime import memory
from tests.fit.helpers import random_fit

TRAIN = bmf.datasets.simulate(users=40, items=25, ratings=500)
MODEL = bmf.PMF(rank=2)


@pytest.fixture(scope="module")
def fit():
    return MODEL.sample(TRAIN, draws=50, tune=20)


@pytest.fixture(scope="module")
def prior():
    return MODEL.sample_prior(TRAIN, draws=50)


@pytest.fixture(scope="module")
def tree(fit, prior):
    return fit.to_arviz(prior=prior, size=120)


def test_the_log_likelihood_is_pymcs(fit, tree):
    with MODEL.build(TRAIN):
        expected = pm.compute_log_likelihood(
            fit.idata, extend_inferencedata=False, progressbar=False
        )
    rows = tree.observed_data["obs"].to_numpy()
    np.testing.assert_allclose(
        tree.log_likelihood["rating"], expected["rating"][..., rows], 1e-3, 1e-4
    )


def test_the_groups_describe_the_same_rows(prior, tree):
    rows = TRAIN.to_frame().iloc[tree.observed_data["obs"]]
    assert len(rows) == 120
    assert tree.observed_data["rating"].to_numpy().tolist() == rows["rating"].tolist()
    assert tree.constant_data["item"].to_numpy().tolist() == rows["item"].tolist()
    simulated = prior.prior_predictive["rating"][..., rows.index].round().clip(1, 5)
    np.testing.assert_array_equal(tree.prior_predictive["rating"], simulated)
    np.testing.assert_allclose(tree.prior["sigma"], prior.prior["sigma"])
    assert set(tree.prior.data_vars) == set(tree.posterior.data_vars)


@pytest.mark.parametrize("kind", ["posterior", "ordinal", "point"])
def test_simulated_ratings_have_the_predicted_frequencies(kind):
    ratings = bmf.datasets.simulate()
    fit = random_fit(kind, ratings)
    new = fit.to_arviz(size=None).posterior_predictive["rating"].to_numpy()
    shares = np.bincount(new.ravel(), minlength=6)[1:] / new.size
    np.testing.assert_allclose(shares, fit.predict_proba(ratings).mean(), atol=0.015)


@pytest.mark.parametrize(
    "name", ["trace", "dist", "forest", "prior_posterior", "ppc_rootogram", "ppc_tstat", "ppc_pit"]
)
def test_arviz_plots_need_no_arguments(tree, name):
    figure = getattr(az, f"plot_{name}")(tree, backend="matplotlib").viz["figure"].item()
    assert any(ax.has_data() for ax in figure.axes)
    plt.close(figure)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_statistics_need_no_arguments(fit, tree):
    assert az.summary(tree).index.tolist() == fit.summary().index.tolist()
    assert az.loo(tree).n_data_points == 120


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_one_tree_serves_both_loo_and_power_scaling(fit):
    some, whole = (fit.to_arviz(size=size, log_prior=True) for size in (100, None))
    assert az.loo(some).elpd == pytest.approx(az.loo(fit.to_arviz(size=None)).elpd)
    assert az.psense_summary(some).equals(az.psense_summary(whole))
    assert some["posterior_predictive"].sizes["obs"] == 100


AWKWARD = [r"$\bad{$", "$x^2$", r"a \$ b", "$5", "plain"]


def drawn(collection, monkeypatch):
    """Return the plain text that reaches the canvas."""
    figure, texts = collection.viz["figure"].item(), set()

    def note(self, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        texts.update([] if ismath else [text])

    monkeypatch.setattr(RendererAgg, "draw_text", note)
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)
    return texts


def test_a_forest_plot_shows_ids_as_typed(monkeypatch):
    frame = TRAIN.to_frame()
    frame["item"] = frame["item"].map(lambda x: AWKWARD[x] if x < len(AWKWARD) else str(x))
    tree = random_fit("posterior", bmf.Ratings.from_frame(frame)).effect_draws("item", AWKWARD)
    assert drawn(az.plot_forest(tree, combined=True), monkeypatch) >= set(AWKWARD)


@pytest.mark.parametrize("k", [None, 3])
def test_a_comparison_shows_names_as_typed(monkeypatch, k):
    train, test = TRAIN.split()
    fits = {x: bmf.baselines.Biases(lambda_user=len(x)).fit(train) for x in AWKWARD}
    table = bmf.compare(fits, test, k=k)
    assert drawn(az.plot_compare(table), monkeypatch) >= set(AWKWARD)
    for name, fit in fits.items():
        assert table.loc[name, "rmse"] == pytest.approx(fit.score(test)["rmse"])


def test_what_would_squeeze_a_forest_plot_can_be_left_out():
    fit = random_fit("hierarchical")
    every, sizes = (fit.to_arviz(size=9, sizes_only=x).posterior for x in (False, True))
    assert set(every) - set(sizes) == {"mean_rating"}
    assert all(sizes[name].equals(every[name]) for name in ("sigma", "interaction_sd"))


def test_the_seed_decides_and_the_fit_is_untouched(fit):
    xr.testing.assert_identical(fit.to_arviz(size=9), fit.to_arviz(size=9))
    assert not fit.to_arviz(size=9, seed=1).equals(fit.to_arviz(size=9))
    assert "log_likelihood" not in fit.idata


def test_a_prior_of_other_ratings_is_refused(prior):
    with pytest.raises(bmf.DataError, match="same training ratings"):
        random_fit("posterior").to_arviz(prior=prior)


def test_too_much_is_refused_with_its_size(fit, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 1000)
    with pytest.raises(bmf.DataError, match=r"100 draws of 500 ratings.*smaller size"):
        fit.to_arviz(size=None)
