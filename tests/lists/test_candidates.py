"""A dict gives each list its own candidates."""

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.lists.helpers import TEST, fitted

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning")

RNG = np.random.default_rng(0)
OWN = {x: RNG.choice(150, 40, replace=False) for x in range(60, 0, -1)}


@pytest.mark.parametrize("kind", ["ratings", "over biases"])
@pytest.mark.parametrize("method", ["recommend", "recommend_users"])
def test_the_lists_are_those_of_one_call_each(kind, method):
    ask = getattr(fitted(kind), method)
    each = pd.concat([ask(x, n=4, candidates=OWN[x]) for x in OWN], ignore_index=True)
    pd.testing.assert_frame_equal(ask(n=4, candidates=OWN), each)
    as_text = {str(x): map(str, OWN[x]) for x in OWN}
    pd.testing.assert_frame_equal(ask([60, 59], n=4, candidates=as_text), each[:8])
    assert ask(candidates={7: []}).empty
    assert ask(candidates={}).empty
    with pytest.raises(bmf.DataError, match=r"no entry for the \w+ 99"):
        ask([7, 99], candidates=OWN)


def test_unknown_users_keep_their_own_and_unknown_items_are_remarked():
    with pytest.warns(bmf.DataWarning, match="such as 999"):
        lists = fitted("popular").recommend(candidates={"a": [1, 999], "b": 2, 7: []})
    assert lists[["user", "item"]].to_numpy().tolist() == [["a", 1], ["b", 2]]


@pytest.mark.parametrize("among", ["unrated", "test"])
def test_each_user_is_judged_on_their_own(among):
    fit, test = fitted("over biases"), TEST.to_frame()
    each = [
        fit.score_ranking(theirs, k=3, among=among, candidates=OWN[user])
        for user, theirs in test[test["user"].isin(OWN)].groupby("user")
        if (theirs["item"].isin(OWN[user]) & (theirs["rating"] >= 4)).any()
    ]
    expected = pd.DataFrame(each).assign(n_users=len(each)).mean()
    found = fit.score_ranking(TEST, k=3, among=among, candidates=OWN)
    pd.testing.assert_series_equal(found, expected)
