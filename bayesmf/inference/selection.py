"""Settle ``likelihood="auto"``: from the shape of the values or, in doubt, by quick trials."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np

from bayesmf.data import Ratings, ShardedRatings, splits
from bayesmf.data.levels import rating_levels
from bayesmf.data.shapes import FEW_LEVELS, SKEWED, are_counts, moment, some
from bayesmf.data.units import are_amounts
from bayesmf.errors import DataError, FitError
from bayesmf.inference.holdout import FEWEST_RATINGS, Excess, Trial, hold_out

PILED = 0.05
"""The share of the ratings at a bound from which that is taken for an instrument's limit."""

HEAPED = 0.45
"""With this share at a bound, many rows have no other value, and so show no noise of their own."""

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
"""The trials end once no form can be better than the winner by this share."""

type Form = dict[str, Any]
"""Values for some of a model's options."""


def shortlist(train: Ratings, allowed: Container[str], *, posterior: bool) -> tuple[list[str], str]:
    """Return the ``allowed`` likelihoods that suit the ratings, the likeliest first, and why.

    A point fit has only its means to get right, for which the normal does well on levels and piles.
    """
    own, levels = train._local, rating_levels(train)
    values, is_closed = some(own.values), train.bounds == train.scale
    is_on_levels = is_closed and levels is not None and len(levels) <= FEW_LEVELS
    is_amount, at_a_bound = are_amounts(own), np.isin(values, train.bounds).mean()
    cases: list[tuple[Any, list[str], str]] = []
    if is_on_levels and levels is not None:
        # On 0 and 1 the ordinal learns its own scale, and so predicts better than the Bernoulli.
        # An uneven scale may have levels that nobody has used yet, which an ordinal fit refuses.
        usual = "ordinal" if np.allclose(np.diff(levels), levels[1] - levels[0]) else "censored"
        fact = f"the ratings are on {len(levels)} levels"
        cases.append((True, [usual if posterior else "normal"], fact))
    is_count = are_counts(values) and np.all(train._distinct_values % 1 == 0)
    cases += [
        (
            is_count and train.scale[0] == 0,
            ["poisson", "negative_binomial"],
            "the ratings are counts",
        ),
        (
            is_amount,
            ["lognormal", *["normal"] * (moment(values, 3) < 2 * SKEWED)],
            "the ratings are skewed amounts",
        ),
        (
            at_a_bound >= PILED,
            ["censored" if posterior else "normal"],
            f"{at_a_bound:.0%} of the ratings are at a limit",
        ),
        (moment(values, 4) - 3 > WILD, ["student", "normal"], "the ratings have heavy tails"),
        (True, ["normal"], "the ratings have neither heavy tails nor a common limit"),
    ]
    return next((names, fact) for applies, names, fact in cases if applies and names[0] in allowed)


def noise_for(train: Ratings, likelihood: str, *, posterior: bool) -> str:
    """Return whether each user and item can have a noise of their own.

    Under the normal, a point fit would take the rows that it has overfitted for precise ones.
    """
    values = some(train._local.values)
    is_heaped = max(np.mean(values == x) for x in train.scale) >= HEAPED
    return "shared" if is_heaped or (likelihood == "normal" and not posterior) else "individual"


def select(
    train: Ratings,
    forms: list[Form],
    trial_of: Callable[[Form, np.random.Generator], Trial],
) -> tuple[Form, str]:
    """Return the first form, unless a second has a clearly lower held-out loss, and what to say.

    The loss is a posterior's CRPS, or a point fit's squared error. The seed is fixed, so that the
    same ratings always get the same model.
    """
    if len(forms) == 1 or isinstance(train, ShardedRatings) or len(train) < FEWEST_RATINGS:
        return forms[0], ""
    rng = np.random.default_rng(0)
    part = corner(train, max(_RATINGS, int(_SHARE * len(train))), rng)
    trials = {k: trial_of(form, rng) for k, form in enumerate(forms)}
    try:
        for found in hold_out(part, trials, train._columns, _FOLDS, _JUDGED, rng):
            squares = [found[k].squares for k in trials]
            gap = Excess.of(*squares)
            winner = int(gap.share > _CLEAR * gap.se)
            regret = Excess.of(squares[winner], squares[1 - winner])
            if regret.share + _SURE * regret.se < _SLIGHT:
                break
    except (DataError, FitError) as error:  # a slice may fail where the whole does not
        return forms[0], f", and a trial of another failed ({error})"
    other = forms[1 - winner]["likelihood"]
    how = "did better than" if winner else "was not beaten by"
    return forms[winner], f", and it {how} the {other} on {len(squares[winner]):,} held-out ones"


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
