"""The figures that ArviZ lacks.

Each takes one fit or a dict of fits by name, draws on Matplotlib axes and returns them. They
follow the style in force, such as ``az.style.use("arviz-variat")``.
"""

from collections.abc import Hashable, Mapping
from itertools import cycle, pairwise
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.evaluation import Fits, Records, inside, mean_and_se, records_of
from bayesmf.fit import estimates, scoring
from bayesmf.fit.fit import Fit
from bayesmf.runtime import options

__all__ = [
    "calibration",
    "error_by_activity",
    "learning_curves",
    "loadings",
    "recommendations",
    "spectrum",
]

_LONGEST_LABEL = 36
_MOST_RECOMMENDATIONS = 100
_MOST_LOADINGS = 60
_MOST_UPRIGHT = 7
_SPECTRUM_DRAWS = 20


def learning_curves(fits: Fit | Fits, *, column: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the error of point fits at each iteration.

    Parameters
    ----------
    fits : Fit or dict of Fit
    column : str, optional
        A column of `Fit.history`. By default ``"validation_rmse"``, or ``"train_rmse"`` if a fit
        had no validation ratings.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    records = _records(fits)
    if column is None:
        validated = all("validation_rmse" in record.history for record in records.values())
        column = "validation_rmse" if validated else "train_rmse"
    for name, record in records.items():
        if "iteration" not in record.history:
            raise DataError(f"{name!r} has no iterations. For a posterior, use az.plot_trace.")
        options.choice(f"For {name!r}, column", column, record.history.columns)
    label = column.replace("_", " ").capitalize().replace("rmse", "RMSE").replace("mae", "MAE")
    ax = _axes(ax, "Iteration", label + " (rating units)" * column.endswith(("rmse", "mae")))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    curves = {name: (x.history["iteration"], x.history[column]) for name, x in records.items()}
    return _lines(ax, curves, marked=False)


def error_by_activity(fits: Fit | Fits, test: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the test RMSE against how many training ratings the user has.

    Each bin is labelled with its number of test ratings. Bars are one standard error, over users.

    Parameters
    ----------
    fits : Fit or dict of Fit
        The first one's training ratings are counted.
    test : Ratings or DataFrame
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    records = _records(fits)
    test, first = scoring.ratings_for(records.values(), test), next(iter(records.values()))
    counts, _ = first.counts_of(Pairs.locate(first.train, test))
    edges = np.r_[-1, 0, 5 * 2 ** np.arange(30)]
    used, group = np.unique(np.searchsorted(edges, counts) - 1, return_inverse=True)
    curves = {}
    for name, record in records.items():
        means = estimates.means(record, scoring.locate_unseen(record, test, repr(name)))
        squares = scoring.clipped_error(means, test.values, record.bounds) ** 2
        parts = (group == k for k in range(len(used)))
        mse, se = np.transpose([mean_and_se(squares[at], test.user_index[at]) for at in parts])
        curves[name] = np.arange(len(used)), np.sqrt(mse), se / 2 / np.sqrt(np.maximum(mse, 1e-30))
    xlabel = "User's number of training ratings\n(test ratings in brackets)"
    ax = _axes(ax, xlabel, "Test RMSE ± 1 s.e. (rating units)")
    spans = [f"{low + 1}-{high}" if high else "0" for low, high in pairwise(edges)]
    labels = [f"{spans[k]}\n({size:,})" for k, size in zip(used, np.bincount(group), strict=True)]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if len(used) > _MOST_UPRIGHT else {}
    ax.set_xticks(range(len(used)), labels, fontsize=9, **slant)
    return _lines(ax, curves, width=1)


def calibration(fits: Fit | Fits, test: Any, *, ax: Axes | None = None) -> Axes:
    """Plot how many more test ratings fall inside central intervals than should.

    A curve below zero is of a fit that is too sure. A rating on a level, or at an end of the
    scale, counts by the share of its probability that the interval covers, so that a forecast that
    is right lies on zero. The ``coverage`` of `Fit.score` makes no such allowance. Bars are one
    standard error, over users.

    Parameters
    ----------
    fits : Fit or dict of Fit
        A point fit has the Gaussian noise that `compare` gives it.
    test : Ratings or DataFrame
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    records = _records(fits)
    test, claimed = scoring.ratings_for(records.values(), test), np.r_[0.1:0.95:0.1, 0.95, 0.99]
    curves = {}
    for name, record in records.items():
        shares = inside(record, test, claimed, repr(name))
        found, se = np.transpose([mean_and_se(x, test.user_index) for x in shares])
        curves[name] = claimed, 100 * (found - claimed), 100 * se
    xlabel = f"Probability of the interval\n({len(test):,} test ratings at each)"
    ax = _axes(ax, xlabel, "Excess inside it ± 1 s.e. (points)")
    ax.axhline(0, color="0.6", linestyle=":")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return _lines(ax, curves, width=0.05)


def spectrum(fits: Fit | Fits, *, ax: Axes | None = None) -> Axes:
    """Plot the singular values of the product of the factors, which show the rank in use.

    Each is scaled to the root mean square that its component adds to a rating. Those below a
    thousandth of the largest are left out. A posterior's are averaged over 20 draws.

    Parameters
    ----------
    fits : Fit or dict of Fit
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    curves = {}
    for name, record in _records(fits).items():
        if (predictor := record.whole("A spectrum").factor_model) is None or not predictor.rank:
            raise DataError(f"{name!r} has no factors, so it has no spectrum.")
        draws = slice(None, None, -(-predictor.draws // _SPECTRUM_DRAWS))
        users, items = (predictor.values[f"{side}_factors"][draws] for side in ("user", "item"))
        left, right = (np.linalg.qr(x, mode="r") / np.sqrt(x.shape[1]) for x in (users, items))
        values = np.linalg.svdvals(left @ right.mT).mean(0) * predictor.likelihood.unit
        values = values[values > 1e-3 * values[0]]
        curves[name] = np.arange(1, len(values) + 1), values
    ax = _axes(ax, "Component", "Singular value (rating units)")
    ax.set_yscale("log")
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return _lines(ax, curves)


def loadings(
    fit: Fit,
    side: Literal["user", "item"] = "item",
    *,
    factors: int | None = None,
    titles: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw `Fit.loadings` as a heat map, with the rows grouped by their strongest factor.

    A dot marks a posterior's loading whose interval leaves out zero. Of over 60 rows, those that
    load most clearly on each factor are shown.

    Parameters
    ----------
    fit : Fit
    side, factors
        As in `Fit.loadings`.
    titles : Series or dict, optional
        Text to show in place of the ids.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    (record,) = records_of({"fit": fit}).values()
    found = fit.loadings(side, factors=factors)
    draws = found.to_numpy().reshape(-1, *found.shape[2:])
    mean, (lower, upper) = draws.mean(0), np.quantile(draws, estimates.tails_of(None), axis=0)
    clear = np.maximum(lower, -upper)  # how far the interval is from zero
    rows = np.arange(len(mean))
    if len(mean) > _MOST_LOADINGS:
        rows = np.unique(np.argsort(-clear, axis=0)[: max(_MOST_LOADINGS // mean.shape[1], 1)])
    strongest = np.abs(mean[rows]).argmax(1)
    rows = rows[np.lexsort((-mean[rows, strongest], strongest))]
    ax = _axes(ax, "Factor, and its share of the variance", side.title(), 1.6 + 0.22 * len(rows))
    limit = np.abs(mean[rows]).max()
    image = ax.imshow(mean[rows], "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="Loading", aspect=40)
    if record.is_posterior:
        ax.plot(*np.nonzero(clear[rows] > 0)[::-1], ".", color="0.15", markersize=4)
    ax.set_xticks(found["factor"], [f"{k}\n{x:.0%}" for k, x in enumerate(found["share"].values)])
    ax.set_yticks(
        range(len(rows)), _labels(found[side].values[rows], titles), parse_math=False, fontsize=9
    )
    ax.grid(False)
    return ax


def _labels(ids: Any, titles: Any) -> list[str]:
    names = {} if titles is None else {str(x): title for x, title in titles.items()}
    return [_printable(names.get(str(x), x)) for x in ids]


def recommendations(
    fit: Fit,
    user: Any,
    *,
    n: int = 10,
    titles: Mapping[Any, str] | None = None,
    ci_prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one user's best items. A posterior adds intervals, for a rating and for its expectation.

    Parameters
    ----------
    fit : Fit
    user : id
    n : int
        At most 100.
    titles : dict or Series, optional
        What to show for each item's id.
    ci_prob : float, optional
        As in `Fit.predict`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    (record,) = records_of({"fit": fit}).values()
    options.whole("n", n, high=_MOST_RECOMMENDATIONS)
    if not np.isscalar(user):
        raise DataError(f"user must be one id, not a {type(user).__name__}.")
    best = fit.recommend([user], n=n, ci_prob=ci_prob)
    if best.empty:
        raise DataError(f"User {user!r} has rated every item, so there is none to recommend.")
    ax = _axes(ax, "Predicted rating", "Item", height=1.8 + 0.3 * len(best))
    if record.is_posterior:
        share = f"{1 - 2 * estimates.tails_of(ci_prob)[0]:.0%}"
        expected = fit.predict(best, ci_prob=ci_prob, include_noise=False)
        for ends, width, what in ((best, 1.2, "a rating"), (expected, 5, "its mean")):
            label = f"{share} for {what}"
            ax.hlines(best["rank"], ends["lower"], ends["upper"], "C0", lw=width, label=label)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize="medium")
    ax.plot(best["mean"], best["rank"], "o", color="0.15")
    ax.set_yticks(best["rank"], _labels(best["item"], titles), parse_math=False)
    ends = np.r_[fit.scale, best.filter(["mean", "lower", "upper"]).to_numpy().ravel()]
    low, high, margin = ends.min(), ends.max(), 0.03 * np.ptp(ends)
    ax.set(xlim=(low - margin, high + margin), ylim=(len(best) + 0.6, 0.4))
    return ax


def _records(fits: Fit | Fits) -> Records:
    if isinstance(fits, Fit):
        fits = {fits._record.recipe.name: fits}
    return records_of(fits)


def _axes(ax: Axes | None, xlabel: str, ylabel: str, height: float = 4.2) -> Axes:
    if ax is None:
        ax = plt.figure(figsize=(8, height), layout="constrained").add_subplot()
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _lines(
    ax: Axes, curves: Mapping[Hashable, tuple[Any, ...]], *, width: float = 0, marked: bool = True
) -> Axes:
    """Draw named curves of x, y and any error, side by side within a ``width`` around each x."""
    count, lines = len(curves), []
    offsets = (np.arange(count) - (count - 1) / 2) * min(0.12, 0.6 / count) * width
    # Each curve differs in more than its colour, and shows through one that lies on top of it.
    looks = zip(offsets, cycle("osD^v"), cycle(("-", "--", "-.", ":")))
    for (x, y, *errors), (offset, marker, style) in zip(curves.values(), looks, strict=True):
        shown = marker if marked or len(x) == 1 else ""
        lines += ax.plot(x + offset, y, linestyle=style, marker=shown, markersize=4)
        for error in errors:
            ax.vlines(x + offset, y - error, y + error, lines[-1].get_color(), linewidth=1)
    # The legend is beside the axes, where it hides nothing. Its names are set afterwards, since
    # Matplotlib drops a label such as _a and typesets one such as $x$.
    blanks = [" "] * count
    legend = ax.legend(lines, blanks, loc="upper left", bbox_to_anchor=(1, 1), fontsize="medium")
    for text, name in zip(legend.get_texts(), curves, strict=True):
        text.set(text=_printable(name), parse_math=False)
    return ax


def _printable(name: Any) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(name))
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
