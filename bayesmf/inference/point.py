"""Fit the most probable factors, and adapt the priors if the model asks for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bayesmf.data import ShardedRatings
from bayesmf.data.pairs import Pairs
from bayesmf.errors import FitError
from bayesmf.fit.factors import FactorPredictor
from bayesmf.inference import em
from bayesmf.inference.em import Adapt
from bayesmf.inference.expected_error import LeftOut
from bayesmf.inference.holdout import Validation
from bayesmf.inference.objective import Evaluation, Objective
from bayesmf.inference.optimizers import lbfgs, sgd
from bayesmf.inference.start import NEGLIGIBLE, product_sums, revived, start
from bayesmf.inference.training import Iterate, Outcome, follow
from bayesmf.kernels import leading_directions
from bayesmf.kernels.products import sampled_dot
from bayesmf.model.means import Design
from bayesmf.model.model import Model
from bayesmf.model.parts import State
from bayesmf.runtime import memory, options

DIRECTIONS = 8
"""With so many `_couplings`, L-BFGS needs a third of the iterations. More do not help."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `FactorModel.fit` that steer the optimiser."""

    optimizer: str
    max_iter: int
    tol: float
    patience: int | None
    batch_size: int
    learning_rate: float
    momentum: float
    progress: bool | None
    factors: bool = True

    def __post_init__(self) -> None:
        options.choice("optimizer", self.optimizer, ("lbfgs", "sgd"))
        options.whole("max_iter", self.max_iter)
        options.number("tol", self.tol)
        if self.patience is not None:
            options.whole("patience", self.patience)
        options.whole("batch_size", self.batch_size)
        options.number("learning_rate", self.learning_rate, ends=False)
        options.number("momentum", self.momentum, 0, 0.999)


class Loss:
    """A loss over one vector, whose priors, noise and curvature are refreshed now and then.

    Without ``factors`` they start at zero, where no gradient moves them. ``warm`` is a state to
    start from.
    """

    def __init__(
        self,
        model: Model,
        adapt: Adapt,
        rng: np.random.Generator,
        *,
        factors: bool = True,
        warm: State | None = None,
    ) -> None:
        self.model, self.adapt = model, adapt
        # Under fixed priors and Gaussian noise, the noise has no say in the optimum.
        self._learns_priors = bool(adapt or em.integrated_out(model))
        self.adapts = (
            self._learns_priors or model.likelihood.has_latents or bool(model.likelihood.start())
        )
        self.objective = Objective(model)
        self._held = revived(model, warm, rng) if warm else start(model, rng, tapered=True)
        self._absent: set[str] = set()
        self.start = self.objective.flatten(self._held) if factors else self._bare(self._held)
        self.geometry, self._has_pruned = em.flat(model), not factors
        self._coupled = [
            (prior, mean, scale, _couplings(mean.design, scale))
            for prior in model.priors
            for mean in prior.means
            for scale in [prior.of_rows(self._held).scale[:, None]]
        ]
        # Each side's variances depend on the other's, so a warm start needs a few rounds.
        for _ in range(3 if warm and adapt == "marginal" else 1):
            self.refresh(self.start, priors=False, noise=False)

    def state(self, vector: np.ndarray) -> State:
        return self._held | self.objective.unflatten(vector)

    def refresh(self, vector: np.ndarray, *, priors: bool = True, noise: bool = True) -> None:
        """Adapt what the model lets adapt, and measure the curvature at ``vector``."""
        state = self.state(vector)
        if self._learns_priors and priors:
            state |= em.update_priors(self.model, state, self.geometry)
        if self.adapts and noise:
            # The priors of absent factors keep a floor, whose variance would pass for noise.
            variances = {x: y * (x not in self._absent) for x, y in self.geometry.variances.items()}
            geometry = self.geometry._replace(variances=variances)
            state |= em.update_likelihood(self.model, state, geometry)
        self._held = state
        self.objective.hold(state)
        self.geometry = em.measure(self.model, state, self.geometry, self.adapt)
        self.curvature = self.objective.flatten(self.geometry.curvature)
        self._penalty = self.objective.flatten(self.geometry.penalty)
        self._couplings = {}
        for prior, mean, scale, basis in self._coupled:
            name, precision = mean.name, prior.of_rows(state).diagonal()
            usual = np.mean(precision / scale, axis=0)
            self._couplings[name] = _woodbury(basis, usual, self.geometry.curvature[name])

    def pruned(self, vector: np.ndarray) -> np.ndarray | None:
        """Return a converged ``vector`` without factors if it is better so, and otherwise None."""
        if self.adapt != "marginal" or self._has_pruned or not self.model.score.has_intercepts:
            return None
        self._has_pruned, state = True, self.state(vector)
        supported = em.supports_factors(self.model, state, self.geometry)
        return None if supported else self._bare(state)

    def _bare(self, state: State) -> np.ndarray:
        """Do without the factors from now on, and return the vector of ``state`` without them."""
        self._absent = {block.name for block in self.model.blocks if block.column_dims}
        return self.objective.flatten({name: state[name] for name in state.keys() - self._absent})

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Divide a gradient by the curvature."""
        step = gradient / self.curvature
        views = self.objective.unflatten(step)
        for name, correction in self._couplings.items():
            rows = views[name].reshape(len(views[name]), -1)
            rows -= correction(rows)
        return step

    def __call__(self, vector: np.ndarray, batch: np.ndarray | None = None) -> Evaluation:
        loss, gradient, squared_error = self.objective(vector, batch)
        if self.geometry.penalty:
            extra = self._penalty * vector
            loss, gradient = loss + extra @ vector / 2, gradient + extra
        return Evaluation(loss, gradient, squared_error)

    def finite(self, vector: np.ndarray) -> Evaluation:
        """Evaluate at a point that the fit has moved to, and so cannot step back from."""
        evaluation = self(vector)
        if not np.isfinite(evaluation.loss + evaluation.gradient.sum()):
            raise FitError(
                "The objective is no longer finite. Use a larger penalty, a smaller "
                "learning_rate, or the default optimizer."
            )
        return evaluation

    def distance(self, gradient: np.ndarray) -> float:
        """Return how many posterior sds the fit is from the optimum, for each fitted parameter.

        Dividing by the effective number of parameters keeps unused factors from diluting it.
        """
        effective = max(self.geometry.effective_parameters, 1)
        return float(np.sqrt(abs(gradient @ self.solve(gradient)) / effective))


def _couplings(design: Design, scale: np.ndarray) -> np.ndarray:
    """Return the curvature ``B`` that a diagonal misses in a mean function's weights.

    Popular items are rated together, so moving their weights in step has a large effect. Column
    ``t``'s curvature is about its diagonal plus ``precision[t] * B @ B.T``, for rows whose
    precisions are in proportion to ``scale``. It only speeds L-BFGS up.
    """
    root, diagonal = np.sqrt(scale), design.transposed_times(scale, 2)
    size = np.sqrt(diagonal + diagonal.mean())
    _, singular, right = leading_directions(
        lambda x: root * design.times(x / size),
        lambda x: design.transposed_times(root * x) / size,
        (len(root), len(size)),
        DIRECTIONS,
        np.random.default_rng(0),
    )
    return size * right * np.sqrt(np.maximum(singular**2 - 1, 0))


def _woodbury(
    basis: np.ndarray, precision: np.ndarray, diagonal: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return what the coupling takes off a step that was divided by the diagonal."""
    inner = np.stack([basis.T @ (basis / column[:, None]) for column in diagonal.T])
    inverse = np.linalg.inv(inner + np.eye(basis.shape[1]) / precision[:, None, None])
    return lambda step: basis @ np.einsum("tab,bt->at", inverse, basis.T @ step) / diagonal


def fit_point(
    model: Model,
    adapt: Adapt,
    validation: Validation | None,
    settings: Settings,
    rng: np.random.Generator,
    label: str,
    warm: State | None = None,
) -> tuple[Outcome[FactorPredictor], LeftOut]:
    """Return how the fit went, and a way to estimate its errors without new ratings."""
    # L-BFGS holds about 30 vectors of parameters, and the rest about 4 of ratings.
    size = 240 * model.entries + 32 * len(model.ratings._local)
    if isinstance(ratings := model.ratings, ShardedRatings):
        # Each shard is sent every item's rows, and returns their gradient.
        size += 16 * len(ratings.parts.runs) * len(ratings.items) * model.score.rank
    memory.room_for(size, f"A fit at rank {model.score.rank}", "Use a lower rank.")
    loss = Loss(model, adapt, rng, factors=settings.factors, warm=warm)
    outcome = follow(
        _iterates(loss, validation, settings, rng),
        label=label,
        max_iter=settings.max_iter,
        patience=settings.patience,
        progress=settings.progress,
    )
    state = outcome.value
    left_out = LeftOut(model, state, loss.geometry)
    if not loss.adapts:
        state = state | em.update_likelihood(model, state, loss.geometry)
    return Outcome(_predictor(model, state), *outcome[1:]), left_out


def _iterates(
    loss: Loss, validation: Validation | None, settings: Settings, rng: np.random.Generator
) -> Iterator[Iterate[State]]:
    model = loss.model
    if settings.optimizer == "sgd":
        rates = settings.batch_size, settings.learning_rate, settings.momentum
        steps = sgd(loss, settings.tol, rng, *rates)
    else:
        steps = lbfgs(loss, settings.tol)
    for vector, evaluation, converged in steps:
        state = loss.state(vector)
        if loss.adapt == "marginal":  # a fold-in needs these, to climb the same bound
            for block in (prior.block for x in model.sides for prior in model.priors_of(x)):
                state[f"{block.name}_variance"] = block.unrows(loss.geometry.variances[block.name])
        row = {
            "objective": evaluation.loss,
            "gradient_size": loss.distance(evaluation.gradient),
            "train_rmse": np.sqrt(evaluation.squared_error / len(model.ratings)),
        }
        if validation is not None:
            row |= validation.errors(_predict(model, state, validation.pairs))
        if loss.adapt == "joint" and _variances_vanished(model, state):
            yield Iterate(state, row, "collapsed")  # the joint objective only improves from here
        yield Iterate(state, row, "converged" if converged else None)


def _predict(model: Model, state: State, pairs: Pairs) -> np.ndarray:
    """Predict with the compiled kernel, after giving unknown ids a last row: the prior's mean."""
    if model.effects or model.likelihood.is_bounded:
        return _predictor(model, state).mean(pairs)
    halves, positions = [], []
    for side, index in zip(model.sides, (pairs.users, pairs.items), strict=True):
        padded, needed = dict(state), (index < 0).any()  # the mean may cost a pass
        for prior in model.priors_of(side):
            last = (
                prior.of_unknown_row(state).moments()[0] if needed else np.zeros(prior.block.width)
            )
            padded[prior.block.name] = prior.block.unrows(np.vstack([prior.rows(state), last]))
        halves.append(model.score.packed(side.name, padded))
        positions.append(index % (side.size + 1))
    return model.likelihood.fitted(state, sampled_dot(*halves, *positions))


def _predictor(model: Model, state: State) -> FactorPredictor:
    return FactorPredictor.from_draws(model, {x: np.asarray(state[x])[None, None] for x in state})


def lacks_factors(model: Model, values: State) -> bool:
    """Return whether the factors of a point fit add next to nothing to its predictions."""
    users, items = (values[f"{side.name}_factors"].reshape(side.size, -1) for side in model.sides)
    if model.score.has_intercepts:  # a factor that all rows share is only another bias
        users, items = users - users.mean(0), items - items.mean(0)
    mean, square = product_sums(model, users, items) / len(model.ratings)
    return bool(square - mean**2 < (NEGLIGIBLE * model.likelihood.score_sd) ** 2)


def _variances_vanished(model: Model, state: State) -> bool:
    """Joint adaptation can also shrink one side of each factor while the other side grows."""
    smaller = np.minimum(state["user_factors"].var(0), state["item_factors"].var(0))
    # The hyperprior's own floor under a variance is higher when there are few rows.
    floor = np.clip(10 / min(model.user.size, model.item.size), NEGLIGIBLE, 0.05)
    return bool(smaller.max() < floor * model.priors_of(model.user)[0].block.hyperprior.sd ** 2)
