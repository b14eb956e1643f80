import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesmf as bmf
from tests.lists.helpers import (
    MODEL,
    OVER_BIASES,
    PAIRS,
    TEST,
    TEST_PAIRS,
    TRAIN,
    all_scores,
    fitted,
    in_time,
)

KINDS = ["posterior", "timed", "pairs", "ease", "popular"]


def ndcg(fit, test=TEST):
    return fit.score_ranking(test)["ndcg"]


def test_its_lists_beat_the_baselines_and_its_ratings_are_its_rating_models():
    assert ndcg(fitted("point")) > max(ndcg(fitted(x)) for x in ("ease", "popular", "ratings"))
    assert ndcg(fitted("pairs"), TEST_PAIRS) > ndcg(fitted("popular"), TEST_PAIRS)
    pd.testing.assert_frame_equal(fitted("point").predict(TEST), fitted("ratings").predict(TEST))
    assert "score" not in fitted("ratings").recommend(7)


@pytest.mark.parametrize("kind", ["pairs", "ease"])
def test_a_fit_with_no_rows_takes_new_items(kind, tmp_path):
    fitted(kind).fold_in(item_features=pd.DataFrame(index=["new"])).save(tmp_path / "model.nc")
    listed = bmf.load(tmp_path / "model.nc").recommend(7, n=1000)
    old = fitted(kind).recommend(7, n=1000)["item"].astype(str)
    assert "new" in set(listed["item"])
    assert listed["item"][:5].tolist() == old[:5].tolist()


@pytest.mark.parametrize("kind", ["point", "posterior"])
def test_the_score_is_a_distribution_of_choices_times_the_chance_of_a_liking(kind):
    lists = fitted(kind).recommend([3, 7, "nobody"], n=1000)
    liked = fitted(kind).predict_proba(lists[["user", "item"]])[[4, 5]].sum(axis=1).to_numpy()
    chosen = lists["score"] / np.maximum(liked, 1e-6)
    np.testing.assert_allclose(chosen.groupby(lists["user"]).sum(), 1, rtol=1e-3)
    counts = PAIRS["item"].value_counts()[lists["item"][~lists["known_user"]]]
    np.testing.assert_allclose(chosen[~lists["known_user"]], counts / len(PAIRS), rtol=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_list_is_the_top_of_the_whole_ranking(kind):
    whole, short = (fitted(kind).recommend(range(40), n=n) for n in (1000, 3))
    pd.testing.assert_frame_equal(short, whole[whole["rank"] <= 3].reset_index(drop=True))
    assert whole.groupby("user")["score"].is_monotonic_decreasing.all()
    assert whole.merge(PAIRS).empty
    some = fitted(kind).recommend(7, candidates=range(0, 150, 3)).merge(whole, on=["user", "item"])
    np.testing.assert_allclose(some["score_x"], some["score_y"], rtol=1e-3)


def test_a_few_candidates_do_not_make_it_score_all_catalogues_at_once(monkeypatch):
    monkeypatch.setattr("bayesmf.fit.top.BLOCK_SCORES", 150 * 10)
    fit = fitted("pairs")
    fit.recommend(7)  # fills its caches
    tracemalloc.start()
    fit.recommend(candidates=[1, 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6  # the signals of every pair take 1.4 MB


def test_a_posterior_has_intervals_and_ranks_cautiously_or_by_chance():
    fit = fitted("posterior")
    assert {"score", "mean", "sd", "lower", "upper"} <= set(fit.recommend(7))
    usual, lower = all_scores(fit, 7), all_scores(fit, 7, rank_by="lower")
    assert (lower < usual).all(axis=None)
    draws = [all_scores(fit, 7, rank_by="thompson", seed=seed) for seed in range(6)]
    assert not draws[0].equals(draws[1])
    assert (draws[0] > usual).any(axis=None)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_saved_and_sent_whole(kind, tmp_path):
    fit = fitted(kind)
    fit.save(tmp_path / "model.nc")
    for copy in (bmf.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(copy.recommend(n=3), fit.recommend(n=3))
        assert repr(copy) == repr(fit)


@pytest.mark.parametrize(
    ("name", "items", "scores"),
    [
        ("pairs", [11, 23, 2], [0.219526, 0.201398, 0.182826]),
        ("recommender", [2, 11, 13], [0.063454, 0.033384, 0.032004]),
    ],
)
def test_a_file_of_format_2_gives_the_list_that_its_release_gave(name, items, scores):
    fit = bmf.load(Path(__file__).parents[1] / "saved" / "format-2" / f"{name}.nc")
    lists = fit.recommend("u1", n=3)
    assert lists["item"].tolist() == items
    np.testing.assert_allclose(lists["score"], scores, atol=1e-5)


def test_a_loaded_model_lists_without_pymc_or_numba(tmp_path):
    fitted("point").save(tmp_path / "model.nc")
    code = "import sys, bayesmf; bayesmf.load('model.nc').recommend(7); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert {b"bayesmf", b"pymc", b"numba"} & set(done.stdout.split()) == {b"bayesmf"}


def test_damaged_choices_are_refused_at_once(tmp_path):
    fitted("pairs").save(tmp_path / "model.nc")
    tree = xr.load_datatree(tmp_path / "model.nc")
    whole = tree["choices"].to_dataset()
    out_of_range = [whole.assign({x: whole[x] + 10_000}) for x in ("neighbours_indices", "head")]
    for damaged in (*out_of_range, whole.drop_vars("networks")):
        tree["choices"] = damaged
        tree.to_netcdf(tmp_path / "damaged.nc", engine="h5netcdf")
        with pytest.raises(bmf.DataError, match="damaged"):
            bmf.load(tmp_path / "damaged.nc")


@pytest.mark.parametrize("kind", ["timed", "pairs", "ease"])
def test_a_newcomer_with_a_users_history_gets_that_users_list(kind, tmp_path):
    frame = PAIRS if "pairs" in kind else in_time(TRAIN)
    wider = fitted(kind).fold_in(frame[frame["user"] == 7].assign(user=-1))
    wider.save(tmp_path / "model.nc")
    scores = all_scores(bmf.load(tmp_path / "model.nc"), [-1, 7])
    np.testing.assert_allclose(scores.loc[-1], scores.loc[7], atol=0.1 * scores.loc[7].max())
    pd.testing.assert_frame_equal(wider.recommend(8), fitted(kind).recommend(8))


def test_withheld_pairs_place_a_newcomer():
    theirs = PAIRS[PAIRS["user"] == 7]
    wider = fitted("point").fold_in(withheld=theirs.assign(user=-1))
    scores = all_scores(wider, [-1, 7, -2]).dropna(axis=1)
    assert scores.T.corr().loc[7, -1] > scores.T.corr().loc[7, -2]
    assert not set(scores) & set(theirs["item"])


def test_it_learns_from_withheld_pairs():
    few, others = TRAIN.split(0.7)
    informed = OVER_BIASES.fit(few.with_withheld(others))
    only_barred = OVER_BIASES.fit(few).recommend(n=150).merge(PAIRS, how="left", indicator=True)
    lists = (
        informed.recommend(),
        only_barred.query("_merge == 'left_only'").groupby("user").head(10),
    )
    with_them, without = (len(x.merge(TEST_PAIRS, on=["user", "item"])) for x in lists)
    assert with_them > without


def test_withheld_test_pairs_flatter_it_and_it_says_so():
    fit = OVER_BIASES.fit(TRAIN.with_withheld(TEST))
    with pytest.warns(bmf.DataWarning, match="1,400 of the 1,400 test pairs as withheld"):
        flattered = ndcg(fit)
    # Knowing the test pairs leaves only the easy task of putting them in order.
    assert flattered == pytest.approx(fit.score_ranking(TEST, among="test")["ndcg"], abs=0.02)


def test_it_follows_what_a_user_chose_last():
    rng = np.random.default_rng(0)
    starts, steps = rng.integers(100, size=(400, 2)), np.arange(8)
    items = np.hstack([starts[:, :1] + steps, starts[:, 1:] + steps]) % 100
    frame = pd.DataFrame({"user": np.repeat(np.arange(400), 16), "item": items.ravel()})
    frame["time"] = np.tile(np.arange(16), 400)
    past, future = frame[frame["time"] < 15], frame[frame["time"] == 15]
    future = future[~future.index.isin(frame.index[frame.duplicated(["user", "item"])])]
    timed, untimed = (bmf.Recommender().fit(x) for x in (past, past[["user", "item"]]))
    assert ndcg(timed, future) > 1.1 * ndcg(untimed, future)


def test_discovery_lists_rarer_and_more_varied_items():
    tables = [bmf.compare({"x": fitted("point")}, TEST, discovery=x) for x in (0, 0.5, 1)]
    assert pd.concat(tables)["popularity"].diff().dropna().lt(0).all()
    assert pd.concat(tables)["catalogue"].diff().dropna().gt(0).all()
    with pytest.raises(bmf.DataError, match="ranks by rating alone"):
        fitted("ratings").recommend(7, discovery=0.5)
    with pytest.raises(bmf.DataError, match="discovery must be"):
        fitted("point").recommend(7, discovery=2)


def test_pairs_alone_recommend_and_have_no_ratings():
    fit = fitted("pairs")
    assert list(fit.recommend(7)) == ["user", "rank", "item", "score", "known_user"]
    assert "5,600 pairs" in repr(fit)
    assert "no ratings to predict" in repr(fit)
    assert fit.similar_items(3)["similarity"].between(0, 1).all()
    for ask in (fit.predict, fit.predict_proba, fit.score, lambda _: fit.to_dense()):
        with pytest.raises(bmf.DataError, match="no ratings to predict"):
            ask(TEST)
    with pytest.raises(bmf.DataError, match="pairs alone"):
        fit.fold_in([(-1, 3, 5)])


def test_threads_change_nothing(monkeypatch):
    monkeypatch.setenv("BAYESMF_THREADS", "3")
    again = bmf.Recommender().fit(list(PAIRS.itertuples(index=False)))
    pd.testing.assert_frame_equal(again.recommend(), fitted("pairs").recommend(), check_exact=True)


@pytest.mark.parametrize("model", [bmf.Recommender(), bmf.baselines.EASE()], ids=repr)
@pytest.mark.parametrize(
    "pairs",
    [[(0, 0)], [(0, 0), (1, 1), (2, 1)], [(user, item) for user in range(9) for item in range(9)]],
    ids=["one", "one each", "all"],
)
def test_the_smallest_data_give_lists(model, pairs):
    lists = model.fit(pairs).recommend([0, 99])
    assert np.isfinite(lists["score"]).all()
    assert set(lists["item"][lists["user"] == 99]) == {item for _, item in pairs}


def test_the_default_threshold_is_one_that_ratings_reach():
    frame = TRAIN.to_frame()
    hours = frame.assign(rating=np.where(frame.index == 0, 10_000, frame["rating"]))
    for fit in (fitted("over biases"), OVER_BIASES.fit(hours)):
        assert fit.idata["choices"]["threshold"].item() == 4


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: bmf.Recommender(rating_model=bmf.PMF), "not yet fitted"),
        (lambda: bmf.Recommender(rating_model=MODEL), "a model of ratings"),
        (lambda: bmf.Recommender(threshold=9).fit(TRAIN), "at most 5"),
        (lambda: bmf.Recommender(threshold=1).fit(PAIRS), "no rating to reach"),
        (lambda: MODEL.fit(PAIRS), "rating_model has no use"),
        (lambda: bmf.Recommender().fit(PAIRS, validation=0.1), "validation has no use"),
        (lambda: bmf.Recommender().sample(PAIRS), "no posterior"),
        (lambda: bmf.Recommender(rating_model=bmf.WSNM()).sample(TRAIN), "no posterior"),
        (lambda: bmf.Recommender().fit(PAIRS.assign(plays=3)), "no rating column"),
    ],
)
def test_mistakes_are_refused(attempt, message):
    with pytest.raises(bmf.DataError, match=message):
        attempt()


@pytest.mark.slow
def test_new_items_are_as_likely_as_others_like_them_and_rank_by_liking(tmp_path):
    means = TRAIN.to_frame().groupby("item")["rating"].mean()
    fit = MODEL.fit(TRAIN.with_features(items=means.to_frame("acclaim")))
    new = pd.DataFrame({"acclaim": [2.0, 4.5, 3.5]}, [900, 901, 902])
    fit.fold_in(item_features=new).save(tmp_path / "model.nc")
    wider = bmf.load(tmp_path / "model.nc")
    for user in (7, "nobody"):
        lists = wider.recommend([user, 3], n=1000).query("user != 3 and user != '3'")
        liked = wider.predict_proba(lists[["user", "item"]])[[4, 5]].sum(axis=1).to_numpy()
        chosen = (lists["score"] / np.maximum(liked, 1e-6)).set_axis(lists["item"])
        assert chosen[new.index].between(*chosen.quantile([0.2, 0.9])).all()
    best = wider.recommend(7, candidates=new.index, discovery=0.5)
    assert best["item"].tolist() == [901, 902, 900]


@pytest.mark.slow
def test_a_posterior_has_its_rating_models_log_prior():
    alone = MODEL.rating_model.sample(TRAIN, draws=20, tune=20)
    ours, its = (
        x.to_arviz(size=9, log_prior=True)["log_prior"] for x in (fitted("posterior"), alone)
    )
    assert ours.to_dataset().equals(its.to_dataset())
