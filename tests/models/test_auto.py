"""``likelihood="auto"`` finds the form that made the ratings, and says what it chose."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import bayesmf as bmf
from bayesmf.cli import main
from bayesmf.data import splits
from bayesmf.inference import driver, gibbs
from bayesmf.inference.selection import corner, select, shortlist
from tests.models.planted import amounts, ratings

pytestmark = pytest.mark.slow

SHORT = {"draws": 10, "tune": 10}
AUTO = bmf.HierarchicalPMF(rank=2, likelihood="auto")


def stars(score, noise):
    return np.clip(np.rint(3 + score + 0.5 * noise), 1, 5)


def erratic(score, noise):
    """Every other user is six times as noisy."""
    return score + noise * np.resize([0.25, 1.5], len(score))[:, None]


STARS = ratings(stars)
KINDS = {
    "ordinal": STARS,
    "lognormal": amounts(),
    "censored": ratings(lambda score, noise: np.minimum(score + 0.3 * noise, 0)),
    "student": ratings(lambda score, noise: score + 0.3 * noise + 20 * noise * (abs(noise) > 2.3)),
    "normal": ratings(lambda score, noise: score + noise),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_posterior_gets_the_likelihood_that_made_the_ratings(kind):
    fit = bmf.AdaptivePMF(rank=2, likelihood="auto").sample(KINDS[kind], **SHORT)
    assert fit.model == bmf.AdaptivePMF(rank=2, likelihood=kind)
    assert f"It chose the {kind} likelihood: " in repr(fit)


def test_a_point_fit_leaves_the_normal_when_its_trials_say_so():
    train = KINDS["censored"]
    assert shortlist(train, posterior=False).likelihoods == ("normal", "censored")
    fit = bmf.AdaptivePMF(rank=2, likelihood="auto").fit(train)
    assert fit.model.likelihood == "censored"
    assert re.search(r"RMSE changed by \+\S+% with the normal likelihood\.", repr(fit))


def test_noisy_users_get_noise_levels_of_their_own():
    assert AUTO.sample(ratings(erratic), **SHORT).model.noise == "individual"


def test_shared_noise_is_one_level_and_a_given_noise_is_kept():
    fit = replace(AUTO, noise="shared").sample(ratings(erratic), **SHORT)
    assert fit.model.noise == "shared"
    assert "user_noise_weight" not in fit.idata["posterior"]
    assert "user_noise_weight" in bmf.HierarchicalPMF(rank=2).build(STARS).named_vars
    with pytest.raises(bmf.DataError, match="noise must be one of"):
        bmf.HierarchicalPMF(noise="row")


def scripted(*sds):
    """Select among forms whose errors have these sds, or that predict zero if one is None.

    Return the winner's number, what is said of it, and how many trials each form had.
    """
    train = replace(ratings(lambda score, noise: noise, shape=(100, 100)), scale=(-99, 99))
    known, calls = np.zeros((100, 100)), []
    known[train.users[train.user_index], train.items[train.item_index]] = train.values

    def trial(form, rng, kept, pairs):
        calls.append(k := form["likelihood"])
        truth = known[kept.users[pairs.users], kept.items[pairs.items]]
        return [0 * truth if sds[k] is None else rng.normal(truth, sds[k])]

    forms = [{"likelihood": k} for k in range(len(sds))]
    form, said = select(train, forms, lambda *given: partial(trial, *given))
    return form["likelihood"], said, np.bincount(calls).tolist()


def test_a_clear_loser_leaves_early_and_its_excess_is_reported():
    winner, said, trials = scripted(2, 1, 1)
    assert (winner, trials) == (1, [1, 4, 4])
    np.testing.assert_allclose(np.array(re.findall(r"(\S+)%", said), float), [100, 0], atol=15)
    assert scripted(1, 2)[2] == [1, 1]


def test_forms_that_predict_alike_need_one_trial_each():
    assert scripted(None, None)[::2] == (0, [1, 1])


def test_the_earlier_form_wins_unless_it_is_clearly_worse():
    assert scripted(1.002, 1, 1)[0] == 0
    assert scripted(1.1, 1)[0] == 1


@pytest.mark.parametrize("method", ["fit", "sample"])
def test_the_choice_is_saved_and_the_chosen_model_gives_the_same_fit(method, tmp_path):
    options = SHORT if method == "sample" else {}
    (fit := getattr(AUTO, method)(STARS, **options)).save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc")
    assert repr(loaded) == repr(fit)
    assert "the ratings are on 5 levels. In trials on" in repr(loaded)
    again = getattr(loaded.model, method)(STARS, **options)
    assert "It chose" not in repr(again)
    pd.testing.assert_frame_equal(again.predict(STARS), fit.predict(STARS))


def test_build_makes_the_choice_that_sample_does_whatever_its_seed():
    chosen = AUTO.sample(STARS, seed=5, **SHORT).model
    assert repr(AUTO.build(STARS)) == repr(chosen.build(STARS))
    assert "cutpoints" in AUTO.build(STARS).named_vars


def test_without_trials_the_first_form_is_taken_and_the_fit_says_why(monkeypatch):
    few = AUTO.sample(splits.take(STARS, slice(150)), **SHORT)
    assert few.model == replace(AUTO, likelihood="ordinal", noise="individual")
    assert "too few for trials" in repr(few)

    def diverge(*_):
        raise bmf.FitError("It diverged.")

    monkeypatch.setattr(driver, "_chain_trial", diverge)
    assert "trials of other forms failed. It diverged." in repr(AUTO.sample(STARS, **SHORT))


def test_ctrl_c_in_a_trial_stops_the_fit(ctrl_c, monkeypatch):
    monkeypatch.setattr(gibbs, "sweep", ctrl_c(gibbs.sweep, call=3))
    with pytest.raises(KeyboardInterrupt):
        AUTO.sample(STARS, **SHORT)


def test_only_what_the_model_and_the_ratings_allow_is_tried():
    logistic = bmf.AdaptivePMF(rank=2, likelihood="auto", link="logistic")
    assert logistic.sample(amounts(), **SHORT).model.likelihood != "lognormal"
    uneven = replace(STARS, values=STARS.values**2.5, scale=(1, 5**2.5))
    assert shortlist(uneven, posterior=True).likelihoods == ("censored",)


def test_trials_read_features_times_and_context():
    rng = np.random.default_rng(0)
    frame = STARS.to_frame().assign(time=rng.integers(99, size=len(STARS)))
    frame["device"] = rng.choice(["tv", "phone"], len(frame))
    train = bmf.Ratings.from_frame(frame, context=["device"])
    train = train.with_features(items=pd.DataFrame({"year": rng.random(80)}))
    assert "In trials on" in repr(replace(AUTO, time=True).sample(train, **SHORT))


def test_a_corner_keeps_its_rows_whole_and_evens_out_their_lengths():
    whole = ratings(stars, shape=(2000, 200)).with_withheld([(k, "new") for k in range(2000)])
    part = corner(whole, 5000, np.random.default_rng(0))
    assert len(part) == pytest.approx(5000, rel=0.02)
    assert len(part.users) == pytest.approx(len(part.items), rel=0.2)
    frame = whole.to_frame()
    assert len(part) == np.sum(frame["user"].isin(part.users) & frame["item"].isin(part.items))
    assert corner(STARS, 5000, np.random.default_rng(0)) is STARS


def test_the_recommender_and_the_command_line_choose(tmp_path):
    assert "It chose the lognormal likelihood" in repr(bmf.Recommender().sample(amounts(), **SHORT))
    STARS.to_frame().to_csv(path := tmp_path / "train.csv", index=False)
    flags = "--model hierarchical --rank 2 --set likelihood=auto --set noise=shared"
    assert main(["fit", str(path), *flags.split(), "--out", str(tmp_path / "model.nc")]) == 0
    assert "and shared noise: the ratings are on 5" in repr(bmf.load(tmp_path / "model.nc"))
