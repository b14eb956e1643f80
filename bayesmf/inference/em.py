"""The curvature of the objective, and the updates of priors and noise between gradient steps.

Marginal adaptation climbs the evidence lower bound for independent Gaussian entries,
``ELBO = E[log p(ratings | rows)] - KL(posterior || prior) + log hyperprior``. Gradient steps move
the entries' means, and each entry's best variance is the inverse of its curvature.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from bayesmf.model.blocks import Side
from bayesmf.model.likelihoods.noise import side_weights
from bayesmf.model.means import Features
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.model.priors.base import Prior
from bayesmf.model.shards import ByUser

type Adapt = Literal["marginal", "joint"] | None

LEAST_SHARE = 0.1
"""In a marginal fit the factors' priors keep at least this share of the noise's variance between
them. The bound understates a weak factor, and a prior that closed in would never let it grow."""


class Geometry(NamedTuple):
    """The surroundings of a point. Each of the first three maps a block's name to a matrix.

    Attributes
    ----------
    curvature
        The diagonal of the Gauss-Newton approximation to the loss's Hessian.
    penalty
        Half of this times an entry's square is added to the loss: the expected error that comes
        from the variance of the factors facing that entry. Empty unless marginal.
    variances
        Each entry's posterior variance if it is integrated out, and otherwise zero.
    effective_parameters
        The trace of the hat matrix.
    """

    curvature: State
    penalty: State
    variances: State
    effective_parameters: float = 0.0


def flat(model: Model) -> Geometry:
    """Return the geometry to assume before any has been measured."""
    return Geometry({}, {}, {x.name: np.zeros((x.axis.size, x.width)) for x in model.blocks})


def measure(model: Model, state: State, previous: Geometry, adapt: Adapt) -> Geometry:
    """Return the geometry at ``state``, after a pass or two over the ratings for each side."""
    variances = _sent(model, previous.variances) if adapt == "marginal" else {}
    from_ratings, penalty, total = model.shards.total(_curvatures, _sent(model, state), variances)
    curvature: State = {}
    for prior in model.priors:
        name, own = prior.block.name, prior_precision(prior, state)
        curvature[name] = from_ratings[name] + penalty.get(name, 0) + own
        for x in prior.means:
            from_rows = x.design.transposed_times(own, 2)
            curvature[x.name] = from_rows + x.prior.of_rows(state).diagonal()
    effective = sum(float(np.sum(x / curvature[name])) for name, x in from_ratings.items())
    integrated = curvature if adapt == "marginal" else integrated_out(model)
    variances = previous.variances | {name: 1 / curvature[name] for name in integrated}
    curvature["offset"] = np.array(
        total + model.offset.sd**-2 if model.score.has_intercepts else 1.0
    )
    return Geometry(curvature, penalty, variances, effective)


def integrated_out(model: Model) -> list[str]:
    """Return the blocks whose variances any point fit learns: effects, and features' weights."""
    means = (mean for prior in model.priors for mean in prior.means)
    return [*model.effects, *(mean.name for mean in means if isinstance(mean, Features))]


def _sent(model: Model, arrays: State) -> dict[str, Any]:
    """Return what a shard needs for its scores, in which no mean function has a say."""
    weights = {mean.name for prior in model.priors for mean in prior.means}
    return model.by_user({name: x for name, x in arrays.items() if name not in weights})


def _curvatures(shard: Model, state: State, variances: State) -> tuple[Any, Any, float]:
    """Return the ratings' share of each block's curvature, its penalty and the offset's."""
    likelihood, score = shard.likelihood, shard.score
    if likelihood.is_conjugate and not likelihood.has_latents:  # it is the same at any score
        each = likelihood.precision(state) * shard.noise_weight(state)
    else:
        each = shard.expansion(state).curvature
    # Single precision is ample for a curvature, and halves the time of the passes that use it.
    weights = np.full(len(shard.ratings), each, np.float32)
    curvature: dict[str, Any] = {}
    penalty: dict[str, Any] = {}
    for side in shard.sides:
        design = np.empty((side.other.size, score.width(side.name)), np.float32)
        sums = side.sums(weights, score.design(side.name, state, design) ** 2)
        curvature |= _by_block(shard, side, sums)
        if variances:
            sums = side.sums(weights, score.design(side.name, variances, design, one=0))
            penalty |= _by_block(shard, side, sums)
    for name, (index, value) in shard.effects.items():
        curvature[name] = np.bincount(index, weights * value**2, len(state[name]))[:, None]
    return curvature, penalty, weights.sum(dtype=float)


def _by_block(model: Model, side: Side, rows: np.ndarray) -> dict[str, Any]:
    places = model.score.blocks(side.name).items()
    return {x: side.marked(rows[:, at].reshape(side.size, -1).astype(float)) for x, at in places}


def update_priors(model: Model, state: State, geometry: Geometry) -> State:
    """Return the most probable values of the priors' own variables."""
    new: State = {}
    for prior in (x for x in model.prior_of.values() if x.variables):
        rows = prior.rows(state) - prior.mean_term(state)
        variances = prior.variances(geometry.variances)
        new |= prior.update(state, prior.statistics(state, rows, variances, None), None)
    priors = [model.priors_of(side)[0] for side in model.sides]
    if geometry.penalty and all(x.is_scalable for x in priors):
        names = [x.key("precision") for x in priors]
        of_noise = 1 / np.mean(model.likelihood.precision(state)) / model.score.rank
        expected = np.prod([x.block.hyperprior.sd**2 for x in priors])
        least = min(LEAST_SHARE * of_noise, expected / 4)
        room = np.minimum(1 / np.sqrt(least * new[names[0]] * new[names[1]]), 1)
        new |= {name: room * new[name] for name in names}
    return new


def update_likelihood(model: Model, state: State, geometry: Geometry) -> State:
    """Return the most probable noise, and a step of the likelihood's own variables."""
    likelihood, count, tied = model.likelihood, len(model.ratings), 0.0
    new, variances = dict(state), geometry.variances
    if noise := likelihood.noise:
        uncertain = _sent(model, variances) if geometry.penalty or model.effects else {}
        squares = model.shards.map(_squares, _sent(model, state), uncertain)
        for side in list(map(model.user.named, noise.sides)) or [model.user]:
            sums = side.sums_over(squares, side_weights(new, side.other))
            if noise.sides:
                given = side.counts, noise.precision(state) * sums
                new |= noise.update_shape(new, side.name, noise.shape_likelihood(*given), None)
                new[noise.weight(side.name)] = noise.update_weights(new, side.name, *given, None)
        # The rows of priors that are tied to the noise are integrated out exactly.
        priors = (x for x in model.prior_of.values() if x.is_tied)
        tied = sum(x.noise_statistics(x.rows(state) - x.mean_term(state))[1] for x in priors)
        new |= noise.update_precision(state, count, side_weights(new, side) @ sums + tied)
    else:
        variances = {name: 1 / geometry.curvature[name] for name in variances}
    if likelihood.start():
        variance = _variance(model, state, variances) + tied / count / likelihood.unit**2
        here = model.ratings._local.values, model.scores(state), model.noise_weight(new), variance
        new |= likelihood.update(new, likelihood.log_likelihood(new, *here), count, None, False)
    return new


def _squares(shard: Model, state: State, variances: State) -> tuple[Side, np.ndarray]:
    likelihood: Any = shard.likelihood
    variance = _variance(shard, state, variances) if variances else 0.0
    return shard.user, shard.weights * likelihood.squares(*shard.working(state)[:2], variance)


def _variance(model: Model, state: State, variances: State) -> np.ndarray:
    """Return that of the score of each rating in this process."""
    own = {x: model.prior_of[x].block.unrows(y) for x, y in variances.items()} | {
        "offset": np.zeros(())
    }
    halves = (model.score.packed_variance(side.name, state, own) for side in model.sides)
    return model.user.products(*halves) + sum(
        own[x][at] * y**2 for x, (at, y) in model.effects.items()
    )


def _gradients(shard: Model, state: State) -> ByUser:
    return ByUser(shard.user.sums(shard.expansion(state).gradient, state["item_factors"]))


def supports_factors(model: Model, state: State, geometry: Geometry) -> bool:
    """Return whether any factor raises the ELBO, by adding more log-likelihood than divergence.

    On sparse ratings the factors can settle on a few outliers: a local optimum, worse than none.
    The bound is too harsh on weak factors for them to be judged one by one.
    """
    priors = [model.priors_of(side)[0] for side in model.sides]
    u, variance = state["user_factors"], geometry.variances["user_factors"]
    curvature = geometry.curvature["user_factors"] - prior_precision(priors[0], state)
    gradient = model.shards.total(_gradients, _sent(model, state))
    # E[log-likelihood] is quadratic in u: this is its fall when u and its variance go to zero.
    gain = (
        u * gradient
        + u**2 * (curvature / 2 - geometry.penalty["user_factors"])
        - variance * curvature / 2
    )
    cost = sum(_divergence(prior, state, geometry.variances) for prior in priors)
    return bool(np.any(gain.sum(0) > cost))


def prior_precision(prior: Prior, state: State) -> np.ndarray:
    """Return the prior's part of each entry's curvature."""
    # Only a mixture's precision depends on where a row lies, and a mean term costs a pass.
    mixed = len(prior.new_row(state).share) > 1
    return prior.of_rows(state, prior.mean_term(state) if mixed else 0.0).diagonal()


def _divergence(prior: Prior, state: State, variances: State) -> np.ndarray:
    """Return, for each column, ``KL = sum(p E[(x - mean)^2] - 1 - log(p variance)) / 2``."""
    rows = prior.of_rows(state, prior.mean_term(state))
    precision = rows.diagonal()
    squares = (prior.rows(state) - rows.mean) ** 2 + prior.variances(variances)
    own = precision * squares - 1 - np.log(precision * variances[prior.block.name])
    return sum((_divergence(x.prior, state, variances) for x in prior.means), own.sum(0) / 2)
