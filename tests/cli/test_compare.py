import json
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.cli import main

RATINGS = bmf.datasets.simulate(users=100, items=60, ratings=3000)


@pytest.fixture(autouse=True)
def _in_a_folder_with_ratings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RATINGS.to_frame().to_csv("ratings.csv", index=False)


@pytest.mark.slow
def test_it_matches_the_api_and_draws_the_figures(capsys):
    flags = "--fit biases wsnm --sample pmf --draws 20 --tune 20 --rank 2 --test 0.3 --seed 3"
    flags += " --figures a/b --json"
    assert main(["compare", "ratings.csv", *flags.split()]) == 0
    table = pd.DataFrame(json.loads(capsys.readouterr().out)).set_index("model")
    train, test = RATINGS.split(0.3, seed=3)
    fits = {
        "biases": bmf.baselines.Biases().fit(train),
        "wsnm": bmf.WSNM(rank=2).fit(train, seed=3),
        "pmf (sampled)": bmf.PMF(rank=2).sample(train, seed=3, draws=20, tune=20),
    }
    expected = bmf.compare(fits, test)[table.columns]
    pd.testing.assert_frame_equal(table, expected, check_names=False, check_index_type=False)
    assert [plt.imread(path).std() > 0 for path in Path("a/b").iterdir()] == [True] * 3


def test_the_figures_are_of_the_models_that_predict_ratings(capsys):
    line = ["compare", "ratings.csv", "--figures", "a", "--fit", "popular"]
    assert main(line) == 1
    assert "only rank" in capsys.readouterr().err
    assert main([*line, "biases"]) == 0
    assert len(list(Path("a").iterdir())) == 3


@pytest.mark.parametrize(("column", "flags"), [("timestamp", []), ("at", ["--time-column", "at"])])
def test_pairs_keep_their_times(capsys, column, flags):
    clicks = RATINGS.to_frame()[["user", "item"]].assign(**{column: range(len(RATINGS))})
    clicks.to_csv("clicks.csv", index=False)
    line = "compare clicks.csv --pairs --by user_time --fit popular --json"
    assert main([*line.split(), *flags]) == 0
    timed = bmf.Ratings.from_frame(clicks.assign(rating=RATINGS.values), time=column)
    train, test = timed.split(by="user_time")
    pairs = [part.to_frame()[["user", "item"]] for part in (train, test)]
    expected = bmf.baselines.Popular().fit(pairs[0]).score_ranking(pairs[1])
    (found,) = json.loads(capsys.readouterr().out)
    assert found["n_users"] == len(test.users)
    assert found["ndcg"] == pytest.approx(expected["ndcg"])


def test_a_model_for_lists_aims_at_the_threshold_that_is_scored(capsys):
    assert main(["compare", "ratings.csv", "--fit", "ease", "--threshold", "2", "--json"]) == 0
    train, test = RATINGS.split()
    expected = bmf.baselines.EASE(threshold=2).fit(train).score_ranking(test, threshold=2)
    assert json.loads(capsys.readouterr().out)[0]["ndcg"] == pytest.approx(expected["ndcg"])


def test_test_ratings_can_come_from_a_file(capsys):
    for name, part in zip(("train.csv", "test.csv"), RATINGS.split(0.1), strict=True):
        part.to_frame().to_csv(name, index=False)
    assert main(["compare", "train.csv", "--test", "test.csv", "--fit", "itemmean", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["n"] == 300


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sample wsnm", "no posterior"),
        ("--fit biases --test 20", "between 0 and 1"),
        ("--fit biases --out ratings.csv", "would overwrite"),
        ("--fit biases --figures ratings.csv", "ratings.csv: File exists"),
    ],
)
def test_mistakes_are_refused(capsys, flags, message):
    assert main(["compare", "ratings.csv", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_lists_take_a_shops_rules_and_a_file_of_them_is_judged(capsys):
    train, test = RATINGS.split()
    (fit := bmf.baselines.Popular().fit(train)).save("model.nc")
    test.to_frame()[:50].to_csv("seen.csv", index=False)
    flags = "--exclude-pairs seen.csv --repeats --diversity 0.3 --out lists.csv"
    assert main(["recommend", "model.nc", *flags.split()]) == 0
    lists = fit.recommend(exclude=test.to_frame()[:50], repeats=True, diversity=0.3)
    assert pd.read_csv("lists.csv")["item"].tolist() == lists["item"].tolist()
    flags = "--fit popular --lists lists.csv --json"
    assert main(["compare", "ratings.csv", *flags.split()]) == 0
    found = [row["ndcg"] for row in json.loads(capsys.readouterr().out)]
    assert found == pytest.approx(list(bmf.compare({"a": fit, "b": lists}, test)["ndcg"]))
