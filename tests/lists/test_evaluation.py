import json

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.cli import main
from tests.lists.helpers import PAIRS, RATINGS, TEST, TEST_PAIRS, TRAIN, fitted, in_time

LIKED = TEST.to_frame().query("rating >= 4")
TIMED = bmf.Ratings.from_frame(in_time(RATINGS))


def by_hand(fit, liked, **options):
    """Return each user's NDCG and recall at 5, and the lists."""
    lists, rows = fit.recommend(liked["user"], n=5, **options), {}
    for user, wanted in liked.groupby("user")["item"]:
        hit = lists["item"][lists["user"] == user].isin(wanted).to_numpy()
        gains = 1 / np.log2(np.arange(5) + 2)
        rows[user] = gains[: len(hit)] @ hit / gains[: len(wanted)].sum(), hit.sum() / len(wanted)
    return pd.DataFrame(rows, ["ndcg", "recall"]).T, lists


def test_compare_reports_lists_with_errors_over_users():
    fits = {name: fitted(name) for name in ("ratings", "pairs", "point")}
    table = bmf.compare(fits, TEST, k=5)
    assert table["ndcg"].is_monotonic_decreasing
    assert table["rmse"].isna().to_dict() == {"point": False, "pairs": True, "ratings": False}
    (each, lists), row = by_hand(fits["ratings"], LIKED), table.loc["ratings"]
    share = lists["item"].map(PAIRS["item"].value_counts() / 300)
    each["popularity"] = share.groupby(lists["user"]).mean()
    for name in each:
        assert (row[name], row[f"{name}_se"]) == pytest.approx(each[name].agg(["mean", "sem"]))
    gap = each["ndcg"] - by_hand(fits[table.index[0]], LIKED)[0]["ndcg"]
    assert (row["ndcg_diff"], row["ndcg_dse"]) == pytest.approx((gap.mean(), gap.sem()))
    without = [lists["item"][lists["user"] != user].nunique() / 150 for user in each.index]
    assert row["catalogue"] == lists["item"].nunique() / 150
    assert row["catalogue_se"] == pytest.approx(np.sqrt((len(each) - 1) * np.var(without)))
    assert row["n_users"] == len(each)


def test_a_model_that_only_ranks_has_no_scores_of_ratings():
    fits = {name: fitted(name) for name in ("ease", "popular")}
    assert not {"rmse", "elpd", "rank"} & set(bmf.compare(fits, TEST))
    table = bmf.compare(fits | {"point": fitted("point")}, TEST)
    assert table["rmse"].dropna().index.tolist() == ["point"]
    assert table.notna().any().all()
    assert "rmse" not in bmf.cross_validate({"x": bmf.baselines.Popular()}, TRAIN, folds=2)


def test_lists_are_compared_only_when_asked_for_or_when_nothing_else_can_be():
    assert "ndcg" not in bmf.compare({"x": fitted("point"), "y": fitted("ratings")}, TEST)
    assert "ndcg" in bmf.compare({"x": fitted("point"), "y": fitted("ease")}, TEST)
    table = bmf.compare({"x": fitted("pairs"), "y": fitted("popular")}, TEST_PAIRS)
    assert "rmse" not in table
    assert table.loc["x", "ndcg"] == fitted("pairs").score_ranking(TEST_PAIRS)["ndcg"]
    with pytest.raises(bmf.DataError, match="have not seen"):
        bmf.compare({"x": fitted("posterior")}, k=10)


@pytest.mark.parametrize("kind", ["ratings", "point"])
def test_candidates_bound_both_the_lists_and_the_hits(kind):
    odd = range(1, 150, 2)
    each, _ = by_hand(fitted(kind), LIKED[LIKED["item"].isin(odd)], candidates=odd)
    found = fitted(kind).score_ranking(TEST, k=5, candidates=iter(odd))
    assert found[["ndcg", "recall", "n_users"]].tolist() == pytest.approx([*each.mean(), len(each)])
    among = fitted(kind).score_ranking(TEST, among="test", candidates=odd)
    only_odd = TEST.to_frame().query("item % 2 == 1")
    pd.testing.assert_series_equal(among, fitted(kind).score_ranking(only_odd, among="test"))


@pytest.mark.parametrize("kind", ["ratings", "point"])
def test_min_ratings_leaves_rare_items_out(kind):
    counts, fit = PAIRS["item"].value_counts(), fitted(kind)
    common = counts.index[counts >= 40]
    assert fit.recommend(min_ratings=40).equals(fit.recommend(candidates=common))
    each, _ = by_hand(fit, LIKED, min_ratings=40)
    assert fit.score_ranking(TEST, k=5, min_ratings=40)["ndcg"] == pytest.approx(
        each["ndcg"].mean()
    )
    with pytest.warns(bmf.DataWarning, match="lists are empty"):
        assert fit.recommend(7, min_ratings=10_000).empty


def test_a_baseline_ranks_test_items_by_its_own_score():
    test = TEST.to_frame().assign(count=lambda x: x["item"].map(PAIRS["item"].value_counts()))
    first = test.sort_values(["count", "item"], ascending=[False, True]).groupby("user").head(1)
    expected = (first["rating"][first["user"].isin(LIKED["user"])] >= 4).mean()
    found = fitted("popular").score_ranking(TEST, k=1, among="test")
    assert found["precision"] == pytest.approx(expected)


def latest_before_earliest(train, test, by="user"):
    last, first = (x.to_frame().assign(all=0).groupby(by)["time"] for x in (train, test))
    return (last.max()[first.min().index] <= first.min()).all()


def test_user_time_holds_out_each_users_latest_ratings():
    train, test = TIMED.split(0.2, by="user_time")
    assert latest_before_earliest(train, test)
    assert train.users.equals(TIMED.users)
    held, whole = (x.to_frame()["user"].value_counts() for x in (test, TIMED))
    assert (held.reindex(whole.index, fill_value=0) - 0.2 * whole).abs().max() < 1
    with pytest.raises(bmf.DataError, match="'user_time' needs the ratings' times"):
        RATINGS.split(by="user_time")


@pytest.mark.parametrize(("by", "group"), [("time", "all"), ("user_time", "user")])
def test_folds_in_time_never_train_on_the_future(by, group):
    seen = []

    def spy(train, **options):
        seen.append(train)
        return bmf.baselines.Popular().fit(train, **options)

    table = bmf.cross_validate({"popular": spy}, TIMED, folds=3, by=by, k=5)
    for fold, (train, more) in enumerate(zip(seen, [*seen[1:], TIMED], strict=True)):
        test = more.hold_out(train)[0]
        assert latest_before_earliest(train, test, group)
        expected = bmf.baselines.Popular().fit(train).score_ranking(test, k=5)["ndcg"]
        assert (table["n"][fold], table["ndcg"][fold]) == (len(test), pytest.approx(expected))


def test_pairs_alone_are_cross_validated():
    table = bmf.cross_validate({"popular": bmf.baselines.Popular()}, PAIRS, folds=2)
    assert table["ndcg"].between(0.1, 1).all()
    assert "rmse" not in table


def test_a_split_that_is_mostly_cold_says_so():
    arrivals = bmf.Ratings.from_frame(RATINGS.to_frame().assign(time=lambda x: x["user"]))
    with pytest.warns(bmf.DataWarning, match="test ratings are cold.*by='user_time'"):
        arrivals.split(by="time")
    with pytest.warns(bmf.DataWarning, match="test ratings are cold"):
        bmf.cross_validate({"mean": bmf.baselines.ItemMean()}, arrivals, folds=2, by="time")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tables = {"train": TRAIN, "test": TEST, "timed": TIMED}
    tables = {name: x.to_frame() for name, x in tables.items()} | {"pairs": PAIRS}
    for name, table in (tables | {"later": TEST_PAIRS, "new": PAIRS[:5].assign(user=-1)}).items():
        table.to_csv(f"{name}.csv", index=False)

    def run(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return run


def test_the_command_line_fits_and_lists_as_python_does(run):
    run("fit train.csv --model recommender --set rating_model=adaptive --rank 3 --out m.nc")
    found = pd.DataFrame(run("recommend m.nc --user 7 --discovery 0.5 --min-ratings 9 --json"))
    pd.testing.assert_frame_equal(found, fitted("point").recommend(7, discovery=0.5, min_ratings=9))
    expected = fitted("point").score_ranking(TEST, candidates=[1, 2, 3])["ndcg"]
    assert run("evaluate m.nc test.csv --candidates 1 2 3 --json")["ndcg"] == expected


def test_the_command_line_takes_pairs_alone(run):
    run("fit pairs.csv --pairs --out m.nc")
    assert (
        run("evaluate m.nc later.csv --json") == fitted("pairs").score_ranking(TEST_PAIRS).to_dict()
    )
    run("fold-in m.nc new.csv --out m.nc")
    assert run("recommend m.nc --user=-1 --json")[0]["known_user"]
    assert "no ratings to predict" in run("predict m.nc later.csv", 1)
    assert "needs ratings" in run("fit pairs.csv --pairs --model pmf --out m.nc", 1)
    table = run("compare pairs.csv --pairs --json")
    assert {row["model"] for row in table} == {"recommender", "ease", "popular"}


def test_compare_gives_each_model_its_options(run):
    line = "compare timed.csv --by user_time --fit ease biases --sample adaptive --rank 3 -k 5"
    options = "--draws 9 --tune 9 --set lambda_user=50 --set ease.penalty=7 --set penalty=900"
    found = pd.DataFrame(run(f"{line} {options} --json")).set_index("model")
    train, test = TIMED.split(by="user_time")
    fits = {
        "ease": bmf.baselines.EASE(penalty=7).fit(train),
        "biases": bmf.baselines.Biases(lambda_user=50).fit(train),
        "adaptive (sampled)": bmf.AdaptivePMF(rank=3).sample(train, draws=9, tune=9),
    }
    np.testing.assert_allclose(found, bmf.compare(fits, test, k=5)[found.columns], atol=1e-6)
    assert "has the option 'draws'" in run("compare train.csv --fit ease --draws 9", 1)
    assert "has the option 'pmf.link'" in run("compare train.csv --fit ease --set pmf.link=x", 1)
