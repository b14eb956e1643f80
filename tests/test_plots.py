from itertools import combinations

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.lines import Line2D

import bayesmf as bmf
from bayesmf import plots
from bayesmf.baselines import Biases, ItemMean
from bayesmf.evaluation import inside
from tests.fit.helpers import random_fit

TRAIN, TEST = bmf.datasets.simulate(users=150, items=60, ratings=1500).split()
POINT, POSTERIOR = (random_fit(kind, TRAIN) for kind in ("point", "posterior"))
AWKWARD = ["_a", "$x$", r"$\nonsense{$", "=1+1", "[red]"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_learning_curves_prefer_the_validation_error():
    fit = Biases().fit(TRAIN, validation=TEST)
    ax = plots.learning_curves(fit)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), fit.history["validation_rmse"])
    assert ax.get_ylabel() == "Validation RMSE (rating units)"
    assert texts(ax.get_legend().get_texts()) == ["Biases"]
    ax = plots.learning_curves({"a": fit, "b": ItemMean().fit(TRAIN)})
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), fit.history["train_rmse"])


def test_error_by_activity_groups_users_by_their_training_ratings():
    test = pd.concat([TEST.to_frame(), pd.DataFrame({"user": [-1], "item": [3], "rating": [5]})])
    counts = test["user"].map(TRAIN.to_frame()["user"].value_counts()).fillna(0)
    squares = (POINT.predict(test)["mean"] - test["rating"]) ** 2
    groups = pd.cut(counts, [-1, 0, 5, 10, 20, 40, 80]).array
    ax = plots.error_by_activity(POINT, test)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), squares.groupby(groups).mean() ** 0.5)
    sizes = squares.groupby(groups).size()
    spans = zip(["0", "1-5", "6-10", "11-20"], sizes, strict=False)
    assert texts(ax.get_xticklabels())[:4] == [f"{span}\n({size})" for span, size in spans]


def test_error_bars_are_the_spread_over_resampled_users():
    test, rng = TEST.to_frame(), np.random.default_rng(0)
    test = test[test["user"].map(TRAIN.to_frame()["user"].value_counts()).between(6, 10)]
    squares = (POINT.predict(test)["mean"] - test["rating"]) ** 2
    users = squares.groupby(test["user"]).agg(["sum", "size"]).to_numpy()
    total, size = rng.choice(users, (4000, len(users))).sum(1).T
    (((_, low), (_, high)),) = plots.error_by_activity(POINT, test).collections[0].get_segments()
    assert (high - low) / 2 == pytest.approx(np.sqrt(total / size).std(), rel=0.1)


def test_calibration_is_the_excess_coverage_in_points():
    ax = plots.calibration(POSTERIOR, TEST)
    claimed, excess = ax.lines[1].get_xydata().T
    np.testing.assert_allclose(
        claimed + excess / 100, inside(POSTERIOR._record, TEST, claimed).mean(1)
    )
    assert f"{len(TEST)} test ratings" in ax.get_xlabel()
    assert len(ax.collections[0].get_segments()) == len(claimed)


@pytest.mark.parametrize("draw", [plots.calibration, plots.error_by_activity])
def test_equal_curves_can_be_told_apart_without_colour(draw):
    lines = draw(dict.fromkeys("abcd", POINT), TEST).lines[-4:]
    for look in (Line2D.get_marker, Line2D.get_linestyle, lambda line: line.get_xdata()[0]):
        assert len(set(map(look, lines))) == 4


def test_the_spectrum_is_that_of_the_whole_matrix():
    point = POINT.idata.posterior.to_dataset().squeeze()
    matrix = 4 * point["user_factors"].dot(point["item_factors"]).to_numpy()
    expected = np.linalg.svdvals(matrix)[:3] / np.sqrt(matrix.size)
    np.testing.assert_allclose(plots.spectrum(POINT).lines[0].get_ydata(), expected)


def test_recommendations_show_the_intervals_and_titles():
    best = POSTERIOR.recommend(3, n=5, ci_prob=0.5)
    titles = dict(zip(best["item"].astype(str), AWKWARD, strict=True))
    ax = plots.recommendations(POSTERIOR, 3, n=5, titles=titles, ci_prob=0.5)
    ax.figure.draw_without_rendering()
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, best[["lower", "upper"]])
    assert texts(ax.get_yticklabels()) == AWKWARD
    assert not plots.recommendations(POINT, 3).collections


@pytest.mark.parametrize(
    "draw",
    [
        lambda fits: plots.error_by_activity(fits, TEST),
        lambda fits: plots.calibration(fits, TEST),
        plots.spectrum,
    ],
)
@pytest.mark.parametrize("style", [None, "arviz-variat"])
def test_names_stay_text_and_nothing_overlaps(draw, style):
    if style:
        az.style.use(style)
    ax = draw(dict.fromkeys([*AWKWARD, "long " * 50], POSTERIOR))
    ax.figure.draw_without_rendering()
    legend = ax.get_legend()
    assert texts(legend.get_texts())[:-1] == AWKWARD
    assert not any(text.get_parse_math() for text in legend.get_texts())
    boxes = [part.get_window_extent() for part in (ax, legend, ax.xaxis.label, ax.yaxis.label)]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_given_axes_are_drawn_on():
    _, (left, right) = plt.subplots(1, 2)
    assert plots.spectrum(POINT, ax=left) is left
    assert not right.has_data()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.spectrum(Biases().fit(TRAIN)), "no factors"),
        (lambda: plots.learning_curves(Biases().fit(TRAIN), column="loss"), "'train_rmse'"),
        (lambda: plots.learning_curves(bmf.blend({"a": POINT}, TEST)), "no iterations"),
        (lambda: plots.recommendations(POINT, [1, 2]), "one id"),
        (lambda: plots.recommendations(POINT, 1, n=10**6), "from 1 to 100"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message):
    with pytest.raises(bmf.DataError, match=message):
        draw()
    assert not plt.get_fignums()
