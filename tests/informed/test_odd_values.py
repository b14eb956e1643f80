"""A wild cell, an extreme unit or a missing time costs next to nothing."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.informed.planted import BY_CONTEXT, BY_FEATURES, BY_TIME, FILMS, new_films

SHORT = {"tune": 30, "draws": 40, "chains": 1}
MODEL = bmf.AdaptivePMF(rank=2)


@cache
def with_years(unit=1.0, wild=None):
    train, test = new_films(BY_FEATURES)
    films = FILMS[["year"]] * unit
    if wild is not None:
        films.loc[wild[0]] = wild[1]
    return MODEL.sample(train.with_features(items=films), **SHORT).score(test)["rmse"]


@cache
def with_waits(unit=1.0, wild=None):
    waits = BY_CONTEXT.context["wait"] * unit
    if wild is not None:
        waits[wild[0]] = wild[1]
    train, test = replace(BY_CONTEXT, context={"wait": waits}).split()
    return MODEL.sample(train, **SHORT).score(test)["rmse"]


@pytest.mark.parametrize("error", [with_years, with_waits])
@pytest.mark.parametrize("wild", [(1, 99_999), (0, 99_999), (1, -1e200)])
def test_one_wild_cell_costs_under_two_percent(error, wild):
    with pytest.warns(bmf.DataWarning, match="counts as a gap"):
        assert error(wild=wild) < 1.02 * error()


@pytest.mark.parametrize("error", [with_years, with_waits])
@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_units_do_not_matter(error, unit):
    assert error(unit) == pytest.approx(error(), rel=1e-3)


@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
def test_a_long_tail_and_a_rare_flag_are_not_wild():
    rng = np.random.default_rng(0)
    films = pd.DataFrame({"sales": rng.lognormal(0, 1, len(FILMS))}, FILMS.index)
    films["prize"] = films.index < 2
    MODEL.sample(BY_FEATURES.with_features(items=films), tune=1, draws=2, chains=1)


@pytest.mark.slow
@pytest.mark.parametrize("units", [lambda x: x, lambda x: pd.to_datetime(x, unit="s")])
def test_times_with_gaps_are_learned_saved_and_folded_in(tmp_path, units):
    frame = BY_TIME.to_frame()
    frame["time"] = units(frame["time"].mask(frame.index % 50 == 0))
    train, test = bmf.Ratings.from_frame(frame, scale=BY_TIME.scale).split()
    fit = bmf.AdaptivePMF(rank=2, time=True).sample(train, **SHORT)
    assert fit.score(test)["rmse"] < 0.5  # 0.6 without times
    undated = test.to_frame().query("user == 3").assign(time=None)
    fit = fit.fold_in(undated)
    fit.save(tmp_path / "fit.nc")
    loaded = bmf.load(tmp_path / "fit.nc")
    assert pd.isna(loaded.ratings.times).sum() == pd.isna(train.times).sum() + len(undated)
    for asked in (test, undated):
        pd.testing.assert_frame_equal(loaded.predict(asked), fit.predict(asked))


@pytest.mark.slow
def test_a_recommender_reads_gaps_among_dates_as_it_does_among_numbers(tmp_path):
    clicks = bmf.datasets.simulate(users=80, items=40, ratings=1200).to_frame()[["user", "item"]]
    days = pd.Series(np.random.default_rng(0).integers(300, size=len(clicks)))
    days = days.mask(days % 5 == 0)
    numbered = bmf.Recommender().fit(clicks.assign(time=days))
    bmf.Recommender().fit(clicks.assign(time=pd.to_datetime(days, unit="D"))).save(tmp_path / "f")
    dated = bmf.load(tmp_path / "f")
    assert pd.isna(dated.ratings.times).sum() == days.isna().sum()
    pd.testing.assert_frame_equal(dated.recommend(), numbered.recommend())
