"""The curvature of the objective, and the updates of priors and noise between gradient steps."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from bayesmf.inference.optimize import passes
from bayesmf.model.layout import Side, State
from bayesmf.model.spec import Spec

type Adapt = Literal["marginal", "joint"] | None


class Geometry(NamedTuple):
    """The surroundings of a point. Each field maps a block's name to a matrix.

    Attributes
    ----------
    curvature
        The diagonal of the Gauss-Newton approximation to the loss's Hessian.
    penalty
        Half of this times an entry's square is added to the loss: the expected error that comes
        from the uncertainty of the factors facing that entry. Empty unless marginal.
    variances
        Each entry's posterior variance if marginal, and otherwise zero.
    freedom
        The effective number of fitted parameters.
    """

    curvature: State
    penalty: State
    variances: State
    freedom: float = 0.0


def flat(spec: Spec) -> Geometry:
    """Return the geometry to assume before any has been measured."""
    zeros = {block.name: np.zeros((block.side.size, block.width)) for block in spec.blocks}
    return Geometry({}, {}, zeros)


def measure(spec: Spec, state: State, previous: Geometry, adapt: Adapt) -> Geometry:
    """Return the geometry at ``state``, after one pass over the ratings for each side."""
    layout, weights = spec.layout, passes.weights(spec, state)

    def of_side(side: Side, product: Callable[..., np.ndarray]) -> Geometry:
        facing = f"{side.other}_factors"

        def total(matrix: np.ndarray) -> np.ndarray:
            return product(weights, matrix.astype(np.float32)).astype(float)

        # A bias faces a constant 1.
        squares = total(np.column_stack([state[facing] ** 2, np.ones(len(state[facing]))]))
        unsure, penalty = np.zeros(()), {}
        if adapt == "marginal":
            unsure = penalty[f"{side.name}_factors"] = total(previous.variances[facing])
        shares = (squares[:, :-1], unsure), (squares[:, -1:], np.zeros(()))
        curvature: State = {}
        freedom = 0.0
        for prior, (known, unknown) in zip(spec.priors_of(side), shares, strict=False):
            curvature |= prior.curvature(state, known + unknown)
            freedom += float(np.sum(known / curvature[prior.block.name]))
        return Geometry(curvature, penalty, {}, freedom)

    users, items = map(of_side, layout.sides, (layout.shards.to_users, layout.shards.to_items))
    curvature = users.curvature | items.curvature
    variances = previous.variances
    if adapt == "marginal":
        variances = {name: 1 / values for name, values in curvature.items()}
    curvature["offset"] = np.array(weights.sum(dtype=float) + layout.score_sd**-2)
    return Geometry(
        curvature, users.penalty | items.penalty, variances, users.freedom + items.freedom
    )


def update_priors(spec: Spec, state: State, geometry: Geometry) -> State:
    """Return the most probable values of the priors' own variables."""
    new: State = {}
    for prior in spec.priors:
        new |= prior.update(state, prior.block.rows(state[prior.block.name]), geometry.variances)
    return new


def update_noise(spec: Spec, state: State, geometry: Geometry) -> State:
    """Return the most probable noise, counting the uncertainty of each score if marginal."""
    variances, unsure = geometry.variances, None
    if geometry.penalty:
        users, items = variances["user_factors"], variances["item_factors"]
        left = [users, state["user_factors"] ** 2]
        right = [items + state["item_factors"] ** 2, items]
        if spec.has_biases:
            left += [variances["user_bias"], np.ones((len(users), 1))]
            right += [np.ones((len(items), 1)), variances["item_bias"]]
        unsure = np.hstack(left, dtype=np.float32), np.hstack(right, dtype=np.float32)
    return spec.likelihood.update(state, passes.squared_errors(spec, state, unsure))


def supports_factors(spec: Spec, state: State, geometry: Geometry) -> bool:
    """Return whether any factor raises the evidence bound that marginal adaptation climbs.

    On sparse ratings the factors can settle on a few outliers: a local optimum, worse than none.
    The bound is too harsh on weak factors for them to be judged one by one.
    """
    layout = spec.layout
    users, variance = state["user_factors"], geometry.variances["user_factors"]
    priors = [spec.priors_of(side)[0] for side in layout.sides]
    unsure = geometry.penalty["user_factors"]
    from_ratings = geometry.curvature["user_factors"] - priors[0].conditional(state).diagonal()
    linear = users * layout.shards.to_users(passes.pulls(spec, state), state["item_factors"])
    explained = linear + users**2 * (from_ratings / 2 - unsure) - variance * from_ratings / 2
    cost = sum(prior.divergence(state, geometry.variances) for prior in priors)
    return bool(np.any(explained.sum(0) > cost))
