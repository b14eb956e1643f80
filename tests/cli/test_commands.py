import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.cli import flags, main
from tests.fit.helpers import random_fit

TRAIN, TEST = bmf.datasets.simulate(users=100, items=60, ratings=3000).split()
AWKWARD = ["=1+1", "@a", "+b", "-5", "[red]", "$x$", "a\x1b[2Jb", "c\rd", "e\u202ef"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    TRAIN.to_frame().to_csv(folder / "train.csv", index=False)
    TEST.to_frame().to_csv(folder / "test.csv", index=False)
    random_fit("posterior", TRAIN).save(folder / "model.nc")
    return folder


@pytest.fixture
def run(files, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with train.csv, test.csv and a posterior in model.nc."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


def printed(captured):
    return pd.DataFrame(json.loads(captured.out))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "bayesmf", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "recommend" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "pandas", "pymc"}


@pytest.mark.slow
def test_the_demo_beats_the_baselines(run):
    captured = run("demo --json")
    rmse = printed(captured).set_index("model")["rmse"]
    assert rmse[["PMF", "ConstrainedPMF", "AdaptivePMF"]].max() < rmse["Biases"] < rmse["ItemMean"]
    ndcg = printed(captured).set_index("model")["ndcg"]
    assert ndcg["Recommender"] > ndcg.drop(["Recommender", "EASE"]).max()
    assert "simulated" in captured.err


@pytest.mark.slow
def test_fit_and_evaluate_match_the_api(run):
    run("fit train.csv --model pmf --rank 3 --set count_power=1/3 --set tol=1e-3 --out pmf.nc")
    fit = bmf.PMF(rank=3, count_power=1 / 3).fit(TRAIN, tol=1e-3)
    expected = fit.score(TEST).to_dict() | fit.score_ranking(TEST, k=5).to_dict()
    assert json.loads(run("evaluate pmf.nc test.csv -k 5 --json").out) == pytest.approx(expected)


@pytest.mark.slow
def test_a_posterior_is_sampled_updated_and_cleared_of_ids(run):
    line = "fit train.csv --model pmf --rank 3 --sample --draws 8 --tune 4 --thin 2 --out post.nc"
    assert "warning: 4 draws a chain are too few" in run(line).err
    assert "lower" in run("predict post.nc test.csv").out

    Path("new.csv").write_text("user,item,rating\nann,1,5\nann,nope,5\n")
    run("update post.nc new.csv --out later.nc --draws 9 --thin 1")
    later = bmf.load("later.nc")
    assert ("ann" in later.users, "nope" in later.items, len(later.history)) == (True, True, 18)
    run("remove later.nc --user ann --item nope 1 --out later.nc --tune 4")
    later = bmf.load("later.nc")
    assert ("ann" in later.users, len(later.items)) == (False, len(TRAIN.items) - 1)


@pytest.mark.parametrize("name", flags.MODELS)
def test_every_name_is_a_model(name):
    assert callable(flags.prepare(name, {"seed": 1}))


def test_reading_flags_reach_the_reader(run):
    Path("odd.txt").write_bytes("x~é~4,5\ny~é~99\ny~b~2\ny~b~3\n".encode("latin-1"))
    run(
        "fit odd.txt --model itemmean --out odd.nc --separator ~ --encoding latin-1 --header false "
        "--user-column 1 --item-column 0 --missing 99 --duplicates mean --scale -10 10 --decimal ,"
    )
    fit = bmf.load("odd.nc")
    assert fit.scale == (-10, 10)
    assert fit.to_dense().sel(user="é").to_series().to_dict() == {"x": 4.5, "y": 2.5}


def test_validation_and_withheld_files(run):
    run("fit train.csv --model biases --out b.nc --validation test.csv --withheld test.csv")
    fit = bmf.load("b.nc")
    assert "validation_rmse" in fit.history
    assert fit.idata["constant_data"].sizes["withheld"] == len(TEST)
    run("fit train.csv --model biases --out b.nc --validation 0.1")
    assert "validation_rmse" in bmf.load("b.nc").history


@pytest.mark.parametrize(
    ("line", "call"),
    [
        (
            "predict model.nc test.csv --ci-prob 0.5 --no-noise",
            lambda fit: fit.predict(TEST, ci_prob=0.5, include_noise=False),
        ),
        ("recommend model.nc --user 2 1 -n 3", lambda fit: fit.recommend([2, 1], n=3)),
        (
            "recommend model.nc --candidates 1 2 3 --rank-by thompson --seed 4",
            lambda fit: fit.recommend(candidates=[1, 2, 3], rank_by="thompson", seed=4),
        ),
        ("similar model.nc --item 3 -n 4", lambda fit: fit.similar_items(3, n=4)),
        ("similar model.nc --user 3 -n 4", lambda fit: fit.similar_users(3, n=4)),
        ("similar model.nc --user -n 1", lambda fit: fit.similar_users(n=1)),
        ("recommend-users model.nc --item 3 5 -n 2", lambda fit: fit.recommend_users([3, 5], n=2)),
        ("explain model.nc --user 2 --item 3", lambda fit: fit.explain(2, 3)),
        (
            "explain model.nc --user 2 --item 3 --by rating -n 2",
            lambda fit: fit.explain(2, 3, by="rating", n=2),
        ),
        ("effects model.nc user --id 4", lambda fit: fit.effects("user", 4).reset_index()),
    ],
)
def test_a_command_prints_what_the_api_returns(run, line, call):
    pd.testing.assert_frame_equal(printed(run(f"{line} --json")), call(bmf.load("model.nc")))


def test_every_format_holds_the_same_table(run):
    line, expected = "recommend model.nc --user 2 1", bmf.load("model.nc").recommend([2, 1])
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(run(f"{line} --csv").out)), expected)
    for suffix in ("csv", "json", "parquet"):
        run(f"{line} --out result.{suffix}")
        found = getattr(pd, f"read_{suffix}")(f"result.{suffix}")
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    assert len(run(line).out.splitlines()) == len(expected) + 1


def test_exported_factors_are_the_apis_and_come_with_their_error(run):
    captured, expected = (
        run("factors model.nc item --out items.parquet"),
        bmf.load("model.nc").factors("item"),
    )
    pd.testing.assert_frame_equal(pd.read_parquet("items.parquet"), expected.reset_index())
    assert f"RMSE of {expected.attrs['rmse']:.4f}" in captured.err


@pytest.mark.slow
def test_context_to_explain_is_read_as_it_was_trained(run):
    frame, odd = TEST.to_frame(), TEST.values > 3
    frame = frame.assign(late=odd, code=pd.Series(odd).map({True: "007", False: "none"}))
    fit = bmf.PMF(rank=2).fit(bmf.Ratings.from_frame(frame, context=["late", "code"]))
    fit.save("context.nc")
    found = run("explain context.nc --user 2 --item 3 --context late=true code=007 --json")
    pd.testing.assert_frame_equal(
        printed(found), fit.explain(2, 3, context={"late": True, "code": "007"})
    )


def test_fold_in_adds_a_user(run):
    Path("new.csv").write_text("user,item,rating\nann,1,5\nann,nope,5\n")
    assert "warning: 1 of the 2 pairs" in run("fold-in model.nc new.csv --out model.nc").err
    assert printed(run("recommend model.nc --user ann --json"))["known_user"].all()
    assert "warning" not in run("fold-in model.nc new.csv --new-items --out model.nc").err
    assert "nope" in bmf.load("model.nc").items


@pytest.mark.slow
def test_a_checkpoint_is_resumed_for_more_draws(run):
    line = "fit train.csv --model pmf --rank 3 --sample --tune 4"
    run(f"{line} --draws 4 --checkpoint run.nc --out short.nc")
    run("resume run.nc --draws 5 --checkpoint run.nc --out longer.nc")
    run(f"{line} --draws 9 --out whole.nc")
    assert len({run(f"predict {x}.nc test.csv --csv").out for x in ("run", "longer", "whole")}) == 1


def test_a_compact_model_serves(run):
    assert "compact posterior" in run("compact model.nc --out small.nc").out
    whole, small = (
        json.loads(run(f"evaluate {x}.nc test.csv --json").out) for x in ("model", "small")
    )
    assert small == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv --out m.nc", "absent.csv"),
        ("fit train.csv --out train.csv", "would overwrite train.csv"),
        ("fit train.csv --out no/m.nc", "folder does not exist"),
        ("fit train.csv --out m.nc --rank 1000000", "rank must be"),
        ("fit train.csv --out m.nc --seed -1", "seed must be"),
        ("fit train.csv --out m.nc --set rnak=3", "no option 'rnak'"),
        ("fit train.csv --out m.nc --set link=probit", "link must be"),
        ("fit train.csv --out m.nc --draws 10", "Add --sample"),
        ("fit train.csv --out m.nc --model biases --sample", "no posterior"),
        ("fit train.csv --out m.nc --rating-column stars", "Pass --rating-column with"),
        ("fit train.csv --out m.nc --encoding klingon", "klingon"),
        ("evaluate train.csv test.csv", "not a saved bayesmf model"),
        ("evaluate absent.nc test.csv", "absent.nc: No such file"),
        ("predict model.nc test.csv --out test.csv", "would overwrite"),
        ("predict model.nc test.csv --ci-prob 89", "must be a number"),
        ("recommend model.nc -n 0", "n must be"),
        ("similar model.nc --item nope", "no item 'nope'"),
        ("effects model.nc user --id nope", "no user 'nope'"),
        ("explain model.nc --user 2 --item 3 --context tv", "NAME=VALUE"),
        ("explain model.nc --user 2 --item 3 --context device=tv", "does not read 'device'"),
        ("fold-in model.nc --out m.nc", "Give a file"),
        ("fit train.csv --out m.nc --checkpoint run.nc", "Add --sample"),
        ("resume model.nc --out m.nc", "Only a posterior from the Gibbs sampler"),
        ("compact model.nc --out model.nc", "would overwrite model.nc"),
    ],
)
def test_an_error_is_one_line(run, line, message):
    captured = run(line, status=1)
    assert captured.err.startswith("bayesmf: error: ")
    assert message in captured.err
    assert (captured.err.count("\n"), captured.out) == (1, "")
    assert not Path("m.nc").exists()


def test_ids_stay_plain_text(run):
    train = [("a", "z", 1), *(("b", item, 5) for item in AWKWARD)]
    bmf.baselines.GlobalMean().fit(train).save("ids.nc")
    line = "recommend ids.nc --user a"
    assert printed(run(f"{line} --json"))["item"].tolist() == sorted(AWKWARD)

    table = run(line).out
    assert all(row.isprintable() for row in table.split("\n"))
    assert all(text in table for text in ("=1+1", "[red]", "$x$", r"a\x1b[2Jb"))

    assert "formula" in run(f"{line} --out ids.csv").err
    with Path("ids.csv").open(newline="", encoding="utf-8") as file:
        items = {row["item"] for row in csv.DictReader(file)}
    assert items == {"'=1+1", "'@a", "'+b", *AWKWARD[3:]}


def test_csv_is_exact_for_a_program_and_harmless_for_a_terminal(run, monkeypatch):
    train = [("a", "z", 1), *(("b", item, 5) for item in AWKWARD)]
    bmf.baselines.GlobalMean().fit(train).save("ids.nc")
    line = "recommend ids.nc --user a --csv"
    assert "a\x1b[2Jb" in run(line).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = run(line).out
    assert all(row.isprintable() for row in shown.split("\r\n"))
    assert r"a\x1b[2Jb" in shown


def test_fit_says_that_its_file_holds_the_ratings(run):
    said = run("fit train.csv --model globalmean --out new.nc").err
    assert "holds all the training ratings" in said
    assert "bayesmf compact" in said


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(run):
    command = [sys.executable, "-m", "bayesmf", "recommend", "model.nc"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_a_rating_outside_the_scale_is_scored_but_not_folded_in(run):
    test = TEST.to_frame().assign(rating=9)
    test.to_csv("high.csv", index=False)
    captured = run("evaluate model.nc high.csv --json")
    assert json.loads(captured.out)["n"] == len(test)
    assert "outside the model's scale, 1 to 5" in captured.err
    assert "outside the model's" in run("compare train.csv --test high.csv --fit biases").err
    assert "refit with --scale LOW HIGH" in run("fold-in model.nc high.csv --out new.nc", 1).err


def test_likely_mistakes_are_warned_of(run):
    assert f"trained on {len(TRAIN):,} of" in run("evaluate model.nc train.csv").err
    random_fit("point", TRAIN).save("point.nc")
    assert "--ci-prob is ignored" in run("predict point.nc test.csv --ci-prob 0.5").err


@pytest.mark.parametrize("command", ["fit train.csv --model biases", "fold-in model.nc train.csv"])
def test_a_model_replaces_only_a_model(run, command):
    before = Path("test.csv").read_bytes()
    assert "not a model" in run(f"{command} --out test.csv", 1).err
    assert Path("test.csv").read_bytes() == before
    run(f"{command} --out model.nc")


def test_priors_are_set_by_name(run):
    model = flags.prepare("adaptive", {"priors.noise_sd": 0.5, "priors.strength": 9}).func.__self__
    assert model.priors == bmf.Priors(noise_sd=0.5, strength=9)
    assert "priors.noise_sd" in run("fit train.csv --out x.nc --set priors.noise=1", 1).err


@pytest.mark.slow
def test_new_items_are_folded_in_from_their_features(run):
    means = TRAIN.to_frame().groupby("item")["rating"].mean()
    means.rename("reviews").to_csv("films.csv")
    Path("new.csv").write_text("item,reviews\n1001,2\n1002,4\n")
    run("fit train.csv --item-features films.csv --rank 2 --sample --draws 9 --tune 9 --out x.nc")
    run("fold-in x.nc --item-features new.csv --out x.nc")
    poor, good = bmf.load("x.nc").predict([(0, 1001), (0, 1002)])["mean"]
    assert good > poor + 1


def test_dated_pairs_get_advice_that_suits_them(run):
    TRAIN.to_frame()[["user", "item"]].assign(time=range(len(TRAIN))).to_csv("c.csv", index=False)
    assert "compact" not in run("fit c.csv --pairs --model popular --out m.nc").err
    line = "compare c.csv --pairs --fit popular"
    assert "random split" in run(line).err
    for cure in ("--by user_time", "--time-column false"):
        assert "random split" not in run(f"{line} {cure}").err
