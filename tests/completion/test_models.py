import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.baselines import SVT, WNNM, Biases
from bayesmf.completion import USUAL_PENALTY, _next_penalty
from bayesmf.completion.solvers import Palm

MODELS = [bmf.WSNM(rank=10), bmf.WSNM(rank=10, p=2 / 3), WNNM(rank=10), SVT(rank=10)]
EVERY_MODEL = pytest.mark.parametrize("model", MODELS, ids=["half", "two_thirds", "wnnm", "svt"])


def stored(fit, name):
    return fit.idata.posterior[name].to_numpy()[0, 0]


def product(fit):
    return stored(fit, "user_factors") @ stored(fit, "item_factors").T


@EVERY_MODEL
def test_defaults_beat_biases_and_know_their_error(model, split):
    train, test = split
    fit = model.fit(train)
    rmse = fit.score(test)["rmse"]
    assert rmse < 0.95 * Biases().fit(train).score(test)["rmse"]
    assert fit.idata.attrs["error_sd"] == pytest.approx(rmse, rel=0.12)
    fixed = replace(model, penalty=stored(fit, "penalty")).fit(train)
    assert fixed.idata.attrs["error_sd"] == pytest.approx(fixed.score(test)["rmse"], rel=0.15)


@pytest.mark.parametrize("p", [1 / 2, 2 / 3])
def test_planted_matrix_is_recovered_with_its_rank(p):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(80, 3)) @ rng.normal(size=(3, 60))
    noisy = truth + rng.normal(0, 0.05, truth.shape)
    ratings = bmf.Ratings.from_dense(np.where(rng.random(truth.shape) < 0.5, noisy, np.nan))
    fit = bmf.WSNM(rank=10, p=p, penalty=0.05).fit(ratings)
    assert fit.status == "converged"
    assert fit.history["effective_rank"].iloc[-1] == 3
    assert np.linalg.norm(product(fit) - truth) < 0.03 * np.linalg.norm(truth)
    values = np.linalg.svdvals(product(fit))[:10]
    np.testing.assert_allclose(stored(fit, "singular_values"), values, atol=1e-8)


def test_auto_refits_its_best_trial_on_all_the_ratings(fit, train):
    trials = fit.idata["penalty_search"].to_dataset().to_dataframe()
    penalty = trials["validation_rmse"].idxmin()
    assert trials.index.min() < stored(fit, "penalty") == penalty < trials.index.max()
    assert fit.history["validation_rmse"].iloc[-1] == trials["validation_rmse"].min()

    iterations = trials.loc[penalty, "iterations"]
    explicit = bmf.WSNM(rank=10, penalty=penalty).fit(train, max_iter=iterations, tol=None)
    assert explicit.status == "completed"
    assert "penalty_search" not in explicit.idata.children
    np.testing.assert_array_equal(product(explicit), product(fit))


@pytest.mark.parametrize("best", [0.03, 0.6, 0.7, 5])
def test_search_finds_the_lowest_point(best):
    errors, penalty = {}, USUAL_PENALTY
    while penalty is not None:
        errors[penalty] = 1 + np.log(penalty / best) ** 2
        penalty = _next_penalty(errors)
    assert min(errors, key=errors.get) == pytest.approx(best, rel=0.03)


def test_given_validation_ratings_are_scored_as_the_fit_predicts(split):
    train, test = split
    frame = test.to_frame()
    frame.loc[:30, "user"] += 1000
    fit = bmf.WSNM(rank=10).fit(train, validation=frame)
    best = fit.history.loc[fit.history["validation_rmse"].idxmin()]
    score = fit.score(frame)
    assert best["validation_rmse"] == pytest.approx(score["rmse"])
    assert best["validation_mae"] == pytest.approx(score["mae"])


@pytest.mark.slow
@pytest.mark.parametrize("p", [1 / 2, 2 / 3])
def test_unit_of_the_ratings_changes_nothing(train, p):
    model = bmf.WSNM(rank=10, p=p)
    scaled = replace(train, values=132 * train.values, scale=(132.0, 660.0))
    np.testing.assert_allclose(product(model.fit(scaled)) / 132, product(model.fit(train)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [-1000, -3, 95])
def test_scale_may_lie_anywhere(fit, split, shift):
    train, test = (
        replace(part, values=part.values + shift, scale=(1.0 + shift, 5.0 + shift))
        for part in split
    )
    rmse = bmf.WSNM(rank=10).fit(train).score(test)["rmse"]
    assert rmse == pytest.approx(fit.score(split[1])["rmse"], rel=0.06)


def test_fits_are_identical_across_threads(fit, train):
    with ThreadPoolExecutor(2) as pool:
        for other in pool.map(bmf.WSNM(rank=10).fit, [train] * 2):
            np.testing.assert_array_equal(product(other), product(fit))
            pd.testing.assert_frame_equal(other.history, fit.history, check_exact=True)


def test_saved_fit_predicts_the_same(fit, split, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = bmf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.predict(split[1]), fit.predict(split[1]))
    assert loaded.idata["penalty_search"].equals(fit.idata["penalty_search"])


@EVERY_MODEL
def test_folding_a_user_in_repeats_the_solver(model, train):
    fit = replace(model, penalty=0.5).fit(train)
    frame = train.to_frame()
    copies = frame.assign(user=frame["user"] + 1000)
    folded = fit.fold_in(copies).predict(copies)["mean"]
    # Fold-in shrinks to the mean row, not to zero. Only SVT penalises the first factor much.
    limit = 0.25 if isinstance(model, SVT) else 0.08
    assert np.sqrt(np.mean((folded - fit.predict(frame)["mean"]) ** 2)) < limit


@EVERY_MODEL
def test_empty_rows_and_unknown_ids_get_a_usual_rating(model, train):
    fit = model.fit(train.with_withheld([(500, 0), (0, 500)]))
    means = fit.predict([(500, 1), (501, 1), (1, 500), (1, 501), (501, 501)])["mean"]
    assert means[0] == pytest.approx(means[1])
    assert means[2] == pytest.approx(means[3])
    assert means[4] == pytest.approx(train.values.mean(), abs=0.5)


@EVERY_MODEL
@pytest.mark.parametrize("matrix", [[[5, 1], [4, 2]], [[1, 5, 3]], [[1, np.nan], [np.nan, 5]]])
def test_rank_above_the_size_is_cut(model, matrix):
    ratings = bmf.Ratings.from_dense(np.array(matrix, dtype=float))
    fit = replace(model, penalty=0.1).fit(ratings)
    assert fit.idata.posterior.sizes["factor"] == min(np.shape(matrix))
    assert fit.history["train_rmse"].iloc[-1] < ratings.values.std()
    assert stored(model.fit(ratings), "penalty") == USUAL_PENALTY


@EVERY_MODEL
def test_penalty_that_leaves_nothing_warns(model, train):
    with pytest.warns(bmf.FitWarning, match="shrank the whole matrix to zero"):
        fit = replace(model, penalty=1e6).fit(train)
    assert fit.status == "collapsed"
    assert np.isfinite(fit.predict(train)["mean"]).all()


def test_unfinished_run_warns(train):
    with pytest.warns(bmf.FitWarning, match="Raise max_iter"):
        assert bmf.WSNM(rank=5).fit(train, max_iter=5).status == "max_iter"


def test_interrupted_search_returns_its_best_so_far(train, monkeypatch):
    step = Palm.step

    def interrupted(self, penalty, point, *rest):
        if penalty != USUAL_PENALTY and point is not self.start:
            raise KeyboardInterrupt
        return step(self, penalty, point, *rest)

    monkeypatch.setattr(Palm, "step", interrupted)
    with pytest.warns(bmf.FitWarning, match="interrupted"):
        fit = bmf.WSNM(rank=5).fit(train)
    assert stored(fit, "penalty") == USUAL_PENALTY


@pytest.mark.parametrize(
    "bad",
    [{"p": 1}, {"p": 0.67}, {"penalty": -1}, {"penalty": "cv"}, {"rank": 0}, {"accelerate": "no"}],
    ids=str,
)
def test_bad_options_are_named(bad):
    with pytest.raises(bmf.DataError, match=f"^{next(iter(bad))}\\b.* must be"):
        bmf.WSNM(**bad)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wsnm_half", "wsnm_two_thirds"])
def test_script_scores_a_file(name, tmp_path, monkeypatch, capsys):
    path = tmp_path / "ratings.csv"
    bmf.datasets.simulate(users=40, items=30, ratings=600).to_frame().to_csv(path, index=False)
    monkeypatch.setattr(sys, "argv", [name, str(path)])
    runpy.run_path(Path(__file__).parents[2] / "models" / f"{name}.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "ran all 1000 iterations" in printed
    assert float(printed.split("rmse")[1].split()[0]) < 1


@pytest.mark.slow
def test_accuracy_on_movielens_u1(data_folder):
    train, test = (bmf.read_ratings(data_folder / f"ml-100k/u1.{x}") for x in ("base", "test"))
    assert bmf.WSNM().fit(train).score(test)["rmse"] <= 0.925
