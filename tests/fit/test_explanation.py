"""Effects, vectors and explanations, each beside a calculation from the whole matrix."""

import arviz as az
import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from tests.fit.helpers import all_pairs, by_hand, random_fit
from tests.lists import helpers as lists

TRAIN = bmf.datasets.simulate(users=40, items=25, ratings=300, seed=1)
FRAME = TRAIN.to_frame()


def matrices(fit):
    """Return the expected ratings under each draw of a fit with the identity link."""
    x = {name: a.to_numpy().reshape(-1, *a.shape[2:]) for name, a in fit.idata["posterior"].items()}
    levels = x["offset"][:, None, None] + x["user_bias"][..., None] + x["item_bias"][:, None]
    return 1 + 4 * (levels + x["user_factors"] @ x["item_factors"].mT)


def shares(side):
    return FRAME[side].value_counts(normalize=True).sort_index().to_numpy()


def test_an_items_effect_is_what_an_average_rater_would_give_it_beyond_an_average_item():
    fit = random_fit("posterior")
    means = shares("user") @ matrices(fit)
    draws = means - (means @ shares("item"))[:, None]
    table = fit.effects("item", ci_prob=0.5)
    assert table.index.equals(fit.items)
    assert table["n_ratings"].to_dict() == FRAME["item"].value_counts().to_dict()
    expected = [draws.mean(0), draws.std(0), *np.quantile(draws, [0.25, 0.75], axis=0)]
    np.testing.assert_allclose(table[["mean", "sd", "lower", "upper"]].T, expected, atol=1e-9)
    tree = fit.effect_draws("item", fit.items[[4, 2]])
    np.testing.assert_allclose(tree["posterior"]["effect"].data.reshape(-1, 2), draws[:, [4, 2]])


def test_a_forest_plot_shows_titles_as_plain_text_and_tells_twins_apart():
    titles = {"4": "Heat", "2": "Heat", "3": "$_ to $^", "5": None, "999": "Unasked"}
    tree = random_fit("hierarchical").effect_draws("item", [4, 3, 2, 5, 1], titles=titles)
    expected = ["Heat (4)", r"\$_ to \$^", "Heat (2)", "5", "1"]
    assert tree["posterior"]["item"].to_numpy().tolist() == expected
    figure = az.plot_forest(tree, combined=True).viz["figure"].item()
    figure.canvas.draw()
    assert set(expected) <= {text.get_text() for axes in figure.axes for text in axes.texts}


@pytest.mark.parametrize(
    ("titles", "message"),
    [
        (["Heat", "Up"], "indexed by id"),
        ({}, "none of these ids"),
        ({"Heat": 4}, "none of these ids"),
        (pd.Series(["Heat", "Up"], [4, 4]), "the id 4 twice"),
    ],
)
def test_titles_that_cannot_be_looked_up_are_refused(titles, message):
    with pytest.raises(bmf.DataError, match=message):
        random_fit("hierarchical").effect_draws("item", [4, 2], titles=titles)


def test_the_terms_add_up_to_the_prediction(fit):
    terms = fit.explain(3, 5).set_index("term")["contribution"]
    assert terms.index[:4].tolist() == ["average", "user", "item", "interaction"]
    assert terms.sum() == pytest.approx(fit.predict([(3, 5)])["mean"].item(), abs=1e-9)
    assert terms["user"] == pytest.approx(fit.effects("user").loc[3, "mean"])


def test_the_terms_are_those_of_an_analysis_of_variance():
    fit = random_fit("posterior")
    matrix, users, items = matrices(fit).mean(0), shares("user"), shares("item")
    average, user, item = users @ matrix @ items, matrix[3] @ items, users @ matrix[:, 5]
    expected = [average, user - average, item - average, matrix[3, 5] - user - item + average]
    np.testing.assert_allclose(fit.explain(fit.users[3], fit.items[5])["contribution"], expected)


def test_what_clipping_takes_off_is_a_term_of_its_own():
    values = {"user_factors": np.full((1, 40, 1), 7.0), "item_factors": np.ones((1, 25, 1))}
    terms = by_hand(TRAIN, values).explain(3, 5).set_index("term")["contribution"]
    assert terms[["average", "limits"]].tolist() == pytest.approx([7, -2])


def test_context_is_a_term_and_must_be_one_that_the_model_reads():
    frame = FRAME.assign(late=np.arange(len(FRAME)) % 2)
    frame["rating"] += frame["late"]
    fit = bmf.PMF(rank=2).fit(bmf.Ratings.from_frame(frame, context=["late"]))
    early, late = (fit.explain(3, 5, context={"late": x}).set_index("term") for x in (0, 1))
    gap = (late - early)["contribution"]
    assert gap["occasion"] == pytest.approx(1, abs=0.25)
    np.testing.assert_allclose(gap[["average", "user", "item", "interaction"]], 0, atol=1e-6)
    with pytest.raises(bmf.DataError, match="does not read 'lat'"):
        fit.explain(3, 5, context={"lat": 1})


def test_a_ratings_influence_is_what_the_prediction_loses_without_it():
    rng, user, item = np.random.default_rng(0), 3, 5
    users, items = rng.normal(size=(6, 40, 3)), rng.normal(size=(6, 25, 3))
    fit = by_hand(TRAIN, {"user_factors": users, "item_factors": items})
    own = FRAME[FRAME["user"] == user]

    def predicted(rows):  # by ridge regression, with the noise and the prior of `by_hand`
        design = items[:, TRAIN.items.get_indexer(rows["item"])]
        row = np.linalg.solve(
            np.eye(3) + 4 * design.mT @ design, 4 * design.mT @ rows[["rating"]].to_numpy()
        )
        return np.mean(items[:, [item]] @ row)

    expected = {own["item"][k]: predicted(own) - predicted(own.drop(k)) for k in own.index}
    found = fit.explain(user, TRAIN.items[item], by="rating", n=99)
    assert found.set_index("item")["influence"].to_dict() == pytest.approx(expected)
    assert found["influence"].abs().is_monotonic_decreasing
    assert len(found.merge(own)) == len(own)


def test_every_kind_of_fit_lists_the_users_own_ratings(fit):
    found = fit.explain(3, 5, by="rating", n=2)
    assert len(found.merge(FRAME[FRAME["user"] == 3])) == 2
    assert (found["influence"].abs() > 0).all()


@pytest.mark.parametrize("name", ["pairs", "ease of pairs"])
def test_a_pairs_lift_is_what_the_score_loses_without_it(name):
    fit, own = lists.fitted(name), lists.PAIRS[lists.PAIRS["user"] == 7]
    item, score = fit.recommend(7, n=1)[["item", "score"]].iloc[0]
    found = fit.explain(7, int(item), by="rating", n=1)
    twin = fit.fold_in(own[own["item"] != found["item"].item()].assign(user=9999))
    assert found.columns.tolist() == ["item", "lift"]
    assert found["lift"].item() > 0
    assert found["lift"].item() == pytest.approx(
        score - lists.all_scores(twin, 9999)[item].item(), rel=1e-3
    )


def test_a_recommender_gives_both_and_sorts_by_lift():
    found = lists.fitted("point").explain(7, 3, by="rating")
    assert found.columns.tolist() == ["item", "rating", "influence", "lift"]
    assert found["lift"].is_monotonic_decreasing
    plain = lists.fitted("over biases")
    assert plain.explain(7, 3, by="rating").equals(found.drop(columns="influence"))


def test_a_point_fits_vectors_multiply_to_its_predictions():
    fit = random_fit("point")
    products = fit.factors("user") @ fit.factors("item").T
    np.testing.assert_allclose(products, matrices(fit)[0])
    assert (products.index.equals(fit.users), products.columns.equals(fit.items)) == (True, True)
    assert fit.factors("user").attrs["rmse"] < 1e-12


def test_a_posteriors_vectors_are_nearly_the_best_of_their_width_and_say_how_near():
    fit = random_fit("posterior")
    mean, users = matrices(fit).mean(0), fit.factors("user")
    rmse = np.sqrt(np.mean((users.to_numpy() @ fit.factors("item").to_numpy().T - mean) ** 2))
    best = np.sqrt(np.sum(np.linalg.svdvals(mean - mean.mean())[10:] ** 2) / mean.size)
    assert rmse == pytest.approx(best, rel=0.02)
    assert users.attrs["rmse"] == pytest.approx(rmse, rel=0.05)


def test_an_items_best_users_are_the_best_predictions_among_those_who_have_not_rated_it(
    fit, monkeypatch
):
    monkeypatch.setattr("bayesmf.fit.lists.BLOCK_SCORES", 25 * 7)
    every = fit.predict(all_pairs(fit.users, fit.items)).merge(FRAME, how="left")
    best = every[every["rating"].isna()].sort_values(["item", "mean"], ascending=[True, False])
    expected, found = best.groupby("item").head(4), fit.recommend_users(n=4)
    assert found["rank"].tolist() == (expected.groupby("item").cumcount() + 1).tolist()
    columns = found.columns.drop("rank")
    pd.testing.assert_frame_equal(found[columns], expected[columns].reset_index(drop=True))


@pytest.mark.parametrize("name", ["point", "pairs"])
def test_a_recommender_ranks_users_by_the_score_of_their_own_lists(name):
    fit = lists.fitted(name)
    expected = lists.all_scores(fit).loc[::2, 3].nlargest(5)
    found = fit.recommend_users(3, n=5, candidates=fit.users[::2])
    assert found["user"].tolist() == expected.index.tolist()
    np.testing.assert_allclose(found["score"], expected, rtol=1e-4)


def test_nothing_asked_gives_empty_tables():
    fit = random_fit("posterior")
    assert fit.effects("item", []).empty
    assert fit.recommend_users([]).empty
    assert fit.recommend_users(3, candidates=[]).columns[:3].tolist() == ["item", "rank", "user"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.effects("film"), "side must be"),
        (lambda fit: fit.factors("users"), "side must be"),
        (lambda fit: fit.effects("user", "nope"), "no user 'nope'"),
        (lambda fit: fit.recommend_users("nope"), "no item 'nope'"),
        (lambda fit: fit.recommend_users(3, n=0), "n must be"),
        (lambda fit: fit.explain([1, 2], 3), "one user and one item"),
        (lambda fit: fit.explain("nope", 3), "no user 'nope'"),
        (lambda fit: fit.explain(1, 3, context="tv"), "one value for each column"),
        (lambda _: lists.fitted("pairs").effects("item"), "has no effects"),
    ],
)
def test_a_wrong_request_is_named(ask, message):
    with pytest.raises(bmf.DataError, match=message):
        ask(random_fit("point"))


def test_a_point_fit_is_not_plotted_as_if_it_were_certain():
    with pytest.raises(bmf.DataError, match="no draws"):
        bmf.baselines.Biases().fit(TRAIN).effect_draws("item")


def test_a_count_of_ratings_is_refused_where_none_are_listed():
    with pytest.raises(bmf.DataError, match="by='rating'"):
        random_fit("posterior").explain(3, 5, n=2)
