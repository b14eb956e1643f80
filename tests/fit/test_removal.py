"""A fit without some users or items is the fit that never saw them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesmf as bmf

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::bayesmf.DataWarning", "ignore::bayesmf.FitWarning"),
]

SAVED = [
    Path(__file__).parents[1] / "saved" / f"format-{version}" / f"{name}.nc"
    for version, names in {
        1: "blend hierarchical-folded rbm sharded wsnm",
        2: "compact dual-ease informed pairs recommender resumable sharded-posterior trace",
    }.items()
    for name in names.split()
]
GONE = {"users": "secret user", "items": "secret film"}
RUN = {"draws": 6, "tune": 5, "chains": 3, "thin": 2}


def tables():
    """Ratings and features in which all that only the ids in `GONE` bring is named secret."""
    rng = np.random.default_rng(0)
    frame = bmf.datasets.simulate(users=40, items=25, ratings=600, rank=2).to_frame()
    frame["user"] = ("u" + frame["user"].astype(str)).replace("u7", "secret user")
    frame["item"] = ("i" + frame["item"].astype(str)).replace("i3", "secret film")
    alone = [("secret user", "secret rarity", 7), ("secret fan", "secret film", 0)]
    frame = pd.concat([frame, pd.DataFrame(alone, columns=frame.columns)], ignore_index=True)
    theirs = frame["user"] == "secret user"
    frame["time"] = rng.integers(100, size=len(frame)) + 1000 * theirs
    frame["device"] = np.where(theirs, "secret device", rng.choice(["tv", "web"], len(frame)))
    films = [f"i{k}" for k in range(28) if k != 3]  # the last three have no ratings
    plots = [[f"w{k % 3}", f"w{3 + k % 4}", f"w{7 + k % 5}"] for k in range(27)]
    films = pd.DataFrame({"plot": [*plots, ["w0", "secretword"]]}, [*films, "secret film"])
    users = pd.DataFrame({"job": ["cook", "nurse"] * 20}, [f"u{k}" for k in range(40)])
    users = users.rename(index={"u7": "secret user"})
    users.loc["secret user", ["job", "secret column"]] = "secret job", "secret value"
    held = [("secret user", "secret wish"), ("secret browser", "secret film"), ("u1", "wish")]
    return frame, users, films, pd.DataFrame(held, columns=["user", "item"])


def ratings(*, secrets):
    frame, users, films, held = tables()
    if not secrets:
        frame, held = (x[~x.isin(GONE.values()).any(axis=1)] for x in (frame, held))
        users, films = users.drop("secret user")[["job"]], films.drop("secret film")
    train = bmf.Ratings.from_frame(frame, context=["device"]).with_withheld(held)
    return train.with_features(users=users, items=films)


def pairs_of(train):
    return train.to_frame()[["user", "item", "time"]]


def saved(fit, path):
    fit.save(path)
    return xr.load_datatree(path)


def assert_same_file(fit, expected, folder):
    """Compare every variable and attribute. A table's bytes count as a variable."""
    found, wanted = saved(fit, folder / "less.nc"), saved(expected, folder / "never.nc")
    assert b"secret" not in (folder / "less.nc").read_bytes()
    xr.testing.assert_identical(found, wanted)


POINT_FITS = [  # `without` treats all models alike, so these are one of each family
    (bmf.PMF(rank=2, time=True), {"seed": 3}),
    (bmf.Recommender(rating_model=bmf.AdaptivePMF(rank=2, likelihood="auto")), {}),
    (bmf.WSNM(rank=2), {}),
    (bmf.baselines.RBM(hidden=4), {"max_iter": 3}),
    (bmf.baselines.ConvMF(rank=2), {"max_iter": 2}),
    (bmf.baselines.EASE(), {}),
]


@pytest.mark.parametrize(("model", "options"), POINT_FITS, ids=lambda x: type(x).__name__)
def test_a_point_fits_file_is_that_of_one_that_never_saw_them(model, options, tmp_path):
    model.fit(ratings(secrets=True), **options).save(tmp_path / "whole.nc")
    assert b"secret device" in (tmp_path / "whole.nc").read_bytes()
    less = bmf.load(tmp_path / "whole.nc").without(**GONE, **options)
    assert less.scale == (1, 5)
    assert_same_file(less, model.fit(ratings(secrets=False), **options), tmp_path)


def test_so_is_a_posteriors_and_its_compact_form(tmp_path):
    model = bmf.Recommender(rating_model=bmf.HierarchicalPMF(rank=2, time=True))
    whole, never = (model.sample(ratings(secrets=x), **RUN) for x in (True, False))
    less = whole.without(**GONE, tune=RUN["tune"])
    assert_same_file(less, never, tmp_path)
    assert_same_file(less.compact(), never.compact(), tmp_path)


def test_so_is_that_of_pairs_alone(tmp_path):
    whole, never = (bmf.Recommender().fit(pairs_of(ratings(secrets=x))) for x in (True, False))
    assert_same_file(whole.without(**GONE), never, tmp_path)


@pytest.mark.parametrize("step", ["fold_in", "update"])
def test_what_was_added_later_is_forgotten_as_well(step, tmp_path):
    train = bmf.datasets.simulate(users=40, items=25, ratings=600, rank=2)
    fit, new = bmf.AdaptivePMF(rank=2).fit(train), [(99, 3, 5), (99, 4, 1), (99, 77, 2)]
    later = fit.fold_in(new, new_items=True) if step == "fold_in" else fit.update(new)
    assert_same_file(later.without(users=99), fit, tmp_path)


def test_a_declared_scale_and_ids_that_never_had_a_rating_stay():
    matrix = np.array([[1, 2, np.nan], [4, 3, np.nan], [np.nan] * 3, [9, 2, np.nan]])
    fit = bmf.baselines.Biases().fit(bmf.Ratings.from_dense(matrix, scale=(0, 9)))
    less = fit.without(users=3)
    assert (less.scale, list(less.users), list(less.items)) == ((0, 9), [0, 1, 2], [0, 1, 2])


def test_an_unrated_id_of_a_catalogue_can_go(tmp_path):
    train = ratings(secrets=False)
    never = bmf.PMF(rank=2).fit(train.with_features(items=train.item_features.drop("i26")))
    assert_same_file(bmf.PMF(rank=2).fit(train).without(items="i26"), never, tmp_path)


def test_a_table_of_features_may_go_entirely():
    train = bmf.datasets.simulate(users=40, items=25, ratings=600, rank=2)
    fit = bmf.PMF(rank=2).fit(train.with_features(users=pd.DataFrame({"job": ["cook"]}, [7])))
    assert fit.without(users=7).ratings.user_features is None


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_file_of_an_earlier_release_forgets_or_names_the_cure(path, tmp_path):
    fit = bmf.load(path)
    refusals = {
        "blend": "blend the members again, without those ids",
        "compact": "Use the fit it was made from",
        "sharded": "on a cluster again, without those ids",
        "trace": "sample it again, without those ids",
    }
    if cure := refusals.get(path.stem.partition("-")[0]):
        with pytest.raises(bmf.DataError, match=cure):
            fit.without(users="u7")
        return
    options = {"tune": 3} if fit.idata.attrs["estimate"] == "posterior" else {}
    less = fit.without(users="u7", items=[1, 4], **options)
    before, after = (x.ratings.to_frame() for x in (fit, less))
    stays = (before["user"] != "u7") & ~before["item"].isin([1, 4])
    pd.testing.assert_frame_equal(after, before[stays].reset_index(drop=True))
    old, new = (saved(x, tmp_path / "model.nc") for x in (fit, less))
    assert "u7" not in new["constant_data"]["user"].to_numpy()
    assert (less.model, new.attrs["estimate"]) == (fit.model, old.attrs["estimate"])
    assert new.attrs["method"] != "nuts"
    for dim in ("chain", "draw"):
        assert new["posterior"].sizes[dim] == old["posterior"].sizes[dim]


def test_a_posterior_from_nuts_is_sampled_by_nuts_again(monkeypatch):
    fit, calls = bmf.load(SAVED[0].with_name("nuts.nc")), []
    monkeypatch.setattr("bayesmf.fit.updating.warm", lambda *_, **how: calls.append(how) or fit)
    fit.without(users="u7")
    sizes = fit.idata["posterior"].sizes
    assert calls == [{"sampler": "nuts", "chains": sizes["chain"], "draws": sizes["draw"]}]


def test_a_removed_user_can_be_folded_in_again_as_a_newcomer():
    fit = bmf.PMF(rank=2).fit(bmf.datasets.simulate(users=40, items=25, ratings=600))
    again = fit.without(users=3).fold_in([(3, 5, 4), (3, 6, 2)])
    assert again.ratings.to_frame().query("user == 3").to_numpy().tolist() == [[3, 5, 4], [3, 6, 2]]


def test_a_wrong_request_is_named():
    fit = bmf.baselines.Biases().fit([(1, 1, 5), (2, 1, 3), (2, 2, 3)])
    for given, message in [
        ({}, "Give the users"),
        ({"users": "x"}, "no user 'x'"),
        ({"items": fit.items}, "no ratings"),
        ({"users": 1}, "ratings must vary"),
        ({"items": 2, "draws": 5}, "point fit, so draws"),
        ({"items": 2, "rank": 5}, "rank is not one"),
    ]:
        with pytest.raises(bmf.DataError, match=message):
            fit.without(**given)
