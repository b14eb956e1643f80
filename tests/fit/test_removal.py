"""Users and items that are taken out of every kind of saved fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.fit.helpers import all_pairs, random_fit
from tests.lists import helpers as lists
from tests.saved.make import OCCASION

SAVED = sorted(Path(__file__).parents[1].glob("saved/format-*/*.nc"))


@pytest.mark.filterwarnings("ignore::bayesmf.DataWarning")
@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_file_no_longer_names_them_and_other_predictions_stay(path, tmp_path):
    fit = bmf.load(path)
    if "ease" in str(fit.idata["choices"].attrs if "choices" in fit.idata else ""):
        with pytest.raises(bmf.DataError, match="Fit the model again"):
            fit.without(users="u0")
        return
    if "compact" in fit.idata:
        with pytest.raises(bmf.DataError, match="Use the fit it was made from"):
            fit.without(users="u0")
        return
    fit.without(users="u17", items=[1, 4]).save(tmp_path / "less.nc")
    less = bmf.load(tmp_path / "less.nc")
    assert b"u17" in path.read_bytes()
    assert b"u17" not in (tmp_path / "less.nc").read_bytes()
    assert (less.users.tolist(), less.items.tolist()) == (
        fit.users.drop("u17").tolist(),
        fit.items.drop([1, 4]).tolist(),
    )
    before, after = (x._record.train.to_frame() for x in (fit, less))
    stays = (before["user"] != "u17") & ~before["item"].isin([1, 4])
    pd.testing.assert_frame_equal(after, before[stays].reset_index(drop=True))
    assert not less.recommend()["item"].isin([1, 4]).any()
    if fit.idata.attrs["predictor"] != "no ratings":
        pairs = after if "time" in after else all_pairs(less.users, less.items).assign(**OCCASION)
        pd.testing.assert_frame_equal(less.predict(pairs), fit.predict(pairs), atol=1e-5)


def test_a_fit_that_is_compacted_after_a_removal_does_not_name_them(tmp_path):
    whole = bmf.load(SAVED[0].parents[1] / "format-2" / "resumable.nc")
    whole.without(users="u17").compact().save(tmp_path / "less.nc")
    assert b"u17" not in (tmp_path / "less.nc").read_bytes()
    assert bmf.load(tmp_path / "less.nc").users.tolist() == whole.users.drop("u17").tolist()


def test_features_go_with_their_ids():
    films = pd.DataFrame({"year": np.arange(25)}, pd.Index(range(25), name="item"))
    train = bmf.datasets.simulate(users=40, items=25, ratings=300, seed=1).with_features(
        items=films
    )
    less = random_fit("point", train).without(items=3)
    assert less.ratings.item_features.index.tolist() == films.index.drop(3).tolist()


@pytest.mark.parametrize("name", ["pairs", "timed"])
def test_a_recommender_keeps_the_order_of_other_items_for_those_who_never_chose_it(name):
    fit = lists.fitted(name)
    users = fit.users.difference(lists.PAIRS.query("item == 3")["user"])[:20]
    expected = fit.recommend(users, candidates=fit.items.drop(3))[["user", "item"]]
    pd.testing.assert_frame_equal(fit.without(items=3).recommend(users)[["user", "item"]], expected)


def test_a_removed_user_can_be_folded_in_again_as_a_newcomer(fit):
    ratings = [(3, 5, 4), (3, 6, 2)]
    again = fit.without(users=3).fold_in(ratings)
    assert (
        again.ratings.to_frame().query("user == 3").to_numpy().tolist()
        == np.array(ratings).tolist()
    )


def test_a_wrong_request_is_named():
    fit = random_fit("point")
    for given, message in [
        ({}, "Give the users"),
        ({"users": "x"}, "no user 'x'"),
        ({"items": fit.items}, "no ratings"),
    ]:
        with pytest.raises(bmf.DataError, match=message):
            fit.without(**given)
