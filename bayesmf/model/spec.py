"""A model on one set of ratings. This is all that the engines see."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesmf.data.distributed.parts import Part, refuse
from bayesmf.data.pairs import Pairs
from bayesmf.errors import DataError
from bayesmf.kernels.shards import ByUser, Shard
from bayesmf.model.blocks import SIDES, Axis, Block, PrecisionPrior, Side
from bayesmf.model.description import Description
from bayesmf.model.layout import Layout
from bayesmf.model.likelihoods.base import Likelihood
from bayesmf.model.means import Features
from bayesmf.model.noise import Noise, RowNoise, noise_weight
from bayesmf.model.parts import Data, Dims, State, Symbols
from bayesmf.model.priors.independent import DiagonalSpread, GroupedSpread
from bayesmf.model.priors.prior import Prior
from bayesmf.model.terms import Bias, Effect, Interaction, Offset, Score


@dataclass(frozen=True, eq=False)
class Spec:
    """``rating ~ likelihood(link(score), noise)``, with a prior for each block in the score.

    ``offset`` is the mean and the sd of the offset's Gaussian prior. ``integrated`` names the
    blocks whose variances are learned in any point fit, with the blocks themselves integrated out.
    """

    layout: Layout
    score: Score
    priors: tuple[Prior, ...]
    noise: Noise
    likelihood: Likelihood
    offset: tuple[float, float]
    integrated: frozenset[str] = frozenset()

    @classmethod
    def of(cls, layout: Layout, priors: list[Prior], noise: Noise, likelihood: Likelihood) -> Self:
        """Return matrix factorization, with an offset and biases if ``priors`` covers those."""
        biases = [Bias(x.block.axis.name) for x in priors if not x.block.column_dims]
        score = Score((Interaction(layout.rank), *biases, *[Offset()] * bool(biases)))
        offset = layout.centre, layout.score_sd
        return cls(layout, score, tuple(priors), noise, likelihood, offset)

    def with_effect(self, effect: Effect, sd: float) -> Self:
        """Add a term, whose coefficients are expected to have this sd in rating units."""
        if self.layout.is_sharded:
            refuse(f"The term {effect.name!r}", "Fit ratings that are in memory.")
        expected = PrecisionPrior(effect.name, sd / self.layout.unit)
        block = Block(expected, Axis(f"{effect.name}_group", effect.groups))
        priors = *self.priors, Prior(DiagonalSpread(block, has_mean=False))
        score, integrated = Score((*self.score.terms, effect)), self.integrated | {effect.name}
        return replace(self, score=score, priors=priors, integrated=integrated)

    def with_features(self, side: Side, share: float) -> Self:
        """Add a side's features to its priors. A column is expected to give this share of an sd."""
        if (mean := Features.of(side)) is None:
            return self
        columns = [encoding.column for encoding in mean.encodings]
        axis, design = Axis(f"{side.name}_column", len(columns), columns), mean.design(side)

        def spread(block: Block) -> GroupedSpread:
            expected = PrecisionPrior(block.name, share * block.expected.sd)
            return GroupedSpread(replace(block, expected=expected), axis, mean.groups)

        new = {x: x.with_mean(mean, spread, design) for x in self.priors_of(side)}
        weights = {x.shifts[0].spread.block.name for x in new.values()}
        priors = tuple(new.get(prior, prior) for prior in self.priors)
        return replace(self, priors=priors, integrated=self.integrated | weights)

    def with_data(self, data: Symbols) -> Self:
        """Return the spec whose hyperpriors are those of the PyMC model after ``pm.set_data``."""
        return replace(
            self,
            priors=tuple(prior.with_data(data) for prior in self.priors),
            noise=replace(self.noise, expected=self.noise.expected.with_data(data)),
            offset=(data.get("offset_mean", 0.0), data.get("offset_sd", 1.0)),
        )

    def on_shard(self, part: Part, run: slice) -> Self:
        """Return the model of one shard, which has a ``run`` of the users and all the items."""
        layout = self.layout.of_shard(part, run)
        by_row = tuple(RowNoise(layout.side(x.side.name)) for x in self.noise.by_row)
        priors = tuple(prior.on_shard(layout.side) for prior in self.priors)
        return replace(self, layout=layout, priors=priors, noise=replace(self.noise, by_row=by_row))

    @property
    def description(self) -> Description:
        means = {x.block.name: [shift.mean for shift in x.shifts] for x in self.priors if x.shifts}
        scalars = tuple(name for name, x in self.likelihood.start().items() if not x.ndim)
        return Description(self.score, self.layout.link, self.likelihood, means, scalars)

    @cached_property
    def blocks(self) -> list[Block]:
        return [spread.block for prior in self.priors for spread in prior.spreads]

    @cached_property
    def hyperparameters(self) -> list[str]:
        """The priors' own variables, and the shapes of the noise weights' priors."""
        rng, spreads = np.random.default_rng(0), (x for prior in self.priors for x in prior.spreads)
        return [name for x in spreads for name in x.start(rng)] + [
            x.shape for x in self.noise.by_row
        ]

    @property
    def entries(self) -> int:
        return sum(block.axis.size * block.width for block in self.blocks)

    def prior_of(self, name: str) -> Prior:
        """Return the prior of any block, be it the weights of another's mean."""
        return self._priors[name]

    @cached_property
    def _priors(self) -> dict[str, Prior]:
        weights = [Prior(shift.spread) for prior in self.priors for shift in prior.shifts]
        return {prior.block.name: prior for prior in (*self.priors, *weights)}

    def priors_of(self, side: Side) -> list[Prior]:
        """Return the priors of the blocks that make up a side's whole row, in their order there."""
        return list(map(self.prior_of, self.score.blocks(side.name)))

    @cached_property
    def effects(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each effect's `Effect.design` of the training ratings."""
        wanted = {name for effect in self.score.effects for name in effect.columns}
        pairs = Pairs.of(self.layout.local, wanted)
        if missing := wanted - pairs.columns.keys():
            raise DataError(f"The model needs each rating's {min(missing)}, and these have none.")
        return {effect.name: effect.design(pairs) for effect in self.score.effects}

    @cached_property
    def coords(self) -> dict[str, Any]:
        factors = np.arange(self.layout.rank)
        spreads = (spread for prior in self.priors for spread in prior.spreads)
        axes = {axis.name: axis.labels for spread in spreads for axis in spread.axes}
        return axes | {"factor": factors, "other_factor": factors} | self.likelihood.coords()

    @cached_property
    def data(self) -> Data:
        layout = self.layout
        data: Data = {f"{side.name}_index": (("obs",), side.index) for side in layout.sides}
        data["rating_data"] = (("obs",), layout.local.values)
        data |= {"scale_low": ((), layout.link.low), "scale_span": ((), layout.link.span)}
        if self.score.has_levels:
            data |= {"offset_mean": ((), self.offset[0]), "offset_sd": ((), self.offset[1])}
        for name, (index, value) in self.effects.items():
            data |= {f"{name}_index": (("obs",), index), f"{name}_value": (("obs",), value)}
        for prior in self.priors:
            data |= prior.data()
        return data | self.noise.expected.data() | self.likelihood.data()

    @cached_property
    def dims(self) -> Dims:
        """The dims of each variable that has any."""
        dims = self.noise.dims() | self.likelihood.dims()
        for prior in self.priors:
            dims |= prior.dims()
        return dims

    def start(self, rng: np.random.Generator, *, tapered: bool = False) -> State:
        """Return a value for every variable, with all rows at zero."""
        state = self.noise.start() | self.likelihood.start()
        for prior in self.priors:
            state |= prior.start(rng, tapered=tapered)
        return state | ({"offset": np.array(self.offset[0])} if self.score.has_levels else {})

    def by_pair(self, state: State) -> Any:
        """Return what the effects add to the score of each training rating."""
        return sum(state[name][index] * value for name, (index, value) in self.effects.items())

    def products(self, state: State, dtype: type = float) -> np.ndarray:
        """Return the score of each training rating, less `by_pair`."""
        users, items = (self.score.packed(x, state, dtype=dtype) for x in SIDES)
        return self.layout.shards.fill(Shard.sampled, dtype, users=ByUser(users), items=items)

    def noise_sd(self, state: State) -> Any:
        """Return the noise sd of each training rating, or one for all."""
        weight = noise_weight(state, self.layout.user.index, self.layout.item.index)
        return (state["noise_precision"] * weight) ** -0.5

    def noise_evidence(self, state: State) -> np.ndarray:
        """Return the count and the sum of squares that priors tied to the noise add to it."""
        tied = (x for x in self._priors.values() if x.spread.is_tied)
        each = (x.spread.noise_evidence(x.rows(state) - x.shift(state)) for x in tied)
        return np.sum([(0, 0), *each], axis=0)
