import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.baselines import MFMSR, ConvMF
from bayesmf.baselines.text import Factorization, with_descriptions
from bayesmf.cli import main


def films_whose_tastes_are_in_the_order_of_two_words():
    """Return ratings of 100 films, those of 20 more, and plots that no bag of words tells apart."""
    rng = np.random.default_rng(0)
    kind, taste = np.resize([1, -1], 120), rng.choice([1, -1], 40)
    plots = [
        [*rng.choice(list("abcdefghijkl"), 2), *[f"dog{j % 3}", f"man{j % 3}"][:: kind[j]]]
        for j in range(120)
    ]
    users, items = np.nonzero(rng.random((40, 120)) < 0.4)
    values = 3 + taste[users] * kind[items] + rng.normal(0, 0.3, len(users))
    frame = pd.DataFrame({"user": users, "item": items, "rating": values})
    films = pd.DataFrame({"plot": plots}).rename_axis("item")
    return bmf.Ratings.from_frame(frame[items < 100], scale=(0, 6)), frame[items >= 100], films


PLAIN, NEW, FILMS = films_whose_tastes_are_in_the_order_of_two_words()
TRAIN = PLAIN.with_features(items=FILMS)


@pytest.fixture(scope="module", params=[ConvMF, pytest.param(MFMSR, marks=pytest.mark.slow)])
def fit(request):
    return request.param(rank=2).fit(TRAIN)


def test_an_item_without_ratings_is_predicted_from_the_order_of_its_words(fit):
    score = fit.score(NEW)
    assert score["n_cold"] == 0
    assert score["rmse"] < 0.6 * NEW["rating"].std()


def test_such_items_are_recommended_and_saved(fit, tmp_path):
    fit.save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(loaded.predict(NEW), fit.predict(NEW))
    fan = loaded.fold_in([("fan", item, 2 + 2 * (item % 2)) for item in range(10)])
    top = fan.recommend("fan", n=5, candidates=range(100, 120))
    assert (top["item"] % 2).tolist() == [1] * 5


def test_an_item_that_is_folded_in_is_not_read_and_a_warning_says_so(fit):
    with pytest.warns(bmf.DataWarning, match="'plot', so they are ignored"):
        later = fit.fold_in(item_features=FILMS[:1].set_axis([500]))
    known, unknown = later.predict([(0, 500), (0, 501)])["mean"]
    assert known == pytest.approx(unknown, abs=0.05)


@pytest.mark.slow
def test_it_blends_with_another_model_of_the_same_catalogue():
    train = PLAIN.with_features(items=FILMS.set_axis([*range(100), *range(-20, 0)]))
    fits = {"text": ConvMF(rank=2).fit(train, max_iter=2), "tags": bmf.PMF(rank=2).fit(train)}
    assert bmf.blend(fits, NEW.assign(item=NEW["item"] - 120)).items.equals(fits["tags"].items)


@pytest.mark.slow
def test_the_command_line_gives_the_same_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PLAIN.to_frame().to_csv("ratings.csv", index=False)
    FILMS["plot"].str.join(" ").to_csv("films.csv")
    command = "fit ratings.csv --model convmf --rank 2 --item-features films.csv --text plot"
    main([*command.split(), "--set", "max_iter=3", "--scale", "0", "6", "--out", "model.nc"])
    expected = ConvMF(rank=2).fit(TRAIN, max_iter=3).predict(NEW)
    pd.testing.assert_frame_equal(bmf.load("model.nc").predict(NEW), expected, atol=1e-4)


def test_rows_are_the_ridge_solutions_and_the_objective_is_as_documented():
    rng = np.random.default_rng(0)
    problem = Factorization(ConvMF(rank=3, penalty=0.7), None, rng, PLAIN)
    users, means = rng.normal(size=(40, 4)), rng.normal(size=(100, 4))
    items = problem.solve("item", users, means)
    z, total = (PLAIN.values - PLAIN.values.mean()) / PLAIN.values.std(), 0.0
    for j, mean in enumerate(means):
        own = PLAIN.item_index == j
        raters = users[PLAIN.user_index[own]]
        design, target = np.c_[raters[:, :3], np.ones(own.sum())], z[own] - raters[:, 3]
        ridge = np.diag([0.7 * own.sum() ** 0.5] * 3 + [3])
        row = np.linalg.solve(design.T @ design + ridge, design.T @ target + ridge @ mean)
        np.testing.assert_allclose(items[j], row, atol=1e-4)
        total += np.sum((target - design @ row) ** 2) + (row - mean) @ ridge @ (row - mean)
    total += 0.7 * np.bincount(PLAIN.user_index) ** 0.5 @ np.sum(users[:, :3] ** 2, axis=1)
    total += 3 * np.sum(users[:, 3] ** 2)
    state = {"user": users, "item": items, "means": means}
    assert problem.measure(state)["objective"] == pytest.approx(total, rel=1e-5)


def test_plain_text_gaps_and_ids_of_another_type_are_matched_to_items():
    ratings = bmf.Ratings.from_frame([("ann", 10, 1), ("ann", 9, 2), ("bo", 7, 3)])
    films = pd.DataFrame({"plot": ["Run, Lola!", None, "Up"], "year": 1999}, ["10", "7", "new"])
    wider, texts = with_descriptions(ratings.with_features(items=films), None)
    expected = {"10": ["run", "lola"], "7": [], "9": [], "new": ["up"]}
    assert dict(zip(wider.items, texts, strict=True)) == expected
    assert wider.to_frame()["item"].tolist() == ["10", "9", "7"]


def test_the_one_column_of_lists_is_the_default_and_text_names_another():
    train = PLAIN.with_features(items=FILMS.assign(title="A Title"))
    assert with_descriptions(train, None)[1] == FILMS["plot"].tolist()
    assert with_descriptions(train, "title")[1] == [["a", "title"]] * 120


@pytest.mark.parametrize(
    ("films", "text", "message"),
    [
        (None, None, "no item features"),
        (FILMS.assign(plot=1.5), None, "No item feature holds text"),
        (FILMS, "Plot", "named 'Plot' holds text. Set the model's text to one of 'plot'"),
        (FILMS.assign(year=1999), "year", "named 'year' holds text"),
        (FILMS.assign(tags=FILMS["plot"]), None, "Several .* 'plot', 'tags'"),
        (FILMS.assign(plot=FILMS["plot"][100:]), None, "No rated item has any text"),
        (FILMS, ["plot"], "the name of one item feature"),
    ],
)
def test_missing_or_ambiguous_descriptions_are_refused(films, text, message):
    with pytest.raises(bmf.DataError, match=message):
        ConvMF(text=text).fit(PLAIN.with_features(items=films))


def test_descriptions_that_share_no_word_draw_a_warning():
    train = PLAIN.with_features(items=FILMS.assign(plot=[f"film{j}" for j in range(120)]))
    with pytest.warns(bmf.DataWarning, match="learns nothing"):
        fit = ConvMF(rank=2).fit(train, max_iter=2)
    assert fit.predict([(0, 100), (0, 101)])["mean"].std() < 1e-6
