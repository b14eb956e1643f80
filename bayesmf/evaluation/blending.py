"""A linear combination of fits."""

from typing import Any

import numpy as np
from scipy.optimize import nnls

from bayesmf.data.levels import ANY_SCALE
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.evaluation import Fits, Records, records_of, same_rows
from bayesmf.fit import estimates, scoring
from bayesmf.fit.entries import is_rated
from bayesmf.fit.fit import Fit
from bayesmf.fit.predictors import BlendPredictor
from bayesmf.fit.record import Recipe, Record
from bayesmf.inference.expected_error import with_expected_error
from bayesmf.inference.holdout import Residuals
from bayesmf.inference.training import one_draw

_RATINGS_A_WEIGHT = 5


def blend(fits: Fits, validation: Any, *, refits: Fits | None = None) -> Fit:
    """Combine fits linearly, with the weights that predict validation ratings best.

    The weights are non-negative least squares, beside a free offset. The blend is a point fit,
    even of posteriors. Its `Fit.summary` lists the weights.

    Parameters
    ----------
    fits : dict of Fit
        By any names. All must be fits of the same `Ratings`.
    validation : Ratings or DataFrame
        Ratings that the fits were not trained on: at least 5 for each weight and the offset.
    refits : dict of Fit, optional
        The same models by the same names, fitted again with the validation ratings put back.
        The weights are then applied to these, so that no rating is wasted.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import bayesmf as bmf
    >>> train, validation = bmf.datasets.simulate().split()
    >>> models = {"biases": bmf.baselines.Biases(), "wsnm": bmf.WSNM()}
    >>> bmf.blend({name: model.fit(train) for name, model in models.items()}, validation).status
    'completed'
    """
    records = records_of(fits)
    members = records if refits is None else records_of(refits)
    names = [str(name) for name in records]
    if len(set(names)) < len(names):
        raise DataError(f"The names of the fits must differ as text too, unlike {list(records)}.")
    if members.keys() != records.keys():
        raise DataError(f"refits must have the names {list(records)}, not {list(members)}.")
    train, final = _first(records).train, _first(members)
    validation = scoring.ratings_for(records.values(), validation)
    pairs = Pairs.locate(train, validation)
    if seen := is_rated(_first(records), pairs).sum():
        raise DataError(
            f"The fits were trained on {seen:,} of the validation pairs, which would favour "
            "whichever overfits most. Split the ratings before you fit."
        )
    n, free = len(validation), len(records) + 1
    if n < _RATINGS_A_WEIGHT * free:
        raise DataError(
            f"Blending {len(records)} fits needs at least {_RATINGS_A_WEIGHT * free} validation "
            f"ratings, not {n}."
        )

    units, target, bounds = _first(records).units, validation.values, train.bounds
    predicted = np.column_stack(
        [estimates.means(x, estimates.locate(x, validation)) for x in records.values()]
    )
    centre, sd = predicted.mean(0), train.values.std()
    if units is not None:
        own = units.at(pairs.items)
        predicted, target, bounds = own.standard(predicted.T).T, own.standard(target), ANY_SCALE
        centre, sd = predicted.mean(0), 1.0
    # The small ridge gives no weight to a constant member, and equal weights to equal members.
    ridge = 1e-4 * np.sqrt(n) * np.eye(len(records))
    weights, _ = nnls(
        np.vstack([(predicted - centre) / sd, ridge]),
        np.r_[(target - target.mean()) / sd, np.zeros(len(records))],
    )
    offset = target.mean() - centre @ weights
    error = scoring.clipped_error(offset + predicted @ weights, target, bounds)
    posterior = one_draw({"offset": ((), offset), "weight": (("member",), weights)}, member=names)
    record = Record(
        predictor=BlendPredictor(posterior, [members[name].predictor for name in records]),
        train=final.train,
        levels=final.levels,
        units=final.units,
        totals=final.totals,
        sharded=final.sharded,
        recipe=Recipe(f"a blend of {', '.join(map(repr, names))}"),
        method="least squares",
        status="completed",
        message=f"learned the weights on {n:,} validation ratings.",
        groups=scoring.validation_group(Pairs.locate(final.train, validation), members.values()),
    )
    residuals = Residuals(error, error**2, *_first(records).counts_of(pairs))
    return Fit(with_expected_error(record, residuals, residuals.rmse / (1 - free / n)))


def _first(records: Records) -> Record:
    """Return the first record, if all the others have its ratings."""
    first, train = next((name, record.train) for name, record in records.items())
    for name, record in records.items():
        other = record.whole("Blending").train
        same_ids = train.users.equals(other.users) and train.items.equals(other.items)
        if not (same_ids and same_rows(train, other)):
            how = "with any withheld pairs: a model that cannot use those ignores them"
            if record.totals is not None or records[first].totals is not None:
                how = "from one call of Ratings.from_dask"
            raise DataError(
                f"{first!r} and {name!r} were not fitted to the same ratings. Give every model the "
                f"same ones, {how}."
            )
        if (record.units is None) != (records[first].units is None):
            raise DataError(
                f"Only one of {first!r} and {name!r} gives each item its own units, so they cannot "
                "be blended. Fit both with the normal likelihood."
            )
    return records[first]
