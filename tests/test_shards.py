"""Posteriors, withheld pairs and lists of sharded ratings are those of ratings in memory.

The workers are threads of this process, so they see what a test patches.
"""

import pickle
import re
from dataclasses import replace
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client

import bayesmf as bmf
from bayesmf.distributed import cluster, fields, joined, shuffle, team
from bayesmf.distributed import gibbs as remote
from bayesmf.inference import gibbs
from bayesmf.inference.gibbs.draws import misfit
from bayesmf.inference.gibbs.state import ChainState
from bayesmf.inference.objective import Objective
from bayesmf.inference.start import dispersed, start
from bayesmf.presets import recommender

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::bayesmf.DataWarning")]

RATED, TEST = bmf.datasets.simulate(users=90, items=40, ratings=1800, rank=2).split()
FRAME = RATED.to_frame().sort_values("user", kind="stable", ignore_index=True)
# Some are rated already, some come twice, and some have a new user or a new item.
PAIRS = pd.concat([TEST.to_frame()[:200], FRAME[:5], TEST.to_frame()[:3]], ignore_index=True).iloc[
    :, :2
]
PAIRS.loc[200:202] = [(500, 3), (500, 77), (4, 77)]
TRAIN = bmf.Ratings.from_frame(FRAME).with_withheld(PAIRS)
SHORT = {"tune": 2, "draws": 2, "chains": 1}

MODELS = {
    "pmf": bmf.PMF(rank=3, likelihood="censored"),
    "constrained": bmf.ConstrainedPMF(rank=3),
    "full": bmf.AdaptivePMF(rank=17, prior="full", likelihood="student"),
    "mixture": bmf.AdaptivePMF(rank=3, prior="mixture", biases=False, likelihood="lognormal"),
    "hierarchical": bmf.HierarchicalPMF(rank=3, likelihood="normal"),
    "ordinal": bmf.HierarchicalPMF(rank=3, likelihood="ordinal", noise="shared"),
}


class Steady(np.random.Generator):
    """Each draw is a fixed function of its distribution, whichever shard asks for it."""

    def __init__(self, *_):
        super().__init__(np.random.PCG64(0))

    def __reduce__(self):
        return Steady, (), self.bit_generator.state

    def __setstate__(self, state):
        self.bit_generator.state = state

    def standard_normal(self, size=(), dtype=float):
        return np.full(size, 0.3, dtype)

    def normal(self, loc=0.0, scale=1.0, size=()):
        return loc + scale * self.standard_normal(size)

    def standard_gamma(self, shape, size=()):
        return self.normal(shape, np.sqrt(shape), size)

    def gamma(self, shape, scale):
        return scale * self.standard_gamma(shape)

    def chisquare(self, degrees):
        return self.gamma(degrees / 2, 2)

    def dirichlet(self, alpha):
        return self.standard_gamma(alpha) / self.standard_gamma(alpha).sum()

    def random(self, size=None, dtype=float):
        """A single number is for a slice, which only the leader draws."""
        return super().random() if size is None else self.standard_normal(size, dtype)

    def uniform(self, low, high):
        return low + 0.3 * (high - low)

    def integers(self, _, size=()):
        return np.zeros(size, int)

    def exponential(self, size=()):
        return self.standard_normal(size)[()]

    gumbel = exponential


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with Client(n_workers=1, threads_per_worker=3, processes=False, **options) as client:
        yield client


@pytest.fixture(scope="module")
def sharded(client):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "SAMPLE_SIZE", 1000)  # so that the client lacks some ratings
        rated = bmf.Ratings.from_dask(dd.from_pandas(FRAME, 2))
        return rated.with_withheld(PAIRS[:100]).with_withheld(dd.from_pandas(PAIRS[100:], 2))


@pytest.fixture(scope="module")
def posterior(sharded):
    return bmf.HierarchicalPMF(rank=2).sample(sharded, **SHORT | {"draws": 8})


def pairs_of(ratings):
    rated = zip(ratings.user_index, ratings.item_index, ratings.values, strict=True)
    withheld = zip(ratings.withheld_user_index, ratings.withheld_item_index, strict=True)
    return sorted(rated), sorted(withheld)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_sweep_is_the_local_one_given_the_same_random_numbers(sharded, model, monkeypatch):
    there = model._model(sharded)  # some likelihoods take their constants from the client's sample
    here = there.on(TRAIN)
    state = dispersed(here, start(here, rng := np.random.default_rng(0)), rng)
    monkeypatch.setattr(np.random, "default_rng", Steady)
    monkeypatch.setattr(remote, "BLOCK", 16)
    monkeypatch.setattr(remote, "MESSAGE", 25 * (model.rank + 2) ** 2 // 2)
    monkeypatch.setattr(team, "FAN_OUT", 1)
    found = remote.ShardedState.of(remote.shards_of(there), ChainState(there, state))
    expected = ChainState(here, state)
    for held in ((), (), here.hyperparameters):
        found = gibbs.sweep(remote.for_shards(gibbs.moves(there, held)), found, Steady()).plain()
        expected = gibbs.sweep(gibbs.moves(here, held), expected, Steady())
    assert not any("user" in there.dims.get(name, ()) for name in found.values)
    assert found.accepted == expected.accepted
    misfits = (x.total(x.model.user, misfit) for x in (found, expected))
    np.testing.assert_allclose(*misfits, rtol=1e-4)
    values = found.whole().values
    for name, value in expected.values.items():
        assert not np.array_equal(value, state[name])
        np.testing.assert_allclose(values[name], value, rtol=2e-3, atol=2e-5, err_msg=name)


def a_number(_, rng):
    return [rng.random()]


def test_each_shard_and_each_step_has_random_numbers_of_its_own(sharded):
    model, rng = bmf.PMF(rank=2)._model(sharded), np.random.default_rng(0)
    at = remote.ShardedState.of(remote.shards_of(model), ChainState(model, model.start(rng)))
    assert len({x for _ in range(2) for x in at.total(model.user, a_number, rng)}) == 6


@pytest.mark.parametrize("name", ["full", "ordinal"])
def test_a_sweep_is_one_task(sharded, client, name):
    model, rng = MODELS[name]._model(sharded), np.random.default_rng(0)
    first = ChainState(model, dispersed(model, start(model, rng), rng))
    at, counts = remote.ShardedState.of(remote.shards_of(model), first), []
    for _ in range(4):
        at = gibbs.sweep(remote.for_shards(gibbs.moves(model)), at, rng).plain()
        counts.append(client.cluster.scheduler.n_tasks)
    assert np.diff(counts).tolist() == [1, 1, 1]


def test_a_task_that_dask_repeats_moves_the_shards_once(sharded):
    model, found = bmf.PMF(rank=2)._model(sharded), []
    for repeats in (0, 1):
        rng = np.random.default_rng(0)
        at = remote.ShardedState.of(remote.shards_of(model), ChainState(model, model.start(rng)))
        at = gibbs.sweep(remote.for_shards(gibbs.moves(model)), at, rng)
        if repeats:
            before = at.team.leader
            gibbs.sweep(remote.for_shards(gibbs.moves(model)), at, np.random.default_rng(1))
            at.team.leader, at.team.done = before, at.team.done[:-1]
        found.append(at.whole().values["user_factors"])
    np.testing.assert_array_equal(*found)


def test_the_shards_of_one_thread_are_joined(sharded):
    parts = replace(sharded.parts, threads=2).by_thread()
    assert len(parts.runs) == 2
    halves = [
        [half.take(slice(None), run.start) for half in part.of_shard()]
        for part, run in zip(cluster.gather(parts.futures), parts.runs, strict=True)
    ]
    found = fields(*map(joined, zip(*halves, strict=True)))
    assert pairs_of(SimpleNamespace(**found)) == pairs_of(TRAIN)


def test_shards_are_shared_out_by_threads_and_stay_where_they_can():
    futures = [SimpleNamespace(key=k) for k in range(6)]
    holders = dict(enumerate([["a"], ["a"], ["a"], ["b"], ["gone"], []]))
    found = cluster._shared_out(holders, {"a": 1, "b": 2}, futures)
    assert found == [["a"], ["a"], ["b"], ["b"], ["b"], ["b"]]
    assert cluster._shared_out(holders, {}, futures) == [[]] * 6


def test_the_shards_hold_each_withheld_pair_once(sharded):
    assert repr(sharded) == repr(TRAIN).replace(">", ", in 3 shards>")
    assert sharded.describe()["withheld"] == TRAIN.describe()["withheld"]
    everyone = sharded.of_some_users(10**6, np.random.default_rng(0))
    assert everyone.users.equals(TRAIN.users)
    assert everyone.items.equals(TRAIN.items)
    assert pairs_of(everyone) == pairs_of(TRAIN)
    with pytest.raises(bmf.DataError, match="not supported on sharded"):
        _ = sharded.withheld_user_index
    with pytest.raises(bmf.DataError, match="Name the two columns"):
        sharded.with_withheld(dd.from_pandas(PAIRS.set_axis(["who", "what"], axis=1), 1))


def test_a_point_fits_objective_counts_withheld_pairs(sharded):
    models, found = (
        [bmf.HierarchicalPMF(rank=2, likelihood="normal")._model(x) for x in (sharded, TRAIN)],
        [],
    )
    for objective in map(Objective, models):
        objective.hold(models[1].start(np.random.default_rng(0)))
        found.append(objective(np.random.default_rng(1).normal(0, 0.2, len(objective.flatten({})))))
    for there, here in zip(*found, strict=True):
        np.testing.assert_allclose(there, here, rtol=1e-11, atol=1e-9)


@pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")
@pytest.mark.parametrize(
    "model",
    [
        bmf.HierarchicalPMF(rank=2, likelihood="normal"),
        bmf.AdaptivePMF(rank=2, likelihood="poisson"),
    ],
    ids=["hierarchical", "poisson"],
)
def test_a_point_fit_takes_the_local_ones_steps(sharded, model, monkeypatch):
    stated = model._model(sharded)  # some likelihoods take their constants from the client's sample
    monkeypatch.setattr(type(model), "_model", lambda _, ratings: stated.on(ratings))
    there, here = (model.fit(x, max_iter=12) for x in (sharded, TRAIN))
    xr.testing.assert_allclose(
        *(x.idata["posterior"].to_dataset() for x in (there, here)), 1e-3, 1e-4
    )


def test_a_shard_may_have_withheld_pairs_alone(client):
    strangers = [(1000 + user, item) for user in range(30) for item in range(20)]
    ratings = bmf.Ratings.from_dask(dd.from_pandas(FRAME[:200], 1)).with_withheld(strangers)
    assert not ratings._counts["user"][ratings.parts.runs[-1]].any()
    fit = bmf.HierarchicalPMF(rank=2, likelihood="ordinal").sample(ratings, **SHORT)
    assert fit.predict([(1029, 30)])["mean"].between(1, 5).all()


def test_a_run_goes_on_exactly(sharded, client, tmp_path, monkeypatch):
    model, call = bmf.ConstrainedPMF(rank=2), SHORT | {"checkpoint": tmp_path / "run.nc"}
    short = model.sample(sharded, **call, client=client)
    monkeypatch.setattr(remote, "RESTART", 2)
    for found, expected in (
        (short.resume(1), model.sample(sharded, **SHORT | {"draws": 3})),
        (model.sample(sharded, **call), short),
    ):
        xr.testing.assert_equal(*(x.idata["posterior"].to_dataset() for x in (found, expected)))
    with pytest.raises(bmf.DataError, match="make the same call"):
        bmf.load(tmp_path / "run.nc").resume(1)
    with pytest.raises(bmf.DataError, match="other ratings or options"):
        model.sample(sharded.with_withheld([(0, 77)]), **call)


def test_a_posterior_serves_as_if_it_held_its_ratings(posterior):
    assert len(posterior._record.train) < len(TRAIN)
    whole = bmf.Fit(replace(posterior._record, train=TRAIN, totals=None, sharded=None))
    for ask in (
        lambda x: x.recommend(n=50),
        lambda x: x.recommend_users([3, 77], n=100),
        lambda x: x.score_ranking(TEST).to_frame(),
        lambda x: x.fold_in([(4, 3, 1), (500, 5, 5)]).predict([(4, 6), (500, 6)]),
        lambda x: x.fold_in([(3, 77, 1), (5, 77, 2)], new_items=True).predict([(2, 77)]),
        lambda x: x.explain(4, 6, by="rating"),
        lambda x: x.effects("item"),
        lambda x: x.similar_items(3),
        lambda x: x.compact().recommend(n=50).set_index(["user", "item"]).sort_index()[[]],
    ):
        pd.testing.assert_frame_equal(ask(posterior), ask(whole), atol=1e-5)
    with pytest.raises(bmf.DataError, match="were on a cluster"):
        posterior.to_arviz(log_prior=True)


def test_what_loses_the_cluster_says_so(posterior):
    with pytest.raises(bmf.DataError, match="on a cluster again, without those ids"):
        posterior.without(users=3)
    copy = pickle.loads(pickle.dumps(posterior))
    with pytest.warns(bmf.DataWarning, match="If they had withheld pairs"):
        copy.fold_in(FRAME[FRAME["user"] == 4])
    with pytest.raises(bmf.DataError, match="pickled copy"):
        copy.resume(1)


def test_a_recommender_ranks_by_each_users_whole_history(sharded, client, tmp_path, monkeypatch):
    monkeypatch.setattr(recommender, "MOST_PAIRS", 1000)
    fit = bmf.Recommender(rating_model=bmf.PMF(rank=2)).sample(sharded, **SHORT)
    assert re.search(r"learned from [56]\d\.\d% of the users", repr(fit))
    whole = bmf.Fit(replace(fit._record, train=TRAIN, totals=None, sharded=None))
    pd.testing.assert_frame_equal(fit.recommend(client=client), whole.recommend())
    pd.testing.assert_frame_equal(fit.recommend_users(3), whole.recommend_users(3))
    unseen = TEST.to_frame()[200:]
    pd.testing.assert_series_equal(fit.score_ranking(unseen), whole.score_ranking(unseen))
    with pytest.warns(bmf.DataWarning, match="test pairs as withheld"):
        fit.score_ranking(TEST)
    fit.save(tmp_path / "model.nc")
    away = bmf.load(tmp_path / "model.nc")
    with pytest.raises(bmf.DataError, match="Fold in all of a user's ratings"):
        away.recommend(7)
    new = [("new", 3, 5), ("new", 4, 1)]
    pd.testing.assert_frame_equal(*(x.fold_in(new).recommend("new") for x in (away, whole)))
