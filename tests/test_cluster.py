"""Work on a cluster of separate processes gives what local work gives.

These tests share one file so that they share one cluster.
"""

import itertools
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, Event, LocalCluster

import bayesmf as bmf
from bayesmf.distributed import cluster, joined, shuffle
from bayesmf.distributed import gibbs as remote
from bayesmf.fit import entries, top
from bayesmf.inference import gibbs
from bayesmf.inference.driver import by_user
from bayesmf.inference.objective import Objective
from bayesmf.inference.start import start

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::bayesmf.DataWarning")]

TRAIN, TEST = bmf.datasets.simulate(users=300, items=120, ratings=11_000, rank=3).split()
FRAME = TRAIN.to_frame().sample(frac=1, random_state=0, ignore_index=True)
MODELS = {
    "pmf": bmf.PMF(rank=4, link="logistic", biases=False),
    "adaptive": bmf.AdaptivePMF(rank=4),
    "constrained": bmf.ConstrainedPMF(rank=4),
}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=2, threads_per_worker=2, processes=True, **LOOPBACK) as client:
        yield client


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    for k, rows in enumerate(np.array_split(np.arange(len(FRAME)), 11)):
        FRAME.take(rows).to_parquet(folder / f"{k:02}.parquet", index=False)
    return dd.read_parquet(folder)


@pytest.fixture(scope="module")
def sharded(client, table):
    return bmf.Ratings.from_dask(table)


@pytest.fixture(scope="module")
def fit(sharded):
    return MODELS["adaptive"].fit(sharded)


@pytest.fixture(scope="module")
def local():
    return MODELS["adaptive"].fit(TRAIN)


@pytest.fixture(scope="module")
def posterior():
    return bmf.HierarchicalPMF(rank=3).sample(TRAIN, draws=12, tune=8, chains=3, seed=5)


def from_parts(*parts, **options):
    frames = [pd.DataFrame(part, columns=["user", "item", "rating"]) for part in parts]
    table = dd.from_map(lambda k: frames[k], range(len(frames)), enforce_metadata=False)
    return bmf.Ratings.from_dask(table, **options)


def rows_of(ratings):
    users, items, values = joined(
        x.result() for x in ratings.parts.request(np.arange(len(ratings.users)))
    )
    return sorted(zip(ratings.users[users], ratings.items[items], values, strict=True))


def test_cross_validation_equals_the_local_one(client):
    sample = partial(bmf.AdaptivePMF(rank=2).sample, draws=10, tune=10)
    models = {("map", 4): MODELS["adaptive"], "posterior": sample, "b": bmf.baselines.Biases()}
    there, here = (bmf.cross_validate(models, TRAIN, folds=2, client=x) for x in (client, None))
    pd.testing.assert_frame_equal(there, here, check_exact=True)


def test_chains_equal_the_local_ones(client, posterior):
    model = bmf.HierarchicalPMF(rank=3)
    there = model.sample(TRAIN, draws=12, tune=8, chains=3, seed=5, client=client)
    xr.testing.assert_identical(there.idata, posterior.idata)


def test_a_default_run_that_goes_on_equals_the_local_one(client, monkeypatch):
    monkeypatch.setattr(
        "bayesmf.inference.driver.needs_more", lambda x: x.groups["sample_stats"].sweeps < 300
    )
    there, here = (bmf.AdaptivePMF(rank=2).sample(TRAIN, tune=10, client=x) for x in (client, None))
    xr.testing.assert_identical(there.idata, here.idata)


@pytest.mark.parametrize("rank_by", ["mean", "lower", "thompson"])
def test_lists_equal_the_local_ones(client, posterior, rank_by, monkeypatch):
    monkeypatch.setattr(top, "BLOCK_SCORES", 40 * 20)  # so that the users make several tasks
    ask = partial(posterior.recommend, n=4, candidates=range(20), rank_by=rank_by)
    pd.testing.assert_frame_equal(ask(client=client), ask())


def test_shared_data_reaches_each_worker_once(client):
    def where(shared, piece):
        return os.getpid(), id(shared), piece

    found = cluster.gather(cluster.start(client, where, TRAIN, range(40)))
    assert [piece for *_, piece in found] == list(range(40))
    assert len({pid for pid, *_ in found}) == len({(pid, copy) for pid, copy, _ in found}) == 2


def test_ctrl_c_stops_the_chains_and_keeps_their_draws(client, monkeypatch, ctrl_c):
    monkeypatch.setattr(cluster, "gather", ctrl_c(cluster.gather, call=1))
    with pytest.warns(bmf.FitWarning, match="interrupted"):
        stopped = bmf.AdaptivePMF(rank=2).sample(TRAIN, tune=10**7, client=client)
    assert stopped.status == "interrupted"
    assert stopped.predict(TEST)["mean"].between(1, 5).all()


def test_a_workers_error_comes_back_as_itself(client):
    fit = partial(bmf.PMF().fit, optimizer="newton")
    with pytest.raises(bmf.DataError, match="optimizer must be"):
        bmf.cross_validate({"pmf": fit}, TRAIN, client=client)


def test_shards_hold_each_rating_once_and_each_user_whole(client, sharded):
    assert rows_of(sharded) == sorted(FRAME.itertuples(index=False, name=None))
    assert len(set().union(*client.who_has(sharded.parts.futures).values())) == 2
    facts, expected = sharded.describe(), TRAIN.describe().drop(["distinct_values", "scale"])
    expected = expected[~expected.index.str.endswith("_column")]
    assert sharded.scale == TRAIN.scale
    assert facts[expected.index].to_dict() == pytest.approx(expected.to_dict())
    assert repr(sharded) == repr(TRAIN).replace(">", ", in 4 shards>")


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_objective_and_its_gradient_equal_the_local_ones(sharded, model):
    models = model._model(sharded), model._model(by_user(TRAIN))
    state, found = start(models[1], np.random.default_rng(0)), []
    for objective in map(Objective, models):
        objective.hold(state)
        found.append(objective(np.random.default_rng(1).normal(0, 0.2, len(objective.flatten({})))))
    for there, here in zip(*found, strict=True):
        np.testing.assert_allclose(there, here, rtol=1e-11, atol=1e-9)


def test_the_fit_equals_the_local_one(fit, local):
    there, here = fit, local
    assert there.status == here.status == "converged"
    assert there.score(TEST)["rmse"] == pytest.approx(here.score(TEST)["rmse"], abs=1e-4)
    pd.testing.assert_frame_equal(there.summary()[2:], here.summary()[2:], atol=1e-3)


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
def test_it_stops_on_ratings_in_memory(sharded):
    model = bmf.AdaptivePMF(rank=4, adapt="joint")
    there, here = (model.fit(x, validation=TEST, max_iter=12).history for x in (sharded, TRAIN))
    np.testing.assert_allclose(there["validation_rmse"], here["validation_rmse"], atol=1e-4)


def test_the_client_keeps_only_a_sample(fit):
    assert fit.idata["observed_data"].sizes["obs"] == pytest.approx(shuffle.SAMPLE_SIZE, rel=0.05)
    assert f"{len(TRAIN):,} ratings" in repr(fit)
    assert "posterior_predictive" in fit.to_arviz()


def test_it_serves_like_a_local_fit(client, fit, local, monkeypatch):
    monkeypatch.setattr(top, "BLOCK_SCORES", 120 * 20)
    monkeypatch.setattr(entries, "MOST_USERS_A_BATCH", 100)
    new = [(7, 3, 1), (7, TRAIN.to_frame().query("user == 7")["item"].iloc[0], 5), (999, 3, 5)]
    for ask in (
        lambda f: f.recommend(n=200).sort_values(["user", "item"], ignore_index=True),
        lambda f: f.recommend([299, 999, 0], n=200).sort_values("mean", ignore_index=True)[:3],
        lambda f: f.fold_in(new).predict([(7, 5), (999, 5)]),
        lambda f: f.score_ranking(TEST).to_frame("mean"),
    ):
        there, here = (ask(x).drop(columns="rank", errors="ignore") for x in (fit, local))
        pd.testing.assert_frame_equal(there, here, atol=5e-3)
    pd.testing.assert_frame_equal(fit.recommend(client=client), fit.recommend())


def test_workers_keep_to_each_users_candidates(client, fit):
    own = {user: range(user % 50, user % 50 + 9) for user in range(300)}
    lists = fit.recommend(candidates=own, client=client)
    pd.testing.assert_frame_equal(lists, fit.recommend(candidates=own))
    assert (lists["item"] - lists["user"] % 50).between(0, 8).all()


def test_pairs_on_the_cluster_are_neither_hits_nor_misses(fit):
    again = pd.concat([TEST.to_frame(), FRAME[:2000]])
    pd.testing.assert_series_equal(fit.score_ranking(again), fit.score_ranking(TEST))


def test_a_blend_still_leaves_rated_items_out(fit, local):
    lists = [x.recommend(7, n=200)["item"] for x in (bmf.blend({"a": fit}, TEST), local)]
    assert set(lists[0]) == set(lists[1])


def test_a_blend_finds_every_training_pair_and_needs_the_same_shards(fit, local):
    with pytest.raises(bmf.DataError, match="trained on 300 of"):
        bmf.blend({"a": fit}, FRAME[:300])
    with pytest.raises(bmf.DataError, match="one call of"):
        bmf.blend({"a": fit, "b": local}, TEST)


def test_a_chain_too_large_for_a_worker_is_refused(client):
    assert 0 < cluster.worker_memory(client) < np.inf
    with pytest.raises(bmf.DataError, match="a worker is allowed"):
        bmf.PMF(rank=100).sample(TRAIN, draws=10**8, client=client)


def test_after_ctrl_c_the_tasks_left_are_cancelled(client, monkeypatch, ctrl_c):
    started = []
    press = ctrl_c(cluster.gather, call=1)
    monkeypatch.setattr(cluster, "gather", lambda x, done: press(started.extend(x)))
    with pytest.raises(KeyboardInterrupt):
        bmf.cross_validate({"pmf": bmf.PMF(rank=2)}, TRAIN, folds=8, client=client)
    assert [future.cancelled() for future in started] == [True] * 8


def test_overlapping_saves_leave_dasks_settings_alone(client, local, tmp_path):
    before, paths = dask.config.get("scheduler"), [tmp_path / f"{k}.nc" for k in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(local.save, paths))
    assert dask.config.get("scheduler") == before
    assert all(bmf.load(path).users.equals(local.users) for path in paths)


def test_few_candidates_do_not_make_one_huge_batch(fit):
    runs = entries.map_batches(lambda _, batch: batch, fit._record, np.full(100_000, -1), 5)
    assert max(x.stop - x.start for x in runs) < 1.1 * entries.MOST_USERS_A_BATCH


@pytest.mark.parametrize("pickled", [False, True])
def test_away_from_the_cluster_it_asks_for_a_users_ratings(fit, local, tmp_path, pickled):
    fit.save(tmp_path / "model.nc")
    away = pickle.loads(pickle.dumps(fit)) if pickled else bmf.load(tmp_path / "model.nc")
    assert repr(away) == repr(fit)
    pd.testing.assert_frame_equal(away.predict(TEST), fit.predict(TEST))
    for ask in (away.recommend, away.recommend_users, lambda _: away.score_ranking(TEST)):
        with pytest.raises(bmf.DataError, match="Fold in all of a user's ratings"):
            ask(7)
    with pytest.raises(bmf.DataError, match="Give them all"):
        away.fold_in([(7, 3, 1)])
    with pytest.warns(bmf.DataWarning, match="taken to include"):
        told = away.fold_in(FRAME[FRAME["user"] == 7])
    assert "new" in told.fold_in([("new", 3, 1), (7, 3, 1)]).users  # neither lacks a rating
    assert set(told.recommend(7, n=200)["item"]) == set(local.recommend(7, n=200)["item"])


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.to_frame(),
        lambda x: x.split(),
        lambda x: x.hold_out([(0, 1)]),
        lambda x: bmf.PMF().sample(x, sampler="nuts"),
        lambda x: bmf.PMF(link="logistic").sample(x),
        lambda x: bmf.PMF(likelihood="poisson").sample(x),
        lambda x: x.with_features(items=pd.DataFrame({"year": [1]})),
        lambda x: bmf.PMF().sample_prior(x),
        lambda x: bmf.PMF().build(x),
        lambda x: bmf.PMF().fit(x, optimizer="sgd"),
        lambda x: bmf.PMF().fit(x, validation=0.1),
        lambda x: bmf.PMF().fit(TRAIN, validation=x),
        lambda x: bmf.AdaptivePMF(adapt="joint").fit(x),
        lambda x: bmf.WSNM().fit(x),
        lambda x: bmf.baselines.SVD().fit(x, optimizer="lbfgs", validation=TEST),
        lambda x: bmf.baselines.Biases().fit(x),
        lambda x: bmf.baselines.RBM().fit(x),
        lambda x: bmf.baselines.Biases().fit(TRAIN).score(x),
        lambda x: bmf.baselines.Biases().fit(TRAIN).predict(x),
        lambda x: bmf.cross_validate({"pmf": bmf.PMF()}, x),
    ],
)
def test_what_is_not_supported_says_so_before_any_work(sharded, ask, monkeypatch):
    monkeypatch.delattr(cluster, "submit")
    with pytest.raises(bmf.DataError, match="not supported on sharded ratings"):
        ask(sharded)


@pytest.mark.parametrize(("duplicates", "rating"), [("first", 5), ("last", 2), ("mean", 4)])
def test_ids_and_repeats_are_settled_across_partitions(client, duplicates, rating):
    parts = [("b", 1, 5), ("a", 2, 1), ("b", 1, 5)], [], [(7, 1.0, 3)], [("b", "1", 2), ("7", 2, 4)]
    found = rows_of(from_parts(*parts, duplicates=duplicates))
    assert found == [("7", "1", 3), ("7", "2", 4), ("a", "2", 1), ("b", "1", rating)]


def test_ids_may_be_the_index_and_columns_may_be_named(client):
    frame = FRAME[:50].set_axis(["who", "Movie ID", "points"], axis=1).set_index("who")
    ratings = bmf.Ratings.from_dask(dd.from_pandas(frame, 3), user="who", rating="points")
    assert rows_of(ratings) == sorted(FRAME[:50].itertuples(index=False, name=None))
    both = FRAME[:50].rename(columns={"user": "user_id"}).rename_axis("user")
    assert rows_of(bmf.Ratings.from_dask(dd.from_pandas(both, 3))) == rows_of(ratings)


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ((1, 1, 2), {}, "user 1 rates item 1 at partition 0, row 0 .* partition 1, row 1"),
        ((3, 1, np.nan), {}, "partition 1, row 1 .* empty or NaN"),
        ((None, 1, 2), {}, "partition 1, row 1 .* user is empty"),
        ((3, 1, 9), {"scale": (1, 5)}, "partition 1, row 1 .* outside the scale"),
        ((3, 1, 5), {}, "must vary"),
        ((3, 1, 2), {"rating": "stars"}, "no column 'stars'"),
        ((3, 1, 2), {"duplicates": "sum"}, "duplicates must be"),
        ((3, 1, 2), {"client": "tcp://"}, "client must be"),
    ],
)
def test_bad_input_names_its_cause_and_place(client, last, options, message):
    with pytest.raises(bmf.DataError, match=message):
        from_parts([(1, 1, 5)], [(2, 1, 5), last], **options)


def test_the_wrong_kind_of_argument_gets_advice(client, table):
    for ask, message in (
        (lambda: from_parts([], []), "holds no ratings"),
        (lambda: bmf.Ratings.from_dask(FRAME), "needs a Dask DataFrame"),
        (lambda: bmf.PMF().fit(table), "Ratings.from_dask"),
        (lambda: bmf.PMF().sample(TRAIN, sampler="nuts", client=client), "Only the Gibbs"),
    ):
        with pytest.raises(bmf.DataError, match=message):
            ask()


def test_a_closed_client_is_named(client, table):
    with Client(client.scheduler.address, set_as_default=False) as other:
        ratings = bmf.Ratings.from_dask(table, client=other)
    with pytest.raises(bmf.DataError, match="closed"):
        bmf.PMF().fit(ratings)
    with pytest.raises(bmf.DataError, match="closed"):
        bmf.PMF().sample(TRAIN, client=other)


def test_shared_data_outlives_the_only_worker_that_held_it():
    options = {"n_workers": 0, "processes": False, "threads_per_worker": 1, "protocol": "tcp"}
    with LocalCluster(**options, **LOOPBACK) as pool, Client(pool, set_as_default=False) as own:
        begun, gate = Event("begun", own), Event("gate", own)

        def task(shared, piece):
            begun.set()
            return gate.wait(60) and len(shared) + piece

        futures = cluster.start(own, task, TRAIN, range(3))  # with no worker yet
        pool.scale(1)
        assert begun.wait(60)
        (worker,) = pool.workers.values()
        pool.sync(worker.close, executor_wait=False)
        gate.set()
        pool.scale(2)
        assert cluster.gather(futures) == [len(TRAIN) + piece for piece in range(3)]


def doomed(client, sharded, monkeypatch, module, name, *, call):
    """Return a worker that holds a shard, and is killed during one call of a function."""
    (holder, *_), *_ = client.who_has(sharded.parts.futures).values()
    pid, function, calls = client.run(os.getpid)[holder], getattr(module, name), itertools.count()

    def killing(*args, **options):
        if next(calls) == call:
            os.kill(pid, signal.SIGKILL)
        return function(*args, **options)

    monkeypatch.setattr(module, name, killing)
    return holder


def test_a_sharded_posterior_is_the_local_one_and_outlives_a_worker(client, sharded, monkeypatch):
    """The worker that replaces this one has everything to import again."""
    model, run = bmf.AdaptivePMF(rank=3), {"tune": 8, "draws": 24, "chains": 1}
    monkeypatch.setattr(remote, "RESTART", 6)
    there = model.sample(sharded, **run)
    fits = [there, *(model.sample(TRAIN, **run, seed=seed) for seed in range(8))]
    found, *others = (
        [fit.score(TEST)["rmse"], fit.predict(TEST, include_noise=False)["sd"].mean()]
        for fit in fits
    )
    assert np.all(np.abs(found - np.mean(others, 0)) < 4 * np.std(others, 0, ddof=1))

    holder = doomed(client, sharded, monkeypatch, gibbs, "sweep", call=9)
    again = model.sample(sharded, **run | {"draws": 4})
    assert holder not in client.nthreads()
    expected = there.idata["posterior"].to_dataset().isel(draw=slice(4))
    xr.testing.assert_identical(again.idata["posterior"].to_dataset(), expected)
