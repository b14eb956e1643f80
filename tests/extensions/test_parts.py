"""Parts that the package does not know of are fitted, sampled, saved, predicted and folded in.

`tests.tiny` lists a model with each, so the sampler's exactness tests hold them to their ``logp``.
"""

from dataclasses import dataclass

import numpy as np
import pytest

import bayesmf as bmf
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.parts import KINDS
from tests.extensions.likelihood import Slips, Waits
from tests.extensions.mean import ClannishPMF
from tests.extensions.prior import CentredPMF
from tests.extensions.term import Drift, DriftingPMF

pytestmark = pytest.mark.slow

FRAME = bmf.datasets.simulate(users=150, items=80, ratings=6000, rank=2).to_frame()
RNG = np.random.default_rng(0)
FRAME["time"] = RNG.uniform(-1, 1, len(FRAME))
SLIPS = np.where(RNG.random(len(FRAME)) < 0.1, RNG.normal(0, 2.5, len(FRAME)), 0)


@pytest.fixture(params=["fit", "sample"])
def reloaded(request, tmp_path):
    def run(model, frame, scale=(-10, 15)):
        options = {"draws": 60, "tune": 60} if request.param == "sample" else {}
        train = bmf.Ratings.from_frame(frame, scale=scale)
        getattr(model, request.param)(train, **options).save(tmp_path / "model.nc")
        return bmf.load(tmp_path / "model.nc")

    return run


def mean(fit, *pairs):
    return fit.predict(list(pairs))["mean"].to_numpy()


def test_a_likelihood(reloaded):
    train, test = FRAME.assign(rating=FRAME["rating"] + SLIPS)[::2], FRAME[1::2]
    new, usual = (
        reloaded(bmf.AdaptivePMF(rank=2, likelihood=x), train) for x in (Slips.kind, "normal")
    )
    assert new.score(test)["rmse"] < 0.95 * usual.score(test)["rmse"]
    calm = [(999, item, 3) for item in range(12)]
    moved = [
        mean(fit.fold_in([*calm, (999, 12, 9)]), (999, 12)) - mean(fit.fold_in(calm), (999, 12))
        for fit in (new, usual)
    ]
    assert 0 < moved[0] < moved[1] / 2


def test_a_likelihood_that_has_only_a_logp(reloaded):
    mean_wait = np.exp(np.sin(FRAME["user"]) + np.cos(FRAME["item"]))
    frame = FRAME.assign(rating=np.random.default_rng(0).exponential(mean_wait))
    fit = reloaded(bmf.AdaptivePMF(rank=2, likelihood=Waits.kind), frame, scale=None)
    assert np.log(fit.predict(frame)["mean"] / mean_wait).abs().mean() < 0.2
    patient = fit.fold_in([(999, item, 2 * np.exp(np.cos(item))) for item in range(80)])
    assert mean(patient, (999, 0)) == pytest.approx(2 * np.e, rel=0.3)


def test_a_term(reloaded):
    rate = np.where(FRAME["item"] % 2, -0.4, 0.8)
    fit = reloaded(DriftingPMF(rank=2), FRAME.assign(rating=FRAME["rating"] + rate * FRAME["time"]))
    asked = {"user": [0] * 6, "item": [0, 0, 1, 1, 777, 777], "time": [0, 1] * 3}
    drifts = np.diff(fit.predict(asked)["mean"])[::2]
    np.testing.assert_allclose(drifts, [0.8, -0.4, -0.4], atol=0.06)
    # The same stars mean less when they are given late.
    early, late = (
        fit.fold_in(
            {"user": [999] * 20, "item": range(0, 40, 2), "rating": [3] * 20, "time": [t] * 20}
        )
        for t in (-1, 1)
    )
    asked = {"user": [999], "item": [0], "time": [0]}
    assert early.predict(asked)["mean"][0] - late.predict(asked)["mean"][0] == pytest.approx(
        1.5, abs=0.2
    )
    with pytest.warns(bmf.DataWarning, match="leaves out the model's term drift.*'time'"):
        fit.predict([(0, 0)])
    with pytest.raises(bmf.DataError, match="needs each rating's time"):
        fit.fold_in([(999, 0, 3)])


def test_a_mean_function(reloaded):
    frame = FRAME.assign(rating=FRAME["rating"] + FRAME["user"] % 3)
    model = ClannishPMF(rank=2, prior="mixture", components=2)
    fit = reloaded(model, frame).fold_in(withheld=[(900, 0), (901, 0), (902, 0)])
    clans = [mean(fit, *((user, item) for item in range(80))).mean() for user in (900, 901, 902)]
    np.testing.assert_allclose(np.diff(clans), 1, atol=0.25)


def test_a_prior(reloaded):
    train, test = FRAME[FRAME.index % 5 > 0], FRAME[::5]
    fit, usual = (reloaded(x(rank=2), train, scale=None) for x in (CentredPMF, bmf.AdaptivePMF))
    assert fit.idata["posterior"]["user_factors_centre"].dims == ("chain", "draw", "factor")
    assert fit.score(test)["rmse"] == pytest.approx(usual.score(test)["rmse"], abs=0.01)
    opposites = fit.fold_in([("fan", 0, 5), ("critic", 0, 1)])
    assert mean(opposites, ("fan", 0)) > mean(opposites, ("critic", 0)) + 0.5


def test_a_file_with_a_part_that_is_not_registered_asks_for_an_upgrade(tmp_path, monkeypatch):
    DriftingPMF(rank=2).sample(FRAME, draws=2, tune=2).save(tmp_path / "model.nc")
    monkeypatch.delitem(KINDS, Drift.kind)
    with pytest.raises(bmf.DataError, match=r"'drift' part\. Upgrade"):
        bmf.load(tmp_path / "model.nc")


def test_a_likelihood_cannot_declare_one_model_and_be_sampled_as_another():
    with pytest.raises(TypeError, match="must define augment"):

        @dataclass(frozen=True)
        class Heavy(Normal):
            def observe(self, model, location, sd, **observed): ...
