"""Effects of time are found at the scale at which they were planted, in any units."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.data.pairs import Pairs
from bayesmf.model.context import Periods
from tests.informed.planted import BY_TIME, SHORT

TRAIN, TEST = BY_TIME.split()
MODEL = bmf.AdaptivePMF(rank=2, time=True)


@cache
def posterior():
    return MODEL.sample(TRAIN, **SHORT)


def test_the_planted_visits_are_recovered():
    scores = posterior().score(TEST)
    assert scores["rmse"] < 0.47
    assert bmf.AdaptivePMF(rank=2).sample(TRAIN, **SHORT).score(TEST)["rmse"] > 0.6
    assert scores["coverage"] == pytest.approx(0.89, abs=0.025)
    sds = posterior().summary()["mean"].filter(like="_time_")
    assert np.linalg.norm(sds.filter(like="user")) == pytest.approx(0.5, abs=0.06)
    assert sds.filter(regex="item|shared").max() < 0.1


@pytest.mark.slow
def test_a_point_fit_learns_them_too():
    fit = bmf.PMF(rank=2, time=True).fit(TRAIN)
    assert fit.status == "converged"
    assert fit.score(TEST)["rmse"] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("units", [lambda x: x / 4 + 1e6, lambda x: x.astype("datetime64[s]")])
def test_units_do_not_matter(units):
    train, test = (replace(x, times=units(x.times)) for x in (TRAIN, TEST))
    found = MODEL.sample(train, **SHORT).predict(test.to_frame())["mean"]
    np.testing.assert_allclose(found, posterior().predict(TEST)["mean"], atol=1e-3)


def test_without_a_time_it_says_what_it_assumes_and_widens_its_intervals():
    with pytest.warns(bmf.DataWarning, match="'time'.*assumes an occasion"):
        scores = posterior().score(replace(TEST, times=None))
    assert scores["coverage"] > 0.88
    later = posterior().predict(TEST.to_frame().assign(time=10**9))
    assert later["sd"].mean() == pytest.approx(np.hypot(0.4, 0.5), abs=0.06)


@pytest.mark.filterwarnings("error")
def test_lists_are_for_an_average_occasion():
    few, all_users = posterior().recommend(3), posterior().recommend()
    pd.testing.assert_frame_equal(few, all_users[all_users["user"] == 3].reset_index(drop=True))
    dense = posterior().to_dense().sel(user=3, item=few["item"].to_numpy())
    np.testing.assert_allclose(dense, few["mean"], atol=1e-3)


def test_saving_and_folding_in_keep_times(tmp_path):
    more = TEST.to_frame().query("user == 3")
    posterior().fold_in(more).save(tmp_path / "fit.nc")
    loaded = bmf.load(tmp_path / "fit.nc")
    assert len(loaded.ratings.to_frame().merge(more)) == len(more)
    others = TEST.to_frame().query("user != 3")
    pd.testing.assert_frame_equal(loaded.predict(others), posterior().predict(others))


def test_times_that_cannot_be_used_are_refused():
    with pytest.raises(bmf.DataError, match="needs the ratings' times"):
        MODEL.fit(replace(TRAIN, times=None))
    with pytest.raises(bmf.DataError, match="times that vary"):
        MODEL.fit(replace(TRAIN, times=0 * TRAIN.times))
    with pytest.raises(bmf.DataError, match="Give the times as numbers"):
        posterior().predict(TEST.to_frame().assign(time="2024-01-31"))
    with pytest.raises(bmf.DataError, match="needs each rating's time"):
        posterior().fold_in([(3, 4, 3.0)])


def test_periods_are_cut_at_pauses_and_reach_one_scale():
    def pairs(users, times):
        return Pairs(np.array(users), np.array(users), {"time": np.array(times)})

    trained = pairs([0, 0, 0, 0, 0, 1], [0, 9, 18, 27, 100, 5])
    periods = Periods.of("x", trained, "user", 10)
    assert periods.locate(trained).tolist() == [0, 0, 0, 1, 2, 3]
    asked = pairs([0, 0, 0, 0, 0, 1, 1, -1, 2], [-10, 22, 23, 60, 110, 0, 100, 0, 5])
    assert periods.locate(asked).tolist() == [0, 0, 1, -1, 2, 3, -1, -1, -1]
