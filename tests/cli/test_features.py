"""Features and context reach the model from the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.cli import flags as cli_flags
from bayesmf.cli import main

FILES = {
    "train.csv": "user,item,rating,shop,price\n1,007,5,7,1\n1,008,2,8,2\n2,007,4,7,\n",
    "films.csv": "genres,code,plot,year\nA|B,007,Big shark,1975\nB,008,Old man,2009\n",
    "users.dat": "1::20::3\n2::30::4\n",
}
FLAGS = (
    "train.csv --context shop price --item-features films.csv --feature-id code --tags genres "
    "--text plot --user-features users.dat --user-feature-names id age job --categories job shop"
)


class Reached(Exception):
    """Carries the ratings that a model was given."""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("line", ["fit --out m.nc", "compare --test train.csv"])
def test_the_flags_reach_the_training_ratings(monkeypatch, line):
    def fit(train):
        raise Reached(train)

    monkeypatch.setattr(cli_flags, "prepare", lambda *_, **__: fit)
    with pytest.raises(Reached) as reached:
        main([*line.split(), *FLAGS.split()])
    (train,) = reached.value.args
    assert train.describe()["context"] == {"shop": "category", "price": "number"}
    assert train.user_features.loc[2].tolist() == [30, "4"]
    assert train.item_features.loc["007"].tolist() == [["A", "B"], ["big", "shark"], 1975]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tags genres", "No file of features has a column 'genres'. Correct --tags"),
        ("--user-features users.dat", "Pass --user-feature-names"),
        ("--user-feature-names id age", "needs --user-features"),
        ("--context device", "no column 'device'"),
        ("--pairs --context shop", "--context does not apply"),
        ("--item-features films.csv --out films.csv", "would overwrite films.csv"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(capsys, flags, message):
    assert main(["fit", "train.csv", "--out", "m.nc", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Price,item,user,Shop,note\n2,007,1,8,x\n", {"shop": ["8"], "price": [2.0]}),
        ("user,item,shop\n1,007,8\n", {"shop": ["8"]}),
    ],
)
def test_predict_passes_on_the_context_that_its_file_has(monkeypatch, text, expected):
    def predict(self, pairs, **_):
        raise Reached(pairs)

    train = bmf.read_ratings("train.csv", context=["shop", "price"], categories="shop")
    fit = bmf.baselines.GlobalMean().fit(train)
    monkeypatch.setattr(bmf, "load", lambda _: fit)
    monkeypatch.setattr(bmf.Fit, "predict", predict)
    Path("pairs.csv").write_text(text)
    with pytest.raises(Reached) as reached:
        main(["predict", "m.nc", "pairs.csv"])
    assert reached.value.args[0].equals(pd.DataFrame({"user": [1], "item": ["007"]} | expected))


def test_a_feature_file_with_none_of_the_listed_columns_is_used_whole():
    flags = FLAGS.replace("--text plot", "--feature-columns year")
    assert main(f"fit {flags} --model globalmean --out m.nc".split()) == 0
    train = bmf.load("m.nc").ratings
    assert (list(train.item_features), list(train.user_features)) == (
        ["genres", "year"],
        ["age", "job"],
    )


@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
def test_fold_in_reads_features_as_the_training_files_were_read(monkeypatch):
    def fold_in(self, _, *, item_features, **__):
        raise Reached(item_features)

    Path("new.csv").write_text("id,genres,job,plot\n9,A|C,3,Big whale\n")
    films = {"genres": [["A"], ["B"]], "job": ["3", "4"], "plot": [["big"], ["old"]]}
    train = bmf.read_ratings("train.csv").with_features(items=pd.DataFrame(films, ["007", "008"]))
    fit = bmf.baselines.GlobalMean().fit(train)
    monkeypatch.setattr(bmf, "load", lambda _: fit)
    monkeypatch.setattr(bmf.Fit, "fold_in", fold_in)
    with pytest.raises(Reached) as reached:
        main(["fold-in", "m.nc", "--item-features", "new.csv", "--out", "m.nc"])
    assert reached.value.args[0].loc[9].tolist() == [["A", "C"], "3", ["big", "whale"]]


@pytest.mark.slow
def test_predictions_follow_the_time_and_context_of_each_pair(capsys):
    frame = bmf.datasets.simulate(users=60, items=40, ratings=1200).to_frame()
    frame["shop"] = np.resize(["7", "8"], len(frame))
    frame["date"] = pd.date_range("2020-01-01", periods=len(frame))
    frame["rating"] += frame["shop"] == "8"
    frame.to_csv("train.csv")
    flags = "--model hierarchical --rank 2 --sample --draws 30 --tune 30 --set time=true"
    assert main(f"fit train.csv {flags} --context shop --categories shop --out m.nc".split()) == 0
    pairs = pd.DataFrame({"user": 1, "item": 1, "shop": ["7", "8", None], "date": "2021-02-03"})
    pairs.to_csv("pairs.csv")
    for form in ([], ["--csv"], ["--json"]):
        capsys.readouterr()
        assert main(["predict", "m.nc", "pairs.csv", *form]) == 0
    printed = pd.DataFrame(json.loads(capsys.readouterr().out))
    assert printed["mean"].equals(bmf.load("m.nc").predict(pairs)["mean"])
    assert printed["mean"][1] - printed["mean"][0] == pytest.approx(1, abs=0.2)
    assert printed["time"][0] == "2021-02-03T00:00:00"
