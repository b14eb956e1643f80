"""Settle ``likelihood="auto"``: from simple facts of the ratings, and then by quick trials."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesmf.data import Ratings, ShardedRatings, splits
from bayesmf.data.levels import rating_levels
from bayesmf.errors import DataError, FitError
from bayesmf.inference.holdout import FEWEST_RATINGS, Excess, Trial, hold_out

FEW_LEVELS = 11
"""As from 0 to 10. Each cut point costs time in every prediction, and finer ones gain little."""

PILED = 0.05
"""The share of the ratings at the ends of the scale from which a limit is suspected."""

SKEWED = 2.0
"""The skewness of an exponential distribution. Amounts with more have a heavy tail."""

WILD = 3.0
"""The excess kurtosis of a Laplace distribution. Ratings with more may have outliers."""


RANK = 8
"""The most factors in a trial. Further ones cost time, and barely change which form is best."""

_FOLDS = 4
_RATINGS = 40_000
_SHARE = 0.04
"""Trials see `_RATINGS`, or this share of the ratings if that is more."""

_JUDGED = 8000
_CLEAR = 1.5
"""The standard errors by which a form must lose to be passed over. A gap that is all due to one
wild rating has one."""

_SURE = 3.0
"""The standard errors from which further slices would not change a verdict."""

_SLIGHT = 0.01
"""The trials end once no form can have an RMSE this far below the winner's, as a share of it."""

type Form = dict[str, Any]
"""Values for some of a model's options."""


class Shortlist(NamedTuple):
    """Likelihoods in order of preference, and the fact about the ratings behind them."""

    likelihoods: tuple[str, ...]
    fact: str


def shortlist(train: Ratings, *, posterior: bool, logs: bool = True) -> Shortlist:
    """Return what to try. ``logs`` is whether the model can take the lognormal likelihood.

    A posterior's intervals come from its likelihood, which must therefore describe the ratings.
    A point fit has only its means to get right, for which the normal is a sound default.
    """
    values, levels = train._local.values, rating_levels(train)
    if levels is not None and len(levels) <= FEW_LEVELS:
        fact = f"the ratings are on {len(levels)} levels"
        if not posterior:
            return Shortlist(("normal", "censored"), fact)
        # An uneven scale may have levels that nobody has used yet, which an ordinal fit refuses.
        is_even = np.allclose(np.diff(levels), levels[1] - levels[0])
        return Shortlist(("ordinal" if is_even else "censored",), fact)
    if logs and train.scale[0] >= 0 and _moment(values, 3) > SKEWED:
        fact = "the ratings are amounts with a heavy tail"
        return Shortlist(("lognormal",) if posterior else ("lognormal", "normal"), fact)
    if (piled := np.isin(values, train.scale).mean()) >= PILED:
        fact = f"{piled:.0%} of the ratings are at an end of the scale"
        return Shortlist(("censored", "normal") if posterior else ("normal", "censored"), fact)
    if _moment(values, 4) - 3 > WILD:
        return Shortlist(("student", "normal"), "the ratings have heavy tails")
    return Shortlist(("normal",), "the ratings have neither heavy tails nor a pile at an end")


def _moment(values: np.ndarray, order: int) -> float:
    """Return a standardised moment. ``scipy.stats`` would add half a second to every start."""
    return float(np.mean(((values - values.mean()) / (values.std() or 1)) ** order))


def select(
    train: Ratings,
    forms: list[Form],
    trial_of: Callable[[Form, np.random.Generator], Trial],
) -> tuple[Form, str]:
    """Return the first form whose held-out RMSE is not clearly above the lowest, and what to say.

    The seed is fixed, so that the same ratings always get the same model.
    """
    if len(forms) == 1:
        return forms[0], ""
    if isinstance(train, ShardedRatings):
        return forms[0], "Sharded ratings get no trials of other forms."
    if len(train) < FEWEST_RATINGS:
        return forms[0], "There are too few for trials of other forms."
    rng = np.random.default_rng(0)
    some = corner(train, max(_RATINGS, int(_SHARE * len(train))), rng)
    trials = {k: trial_of(form, rng) for k, form in enumerate(forms)}
    try:
        for found in hold_out(some, trials, train._columns, _FOLDS, _JUDGED, rng):
            squares = {k: found[k].squares for k in trials}
            best = min(squares.values(), key=np.mean)
            gaps = {k: Excess.of(x, best) for k, x in squares.items()}
            winner = next(k for k, gap in gaps.items() if gap.share <= _CLEAR * gap.se)
            for k in [k for k, gap in gaps.items() if gap.share > _SURE * gap.se]:
                del trials[k]
            regrets = (Excess.of(squares[winner], squares[k]) for k in trials)
            if all(x.share + _SURE * x.se < _SLIGHT for x in regrets):
                break
    except (DataError, FitError) as error:  # a slice may fail where the whole does not
        return forms[0], f"Its trials of other forms failed. {error}"
    own = squares[winner]
    others = {
        k: Excess.of(x.squares, own[: len(x.squares)]).share
        for k, x in found.items()
        if k != winner
    }
    changes = ", ".join(f"{excess:+.1%} with {named(forms[k])}" for k, excess in others.items())
    tie = "" if min(others.values()) >= 0 else ", and none was clearly better"
    return forms[
        winner
    ], f"In trials on {len(own):,} held-out training ratings, the RMSE changed by {changes}{tie}."


def named(form: Form) -> str:
    noise = f" and {form['noise']} noise" if "noise" in form else ""
    return f"the {form['likelihood']} likelihood{noise}"


def corner(train: Ratings, size: int, rng: np.random.Generator) -> Ratings:
    """Return about ``size`` ratings: all those of some users on some items.

    A sample of the ratings themselves would leave each row with too few to show its noise. The
    side with the longer rows gives up more of their length.
    """
    if (share := size / len(train)) >= 1:
        return train
    users, items = train.user_index, train.item_index
    of_user, of_item = (np.log(np.bincount(x)[x]).mean() for x in (users, items))
    user_share = np.clip(np.sqrt(share * np.exp(of_user - of_item)), share, 1)
    rows = np.flatnonzero(_some(items, share / user_share, rng))
    rows = rows[_some(users[rows], size / max(len(rows), size), rng)]
    part = splits.take(train, rows, compact=False)
    withheld = np.isin(train.withheld_user_index, part.user_index) & np.isin(
        train.withheld_item_index, part.item_index
    )
    part = replace(
        part,
        withheld_user_index=train.withheld_user_index[withheld],
        withheld_item_index=train.withheld_item_index[withheld],
    )
    return splits.take(part, slice(None))


def _some(index: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return which ratings are in a random set of rows that has at least this share of them."""
    counts = np.bincount(index)
    order, chosen = rng.permutation(len(counts)), np.zeros(len(counts), bool)
    chosen[order] = counts[order].cumsum() - counts[order] < share * len(index)
    return chosen[index]
