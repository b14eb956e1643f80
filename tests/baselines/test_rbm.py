from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp, softmax

import bayesmf as bmf
from bayesmf.baselines import RBM, Biases, rbm
from bayesmf.baselines.rbm import Machine, infer_hidden, train_epoch
from bayesmf.kernels.groups import group

TRAIN, TEST = bmf.datasets.simulate().split()


@pytest.fixture(scope="module")
def fit():
    return RBM(hidden=20).fit(TRAIN)


def test_it_beats_the_biases_and_knows_its_own_error(fit):
    rmse = fit.score(TEST)["rmse"]
    assert rmse < Biases().fit(TRAIN).score(TEST)["rmse"] - 0.05
    assert fit.idata.attrs["error_sd"] == pytest.approx(rmse, rel=0.1)


def test_a_prediction_is_one_mean_field_pass_over_all_the_ratings(fit):
    point = fit.idata.posterior.to_dataset().isel(chain=0, draw=0)
    by_level = (point["weights"] + point["shared_weights"]).dot(point["terms"], "term")
    own = TRAIN.to_frame().query("user == 7")
    sent = [by_level.sel(item=row.item, level=row.rating) for row in own.itertuples()]
    hidden = expit(point["hidden_bias"] + sum(sent))
    hidden[0] = 1
    logits = (by_level.dot(hidden) + point["level_bias"]).transpose("item", "level")
    expected = softmax(logits.to_numpy(), axis=1) @ point["level"].to_numpy()
    asked = [(7, item) for item in TRAIN.items]
    np.testing.assert_allclose(fit.predict(asked)["mean"], expected, atol=1e-4)
    np.testing.assert_allclose(fit.to_dense().sel(user=7), expected, atol=1e-4)


def test_training_comes_close_to_the_maximum_likelihood():
    """With two items the partition function is a short sum. CD-1 is a little biased."""
    rng = np.random.default_rng(0)
    patterns, shares = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0.5, 0.1, 0.1, 0.3])
    levels = np.repeat(patterns, (200 * shares).astype(int), axis=0).ravel()
    users = group(np.repeat(np.arange(200, dtype=np.int32), 2), np.tile(np.int32([0, 1]), 200), 200)
    machine = rbm._start(np.array([0.0, 1.0]), levels, 2, 3, rng)
    for rate in np.geomspace(0.05, 0.001, 600):
        order = rng.permutation(200)
        train_epoch(machine, users, levels, order, rate, rate, np.ones(2, np.float32), rng)
    by_level = np.einsum("kt,itu->iku", machine.terms, machine.weights[:-1] + machine.weights[-1])
    states = np.array([(1, *on) for on in product((0, 1), repeat=3)])
    log_mass = [
        machine.level_bias[[a, b]].sum()
        + logsumexp(states @ (machine.hidden_bias + by_level[0, a] + by_level[1, b]))
        for a, b in patterns
    ]
    np.testing.assert_allclose(softmax(log_mass), shares, atol=0.05)


def test_a_withheld_pair_sends_only_the_conditional_input():
    weights = np.random.default_rng(0).normal(size=(2, 2, 4)).astype(np.float32)
    terms = np.float32([[2, -1], [2, 1], [2, 0]])
    machine = Machine(weights, np.zeros(4, np.float32), np.zeros(2, np.float32), terms)
    hidden = infer_hidden(machine, group(np.int32([0]), np.int32([0]), 1), np.array([2]))
    np.testing.assert_allclose(hidden[0, 1:], expit(2 * weights[:, 0, 1:].sum(0)), rtol=1e-5)
    np.testing.assert_allclose(hidden[1], [1, 0.5, 0.5, 0.5])


def test_withheld_pairs_describe_a_user_without_ratings():
    frame = TRAIN.to_frame()
    hidden, rest = frame[frame["user"] % 4 == 0], frame[frame["user"] % 4 != 0]
    rest = bmf.Ratings.from_frame(rest)
    told, untold = (RBM().fit(x).score(hidden)["rmse"] for x in (rest.with_withheld(hidden), rest))
    assert told < untold - 0.01


def test_the_history_is_that_of_the_predictions_with_unknown_ids_too():
    strangers = pd.DataFrame([(-1, 3, 5), (3, -1, 1), (-1, -1, 2)], columns=TEST.to_frame().columns)
    validation = pd.concat([TEST.to_frame()[:20], strangers])
    fit = RBM(hidden=8).fit(TRAIN, validation=validation, max_iter=6)
    best = fit.history.loc[fit.history["validation_rmse"].idxmin()]
    assert fit.score(validation)["rmse"] == pytest.approx(best["validation_rmse"], abs=1e-5)
    assert fit.score(TRAIN)["rmse"] == pytest.approx(best["train_rmse"], abs=1e-5)


@pytest.mark.parametrize(
    "rescale",
    [lambda x: 1e6 + 100 * x, lambda x: (x > 3) * 1.0, lambda x: np.exp(x + np.sin(x.index) / 3)],
    ids=["far from zero", "two levels", "continuous"],
)
def test_other_scales(rescale):
    frame = bmf.datasets.simulate().to_frame()
    train, test = bmf.Ratings.from_frame(frame.assign(rating=rescale(frame["rating"]))).split()
    assert RBM(hidden=20).fit(train).score(test)["rmse"] < 0.87 * test.values.std()


def test_two_ratings_are_enough():
    fit = RBM().fit([("a", "x", 1), ("b", "y", 5)])
    assert fit.predict([("a", "y"), ("c", "x")])["mean"].between(1, 5).all()


def test_the_penalty_shrinks_the_weights():
    weak, strong = (RBM(hidden=8, penalty=x).fit(TRAIN, validation=TEST) for x in (1, 1000))
    assert strong.idata.posterior["weights"].std() < 0.3 * weak.idata.posterior["weights"].std()


@pytest.mark.parametrize("call", [2, 5], ids=["in the trial", "in the last run"])
def test_ctrl_c_returns_the_fit_so_far(monkeypatch, ctrl_c, call):
    monkeypatch.setattr(rbm, "train_epoch", ctrl_c(train_epoch, call=call))
    with pytest.warns(bmf.FitWarning, match="interrupted after 2"):
        assert RBM(hidden=8).fit(TRAIN, max_iter=3).status == "interrupted"


@pytest.mark.parametrize("option", [{"hidden": 0}, {"hidden": 10**6}, {"penalty": -1}])
def test_bad_options_are_refused(option):
    with pytest.raises(bmf.DataError, match=next(iter(option))):
        RBM(**option)


@pytest.mark.slow
def test_it_beats_the_biases_on_movielens(data_folder):
    train, test = (bmf.read_ratings(data_folder / f"ml-100k/u1.{x}") for x in ("base", "test"))
    assert RBM().fit(train).score(test)["rmse"] < Biases().fit(train).score(test)["rmse"] - 0.02
