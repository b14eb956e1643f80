"""Covariates of a rating are recovered, and mix well."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.informed.planted import BY_CONTEXT

TRAIN, TEST = BY_CONTEXT.split()
FRAME = TEST.to_frame().assign(**TEST.context)


@cache
def posterior():
    return bmf.AdaptivePMF(rank=2).sample(TRAIN, tune=50, draws=250)


@pytest.mark.slow
def test_planted_effects_are_recovered_in_rating_units():
    for fit in (posterior(), bmf.PMF(rank=2).fit(TRAIN)):
        found = fit.summary()["mean"]
        assert found["wait_slope"] == pytest.approx(-0.1, abs=0.005)
        assert found["price_slope"] == pytest.approx(-0.15, abs=0.02)
        assert found["device_sd"] == pytest.approx(0.6 * 0.4, abs=0.02)
        assert fit.score(TEST)["rmse"] < 0.46


def test_a_covariate_that_is_constant_for_an_item_mixes_like_any_other():
    sizes = posterior().summary()["ess_bulk"]
    assert min(sizes["price_slope"], sizes["wait_slope"]) > 250


@pytest.mark.slow
@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
def test_a_table_of_test_ratings_keeps_its_context():
    fit, model = posterior(), bmf.PMF(rank=2)
    assert fit.score(FRAME).equals(fit.score(TEST))
    assert bmf.compare({"a": fit}, FRAME).equals(bmf.compare({"a": fit}, TEST))
    stopped = [model.fit(TRAIN, validation=x).history["validation_rmse"] for x in (FRAME, TEST)]
    assert stopped[0].equals(stopped[1])


def test_predict_reads_the_columns_of_a_table():
    fit = posterior()
    np.testing.assert_allclose(fit.predict(FRAME)["mean"], fit.predict(TEST)["mean"])
    phone, tv = (fit.predict(FRAME.assign(device=x)) for x in ("phone", "tv"))
    with pytest.warns(bmf.DataWarning, match="No value of the context 'device', such as 'TV'"):
        new = fit.predict(FRAME.assign(device="TV"))
    assert (phone["mean"] - tv["mean"]).mean() == pytest.approx(0.6, abs=0.04)
    assert (new["sd"] > tv["sd"]).all()
    with pytest.raises(bmf.DataError, match="'wait' must hold numbers, not 'long'"):
        fit.predict(FRAME.assign(wait="long"))


def test_a_column_that_is_not_given_is_averaged_over():
    with pytest.warns(bmf.DataWarning, match="'device', 'wait'.*assumes"):
        found = posterior().predict(FRAME.drop(columns=["device", "wait"]))
    assert np.mean(found["mean"] - TEST.values) == pytest.approx(0, abs=0.03)
    assert found["lower"].le(TEST.values).mean() == pytest.approx(0.945, abs=0.02)


def test_a_fold_in_allows_for_context_and_is_saved_with_it(tmp_path):
    theirs = FRAME.query("user == 3").assign(user="new")
    on_tv, on_phone = (posterior().fold_in(theirs.assign(device=x)) for x in ("tv", "phone"))
    assert (on_tv.predict(theirs)["mean"] > on_phone.predict(theirs)["mean"]).mean() > 0.8
    on_tv.save(tmp_path / "fit.nc")
    loaded = bmf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(*(pd.DataFrame(x.ratings.context) for x in (loaded, on_tv)))
    pd.testing.assert_frame_equal(loaded.predict(FRAME), on_tv.predict(FRAME))
    with pytest.warns(bmf.DataWarning, match="no context 'wait'"):
        posterior().fold_in(theirs.drop(columns="wait"))


def test_a_covariate_that_never_varies_draws_a_warning():
    train = replace(TRAIN, context={"site": np.ones(len(TRAIN))})
    with pytest.warns(bmf.DataWarning, match="'site' is left out"):
        bmf.PMF(rank=2).sample(train, tune=1, draws=2)
