"""``likelihood="auto"`` finds the form that made the ratings, and says what it chose."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from scipy.stats import nbinom, norm, poisson

import bayesmf as bmf
from bayesmf.cli import main
from bayesmf.data import splits
from bayesmf.inference import driver, gibbs, selection
from bayesmf.inference.selection import corner, select, shortlist
from bayesmf.model.likelihoods.base import families
from bayesmf.model.likelihoods.predictive import NormalPredictive
from tests.models.planted import amounts, ratings

pytestmark = pytest.mark.slow

SHORT = {"draws": 10, "tune": 10}
AUTO = bmf.HierarchicalPMF(rank=2)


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
    "poisson": ratings(lambda score, noise: poisson.ppf(ndtr(noise), np.exp(1 + score / 2))),
    "negative_binomial": ratings(
        lambda score, noise: nbinom.ppf(ndtr(noise), 1, 1 / (1 + np.exp(2 + score / 2)))
    ),
}
EVERY = set(families())


@pytest.mark.parametrize("kind", KINDS)
def test_a_posterior_gets_the_likelihood_that_made_the_ratings(kind):
    fit = bmf.AdaptivePMF(rank=2, likelihood="auto").sample(KINDS[kind], **SHORT)
    assert fit.model == bmf.AdaptivePMF(rank=2, likelihood=kind)
    assert f"It chose the {kind} likelihood: " in repr(fit)


def test_only_the_hierarchical_model_chooses_by_default_and_it_says_so_in_one_line():
    assert [x().likelihood for x in (bmf.PMF, bmf.ConstrainedPMF, bmf.AdaptivePMF)] == 3 * [
        "normal"
    ]
    said = "It chose the ordinal likelihood and individual noise: the ratings are on 5 levels."
    assert any(said in line for line in repr(AUTO.sample(STARS, **SHORT)).splitlines())


def test_a_plain_shape_needs_no_trial(monkeypatch):
    monkeypatch.setattr(selection, "hold_out", None)
    for kind in ("ordinal", "lognormal", "censored", "normal"):
        assert driver.select(AUTO, KINDS[kind]).preset.likelihood == kind


def test_a_few_wild_values_do_not_make_amounts():
    wild = ratings(lambda score, noise: 20 + score + 0.3 * noise + 50 * (noise > 2))
    assert shortlist(wild, EVERY, posterior=True)[0] == ["student", "normal"]


def test_ratings_heaped_at_an_end_share_their_noise():
    fives = ratings(lambda score, noise: stars(score + 2.5, noise))
    assert driver.select(AUTO, fives).preset == replace(AUTO, likelihood="ordinal", noise="shared")


def test_the_score_of_a_trial_is_the_crps():
    """Gneiting and Raftery's closed form for a Gaussian."""
    values, z = np.array([0.3, 4.0]), np.array([-0.35, 1.5])
    found = NormalPredictive(np.ones((1, 2)), np.array(2.0)).crps(
        values, np.linspace(-15, 15, 3001)
    )
    exact = 2 * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    np.testing.assert_allclose(found, exact, rtol=0.01)


def test_an_update_chooses_again_for_a_value_that_the_choice_cannot_give():
    fit = AUTO.sample(STARS, **SHORT).update([(0, "new", 3.5)], tune=5)
    assert fit.predict_proba([(0, 0)]).columns.tolist() == np.arange(1, 5.5, 0.5).tolist()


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


def test_a_clear_verdict_ends_the_trials_and_is_reported():
    assert scripted(2, 1) == (1, ", and it did better than the 0 on 1,232 held-out ones", [1, 1])
    assert scripted(1, 2)[::2] == (0, [1, 1])
    assert scripted(1, 1)[2] == [4, 4]


def test_forms_that_predict_alike_need_one_trial_each():
    assert scripted(None, None)[::2] == (0, [1, 1])


def test_the_earlier_form_wins_unless_it_is_clearly_worse():
    assert scripted(1.002, 1)[0] == 0
    assert scripted(1.1, 1)[0] == 1


@pytest.mark.parametrize("method", ["fit", "sample"])
def test_the_choice_is_saved_and_the_chosen_model_gives_the_same_fit(method, tmp_path):
    options = SHORT if method == "sample" else {}
    (fit := getattr(AUTO, method)(STARS, **options)).save(tmp_path / "model.nc")
    loaded = bmf.load(tmp_path / "model.nc")
    assert repr(loaded) == repr(fit)
    assert "the ratings are on 5 levels." in repr(loaded)
    again = getattr(loaded.model, method)(STARS, **options)
    assert "It chose" not in repr(again)
    pd.testing.assert_frame_equal(again.predict(STARS), fit.predict(STARS))


def test_build_makes_the_choice_that_sample_does_whatever_its_seed():
    chosen = AUTO.sample(STARS, seed=5, **SHORT).model
    assert repr(AUTO.build(STARS)) == repr(chosen.build(STARS))
    assert "cutpoints" in AUTO.build(STARS).named_vars


def test_without_trials_the_first_form_is_taken_and_the_fit_says_why(monkeypatch):
    counts = KINDS["negative_binomial"]
    assert driver.select(AUTO, splits.take(counts, slice(150))).preset.likelihood == "poisson"

    def diverge(*_):
        raise bmf.FitError("It diverged.")

    monkeypatch.setattr(driver, "_short_chain", diverge)
    assert "a trial of another failed (It diverged.)" in repr(AUTO.sample(counts, **SHORT))


def test_ctrl_c_in_a_trial_stops_the_fit(ctrl_c, monkeypatch):
    monkeypatch.setattr(gibbs, "sweep", ctrl_c(gibbs.sweep, call=3))
    with pytest.raises(KeyboardInterrupt):
        AUTO.sample(KINDS["student"], **SHORT)


def test_only_what_the_model_and_the_ratings_allow_is_tried():
    logistic = bmf.AdaptivePMF(rank=2, likelihood="auto", link="logistic")
    assert logistic.sample(amounts(), **SHORT).model.likelihood != "lognormal"
    uneven = replace(STARS, values=STARS.values**2.5, scale=(1, 5**2.5))
    assert shortlist(uneven, EVERY, posterior=True)[0] == ["censored"]
    assert (
        driver.select(replace(AUTO, noise="shared"), KINDS["poisson"]).preset.likelihood
        == "lognormal"
    )


def test_trials_read_features_times_and_context():
    rng = np.random.default_rng(0)
    frame = KINDS["student"].to_frame()
    frame["time"] = rng.integers(99, size=len(frame))
    frame["device"] = rng.choice(["tv", "phone"], len(frame))
    train = bmf.Ratings.from_frame(frame, context=["device"])
    train = train.with_features(items=pd.DataFrame({"year": rng.random(80)}))
    assert "held-out ones" in repr(replace(AUTO, time=True).sample(train, **SHORT))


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
    flags = "--model hierarchical --rank 2 --set noise=shared"
    assert main(["fit", str(path), *flags.split(), "--out", str(tmp_path / "model.nc")]) == 0
    assert "and shared noise: the ratings are on 5" in repr(bmf.load(tmp_path / "model.nc"))
