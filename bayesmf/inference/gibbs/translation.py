"""A move of all of a side's factors at once, with the other side's biases integrated out.

Adding ``d`` to every ``v_j`` adds ``u_i . d`` to row ``i``'s scores, and taking that off the bias
``b_i`` undoes it. Little but the priors has a say in ``d``, and rows that are drawn given each
other creep along it. The priors' means would hold it back, so these move too:

- the weights of ``v``'s means, along `Design.flat`, which shifts all rows nearly alike
- the weights of ``b``'s means, by those of ``u``'s times a vector
- the offset, against all the biases
- the priors' own means and slopes, unless they are held

The log density is quadratic in all these steps, which are drawn together. A bias with the prior
precision ``t``, of which its ratings have the precision ``h``, makes up for the share
``h / (h + t)`` of its change. Its ratings bear the rest, except under the logistic link.
"""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from bayesmf.inference.gibbs.effects import gaussian
from bayesmf.inference.gibbs.position import Position, drop_scores
from bayesmf.kernels.groups import regression_sums
from bayesmf.model.blocks import Side
from bayesmf.model.parts import State
from bayesmf.model.spec import Spec

OVERSHOOT = 0.8

_RIDGE = 1e-4
"""Bounds the steps that move nothing, as with fewer items than factors. Other steps have
precisions of tens to millions."""

type Designs = dict[str, np.ndarray]
"""For each step, the matrix that turns it into a change of some rows."""


class Translation(NamedTuple):
    """The names of what moves. Each step is named for a variable that it changes.

    Attributes
    ----------
    v, u, b
        The blocks.
    flats, twins
        For the weights of each of ``v``'s means, and of ``b``'s, where that mean lies among the
        `Prior.shifts` of ``v``, and of ``u``.
    coefficients
        For each free mean or slope, its block and its name among the `Spread.regressors`.
    places
        Where each step lies among them all.
    """

    v: str
    u: str
    b: str
    flats: dict[str, int]
    twins: dict[str, int]
    coefficients: dict[str, tuple[str, str]]
    places: State

    @classmethod
    def of(cls, spec: Spec, side: Side, held: bool) -> Self:
        v, (u, b) = spec.priors_of(side)[0], spec.priors_of(side.facing)
        flats = {x.spread.block.name: k for k, x in enumerate(v.shifts)}
        twins = {
            x.spread.block.name: k
            for x in b.shifts
            for k, y in enumerate(u.shifts)
            if x.mean == y.mean
        }
        free = {x.spread.key(y): (x, y) for x in (v, b) for y in x.spread.regressors if not held}
        sizes = dict.fromkeys([v.block.name, *flats, *twins], v.block.width) | {"offset": 1}
        sizes |= {name: prior.block.width for name, (prior, _) in free.items()}
        places = (np.arange(*ends) for ends in pairwise(np.cumsum([0, *sizes.values()])))
        coefficients = {name: (prior.block.name, term) for name, (prior, term) in free.items()}
        blocks = v.block.name, u.block.name, b.block.name
        return cls(*blocks, flats, twins, coefficients, dict(zip(sizes, places, strict=True)))

    @property
    def blocks(self) -> list[str]:
        return [self.v, self.b, *self.flats, *self.twins]

    def designs(self, spec: Spec, at: Position, name: str) -> tuple[Designs, Designs, Designs]:
        """Return how a block's rows move, their `Position.shifts`, and the rest of their means."""
        v, u, own = (spec.prior_of(x) for x in (self.v, self.u, name))
        if name in self.flats:
            return {name: v.shifts[self.flats[name]].design.flat[0]}, {}, {}
        if name in self.twins:
            return {name: u.shifts[self.twins[name]].weights(at.values)}, {}, {}
        ones, terms = np.ones((own.block.axis.size, 1)), own.spread.regressors
        means = {x: terms[y][:, None] for x, (of, y) in self.coefficients.items() if of == name}
        if name == self.v:
            shifts = {x: v.shifts[k].design.flat[1] for x, k in self.flats.items()}
            return {name: ones}, shifts, means
        shifts = {x: at.own_shift(u, u.shifts[k]) for x, k in self.twins.items()}
        return {self.v: -u.rows(at.values), "offset": -ones}, shifts, means


def draw_translation(spec: Spec, move: Translation, at: Position, rng: Any, settled: bool) -> None:
    axes = {name: spec.prior_of(name).block.axis for name in move.blocks}
    at.sum_rows(spec, spec.layout.side(axes[move.b].name), _evidence)
    sums = [at.total(spec, axis, _sums, move, name, rng) for name, axis in axes.items()]
    gram, linear = (np.sum(each, axis=0) for each in zip(*sums, strict=True))
    priors = {
        name: (spec.prior_of(block).spread.regressor_precision(at.values), 0.0)
        for name, (block, _) in move.coefficients.items()
    } | {"offset": (np.full((1, 1), spec.offset[1] ** -2), spec.offset[0])}
    for name, (precision, mean) in priors.items():
        own = move.places[name]
        gram[own[:, None], own] += precision
        linear[own] -= precision @ np.ravel(at.values[name] - mean)
    drawn = gaussian(gram + _RIDGE * np.eye(len(gram)), linear, rng, OVERSHOOT * settled)
    steps = {name: drawn[place] for name, place in move.places.items()}
    for name, axis in axes.items():
        at.each(spec, axis, _take, move, name, steps)
    at.each(spec, spec.layout.user, drop_scores)
    for name in priors:
        at.values[name] = at.values[name] + steps[name].reshape(at.values[name].shape)


def _evidence(spec: Spec, at: Position, side: Side) -> np.ndarray:
    """Return the curvature and the gradient of the log-likelihood in each of a side's biases."""
    if not spec.layout.link.is_linear:  # as if the ratings pinned every bias down
        return np.repeat([[1e30], [0]], side.size, axis=1)
    errors = at.working.target, at.scores_of(spec)
    return np.array(regression_sums(side.index, None, at.weights_of(spec), *errors, side.size))


def _sums(
    spec: Spec, at: Position, move: Translation, name: str, rng: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix and the linear term that one block gives the steps."""
    prior, (of_rows, of_shifts, of_means) = spec.prior_of(name), move.designs(spec, at, name)
    designs = of_rows | {step: -x for step, x in (of_shifts | of_means).items()}
    design = np.hstack(list(designs.values()), dtype=float)
    rows = prior.spread.conditional(at.values, at.shift(prior), rng)
    scale, apart = rows.scale, prior.rows(at.values) - rows.mean
    if name == move.b:  # a deviation that is integrated out gives way to what the ratings measure
        curvature, gradient = at.row_sums
        scale = scale * curvature / (curvature + rows.diagonal()[:, 0])
        apart = apart + (gradient / np.maximum(curvature, 1e-30))[:, None]
    own, size = (
        np.concatenate([move.places[x] for x in designs]),
        sum(map(len, move.places.values())),
    )
    gram, linear = np.zeros((size, size)), np.zeros(size)
    for k, precision in enumerate(rows.precision):
        weighted = design.T * (scale * (rows.component == k))
        gram[own[:, None], own] += np.kron(weighted @ design, precision)
        linear[own] -= np.ravel(weighted @ apart @ precision)
    return gram, linear


def _take(spec: Spec, at: Position, move: Translation, name: str, steps: State) -> None:
    prior = spec.prior_of(name)
    rows, shifts, means = (
        sum(np.dot(x, steps[step].reshape(-1, prior.block.width)) for step, x in designs.items())
        for designs in move.designs(spec, at, name)
    )
    if name == move.b:
        precision = prior.spread.conditional(at.values).diagonal()
        rows -= precision / (precision + at.row_sums[0][:, None]) * (rows - shifts - means)
    at.shifts[name] = at.shift(prior) + shifts
    at.values[name] = at.values[name] + prior.block.unrows(rows)
