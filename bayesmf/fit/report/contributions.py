"""How much each feature, and each effect of time or context, moves the predictions."""

import re

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.fit.predictors.factors import FactorPredictor
from bayesmf.model.blocks import FACING, SIDES
from bayesmf.model.terms.context import Covariate


def contributions(
    predictor: FactorPredictor, train: Ratings, pairs: Pairs
) -> dict[str, np.ndarray]:
    """Return, for each draw, the sd over these pairs of each one's share of the score.

    A numeric covariate also has its slope, for one of its own units.
    """
    found, values = [], predictor.values
    for effect in predictor.score.effects:
        index, value = effect.design(pairs)
        share = values[effect.name][:, index] * np.where(index < 0, 0, value)
        found.append((f"{effect.title}_sd", share.std(1)))
        if isinstance(effect, Covariate):
            found.append((f"{effect.title}_slope", values[effect.name][:, 0] / effect.sd))
    for side in SIDES:
        found += _of_features(predictor, train, side, pairs)
    named: dict[str, np.ndarray] = {}
    for title, draws in found:
        name = re.sub(r"(?:[^\w.]|_)+", "_", title)  # plots and NetCDF would read other characters
        while name in named:
            name += "_"
        named[name] = draws
    return named


def _of_features(
    predictor: FactorPredictor, train: Ratings, side: str, pairs: Pairs
) -> list[tuple[str, np.ndarray]]:
    """A feature adds to a row's bias, and to its factors, which the facing row's multiply."""
    if not (mean := predictor.description.features(side)).encodings:
        return []
    own, facing = (getattr(pairs, f"{x}s") for x in (side, FACING[side]))
    design, values = (
        mean.matrix(train._features(side), getattr(train, f"{side}s")[own]),
        predictor.values,
    )
    found = []
    for number, encoding in enumerate(mean.encodings):
        columns = np.flatnonzero(mean.groups == number)
        matrix, sds = design[:, columns].astype(np.float32), np.empty(predictor.draws)
        for draw in range(predictor.draws):
            factors = matrix @ values[f"{side}_factors_features"][draw, columns]
            factors -= factors.mean(0)  # what all rows share is the facing row's own effect
            share = np.vecdot(factors, values[f"{FACING[side]}_factors"][draw, facing])
            if f"{side}_bias_features" in values:
                share += matrix @ values[f"{side}_bias_features"][draw, columns]
            sds[draw] = share.std()
        found.append((f"{side}_{encoding.column}_sd", sds))
    return found
