"""The penalised all-threshold hinge loss, in the form that L-BFGS takes."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt

from bayesmf.data import Ratings
from bayesmf.data.levels import nearest
from bayesmf.inference.optimize.objective import Evaluation
from bayesmf.kernels.graph import sampled_dot
from bayesmf.kernels.products import pair_sum
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State

# Chosen on validation slices of ten sets of ratings.
BIAS_PENALTY = 2.0
THRESHOLD_PENALTY = 16.0

_START_SD = 0.1


@cache
def hinge() -> Callable[..., list[np.ndarray]]:
    """Compile the loss, the squared error, and the gradients in the first four arguments."""
    left, right, thresholds, bias = *(pt.dmatrix() for _ in range(3)), pt.dvector()
    users, items, rated, levels = *(pt.ivector() for _ in range(3)), pt.dvector()
    scores = sampled_dot(left, right, users, items) + bias[items]
    above = scores[:, None] - thresholds[users]
    side = pt.where(rated[:, None] > pt.arange(thresholds.shape[1]), 1.0, -1.0)
    shortfall = pt.maximum(1 - side * above, 0)
    # The hinge is the largest of these over slopes from 0 to 1, so the slope counts as constant.
    slope = pytensor.gradient.zero_grad(pt.minimum(shortfall, 1))
    loss = pt.sum(slope * (shortfall - slope / 2))
    error = pt.sum((levels[pt.sum(above >= 0, axis=1)] - levels[rated]) ** 2)
    moving = [left, right, thresholds, bias]
    outputs = [loss, error, *pytensor.grad(loss, moving)]
    function = pytensor.function([*moving, users, items, rated, levels], outputs, mode="NUMBA")
    return function.vm.jit_fn  # the wrapper keeps its arguments, so threads could not share it


class MarginProblem:
    """The objective of `MaxMargin` over one vector.

    A user's thresholds are ``thresholds - user_bias + user_deviations``.
    """

    adapts = False

    def __init__(
        self,
        train: Ratings,
        levels: np.ndarray,
        rank: int,
        penalty: float,
        rng: np.random.Generator,
    ) -> None:
        self._users, self._items = users, items = Side("user", train), Side("item", train)
        self._levels, self._rated = levels, nearest(levels, train.values).astype(np.int32)
        # The loss grows with the number of thresholds that ratings are spread over.
        self._weight = 1 / max(self._rated.std(), 0.5)
        cuts = len(levels) - 1
        below = np.bincount(self._rated, minlength=cuts + 1).cumsum()[:-1] / len(train)
        start = {
            "thresholds": 2 * below - 1,
            "user_bias": np.zeros(users.size),
            "item_bias": np.zeros(items.size),
            "user_deviations": np.zeros((users.size, cuts)),
        }
        penalties: State = {
            "thresholds": np.zeros(1),
            "user_deviations": np.array(THRESHOLD_PENALTY),
        }
        for side in (users, items):
            name, counts = f"{side.name}_factors", side.counts[:, None]
            start[name] = rng.normal(0, _START_SD, (side.size, rank)) * (counts > 0)
            penalties[name] = penalty * np.maximum(counts, 1) ** 0.5
            penalties[f"{side.name}_bias"] = np.array(BIAS_PENALTY)
        self._shapes = {name: x.shape for name, x in start.items()}
        self.start, self._penalties = self._flatten(start), self._flatten(penalties)
        self.refresh(self.start)

    def _flatten(self, state: State) -> np.ndarray:
        parts = [np.broadcast_to(state[name], shape) for name, shape in self._shapes.items()]
        return np.concatenate(parts, axis=None)

    def state(self, vector: np.ndarray) -> State:
        """Return the vector's parts, and the ``user_thresholds`` that they make."""
        ends = np.cumsum([np.prod(shape) for shape in self._shapes.values()])
        parts = dict(zip(self._shapes, np.split(vector, ends[:-1]), strict=True))
        state = {name: x.reshape(self._shapes[name]) for name, x in parts.items()}
        own = state["user_deviations"] - state["user_bias"][:, None]
        return state | {"user_thresholds": state["thresholds"] + own}

    def __call__(self, vector: np.ndarray) -> Evaluation:
        state = self.state(vector)
        moving = (
            state[x] for x in ("user_factors", "item_factors", "user_thresholds", "item_bias")
        )
        data = self._users.index, self._items.index, self._rated, self._levels
        loss, error, users, items, thresholds, bias = hinge()(*moving, *data)
        gradient = {
            "user_factors": users,
            "item_factors": items,
            "item_bias": bias,
            "thresholds": thresholds.sum(0),
            "user_bias": -thresholds.sum(1),
            "user_deviations": thresholds,
        }
        decay = self._penalties * vector
        return Evaluation(
            self._weight * float(loss) + decay @ vector / 2,
            self._weight * self._flatten(gradient) + decay,
            float(error),
        )

    finite = __call__

    def refresh(self, vector: np.ndarray) -> None:
        """Estimate each entry's curvature, as if each score's were 1 and each hinge's 1/2."""
        state, share = self.state(vector), self._weight / 2
        curvature = {
            "thresholds": np.array(share * len(self._rated)),
            "user_deviations": share * self._users.counts[:, None],
        }
        for side in (self._users, self._items):
            squares = state[f"{side.other}_factors"] ** 2
            sums = pair_sum(squares, side.index, side.facing.index, side.size)
            curvature |= {f"{side.name}_factors": sums, f"{side.name}_bias": side.counts}
        self._curvature = self._flatten(curvature) + self._penalties

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return gradient / self._curvature

    def distance(self, gradient: np.ndarray) -> float:
        """Return the length of a Newton step in the curvature's own norm, for each rating."""
        return float(np.sqrt(gradient @ self.solve(gradient) / len(self._rated)))

    def pruned(self, vector: np.ndarray) -> np.ndarray | None:
        return None
