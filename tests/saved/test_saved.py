"""Models that earlier releases saved still open, whole, and give the answers that they gave."""

import json
from pathlib import Path

import h5netcdf
import pandas as pd
import pytest
import xarray as xr

import bayesmf as bmf
from bayesmf.fit.predictors import Predictor
from bayesmf.fit.storage import FORMAT_VERSION
from tests.saved.make import answers

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("format-*/*.nc"))


def case(path):
    marks = () if path.stem in ("adaptive", "negative-binomial") else pytest.mark.slow
    return pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=marks)


def summaries(fit, now, then):
    """Return both in the rows of release aef822e, by the upgrade steps in the changelog."""
    now, then = now.set_index("index"), then.set_index("index").drop("prediction_sd")
    now = now.rename({"user_sd": "user_effect_sd", "item_sd": "item_effect_sd"})
    if "user_noise_shape" in then.index:
        for name in ("sigma", "user_noise_shape", "item_noise_shape"):
            now.loc[name] = round(float(fit.idata["posterior"][name].mean()), 4)
    return now, then


@pytest.mark.filterwarnings("ignore:.*assumes an occasion")
@pytest.mark.parametrize("path", [case(x) for x in FILES])
def test_it_gives_the_answers_that_it_gave(path):
    fit = bmf.load(path)
    found = answers(fit)
    for name, table in json.loads(path.with_suffix(".json").read_text()).items():
        now, then = pd.DataFrame(**found[name]), pd.DataFrame(**table)
        if name == "summary" and path.parent.name == "format-2":
            now, then = summaries(fit, now, then)
        pd.testing.assert_frame_equal(now, then, atol=1e-5)
    for node in xr.load_datatree(path).drop_nodes("history").descendants:
        xr.testing.assert_equal(fit.idata[node.path].to_dataset(), node.to_dataset())


def test_every_format_and_every_kind_of_predictor_is_kept():
    assert {path.parent.name for path in FILES} == {
        f"format-{version + 1}" for version in range(FORMAT_VERSION)
    }
    kinds = set()
    for path in FILES:
        with h5netcdf.File(path) as file:
            kinds.add(file.attrs["predictor"])
    bmf.load(FILES[0])  # which makes every kind known
    assert kinds == set(Predictor.kinds)


def is_resumable(path):
    with h5netcdf.File(path) as file:
        return "sampler_state" in file.groups and "sharded" not in path.stem


@pytest.mark.slow
@pytest.mark.parametrize("path", [case(x) for x in FILES if is_resumable(x)])
def test_a_saved_run_goes_on(path):
    fit = bmf.load(path)
    before, after = (x.idata["posterior"].to_dataset() for x in (fit, fit.resume(2)))
    made = before.sizes["draw"]
    assert after.sizes["draw"] == made + 2
    sampled = ["user_factors", "item_factors"]
    xr.testing.assert_equal(after[sampled].isel(draw=slice(made)), before[sampled])
    assert (after["user_factors"][:, -1] != before["user_factors"][:, -1]).mean() > 0.9
