"""Chains that go on after a stop make the draws of a run that never stopped."""

import itertools
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesmf as bmf
from bayesmf.inference import driver, plan
from bayesmf.inference.gibbs.chains import Chain
from tests import tiny

pytestmark = pytest.mark.slow

TRAIN = bmf.datasets.simulate(users=60, items=30, ratings=700, rank=2)
MODEL, RUN = bmf.HierarchicalPMF(rank=2), {"draws": 12, "tune": 8, "chains": 2}


class Killed(BaseException):
    pass


def assert_same(found, expected):
    assert (found.status, repr(found)) == (expected.status, repr(expected))
    for group in ("posterior", "population", "sample_stats"):
        xr.testing.assert_equal(found.idata[group].to_dataset(), expected.idata[group].to_dataset())


def always_due():
    return patch.multiple(plan, SECONDS=0, SHARE=np.inf)


def killed(function, sweeps):
    """Run a function that saves after so many sweeps, and then dies."""
    calls, save = itertools.count(1), plan.Checkpoint.save_if_due

    def dying(*args):
        if next(calls) >= sweeps:
            save(*args)
            raise Killed

    dies = patch.object(plan.Checkpoint, "save_if_due", dying)
    with always_due(), dies, pytest.raises(Killed):
        function()


@pytest.mark.parametrize("name", tiny.BUILT_IN)
def test_more_draws_after_loading_are_those_of_a_longer_run(name, tmp_path):
    model, train = tiny.MODELS[name], tiny.ratings_of(name)
    own = None if isinstance(model.likelihood, str) else model.likelihood
    short = model.sample(train, draws=9, tune=8, thin=2)
    short.save(tmp_path / "model.nc")
    again = bmf.load(tmp_path / "model.nc", likelihood=own)._record
    found = model._resume(again, 6, None, None)  # some of these models are the tests' own
    assert_same(found, model.sample(train, draws=15, tune=8, thin=2))


def test_resuming_leaves_the_first_fit_as_it_was():
    first, other = (MODEL.sample(TRAIN, **RUN) for _ in range(2))
    assert_same(first.resume(3).resume(2), first.resume(5))
    assert_same(first, other)


@pytest.mark.parametrize("sweeps", [3, 7, 8, 15])
def test_a_killed_run_goes_on_by_the_same_call_or_from_its_file(sweeps, tmp_path):
    def sample():
        return MODEL.sample(TRAIN, **RUN, checkpoint=tmp_path / "run.nc")

    killed(sample, sweeps)
    left, expected = bmf.load(tmp_path / "run.nc"), MODEL.sample(TRAIN, **RUN)
    assert (left.status, left.idata["sampler_state"].attrs["sweeps"]) == ("interrupted", sweeps)
    assert_same(left.resume(), expected)
    killed(sample, 1)  # it goes on, and does not start again
    assert bmf.load(tmp_path / "run.nc").idata["sampler_state"].attrs["sweeps"] == sweeps + 1
    assert_same(sample(), expected)
    assert_same(bmf.load(tmp_path / "run.nc"), expected)


def test_saving_after_every_sweep_changes_no_draw(tmp_path):
    model, run = bmf.AdaptivePMF(rank=2), {"draws": 2, "tune": 3}
    with always_due():
        found = model.sample(TRAIN, **run, checkpoint=tmp_path / "run.nc")
    assert_same(found, model.sample(TRAIN, **run))


def test_ctrl_c_can_be_taken_back(ctrl_c, monkeypatch):
    expected = MODEL.sample(TRAIN, **RUN)
    monkeypatch.setenv("BAYESMF_THREADS", "1")
    pressed = patch.object(Chain, "advance", ctrl_c(Chain.advance, call=25))
    with pressed, pytest.warns(bmf.FitWarning, match="nterrupted"):
        stopped = MODEL.sample(TRAIN, **RUN)
    assert_same(stopped.resume(), expected)


def test_a_default_run_still_grows_after_a_stop(ctrl_c, monkeypatch):
    model = bmf.PMF(**tiny.PENALTIES)
    monkeypatch.setattr(driver, "needs_more", lambda x: x.groups["sample_stats"].sweeps < 400)
    expected = model.sample(tiny.RATINGS, tune=4, chains=1)
    assert expected.idata["sampler_state"].attrs["sweeps"] == 504
    for call, status in (
        (100, "interrupted"),
        (254, "completed"),
        (300, "interrupted"),
        (364, "completed"),
    ):
        pressed = patch.object(Chain, "advance", ctrl_c(Chain.advance, call=call))
        with pressed, warnings.catch_warnings(action="ignore", category=bmf.FitWarning):
            stopped = model.sample(tiny.RATINGS, tune=4, chains=1)
        assert (stopped.status, len(stopped.history) <= 250) == (status, True)
        assert_same(stopped.resume(), expected)


def test_items_that_only_have_features_are_added_again():
    films = pd.DataFrame({"year": np.arange(35) % 9}, pd.Index(range(35), name="item"))
    train = TRAIN.with_features(items=films)
    found = MODEL.sample(train, **RUN).resume(4)
    assert len(found.items) == 35
    assert_same(found, MODEL.sample(train, **RUN | {"draws": 16}))


def test_a_recommender_keeps_its_choices(tmp_path):
    model = bmf.Recommender(rating_model=MODEL)
    killed(lambda: model.sample(TRAIN, **RUN, checkpoint=tmp_path / "run.nc"), 12)
    found, expected = bmf.load(tmp_path / "run.nc").resume(), model.sample(TRAIN, **RUN)
    assert_same(found, expected)
    pd.testing.assert_frame_equal(found.recommend(n=3), expected.recommend(n=3))


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"draws": 13}, {"hyperparameters": "sampled"}, {"train": TRAIN.split()[0]}],
)
def test_a_file_of_another_run_is_not_replaced(change, tmp_path):
    call = RUN | {"train": TRAIN, "checkpoint": tmp_path / "run.nc"}
    MODEL.sample(**call)
    before = call["checkpoint"].read_bytes()
    with pytest.raises(bmf.DataError, match="other ratings or options"):
        MODEL.sample(**call | change)
    assert call["checkpoint"].read_bytes() == before


def test_a_run_that_may_double_is_not_one_of_fixed_length(tmp_path):
    call = {"train": tiny.RATINGS, "tune": 4, "chains": 1, "checkpoint": tmp_path / "run.nc"}
    bmf.PMF(**tiny.PENALTIES).sample(**call, draws=250)
    with pytest.raises(bmf.DataError, match="other ratings or options"):
        bmf.PMF(**tiny.PENALTIES).sample(**call)


def test_a_file_that_is_no_model_is_not_replaced(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("user,item,rating\n")
    with pytest.raises(bmf.DataError, match="checkpoint cannot be used"):
        MODEL.sample(TRAIN, **RUN, checkpoint=path)
    assert path.read_text() == "user,item,rating\n"


def test_a_checkpoint_that_cannot_be_written_does_not_end_the_run(monkeypatch, tmp_path):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(bmf.Fit, "save", full)
    with pytest.warns(bmf.DataWarning, match="No space left"):
        assert MODEL.sample(TRAIN, **RUN, checkpoint=tmp_path / "run.nc").status == "completed"


def test_what_cannot_be_resumed_says_why(tmp_path):
    fit = MODEL.sample(TRAIN, **RUN, thin=3)
    others = fit.fold_in([("new", 1, 5)]), bmf.baselines.Biases().fit(TRAIN)
    for other in others:
        assert "sampler_state" not in other.idata
        with pytest.raises(bmf.DataError, match="Only a posterior from the Gibbs sampler"):
            other.resume(5)
    with pytest.raises(bmf.DataError, match="would add no draw"):
        fit.resume(2)
    with pytest.warns(bmf.DataWarning, match="has ended"):
        assert_same(fit.resume(), fit)
    with pytest.raises(bmf.DataError, match="Only the Gibbs sampler writes checkpoints"):
        MODEL.sample(TRAIN, sampler="nuts", checkpoint=tmp_path / "run.nc")
