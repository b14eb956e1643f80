"""Moves that add to one term what they take from another, along which a chain would only creep.

A `Shift` does so for an effect and a term in whose groups it is constant. A `Translation` moves all
of a side's factors at once, with the other side's biases integrated out.

Adding ``d`` to every ``v_j`` adds ``u_i . d`` to row ``i``'s scores, and taking that off the bias
``b_i`` undoes it. Little but the priors has a say in ``d``, and rows that are drawn given each
other creep along it. The priors' means would hold it back, so these move too:

- the weights of ``v``'s means, along `Design.flat`, which shifts all rows nearly alike
- the weights of ``b``'s means, by those of ``u``'s times a vector
- the offset, against all the biases
- the priors' own means and slopes, unless they are held

The log density is quadratic in all these steps, which are drawn together. A bias with the prior
precision ``t``, of which its ratings have the precision ``h``, makes up for the share
``h / (h + t)`` of its change. Its ratings bear the rest, if the likelihood is conjugate.
"""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from bayesmf.inference.gibbs.draws import group_sums
from bayesmf.inference.gibbs.state import ChainState, forget
from bayesmf.model.blocks import Side
from bayesmf.model.conditionals import gaussian
from bayesmf.model.model import Model
from bayesmf.model.parts import State

RELAXATION = 0.8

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
        `Prior.means` of ``v``, and of ``u``.
    coefficients
        For each free mean or slope, its block and its name among the `Prior.regressors`.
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
    def of(cls, model: Model, side: Side, held: set[str]) -> Self:
        v, (u, b) = model.priors_of(side)[0], model.priors_of(side.other)
        flats = {x.name: k for k, x in enumerate(v.means)}
        twins = {x.name: k for x in b.means for k, y in enumerate(u.means) if x.kind == y.kind}
        free = {x.key(y): (x, y) for x in (v, b) for y in x.regressors if x.key(y) not in held}
        sizes = dict.fromkeys([v.block.name, *flats, *twins], v.block.width) | {"offset": 1}
        sizes |= {name: prior.block.width for name, (prior, _) in free.items()}
        places = (np.arange(*ends) for ends in pairwise(np.cumsum([0, *sizes.values()])))
        coefficients = {name: (prior.block.name, term) for name, (prior, term) in free.items()}
        blocks = v.block.name, u.block.name, b.block.name
        return cls(*blocks, flats, twins, coefficients, dict(zip(sizes, places, strict=True)))

    @property
    def blocks(self) -> list[str]:
        return [self.v, self.b, *self.flats, *self.twins]

    def designs(self, at: ChainState, name: str) -> tuple[Designs, Designs, Designs]:
        """Return how a block's rows move, their mean terms, and the rest of their means."""
        v, u, own = (at.model.prior_of[x] for x in (self.v, self.u, name))
        if name in self.flats:
            return {name: v.means[self.flats[name]].design.flat[0]}, {}, {}
        if name in self.twins:
            return {name: u.means[self.twins[name]].weights(at.values)}, {}, {}
        ones, regressors = np.ones((own.block.axis.size, 1)), own.regressors
        means = {
            x: regressors[y][:, None] for x, (of, y) in self.coefficients.items() if of == name
        }
        if name == self.v:
            terms = {x: v.means[k].design.flat[1] for x, k in self.flats.items()}
            return {name: ones}, terms, means
        terms = {x: at.share_of_mean(u, u.means[k]) for x, k in self.twins.items()}
        return {self.v: -u.rows(at.values), "offset": -ones}, terms, means


def draw_translation(move: Translation, at: ChainState, rng: Any, exact: bool) -> None:
    model = at.model
    axes = {name: model.prior_of[name].block.axis for name in move.blocks}
    at.sum_rows(model.user.named(axes[move.b].name), _of_biases, axes[move.b].name)
    sums = [at.total(axis, _sums, move, name, rng) for name, axis in axes.items()]
    gram, linear = (np.sum(each, axis=0) for each in zip(*sums, strict=True))
    priors = {
        name: (model.prior_of[block].regressor_precision(at.values), 0.0)
        for name, (block, _) in move.coefficients.items()
    } | {"offset": (np.full((1, 1), model.offset.sd**-2), model.offset.mean)}
    for name, (precision, mean) in priors.items():
        own = move.places[name]
        gram[own[:, None], own] += precision
        linear[own] -= precision @ np.ravel(at.values[name] - mean)
    drawn = gaussian(gram + _RIDGE * np.eye(len(gram)), linear, rng, RELAXATION * exact)
    steps = {name: drawn[place] for name, place in move.places.items()}
    for name, axis in axes.items():
        at.each(axis, _take, move, name, steps)
    at.each(model.user, forget, "scores")
    for name in priors:
        at.values[name] = at.values[name] + steps[name].reshape(at.values[name].shape)


def _of_biases(at: ChainState, name: str) -> np.ndarray:
    """Return the curvature and the gradient of the log-likelihood in each of a side's biases."""
    side = at.model.user.named(name)
    if not at.model.likelihood.is_conjugate:  # as if the ratings pinned every bias down
        return np.repeat([[1e30], [0]], side.size, axis=1)
    return np.array(group_sums(at, side.index, None, side.size))


def _sums(at: ChainState, move: Translation, name: str, rng: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix and the linear term that one block gives the steps."""
    prior, (of_rows, of_terms, of_means) = at.model.prior_of[name], move.designs(at, name)
    designs = of_rows | {step: -x for step, x in (of_terms | of_means).items()}
    design = np.hstack(list(designs.values()), dtype=float)
    rows = at.row_prior(prior, rng)
    scale, apart = rows.scale, prior.rows(at.values) - rows.mean
    if name == move.b:  # a deviation that is integrated out gives way to what the ratings measure
        curvature, gradient = at.row_sums
        scale = scale * curvature / (curvature + rows.diagonal()[:, 0])
        apart = apart + (gradient / np.maximum(curvature, 1e-30))[:, None]
    own = np.concatenate([move.places[x] for x in designs])
    size = sum(map(len, move.places.values()))
    gram, linear = np.zeros((size, size)), np.zeros(size)
    for k, precision in enumerate(rows.precision):
        weighted = design.T * (scale * (rows.component == k))
        gram[own[:, None], own] += np.kron(weighted @ design, precision)
        linear[own] -= np.ravel(weighted @ apart @ precision)
    return gram, linear


def _take(at: ChainState, move: Translation, name: str, steps: State) -> None:
    prior = at.model.prior_of[name]
    rows, terms, means = (
        sum(np.dot(x, steps[step].reshape(-1, prior.block.width)) for step, x in designs.items())
        for designs in move.designs(at, name)
    )
    if name == move.b:
        precision = prior.of_rows(at.values).diagonal()
        rows -= precision / (precision + at.row_sums[0][:, None]) * (rows - terms - means)
    if prior.means:
        at.mean_terms[name] = at.mean_term(prior) + terms
    at.values[name] = at.values[name] + prior.block.unrows(rows)


WELL_RATED = 8
"""The ratings pin down the sum of two terms when the finer has this many in a typical group."""


class Shift(NamedTuple):
    """Adds ``a[g]`` to ``coarse[g]``, and takes ``a[parent[k]] * rate[k]`` off ``fine[k]``.

    No score changes, so only the priors have a say, under any likelihood.
    """

    coarse: str
    fine: str
    parent: np.ndarray
    rate: np.ndarray


def shifts(model: Model) -> list[Shift]:
    """Return a shift for each effect and term of which one is constant in the other's groups."""
    if not model.score.has_intercepts:
        return []
    sides = [side for side in model.sides if model.priors_of(side)[1:]]
    found: list[Shift] = []
    for name, (index, value) in model.effects.items():
        size, nested = model.prior_of[name].block.axis.size, []
        for side in sides:
            nested.append(_nested(name, f"{side.name}_bias", side.index, side.size, index, value))
        if np.all(value == 1) and len(index) >= WELL_RATED * size:
            within = [_nested(f"{x.name}_bias", name, index, size, x.index, value) for x in sides]
            overall = Shift("offset", name, np.zeros(size, int), np.ones(size))
            nested.append(next(filter(None, within), overall))
        found += filter(None, nested)
    return found


def offset_shifts(model: Model) -> list[Shift]:
    """Return the offset's shift with each side's biases, which a translation includes."""
    biases = (x.block for side in model.sides for x in model.priors_of(side)[1:])
    return [Shift("offset", x.name, np.zeros(x.shape, int), np.ones(x.shape)) for x in biases]


def _nested(
    coarse: str, fine: str, groups: np.ndarray, size: int, parents: np.ndarray, rates: np.ndarray
) -> Shift | None:
    """Return the shift, if all ratings of each of the fine ``groups`` share a parent and a rate."""
    parent, rate = np.zeros(size, int), np.zeros(size)
    parent[groups], rate[groups] = parents, rates
    if np.array_equal(parent[groups], parents) and np.array_equal(rate[groups], rates):
        return Shift(coarse, fine, parent, rate)
    return None


def draw_shift(shift: Shift, at: ChainState, rng: Any, exact: bool) -> None:
    (own, gradient), (curvature, fine) = (
        _log_prior(at, x, rng) for x in (shift.coarse, shift.fine)
    )
    own = own + np.bincount(shift.parent, curvature * shift.rate**2, len(own))
    gradient = gradient - np.bincount(shift.parent, fine * shift.rate, len(own))
    amount = rng.normal(gradient / own, own**-0.5)
    _add(at, shift.coarse, amount)
    _add(at, shift.fine, -amount[shift.parent] * shift.rate)


def _add(at: ChainState, name: str, step: np.ndarray) -> None:
    if name in at.model.effects:
        at.add_to_effect(name, step, offset=True)
    else:
        at.values[name] = (at.values[name] + step).reshape(at.values[name].shape)


def _log_prior(at: ChainState, name: str, rng: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the curvature and the gradient of the log prior in each entry of a variable."""
    if name == "offset":
        mean, precision = np.full(1, at.model.offset.mean), np.full(1, at.model.offset.sd**-2)
    else:
        rows = at.row_prior(at.model.prior_of[name], rng)
        mean, precision = rows.mean[:, 0], rows.diagonal()[:, 0]
    return precision, precision * (mean - at.values[name])
