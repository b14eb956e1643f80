"""A fit knows the ratings that it was tuned on, though it does not keep them."""

import numpy as np
import pytest

import bayesmf as bmf

pytestmark = pytest.mark.filterwarnings("error::bayesmf.DataWarning", "ignore::bayesmf.FitWarning")

REST, TEST = bmf.datasets.simulate(users=200, items=100, ratings=8000).split()
TRAIN, VALIDATION = REST.split(0.25)
FRAME = VALIDATION.to_frame()
MEMBERS = {"mean": bmf.baselines.ItemMean().fit(TRAIN), "biases": bmf.baselines.Biases().fit(TRAIN)}
FITS = {
    "blend": lambda x: bmf.blend(MEMBERS, x),
    "biases": lambda x: bmf.baselines.Biases().fit(TRAIN, validation=x),
    "pmf": lambda x: bmf.PMF(rank=2).fit(TRAIN, validation=x, max_iter=5),
    "wsnm": lambda x: bmf.WSNM(rank=3).fit(TRAIN, validation=x, max_iter=5),
}


def told():
    return pytest.warns(bmf.DataWarning, match="as validation ratings")


@pytest.mark.parametrize("kind", FITS)
def test_scores_on_them_come_with_a_warning(kind, tmp_path):
    FITS[kind](VALIDATION).save(tmp_path / "model.nc")
    fit = bmf.load(tmp_path / "model.nc")
    for ask in (fit.score, fit.score_ranking, lambda x: bmf.compare(MEMBERS | {"x": fit}, x)):
        ask(TEST)
        for seen in (VALIDATION, FRAME[::-1].astype({"user": str}), FRAME[::3]):
            with told():
                ask(seen)


@pytest.mark.parametrize("size", [15, 100])
def test_a_few_are_told_from_as_many_others(size):
    fit = bmf.blend(MEMBERS, FRAME[:size])
    with told():
        fit.score(FRAME[:size])
    for start in range(size, 15 * size, size):
        fit.score(FRAME[start : start + size])


def test_they_are_known_after_a_fold_in():
    with told():
        FITS["pmf"](VALIDATION).fold_in([("new", 3, 5)]).score(VALIDATION)


def test_a_blend_knows_its_members_too():
    with told():
        bmf.blend({"stopped": FITS["biases"](VALIDATION)}, TEST).score(VALIDATION)


def test_the_fit_holds_neither_their_ids_nor_their_values():
    strangers = FRAME.assign(user=FRAME["user"].astype(str).where(FRAME.index > 0, "stranger"))
    one, other = (FITS["biases"](strangers.assign(rating=x)).idata["validation"] for x in (1, 5))
    assert one.equals(other)
    (sums,) = one.to_dataset().values()
    assert sums.size <= len(FRAME) / 4
    assert np.abs(sums).max() < 20
    assert "validation" not in FITS["biases"](0.2).idata
