import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import lsq_linear

import bayesmf as bmf
from bayesmf.baselines import RBM, Biases, GlobalMean, ItemMean
from tests.fit.helpers import random_fit

WHOLE, TEST = bmf.datasets.simulate().split()
TRAIN, VALIDATION = WHOLE.split()


@pytest.fixture(scope="module")
def fits():
    return {
        "=1+1": bmf.WSNM(rank=6, penalty=0.7).fit(TRAIN),
        "a/b": RBM(hidden=20).fit(TRAIN),
        7: random_fit("ordinal", TRAIN),
    }


@pytest.fixture(scope="module")
def blended(fits):
    return bmf.blend(fits, VALIDATION)


def test_weights_match_bounded_least_squares():
    fits = {k: random_fit(k, TRAIN) for k in ("point", "ordinal")} | {"item": ItemMean().fit(TRAIN)}
    columns = [fit.predict(VALIDATION)["mean"] for fit in fits.values()]
    design = np.column_stack([np.ones(len(VALIDATION)), *columns])
    expected = lsq_linear(design, VALIDATION.values, ([-np.inf, 0, 0, 0], np.inf), tol=1e-12).x
    blended = bmf.blend(fits, VALIDATION)
    np.testing.assert_allclose(blended.summary()["mean"][:4], expected, atol=2e-3)
    np.testing.assert_allclose(blended.predict(VALIDATION)["mean"], design @ expected, atol=2e-3)


def test_it_beats_its_best_member(fits, blended):
    assert bmf.compare(fits | {"blend": blended}, TEST)["rmse"].idxmin() == "blend"


def test_recommendations_agree_with_predictions(blended):
    best = blended.recommend([3, "new"], n=5)
    np.testing.assert_allclose(best["mean"], blended.predict(best)["mean"], atol=1e-5)


@pytest.mark.slow
def test_a_saved_blend_of_blends_needs_neither_pymc_nor_numba(fits, blended, tmp_path):
    outer = bmf.blend({"inner": blended, "ordinal": fits[7]}, TEST)
    outer.save(tmp_path / "blend.nc")
    loaded = bmf.load(tmp_path / "blend.nc")
    pd.testing.assert_frame_equal(loaded.predict(TEST), outer.predict(TEST))
    loaded.save(tmp_path / "blend.nc")
    code = (
        "import sys, bayesmf; assert len(bayesmf.load('blend.nc').recommend(3)) == 10; "
        "print({'pymc', 'numba'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"set()", done.stderr


def test_refits_take_the_weights():
    models = {"biases": Biases(lambda_item=50), "item": ItemMean()}
    fits = {name: model.fit(TRAIN) for name, model in models.items()}
    refits = {name: model.fit(WHOLE) for name, model in reversed(models.items())}
    blended = bmf.blend(fits, VALIDATION, refits=refits)
    offset, *weights = bmf.blend(fits, VALIDATION).summary()["mean"][:3]
    expected = offset + np.dot(weights, [refits[name].predict(TEST)["mean"] for name in models])
    np.testing.assert_allclose(blended.predict(TEST)["mean"], expected.clip(1, 5), atol=2e-3)
    assert blended.recommend().merge(VALIDATION.to_frame(), on=["user", "item"]).empty


def test_equal_members_share_a_weight_and_a_constant_gets_none():
    fit = Biases().fit(TRAIN)
    blended = bmf.blend({"a": fit, "b": fit, "flat": GlobalMean().fit(TRAIN)}, VALIDATION)
    a, b, flat = blended.idata.posterior["weight"].squeeze().to_numpy()
    assert (a, flat) == pytest.approx((b, 0), abs=1e-4)


def test_bad_input_is_refused(fits):
    one = fits["=1+1"]
    for message, call in {
        "trained on": lambda: bmf.blend(fits, WHOLE),
        "at least 20 validation": lambda: bmf.blend(fits, VALIDATION.to_frame()[:5]),
        "same ratings": lambda: bmf.blend({"a": one, "b": Biases().fit(WHOLE)}, TEST),
        "differ as text": lambda: bmf.blend({1: one, "1": one}, TEST),
        "refits must have": lambda: bmf.blend(fits, TEST, refits={"a": one}),
    }.items():
        with pytest.raises(bmf.DataError, match=message):
            call()
