"""Only levels, a given scale and a pile at an end are bounds. Any other extreme is a record."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesmf as bmf
from bayesmf.data.levels import ANY_SCALE
from bayesmf.evaluation import inside
from tests.models.planted import ratings

NONE, HIGH = ANY_SCALE
RNG = np.random.default_rng(0)
SHORT = {"draws": 40, "tune": 30, "chains": 1}
SCREEN = ratings(lambda score, noise: 3 * score + 0.5 * noise)


def of(values, **options):
    frame = pd.DataFrame({"user": np.arange(len(values)), "item": 0, "rating": values})
    return bmf.Ratings.from_frame(frame, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        (RNG.integers(1, 6, 2000), (1, 5)),
        (RNG.integers(0, 2, 2000), (0, 1)),
        (RNG.binomial(10, 0.7, 2000).clip(3), (3, 10)),
        (RNG.normal(50, 5, 2000), (NONE, HIGH)),
        (RNG.normal(50, 5, 2000).round(1), (NONE, HIGH)),
        (RNG.normal(50, 5, 2000).clip(max=55), (NONE, 55)),
        (RNG.normal(50, 5, 2000).clip(45), (45, HIGH)),
        (RNG.normal(20, 4, 2000).round(), (NONE, HIGH)),
        (RNG.integers(0, 21, 2000), (0, 20)),
        (RNG.poisson(2, 2000), (0, HIGH)),
        (RNG.negative_binomial(0.2, 0.01, 2000), (0, HIGH)),
        (RNG.lognormal(3, 2, 2000), (0, HIGH)),
        (RNG.lognormal(3, 1, 2000) * RNG.integers(0, 2, 2000), (0, HIGH)),
    ],
)
def test_the_bounds_follow_the_values_with_no_warning(values, bounds):
    whole = of(values)
    assert whole.scale == (values.min(), values.max())
    assert whole.bounds == bounds
    assert of(values, scale=(-1, 1e9)).bounds == (-1, 1e9)


@pytest.fixture(scope="module")
def posterior():
    return bmf.HierarchicalPMF(rank=3).sample(SCREEN, **SHORT)


def test_the_extreme_cells_have_intervals_as_wide_as_any(posterior, tmp_path):
    posterior.save(tmp_path / "model.nc")
    for fit in posterior, bmf.load(tmp_path / "model.nc"), posterior.compact():
        found = fit.predict(SCREEN)
        assert found["upper"].max() > SCREEN.values.max()
        assert found["lower"].min() < SCREEN.values.min()
        assert (found["upper"] - found["lower"]).min() > 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::bayesmf.DataWarning")
@pytest.mark.parametrize("model", [bmf.AdaptivePMF(rank=3), bmf.WSNM(rank=3)], ids=type)
def test_a_new_record_is_taken_unless_a_scale_was_given(model):
    record = SCREEN.scale[1] + 5
    new = [("new", item, record) for item in range(40)]
    fit = model.fit(SCREEN)
    fit.score([("other", 0, record)])
    for later in fit.fold_in(new), fit.update(new):
        assert later.scale[1] == record
        assert later.predict(new)["mean"].max() > SCREEN.scale[1] / 2
    closed = model.fit(bmf.Ratings.from_frame(SCREEN.to_frame(), scale=SCREEN.scale))
    with pytest.raises(bmf.DataError, match="outside the model's scale"):
        closed.fold_in(new)


def test_only_the_piled_end_is_censored():
    train = ratings(lambda score, noise: np.minimum(score + 0.5 * noise, 0.5))
    fit = bmf.HierarchicalPMF(rank=3).sample(train, **SHORT)
    found = fit.predict(train, ci_prob=0.999)
    assert found["upper"].max() == 0.5
    assert found["lower"].min() < train.values.min()
    with pytest.raises(bmf.DataError, match=r"scale, 0\.5 or less"):
        fit.fold_in([("new", 0, 0.6)])


@pytest.mark.slow
def test_zeros_among_amounts_get_a_probability():
    train, test = ratings(lambda score, noise: np.expm1(score + noise).clip(0)).split()
    fit = bmf.HierarchicalPMF(rank=3).sample(train, **SHORT)
    assert fit.model.likelihood == "lognormal"
    new = fit.to_arviz()["posterior_predictive"]["rating"]
    assert (new == 0).mean() == pytest.approx(np.mean(train.values == 0), abs=0.02)
    assert inside(fit._record, test, [0.89]).mean() == pytest.approx(0.89, abs=0.025)


def test_the_density_of_piled_amounts_is_that_of_a_censored_lognormal():
    train = ratings(lambda score, noise: np.expm1(score + noise).clip(0), shape=(20, 20))
    model = (preset := bmf.AdaptivePMF(rank=1, likelihood="lognormal"))._model(train)
    declared, own, state = preset.build(train), model.likelihood, model.start()
    point = declared.initial_point()
    location = own.link(np.float64(point["offset"]))
    sd = np.exp(-point["noise_precision_log__"] / 2)
    truth = stats.lognorm(
        sd / own.slope, -own.shift, np.exp((location - own.intercept) / own.slope)
    )
    exact = np.where(train.values == 0, truth.logcdf(0), truth.logpdf(train.values))
    (found,) = declared.compile_logp([declared["rating"]], sum=False, mode="FAST_COMPILE")(point)
    np.testing.assert_allclose(found, exact, rtol=1e-6)
    scores = np.full(len(train), point["offset"])
    state["noise_precision"] = np.array(sd**-2)
    assert own.log_density(state, train.values, scores, 1.0) == pytest.approx(exact.sum())
