"""Accuracy on real ratings, with default options. analyses/benchmarks has the slower cases."""

import pytest

import bayesmf as bmf
from bayesmf.evaluation import inside

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayesmf.FitWarning")]


@pytest.fixture(scope="module")
def u1(data_folder):
    return [bmf.read_ratings(data_folder / "ml-100k" / name) for name in ("u1.base", "u1.test")]


@pytest.fixture(scope="module")
def million(data_folder):
    return bmf.datasets.load("ml-1m").split(0.2, seed=0)


def rmse(fit, split):
    return fit(split[0]).score(split[1])["rmse"]


@pytest.mark.parametrize(
    ("model", "on_u1", "on_million"),
    [(bmf.PMF, 0.925, 0.853), (bmf.ConstrainedPMF, 0.915, 0.845), (bmf.AdaptivePMF, 0.915, 0.844)],
)
def test_map_fits(model, on_u1, on_million, u1, million):
    assert rmse(model(rank=10).fit, u1) <= on_u1
    assert rmse(model(rank=30).fit, million) <= on_million


def test_adaptive_pmf_needs_no_tuning(u1):
    low, high = (rmse(bmf.AdaptivePMF(rank=rank).fit, u1) for rank in (10, 50))
    assert abs(high - low) <= 0.005
    sparse = bmf.datasets.load("movietweetings-100k").split(0.2, seed=0)
    assert rmse(bmf.AdaptivePMF(rank=10).fit, sparse) <= rmse(bmf.baselines.Biases().fit, sparse)


def test_posteriors(u1):
    assert rmse(bmf.AdaptivePMF(rank=10, prior="full").sample, u1) <= 0.907
    fit = bmf.HierarchicalPMF().sample(u1[0])
    score = fit.score(u1[1])
    assert fit.diagnose().ok, fit.diagnose()
    assert score["rmse"] <= 0.880
    assert 0.87 <= inside(fit._record, u1[1], [0.89]).mean() <= 0.91
