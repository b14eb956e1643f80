"""The curvature of the objective, and the updates of priors and noise between gradient steps.

Marginal adaptation climbs the evidence lower bound for independent Gaussian entries,
``ELBO = E[log p(ratings | rows)] - KL(posterior || prior) + log hyperprior``. Gradient steps move
the entries' means, and each entry's best variance is the inverse of its curvature.
"""

from typing import Literal, NamedTuple

import numpy as np

from bayesmf.inference.optimize import passes
from bayesmf.model.parts import State
from bayesmf.model.priors.prior import Prior
from bayesmf.model.spec import Spec

type Adapt = Literal["marginal", "joint"] | None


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


def flat(spec: Spec) -> Geometry:
    """Return the geometry to assume before any has been measured."""
    return Geometry({}, {}, {x.name: np.zeros((x.axis.size, x.width)) for x in spec.blocks})


def measure(spec: Spec, state: State, previous: Geometry, adapt: Adapt) -> Geometry:
    """Return the geometry at ``state``, after a pass or two over the ratings for each side."""
    layout, score, weights = spec.layout, spec.score, passes.weights(spec, state)
    from_ratings: State = {}
    penalty: State = {}
    for side, product in zip(
        layout.sides, (layout.shards.to_users, layout.shards.to_items), strict=True
    ):
        design = np.empty((side.facing.size, score.width(side.name)), np.float32)
        places = score.blocks(side.name).items()
        sums = product(weights, score.design(side.name, state, design) ** 2).astype(float)
        from_ratings |= {name: sums[:, at].reshape(side.size, -1) for name, at in places}
        if adapt == "marginal":
            sums = product(weights, score.design(side.name, previous.variances, design, one=0))
            penalty |= {name: sums[:, at].reshape(side.size, -1) for name, at in places}
    for name, (index, value) in spec.effects.items():
        from_ratings[name] = np.bincount(index, weights * value**2, len(state[name]))[:, None]
    curvature: State = {}
    for prior in spec.priors:
        name, own = prior.block.name, prior_precision(prior, state)
        curvature[name] = from_ratings[name] + penalty.get(name, 0) + own
        for x in prior.shifts:
            from_rows = x.design.transposed_times(own, 2)
            curvature[x.spread.block.name] = from_rows + x.spread.conditional(state).diagonal()
    effective = sum(float(np.sum(x / curvature[name])) for name, x in from_ratings.items())
    integrated = curvature if adapt == "marginal" else spec.integrated
    variances = previous.variances | {name: 1 / curvature[name] for name in integrated}
    curvature["offset"] = np.array(weights.sum(dtype=float) + spec.offset[1] ** -2)
    return Geometry(curvature, penalty, variances, effective)


def update_priors(spec: Spec, state: State, geometry: Geometry) -> State:
    """Return the most probable values of the priors' own variables."""
    each = (prior.update(state, geometry.variances) for prior in spec.priors)
    return {name: value for new in each for name, value in new.items()}


def update_noise(spec: Spec, state: State, geometry: Geometry, adapt: Adapt) -> State:
    """Return the most probable noise, and a step of the likelihood's own variables."""
    squares = passes.squares(
        spec, state, geometry.variances if geometry.penalty or spec.effects else None
    )
    tied = 0.0
    if adapt:
        new = spec.noise.update(state, squares)
    else:  # the priors are tied to the noise, and the rows are integrated out exactly
        _, tied = spec.noise_evidence(state)
        precision = spec.noise.expected.mode(len(squares), squares.sum(dtype=float) + tied)
        new = {"noise_precision": np.array(precision)}
    if spec.likelihood.start():
        location, variance = passes.local_locations(spec, state, geometry.variances)
        arguments = location, spec.noise_sd(state | new), variance + tied / len(squares)
        new |= spec.likelihood.update(state, spec.layout.local.values, *arguments)
    return new


def supports_factors(spec: Spec, state: State, geometry: Geometry) -> bool:
    """Return whether any factor raises the ELBO, by adding more log-likelihood than divergence.

    On sparse ratings the factors can settle on a few outliers: a local optimum, worse than none.
    The bound is too harsh on weak factors for them to be judged one by one.
    """
    priors = [spec.priors_of(side)[0] for side in spec.layout.sides]
    u, variance = state["user_factors"], geometry.variances["user_factors"]
    bend = geometry.curvature["user_factors"] - prior_precision(priors[0], state)
    slope = spec.layout.shards.to_users(passes.gradients(spec, state), state["item_factors"])
    # E[log-likelihood] is quadratic in u: this is its fall when u and its variance go to zero.
    gain = u * slope + u**2 * (bend / 2 - geometry.penalty["user_factors"]) - variance * bend / 2
    cost = sum(_divergence(prior, state, geometry.variances) for prior in priors)
    return bool(np.any(gain.sum(0) > cost))


def prior_precision(prior: Prior, state: State) -> np.ndarray:
    """Return the prior's part of each entry's curvature."""
    # Only a mixture's precision depends on where a row lies, and a shift costs a pass.
    mixed = len(prior.spread.population(state).share) > 1
    return prior.spread.conditional(state, prior.shift(state) if mixed else 0.0).diagonal()


def _divergence(prior: Prior, state: State, variances: State) -> np.ndarray:
    """Return, for each column, ``KL = sum(p E[(x - mean)^2] - 1 - log(p variance)) / 2``."""
    rows = prior.spread.conditional(state, prior.shift(state))
    precision = rows.diagonal()
    squares = (prior.rows(state) - rows.mean) ** 2 + prior.variances(variances)
    own = precision * squares - 1 - np.log(precision * variances[prior.block.name])
    return sum(
        (_divergence(Prior(x.spread), state, variances) for x in prior.shifts), own.sum(0) / 2
    )
