import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core import event

import bayesmf as bmf
from bayesmf.inference import objective
from bayesmf.inference.point import Loss
from bayesmf.runtime import progress

TRAIN, TEST = bmf.datasets.simulate(seed=0).split()


def planted(rank=2, noise=0.1):
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(120, rank)), rng.normal(size=(80, rank))
    seen = users @ items.T + rng.normal(0, noise, (120, 80))
    seen[rng.random(seen.shape) < 0.6] = np.nan
    return users, items, bmf.Ratings.from_dense(seen, scale=(-20, 20))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        bmf.PMF(rank=2, lambda_user=1e-4, lambda_item=1e-4),
        bmf.ConstrainedPMF(rank=2, lambda_user=1e-4, lambda_item=1e-4),
        bmf.AdaptivePMF(rank=6),
        bmf.AdaptivePMF(rank=2, prior="full"),
        bmf.HierarchicalPMF(rank=4),
    ],
    ids=type,
)
def test_planted_factors_are_recovered(model):
    users, items, ratings = planted()
    fit = model.fit(ratings)
    assert fit.status == "converged"
    assert np.sqrt(np.mean((fit.to_dense().to_numpy() - users @ items.T) ** 2)) < 0.06
    found = fit.idata["posterior"]["user_factors"].to_numpy()[0, 0]
    design = np.column_stack([found, np.ones(len(found))])
    assert np.std(users - design @ np.linalg.lstsq(design, users)[0]) < 0.05


@pytest.mark.slow
def test_adaptation_learns_the_noise_and_drops_unused_factors():
    fit = bmf.AdaptivePMF(rank=8).fit(planted(noise=0.3)[2])
    posterior = fit.idata["posterior"].to_dataset().squeeze()
    assert posterior["sigma"].item() == pytest.approx(0.3, rel=0.05)
    sizes = posterior["user_factors"].std("user") * posterior["item_factors"].std("item")
    assert np.sum(sizes > 0.02 * sizes.max()) == 2


@pytest.mark.slow
def test_the_fit_is_the_optimum_of_the_papers_objective():
    model = bmf.PMF(
        rank=3, link="logistic", biases=False, count_power=0, lambda_user=0.3, lambda_item=0.2
    )
    posterior = model.fit(TRAIN, tol=1e-5).idata["posterior"]
    u, v = (posterior[name].to_numpy()[0, 0] for name in ("user_factors", "item_factors"))
    g, pull = 1 / (1 + np.exp(-u @ v.T)), np.zeros((len(u), len(v)))
    at = TRAIN.user_index, TRAIN.item_index
    pull[at] = ((TRAIN.values - 1) / 4 - g[at]) * g[at] * (1 - g[at])
    assert np.abs(u).max() > 0.3
    np.testing.assert_allclose(pull @ v, 0.3 * u, atol=1e-4)
    np.testing.assert_allclose(pull.T @ u, 0.2 * v, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", [bmf.PMF(rank=4), bmf.ConstrainedPMF(rank=4)], ids=type)
def test_sgd_finds_what_lbfgs_finds(model):
    slow, quick = model.fit(TRAIN, optimizer="sgd", batch_size=2000), model.fit(TRAIN)
    assert slow.status == "converged"
    assert slow.score(TEST)["rmse"] == pytest.approx(quick.score(TEST)["rmse"], abs=0.005)
    assert quick.history["objective"].is_monotonic_decreasing


@pytest.mark.slow
def test_sgd_trains_the_history_weights_under_the_papers_weak_penalties():
    paper = {"rank": 4, "link": "logistic", "biases": False, "count_power": 0}
    weak = dict.fromkeys(("lambda_user", "lambda_item", "lambda_similarity"), 0.002)
    with pytest.warns(bmf.FitWarning):
        fit = bmf.ConstrainedPMF(**paper, **weak, history_power=1).fit(
            TRAIN, optimizer="sgd", max_iter=100
        )
    assert fit.idata["posterior"]["user_factors_history"].std() > 0.01


@pytest.mark.slow
def test_factors_that_only_fit_outliers_are_dropped():
    pairs, rng = (
        bmf.datasets.simulate(users=3000, items=1500, ratings=15_000).to_frame(),
        np.random.default_rng(0),
    )
    biases = rng.normal(size=3000)[pairs["user"]] + rng.normal(size=1500)[pairs["item"]]
    train, test = bmf.Ratings.from_frame(
        pairs.assign(rating=biases + rng.standard_t(5, len(pairs)))
    ).split()
    fit = bmf.AdaptivePMF(rank=5).fit(train)
    assert fit.diagnose().ok
    assert "It has no factors" in fit.diagnose().message
    assert fit.score(test)["rmse"] <= bmf.baselines.Biases().fit(train).score(test)["rmse"]


def test_the_zero_saddle_is_left():
    ratings = bmf.Ratings.from_dense([[5, 1], [1, 5]])
    fit = bmf.PMF(rank=1, lambda_user=0.001, lambda_item=0.001).fit(ratings)
    np.testing.assert_allclose(fit.to_dense(), [[5, 1], [1, 5]], atol=0.1)


@pytest.mark.slow
def test_a_gap_is_not_fitted_as_zero():
    ratings = bmf.Ratings.from_dense([[2, 4], [4, np.nan]], scale=(0, 10))
    model = bmf.PMF(rank=1, biases=False, link="identity", lambda_user=1e-6, lambda_item=1e-6)
    assert model.fit(ratings).predict([(1, 1)])["mean"].item() == pytest.approx(8, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lbfgs", "sgd"])
def test_validation_stops_the_fit_at_its_best(optimizer):
    model = bmf.PMF(rank=20, lambda_user=1e-3, lambda_item=1e-3)
    fit = model.fit(TRAIN, validation=TEST, optimizer=optimizer, patience=7)
    errors = fit.history["validation_rmse"]
    assert fit.status == "early_stopped"
    assert len(errors) == errors.argmin() + 8
    assert fit.score(TEST)["rmse"] == pytest.approx(errors.min())


def test_not_converging_is_reported_at_the_callers_line():
    with pytest.warns(bmf.FitWarning, match="max_iter") as caught:
        fit = bmf.PMF(rank=3).fit(TRAIN, max_iter=2)
    assert (fit.status, fit.diagnose().ok, caught[0].filename) == ("max_iter", False, __file__)


@pytest.mark.slow
def test_a_few_huge_counts_do_not_throw_a_fit_off():
    frame = bmf.datasets.simulate(users=600, items=300, ratings=20_000).to_frame()
    rng = np.random.default_rng(1)
    users, items = (rng.normal(0, 0.6, (600, 4))[frame[x]] for x in ("user", "item"))
    counts = rng.poisson(2 * np.exp(np.vecdot(users, items)))
    train, test = bmf.Ratings.from_frame(frame.assign(rating=counts)).split()
    fit = bmf.AdaptivePMF(likelihood="poisson").fit(train)
    assert fit.status == "converged"
    assert fit.history["train_rmse"].max() < 2 * train.values.std()
    assert fit.score(test)["rmse"] < bmf.baselines.Biases().fit(train).score(test)["rmse"]


def test_a_penalty_that_leaves_no_factors_is_reported():
    with pytest.warns(bmf.FitWarning, match="collapsed"):
        assert bmf.PMF(rank=3, lambda_user=100, lambda_item=100).fit(TRAIN).status == "collapsed"


@pytest.mark.slow
def test_joint_adaptation_collapses_unless_it_is_stopped():
    model = bmf.AdaptivePMF(rank=4, adapt="joint")
    assert model.fit(TRAIN).status == "early_stopped"
    with pytest.warns(bmf.FitWarning, match="collapsed"):
        fit = model.fit(TRAIN, patience=None, tol=0)
    assert fit.score(TEST)["rmse"] < bmf.baselines.Biases().fit(TRAIN).score(TEST)["rmse"]


def test_an_objective_that_is_not_finite_raises(monkeypatch):
    evaluate = objective.Objective.__call__
    monkeypatch.setattr(
        objective.Objective, "__call__", lambda *args: evaluate(*args)._replace(loss=np.nan)
    )
    with pytest.raises(bmf.FitError, match="finite"):
        bmf.PMF(rank=3).fit(TRAIN)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_returns_the_fit_so_far(monkeypatch, presses, ctrl_c):
    monkeypatch.setattr(Loss, "refresh", ctrl_c(Loss.refresh, call=3, presses=presses))
    with pytest.warns(bmf.FitWarning, match="unfinished"):
        fit = bmf.PMF(rank=3).fit(TRAIN, tol=0)
    assert (fit.status, len(fit.history)) == ("interrupted", 11 - presses)
    assert fit.score(TEST)["rmse"] < TEST.values.std()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_bar_is_shown_only_on_request(capsys):
    bmf.PMF(rank=3).fit(TRAIN)
    assert "PMF" not in capsys.readouterr().err
    bmf.PMF(rank=3).fit(TRAIN, progress=True)
    assert "PMF" in capsys.readouterr().err


@pytest.mark.slow
def test_new_data_and_options_compile_nothing():
    bmf.ConstrainedPMF(rank=3).fit(TRAIN)
    known, other = (
        len(objective._densities),
        bmf.datasets.simulate(users=70, items=90, ratings=3000, seed=5),
    )
    with event.install_recorder("numba:compile") as recorded:
        bmf.ConstrainedPMF(rank=7, lambda_user=0.2, history_power=1).fit(
            other.with_withheld([(-1, -1)])
        )
    assert (len(objective._densities), recorded.buffer) == (known, [])


@pytest.mark.slow
def test_no_array_of_ratings_x_rank_or_users_x_items_is_made():
    ratings, model = (
        bmf.datasets.simulate(users=3000, items=3000, ratings=600_000),
        bmf.ConstrainedPMF(rank=64),
    )
    model.fit(TRAIN)
    tracemalloc.start()
    with pytest.warns(bmf.FitWarning):
        model.fit(ratings, max_iter=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(ratings) * 64 / 2


@pytest.mark.slow
def test_fits_in_threads_do_not_disturb_each_other():
    def fit(seed):
        return bmf.AdaptivePMF(rank=3).fit(TRAIN, seed=seed).score(TEST)["rmse"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit, range(3))) == [fit(seed) for seed in range(3)]


@pytest.mark.slow
def test_another_process_gets_the_same_fit_from_text_ids_and_compiles_nothing():
    code = """
import bayesmf as bmf
frame = bmf.datasets.simulate(seed=0).to_frame().astype({"user": str, "item": str})
for fit in bmf.PMF(rank=3).fit(frame), bmf.HierarchicalPMF(rank=3).sample(frame, draws=3, tune=3):
    print(fit.predict(frame)["mean"].sum().hex())
"""
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONHASHSEED": n, "BAYESMF_THREADS": n},
            capture_output=True,
            check=True,
        )
        for n in "12"
    )
    assert first.stdout == second.stdout
    assert first.stdout.count(b"0x") == 2
    assert b"compiling" not in second.stderr


def test_a_fit_says_once_that_it_is_compiling(monkeypatch, caplog):
    monkeypatch.setattr(progress._CompileNotice, "said", False)
    with progress.fitting:
        assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
    assert caplog.text.count("bayesmf is compiling") == 1
