from functools import partial

import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.baselines import Biases, simple
from bayesmf.inference import objective

RATINGS = bmf.datasets.simulate(users=80, items=50, ratings=2002, rank=2)


def test_each_rating_is_tested_once_by_a_fit_that_never_saw_it():
    frame, seen = RATINGS.to_frame(), []

    def spy(train, *, seed, progress):
        seen.append(train)
        return Biases().fit(train)

    table = bmf.cross_validate({"spy": spy, "plain": Biases()}, frame, folds=3)
    tests = [RATINGS.hold_out(train)[0] for train in seen]
    together = pd.concat([test.to_frame() for test in tests])
    assert sorted(together.itertuples(index=False)) == sorted(frame.itertuples(index=False))
    assert table["fold"].tolist() == [0, 1, 2] * 2
    assert table["n"].tolist() == [668, 667, 667] * 2
    for row, train, test in zip(table[3:].itertuples(), seen, tests, strict=True):
        expected = bmf.compare({"fit": Biases().fit(train)}, test).loc["fit"]
        assert [row.rmse, row.mae, row.elpd] == pytest.approx([*expected[["rmse", "mae", "elpd"]]])


@pytest.mark.slow
def test_a_grid_compiles_no_more_than_one_fit_does(monkeypatch):
    bmf.PMF(rank=2).fit(RATINGS)
    compiled = []
    monkeypatch.setattr(objective, "Density", lambda *args: compiled.append(args))
    grid = {(rank, x): bmf.PMF(rank=rank, lambda_user=x) for rank in (2, 3) for x in (0.3, 0.5)}
    table = bmf.cross_validate(grid, RATINGS, folds=2)
    assert not compiled
    assert table.groupby("model")["rmse"].mean().nunique() == 4


@pytest.mark.slow
def test_a_function_can_stand_for_a_model():
    sample = partial(bmf.AdaptivePMF(rank=2).sample, draws=20, tune=20)
    table = bmf.cross_validate({"posterior": sample, "biases": Biases()}, RATINGS, folds=3, seed=4)
    assert table.groupby("model")["elpd"].sum().idxmax() == "posterior"


def test_without_a_seed_models_still_share_their_folds():
    table = bmf.cross_validate({"a": Biases(), "b": Biases()}, RATINGS, folds=2, seed=None)
    assert table["rmse"][:2].tolist() == table["rmse"][2:].tolist()


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
def test_ctrl_c_ends_the_whole_run(monkeypatch, ctrl_c):
    monkeypatch.setattr(simple, "factor_predictor", ctrl_c(simple.factor_predictor, call=2))
    with pytest.raises(KeyboardInterrupt):
        bmf.cross_validate({"biases": Biases()}, RATINGS)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([Biases()], {}, "dict from names to models"),
        ({"class": Biases}, {}, "'class' must be a model"),
        ({"fit": Biases().fit(RATINGS)}, {}, "not yet fitted"),
        ({"a": Biases()}, {"folds": 1}, "folds must be"),
        ({"a": Biases()}, {"folds": 10**9}, "from 2 to 2,002"),
        ({"a": Biases()}, {"seed": -1}, "seed must be"),
    ],
)
def test_bad_input_is_refused(models, options, message):
    with pytest.raises(bmf.DataError, match=message):
        bmf.cross_validate(models, RATINGS, **options)
