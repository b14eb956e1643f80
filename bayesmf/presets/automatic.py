"""Settle ``likelihood="auto"``, and say what was chosen and why."""

from dataclasses import replace
from typing import Any

from bayesmf.data import Ratings, ShardedRatings
from bayesmf.errors import DataError, FitError
from bayesmf.inference.contest import RANK, Engine, Verdict, contest
from bayesmf.inference.yardstick import FEWEST_RATINGS
from bayesmf.presets.base import FactorModel
from bayesmf.runtime.progress import fitting

type Form = dict[str, Any]
"""Values for some of a model's options."""


def settled[M: FactorModel](
    model: M, train: Ratings, forms: list[Form], fact: str, engine: Engine
) -> tuple[M, str]:
    """Return the model in the best of these forms, which are in order of preference."""
    winner, trials = (0, "") if len(forms) == 1 else _tried(model, train, forms, engine)
    chosen = forms[winner]
    return replace(model, **chosen), f"It chose {_named(chosen)}: {fact}. {trials}".strip()


def _tried(
    model: FactorModel, train: Ratings, forms: list[Form], engine: Engine
) -> tuple[int, str]:
    if isinstance(train, ShardedRatings):
        return 0, "Sharded ratings get no trials of other forms."
    if len(train) < FEWEST_RATINGS:
        return 0, "There are too few for trials of other forms."
    small = [replace(model, rank=min(model.rank, RANK), **form) for form in forms]
    try:
        with fitting:
            verdict = contest(train, [x._working_spec for x in small], engine)
    except (DataError, FitError) as error:  # a slice may fail where the whole does not
        return 0, f"Its trials of other forms failed. {error}"
    return verdict.winner, _trials(forms, verdict)


def _trials(forms: list[Form], verdict: Verdict) -> str:
    others = [
        f"{excess:+.1%} with {_named(form)}"
        for k, (form, excess) in enumerate(zip(forms, verdict.excess, strict=True))
        if k != verdict.winner
    ]
    tie = "" if min(verdict.excess) >= 0 else ", and none was clearly better"
    return (
        f"In trials on {verdict.judged:,} held-out training ratings, the RMSE changed by "
        f"{', '.join(others)}{tie}."
    )


def _named(form: Form) -> str:
    noise = f" and {form['noise']} noise" if "noise" in form else ""
    return f"the {form['likelihood']} likelihood{noise}"
