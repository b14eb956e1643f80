"""No fit is worse than Biases in silence."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.baselines import SVT, Biases
from bayesmf.inference import baseline, driver, gibbs
from bayesmf.inference.holdout import Excess

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::bayesmf.FitWarning")]

TRAIN, TEST = bmf.datasets.simulate(seed=0).split()
WORSE = "worse than user and item averages"


def averages_alone(users=200, items=100, ratings=5000):
    """Ratings that Biases is the right model of."""
    rng = np.random.default_rng(0)
    user, item = np.divmod(rng.choice(users * items, ratings, replace=False), items)
    means = rng.normal(0, 0.5, users)[user] + rng.normal(0, 0.5, items)[item]
    frame = pd.DataFrame({"user": user, "item": item, "rating": rng.normal(means, 0.85)})
    return bmf.Ratings.from_frame(frame).split(0.3)


PLAIN, PLAIN_TEST = averages_alone()
LOOSE = bmf.PMF(rank=5, lambda_user=0.01, lambda_item=0.01)


def excess(fit, test):
    return fit.score(test)["rmse"] / Biases().fit(fit.ratings).score(test)["rmse"] - 1


def test_the_standard_error_of_an_excess_is_its_spread_over_samples():
    rng = np.random.default_rng(0)
    shared, own = rng.normal(size=(2, 2000, 500))
    found = [Excess.of((a + 0.3 * b) ** 2, a**2) for a, b in zip(shared, own, strict=True)]
    shares, errors = np.transpose(found)
    assert shares.mean() == pytest.approx(np.sqrt(1.09) - 1, abs=0.001)
    assert errors.mean() == pytest.approx(shares.std(), rel=0.05)


@pytest.mark.parametrize("options", [{}, {"validation": 0.3}], ids=["trials", "validation"])
def test_a_point_fit_that_loses_says_by_how_much(options, tmp_path):
    with pytest.warns(bmf.FitWarning, match=f"{WORSE}.*Use Hierarchical") as caught:
        fit = LOOSE.fit(PLAIN, **options)
    assert [each.filename for each in caught] == [__file__]
    fit.save(tmp_path / "model.nc")
    for same in (fit, bmf.load(tmp_path / "model.nc"), fit.fold_in([(-1, 3, 0.5)])):
        assert not same.diagnose().ok
        assert WORSE in same.diagnose().message
    assert fit.idata.attrs["excess_error"] == pytest.approx(excess(fit, PLAIN_TEST), rel=0.5)


def test_a_posterior_that_loses_says_so():
    model = bmf.PMF(rank=1, biases=False)
    with pytest.warns(bmf.FitWarning, match=WORSE):
        fit = model.sample(PLAIN, draws=60, tune=40)
    assert not fit.diagnose().ok
    assert WORSE in fit.diagnose().message
    assert fit.idata.attrs["excess_error"] == pytest.approx(excess(fit, PLAIN_TEST), rel=0.5)


def test_the_cure_that_the_warning_names_works():
    with pytest.warns(bmf.FitWarning, match=r"HierarchicalPMF\(\).sample"):
        fit = bmf.PMF(lambda_user=0.002, lambda_item=0.002).fit(TRAIN, tol=0.1)
    assert excess(fit, TEST) > 0.01
    cured = bmf.HierarchicalPMF(rank=5).sample(TRAIN, draws=50, tune=50)
    assert excess(cured, TEST) < 0


def test_the_cure_is_not_told_to_use_itself():
    stiff = bmf.Priors(user_sd=0.001, item_sd=0.001, interaction_sd=0.001)
    model = bmf.HierarchicalPMF(rank=1, likelihood="auto", noise="shared", priors=stiff)
    with pytest.warns(bmf.FitWarning, match=r"that of Biases\. Use baselines\.Biases\(\)\.$"):
        model.sample(PLAIN, draws=50, tune=10)


def test_a_default_posteriors_trials_make_under_a_quarter_of_its_sweeps(monkeypatch):
    sweep, sizes = gibbs.sweep, []

    def counted(moves, at, *rest, **options):
        sizes.append(len(at.model.ratings))
        return sweep(moves, at, *rest, **options)

    monkeypatch.setattr(gibbs, "sweep", counted)
    train = bmf.datasets.simulate(users=80, items=50, ratings=1200)
    bmf.AdaptivePMF(rank=5).sample(train)
    own = sizes.count(len(train))
    assert 0 < len(sizes) - own <= own / 4


def test_a_short_trial_chains_own_noise_is_not_held_against_a_posterior():
    fit = bmf.AdaptivePMF(rank=5).sample(PLAIN, draws=100, tune=50)
    assert "excess_error" not in fit.idata.attrs
    assert abs(excess(fit, PLAIN_TEST)) < 0.01


def test_a_baseline_that_loses_does_not_warn():
    assert excess(SVT(rank=5).fit(PLAIN), PLAIN_TEST) > 0.01


def test_wsnm_with_a_weak_penalty_warns_and_expects_its_true_error():
    with pytest.warns(bmf.FitWarning, match=WORSE):
        fit = bmf.WSNM(rank=10, penalty=0.2).fit(PLAIN, tol=1e-3)
    assert fit.idata.attrs["excess_error"] == pytest.approx(excess(fit, PLAIN_TEST), rel=0.5)
    assert fit.idata.attrs["error_sd"] == pytest.approx(fit.score(PLAIN_TEST)["rmse"], rel=0.1)


def test_a_recommender_passes_on_its_rating_models_verdict():
    with pytest.warns(bmf.FitWarning, match=WORSE):
        assert not bmf.Recommender(rating_model=LOOSE).fit(PLAIN).diagnose().ok


@pytest.mark.parametrize("model", [bmf.AdaptivePMF(), bmf.HierarchicalPMF()], ids=repr)
def test_rightly_having_no_factors_is_said_calmly(model):
    fit = model.fit(PLAIN)
    assert (fit.status, fit.diagnose().ok) == ("converged", True)
    assert "since it found no tastes beyond the averages." in fit.diagnose().message
    assert excess(fit, PLAIN_TEST) < 0.01


def test_a_fit_without_factors_finds_the_noise_that_biases_leave():
    train = averages_alone(users=1500, items=1500, ratings=9000)[0]
    fit = bmf.AdaptivePMF().fit(train)
    assert not fit.idata.posterior["user_factors"].any()
    # Variational EM for two crossed random effects, written out.
    errors, noise, sizes = train.values - train.values.mean(), 1.0, [1.0, 1.0]
    biases, doubts = np.zeros((2, 2, len(train)))
    for _ in range(300):
        for k, at in enumerate((train.user_index, train.item_index)):
            variance = 1 / (np.bincount(at) / noise + 1 / sizes[k])
            mean = variance * np.bincount(at, errors - biases[1 - k]) / noise
            biases[k], doubts[k], sizes[k] = mean[at], variance[at], np.mean(mean**2 + variance)
        noise = np.mean((errors - biases.sum(0)) ** 2 + doubts.sum(0))
    assert fit.summary().loc["sigma", "mean"] == pytest.approx(noise**0.5, rel=0.01)


@pytest.mark.parametrize(("share", "se", "adds"), [(-0.02, 0.003, False), (-0.02, 0.015, True)])
def test_wsnm_adds_biases_unless_it_clearly_beats_them(monkeypatch, share, se, adds):
    monkeypatch.setattr(baseline, "excess_on", lambda *_: Excess(share, se))
    assert ("user_bias" in bmf.WSNM(rank=5).fit(TRAIN).idata.posterior) == adds


def test_wsnm_is_no_worse_than_biases_on_sparse_ratings():
    train, test = averages_alone(users=1500, items=1500, ratings=9000)
    assert excess(bmf.WSNM().fit(train), test) < 0.005


def mostly_fives():
    frame = bmf.datasets.simulate(users=1000, items=500, ratings=16_000).to_frame()
    liking = frame["rating"] + np.random.default_rng(0).normal(0, 0.7, len(frame))
    stars = np.minimum(1 + np.floor(80 * liking.rank(pct=True)), 5)
    return bmf.Ratings.from_frame(frame.assign(rating=stars)).split()


def test_factors_that_only_fit_rare_low_ratings_are_dropped(monkeypatch):
    train, test = mostly_fives()
    fit = bmf.AdaptivePMF().fit(train)
    assert "no factors, since with them" in fit.diagnose().message
    assert not fit.idata.posterior["user_factors"].any()
    assert excess(fit, test) < 0.01
    monkeypatch.setattr(baseline, "applies", lambda _: False)
    assert excess(bmf.AdaptivePMF().fit(train), test) > 0.03


@pytest.mark.parametrize(
    "run", [LOOSE.fit, lambda x: LOOSE.sample(x, draws=50, tune=10)], ids=["fit", "sample"]
)
def test_trials_leave_the_predictions_alone(run, monkeypatch):
    with pytest.warns(bmf.FitWarning, match=WORSE):
        checked = run(PLAIN).predict(PLAIN_TEST)
    monkeypatch.setattr(baseline, "applies", lambda _: False)
    pd.testing.assert_frame_equal(run(PLAIN).predict(PLAIN_TEST), checked)


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_clear_win_costs_no_refit(monkeypatch):
    monkeypatch.setattr(driver, "_point_trial", failing(AssertionError))
    assert excess(bmf.AdaptivePMF(rank=5).fit(TRAIN), TEST) < -0.1


def test_ctrl_c_in_a_trial_keeps_the_whole_fit(monkeypatch):
    monkeypatch.setattr(driver, "_point_trial", failing(KeyboardInterrupt))
    with pytest.warns(bmf.FitWarning, match="converged.*The fit is whole"):
        assert LOOSE.fit(PLAIN).status == "interrupted"


def test_ctrl_c_in_the_fit_without_factors_keeps_the_one_with_them(monkeypatch):
    fit_point = driver.fit_point

    def interrupted_if_bare(model, adapt, validation, settings, *rest):
        outcome, left_out = fit_point(model, adapt, validation, settings, *rest)
        return outcome if settings.factors else outcome._replace(status="interrupted"), left_out

    monkeypatch.setattr(driver, "fit_point", interrupted_if_bare)
    with pytest.warns(bmf.FitWarning, match=f"{WORSE}.*The fit is whole"):
        fit = bmf.AdaptivePMF().fit(mostly_fives()[0])
    assert fit.status == "interrupted"
    assert fit.idata.posterior["user_factors"].any()


def test_a_trial_that_breaks_down_is_mentioned(monkeypatch):
    monkeypatch.setattr(driver, "_point_trial", failing(bmf.FitError("It broke.")))
    assert LOOSE.fit(PLAIN).diagnose().message.endswith("checked against Biases: It broke.")
