"""Where a chain stands."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bayesmf.kernels.groups import add_by_group
from bayesmf.model.blocks import Axis, Side
from bayesmf.model.likelihoods.base import Working
from bayesmf.model.parts import State
from bayesmf.model.priors.prior import Prior, Shift
from bayesmf.model.spec import Spec


@dataclass
class Position:
    """A draw of every variable, in ``values``, and what follows from them.

    A move that changes the values keeps ``shifts``, ``scores`` and ``effects`` true, or drops them.
    It reaches the ratings, and rows that may be users', through `each`, `total` and `summed`. Those
    run ``task(spec, position, *arguments)`` wherever the rows of an axis lie, which here is here.

    Attributes
    ----------
    extra
        What the user's own term adds to each score.
    shifts
        The sum of each block's prior means.
    scores
        The score of each rating.
    effects, weights
        What the effects add to each score, and each rating's precision until the noise is drawn.
    working
        The latent ratings of this sweep, with targets on a scale of 0 to 1.
    squares
        Each rating's squared error, while the noise is drawn.
    row_sums
        What `sum_rows` last found.
    stats
        Measures of the last sweep.
    """

    values: State
    extra: Any = 0
    shifts: State = field(default_factory=dict)
    scores: np.ndarray | None = None
    effects: np.ndarray | None = None
    weights: np.ndarray | None = None
    working: Working = field(init=False)
    squares: np.ndarray = field(init=False)
    row_sums: Any = field(init=False)
    stats: dict[str, float] = field(default_factory=dict)

    def following(self) -> Self:
        """Return where the next sweep starts."""
        copies: dict[str, Any] = {"values": dict(self.values), "shifts": dict(self.shifts)}
        return replace(self, **copies, weights=None, stats={"row_acceptance_rate": 0.0})

    def each(self, spec: Spec, axis: Axis, task: Callable[..., None], *arguments: Any) -> None:
        """Run a task that changes the position."""
        task(spec, self, *arguments)

    def total(self, spec: Spec, axis: Axis, task: Callable[..., Any], *arguments: Any) -> Any:
        """Return a task's sum over the rows: a number, an array or a tuple of arrays."""
        return task(spec, self, *arguments)

    def summed(
        self, spec: Spec, axis: Axis, task: Callable[..., Any], *arguments: Any
    ) -> Callable[[Any], Any]:
        """Like `total`, for a task that returns a function whose results are such sums."""
        return task(spec, self, *arguments)

    def sum_rows(self, spec: Spec, side: Side, task: Callable[..., Any]) -> None:
        """Leave each row's sums, from ``task(spec, position, side)``, where a side's rows lie."""
        if side is spec.layout.user:
            self.each(spec, side, _keep_row_sums, task)
        else:
            self.row_sums = self.total(spec, spec.layout.user, _row_sums, task, side.name)

    def whole(self) -> "Position":
        """Return the position with all its values in this process."""
        return self

    def plain(self) -> Self:
        """Leave only contiguous arrays, as a file gives back. Other forms can round otherwise."""
        self.values = {name: np.asarray(x, order="C") for name, x in self.values.items()}
        self.shifts = {x: np.asarray(y, order="C") for x, y in self.shifts.items() if np.ndim(y)}
        return self

    def deviations(self, prior: Prior) -> np.ndarray:
        """Return a block's rows less their prior means."""
        rows = prior.rows(self.values)
        return rows - self.shift(prior) if prior.shifts else rows

    def shift(self, prior: Prior) -> Any:
        if prior.block.name not in self.shifts:
            self.shifts[prior.block.name] = prior.shift(self.values)
        return self.shifts[prior.block.name]

    def shift_again(self, spec: Spec, prior: Prior) -> None:
        """Work out a block's `shift` from its weights. Multiplying it would compound its errors."""
        if prior.shifts and prior.block.axis is spec.layout.user:
            self.each(spec, spec.layout.user, _keep_shift, prior.block.name)
        elif prior.shifts:
            self.shifts[prior.block.name] = self.total(
                spec, spec.layout.user, _shift, prior.block.name
            )

    def own_shift(self, prior: Prior, own: Shift) -> np.ndarray:
        """Return one prior mean's share of `shift`."""
        if len(prior.shifts) == 1:
            return self.shift(prior)
        return own.design.times(own.weights(self.values))

    def set_weights(self, prior: Prior, own: Shift, weights: np.ndarray, moved: np.ndarray) -> None:
        """Replace a prior mean's weights, by which the rows' means have ``moved``."""
        self.shifts[prior.block.name] = self.shift(prior) + moved
        self.values[own.spread.block.name] = prior.block.unrows(weights)

    def scores_of(self, spec: Spec) -> np.ndarray:
        if self.scores is None:
            self.scores = spec.products(self.values, np.float32)
            if np.ndim(others := self.others(spec)):
                self.scores += others
        return self.scores

    def others(self, spec: Spec) -> Any:
        """Return what the effects and the user's own term add to each score."""
        if not spec.effects:
            return self.extra
        if self.effects is None:
            self.effects = spec.by_pair(self.values).astype(np.float32)
        return self.effects + self.extra if np.ndim(self.extra) else self.effects

    def weights_of(self, spec: Spec) -> np.ndarray:
        if self.weights is None:
            overall = (
                self.values["noise_precision"] * spec.layout.link.span**2 * self.working.weight
            )
            self.weights = np.full(len(spec.layout.ratings), overall, np.float32)
            for noise in spec.noise.by_row:
                self.weights *= self.values[noise.weight].astype(np.float32).take(noise.side.index)
        return self.weights

    def add_to_effect(
        self, spec: Spec, name: str, step: np.ndarray, *, traded: bool = False
    ) -> None:
        """Move an effect's coefficients. If that is ``traded``, another term makes up for it."""
        self.values[name] = self.values[name] + step
        for total in (self.effects, None if traded else self.scores):
            if total is not None:
                add_by_group(total, *spec.effects[name], step)


def _row_sums(spec: Spec, at: Position, task: Callable[..., Any], side: str) -> Any:
    return task(spec, at, spec.layout.side(side))


def _keep_row_sums(spec: Spec, at: Position, task: Callable[..., Any]) -> None:
    at.row_sums = _row_sums(spec, at, task, "user")


def _shift(spec: Spec, at: Position, name: str) -> np.ndarray:
    return spec.prior_of(name).shift(at.values)


def _keep_shift(spec: Spec, at: Position, name: str) -> None:
    at.shifts[name] = _shift(spec, at, name)


def drop_scores(spec: Spec, at: Position) -> None:
    """A task for `Position.each`, once a move has left the scores out of date."""
    at.scores = None
