"""Any fit compacts, keeps its lists, and takes new users."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.lists.helpers import PAIRS, TEST, TRAIN, fitted, in_time

KINDS = ["point", "posterior", "timed", "pairs", "ease", "popular", "ratings"]


def reloaded(fit, folder):
    fit.save(folder / "small.nc")
    return bmf.load(folder / "small.nc")


def shared(one, other):
    return len(one.merge(other, on=["user", "item"])) / len(one)


@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_its_lists_and_takes_a_new_user(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("bayesmf.fit.compact._FEW", 0)  # rounds as a large fit would
    whole = fitted(kind)
    small = reloaded(whole.compact(), tmp_path)
    assert "compact" in repr(small)
    assert shared(whole.recommend(), small.recommend()) > 0.9
    frame = PAIRS if kind == "pairs" else in_time(TRAIN)
    new = frame[frame["user"] < 20].assign(user=lambda x: x["user"] + 1000)
    exact, wider = whole.fold_in(new), reloaded(small.fold_in(new), tmp_path)
    assert shared(*(x.recommend(range(1000, 1020)) for x in (exact, wider))) > 0.8
    pd.testing.assert_frame_equal(wider.recommend(30), small.recommend(30))
    if kind == "pairs":
        return
    values = wider.idata["observed_data"]["rating"].dropna("obs") if kind == "ease" else ()
    assert ("observed_data" in wider.idata, set(np.unique(values)) <= {1}) == (kind == "ease", True)
    pairs = [(user, item) for user in range(1000, 1020) for item in range(150)]
    expected, found = (x.predict(pairs) for x in (exact, wider))
    for column in {"mean", "sd"} & set(found):
        assert np.sqrt(np.mean((found[column] - expected[column]) ** 2)) < 0.15
    with pytest.raises(bmf.DataError, match="compact fit has dropped"):
        small.fold_in(frame[:1])


def test_a_blend_loses_its_members_draws(tmp_path):
    blend = bmf.blend({x: fitted(x) for x in ("posterior", "ratings")}, TEST)
    small = reloaded(blend.compact(), tmp_path)
    assert set(small.idata["member_0"].children) == {"compact"}
    np.testing.assert_allclose(small.predict(TEST)["mean"], blend.predict(TEST)["mean"], atol=0.02)


def test_items_in_their_own_units_are_listed_and_folded_in_by_those():
    rng, sizes = np.random.default_rng(0), 10.0 ** np.arange(6)
    table = (rng.normal(size=(81, 1)) + 0.3 * rng.normal(size=(81, 6))) * sizes
    frame = bmf.Ratings.from_dense(table).to_frame()
    whole = bmf.AdaptivePMF(rank=2).sample(frame[:-6], draws=40, tune=100)
    assert whole._record.units is not None
    fits = [x.fold_in(frame[-6:-2]) for x in (whole, whole.compact())]
    for fit in fits:
        dense = fit.to_dense().to_numpy()
        assert fit.recommend(3, repeats=True)["item"].tolist() == np.argsort(-dense[3]).tolist()
        products = fit.factors("user") @ fit.factors("item").T
        np.testing.assert_allclose(products / sizes, dense / sizes, atol=0.02)
    np.testing.assert_allclose(*(x.to_dense()[-1] / sizes for x in fits), atol=0.1)
