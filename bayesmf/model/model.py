"""The statement of a model. Its PyMC model is made from it, engines read it, and a fit keeps it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesmf.data import Ratings
from bayesmf.data.pairs import Pairs
from bayesmf.distributed import refuse
from bayesmf.distributed.executor import side_of
from bayesmf.errors import DataError
from bayesmf.model import context  # noqa: F401  (its terms must be known to be loaded)
from bayesmf.model.blocks import SIDES, Axis, Block, Hyperprior, Side
from bayesmf.model.conditionals import Expansion
from bayesmf.model.likelihoods.base import Family, Working
from bayesmf.model.likelihoods.noise import noise_weight
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.means import Features, MeanFunction
from bayesmf.model.parts import Data, Dims, Part, State, Symbols
from bayesmf.model.priors.base import Prior
from bayesmf.model.priors.independent import Diagonal, Grouped
from bayesmf.model.shards import ByUser, Shards
from bayesmf.model.terms import Bias, Effect, Interaction, Offset, Score, Term


@dataclass(frozen=True, eq=False)
class Model(Part):
    """``rating ~ likelihood(sum of terms)``, with a prior for each block that the terms read.

    An engine needs it `on` some ratings, which ``user`` then sees. A fit keeps it `detached` from
    them. ``reported`` names any scalars of the user's own, for summaries.
    """

    kind = "model"
    terms: tuple[Term, ...]
    likelihood: Family = field(default_factory=Normal)
    priors: tuple[Prior, ...] = ()
    user: Any = field(default_factory=lambda: Axis("user"))
    reported: tuple[str, ...] = ()

    @classmethod
    def of(cls, user: Side, likelihood: Family, priors: list[Prior]) -> Self:
        """Return matrix factorization, with an offset and biases if ``priors`` covers those."""
        biases = [Bias(x.block.axis.name) for x in priors if not x.block.column_dims]
        offset = [Offset(likelihood.centre, likelihood.score_sd)] * bool(biases)
        return cls(
            (Interaction(priors[0].block.width), *biases, *offset), likelihood, tuple(priors), user
        )

    def with_effect(self, effect: Effect, sd: float) -> Self:
        """Add a term, whose coefficients are expected to have this sd in rating units."""
        if self.is_sharded:
            refuse(f"The term {effect.name!r}", "Fit ratings that are in memory.")
        hyperprior = Hyperprior(effect.name, sd / self.likelihood.unit)
        prior = Diagonal(Block(hyperprior, Axis(f"{effect.name}_group", effect.groups)))
        return replace(self, terms=(*self.terms, effect), priors=(*self.priors, prior))

    def with_mean(self, side: str, mean: MeanFunction, prior_of: Callable[[Block], Prior]) -> Self:
        """Add a mean function to a side's priors. ``prior_of`` is given each block of weights."""
        own = self.score.blocks(side)
        priors = (x.with_mean(mean, prior_of) if x.block.name in own else x for x in self.priors)
        return replace(self, priors=tuple(priors))

    def with_features(self, side: Side, share: float) -> Self:
        """Add a side's features to its priors. A column is expected to give this share of an sd."""
        if (mean := Features.of(side)) is None:
            return self
        columns = tuple(encoding.column for encoding in mean.encodings)
        axis = Axis(f"{side.name}_column", len(columns), columns)

        def prior_of(block: Block) -> Prior:
            hyperprior = Hyperprior(block.name, share * block.hyperprior.sd)
            return Grouped(replace(block, hyperprior=hyperprior), axis, mean.groups)

        return self.with_mean(side.name, mean, prior_of)

    def after_set_data(self, data: Symbols) -> Self:
        """Return the model whose hyperpriors are those of the PyMC model after ``pm.set_data``."""
        return self.mapped(lambda part: part.with_data(data))

    def on(self, ratings: Ratings | Side) -> Self:
        """Return the model on ratings with the same ids, or on one of their shards."""
        side = ratings if isinstance(ratings, Side) else side_of(ratings)
        return self._with_sides(lambda axis: side.named(axis.name))

    def detached(self) -> Self:
        return self._with_sides(lambda axis: Axis(axis.name, axis.size))

    def _with_sides(self, new: Callable[[Axis], Axis]) -> Self:
        return self.mapped(lambda x: new(x) if isinstance(x, Axis) and x.name in SIDES else x)

    # What it says, whatever the ratings.

    @cached_property
    def score(self) -> Score:
        return Score(self.terms)

    @cached_property
    def offset(self) -> Offset:
        return next(term for term in self.terms if isinstance(term, Offset))

    @cached_property
    def prior_of(self) -> dict[str, Prior]:
        """The prior of each block, be it the weights of another's mean function."""
        each = (x for prior in self.priors for x in (prior, *(y.prior for y in prior.means)))
        return {prior.block.name: prior for prior in each if prior}

    def priors_of(self, side: Axis) -> list[Prior]:
        """Return the priors of the blocks that make up a side's whole row, in their order there."""
        return [self.prior_of[name] for name in self.score.blocks(side.name)]

    def means_of(self, block: str) -> tuple[MeanFunction, ...]:
        return self.prior_of[block].means if block in self.prior_of else ()

    def features(self, side: str) -> Features:
        """Return the features of a side that the model reads, which may be none."""
        means = self.means_of(f"{side}_factors")
        return next((mean for mean in means if isinstance(mean, Features)), Features(()))

    @property
    def blocks(self) -> list[Block]:
        return [prior.block for prior in self.prior_of.values()]

    @property
    def entries(self) -> int:
        return sum(block.axis.size * block.width for block in self.blocks)

    @cached_property
    def hyperparameters(self) -> list[str]:
        """The priors' own variables, and the shapes of the noise weights' priors."""
        noise = self.likelihood.noise
        own = [name for prior in self.prior_of.values() for name in prior.variables]
        return own + [noise.shape(side) for side in noise.sides] if noise else own

    @cached_property
    def dims(self) -> Dims:
        """The dims of each variable that has any."""
        dims = self.likelihood.dims()
        for prior in self.prior_of.values():
            dims |= {prior.block.name: prior.block.dims} | prior.dims()
        return dims

    def by_user(self, state: Symbols) -> dict[str, Any]:
        """Return variables, or arrays like them, as `Shards` take and give them."""
        users = {name for name, dims in self.dims.items() if dims[:1] == ("user",)}
        return {name: ByUser(x) if name in users else x for name, x in state.items()}

    # What it says of its ratings.

    @property
    def item(self) -> Side:
        return self.user.other

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.user, self.item

    @property
    def ratings(self) -> Ratings:
        return self.user.ratings

    @property
    def is_sharded(self) -> bool:
        return self.ratings._local is not self.ratings

    @cached_property
    def shards(self) -> Shards[Self]:
        """The model on each shard."""
        return self.user.shards.map(_on_shard, self.detached(), self.effects)

    def on_some(self, positions: np.ndarray) -> Self:
        """Return the model on some of the ratings that are in this process, as one shard."""
        return _on_shard(self.user.shard(positions), self, self.effects)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "shards"}

    @cached_property
    def effects(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each effect's `Effect.design` of the ratings."""
        wanted = {name for effect in self.score.effects for name in effect.columns}
        pairs = Pairs.of(self.ratings._local, wanted)
        if missing := wanted - pairs.columns.keys():
            raise DataError(f"The model needs each rating's {min(missing)}, and these have none.")
        return {effect.name: effect.design(pairs) for effect in self.score.effects}

    @cached_property
    def coords(self) -> dict[str, Any]:
        factors = np.arange(self.score.rank)
        axes = {axis.name: axis.coords for x in self.prior_of.values() for axis in x.axes}
        return axes | {"factor": factors, "other_factor": factors} | self.likelihood.coords()

    @cached_property
    def data(self) -> Data:
        data: Data = {f"{side.name}_index": (("obs",), side.index) for side in self.sides}
        data["rating_data"] = (("obs",), self.ratings._local.values)
        data |= {"rating_weight": (("obs",), self.weights)} if np.ndim(self.weights) else {}
        for name, (index, value) in self.effects.items():
            data |= {f"{name}_index": (("obs",), index), f"{name}_value": (("obs",), value)}
        designs = (mean.design for prior in self.priors for mean in prior.means)
        parts: list[Any] = [*self.terms, *designs, *self.prior_of.values(), self.likelihood]
        return data | {name: x for part in parts for name, x in part.data().items()}

    def start(self, rng: np.random.Generator | None = None, *, tapered: bool = False) -> State:
        """Return a value for every variable, with all rows at zero."""
        rng, noise = rng or np.random.default_rng(0), self.likelihood.noise
        state = (noise.start(self.user) if noise else {}) | self.likelihood.start()
        for name, prior in self.prior_of.items():
            state |= {name: np.zeros(prior.block.shape)} | prior.start(rng, tapered=tapered)
        return state | ({"offset": np.array(self.offset.mean)} if self.score.has_intercepts else {})

    def by_pair(self, state: State) -> Any:
        """Return what the effects add to the score of each rating."""
        return sum(state[name][index] * value for name, (index, value) in self.effects.items())

    def products(self, state: State, dtype: type = float) -> np.ndarray:
        """Return the score of each rating in this process, less `by_pair`."""
        users, items = (self.score.packed(x, state, dtype=dtype) for x in SIDES)
        if self.user.whole is not self.user or self.is_sharded:
            return self.user.products(users, items)
        return self.user.shards.total(_products, ByUser(users), items)

    def scores(self, state: State) -> np.ndarray:
        return self.products(state) + self.by_pair(state) if self.effects else self.products(state)

    def noise_weight(self, state: State) -> Any:
        """Return what multiplies the noise's precision for each rating, or 1 for all."""
        weight = noise_weight(state, self.user.index, self.item.index)
        return weight * self.weights if np.ndim(self.weights) else weight

    @cached_property
    def weights(self) -> Any:
        """The `Family.weight_of` each rating in this process, or 1 for all."""
        return self.likelihood.weight_of({"weight": self.ratings._local.weights})

    def working(self, state: State) -> tuple[Working, np.ndarray, Any]:
        """Return the ratings given their latent variables' means, the scores and noise weights."""
        given = self.scores(state), self.noise_weight(state)
        return self.likelihood.working(state, self.ratings.values, *given), *given

    def expansion(self, state: State) -> Expansion:
        return self.likelihood.expansion(state, *self.working(state))


def _on_shard[M: Model](side: Side, model: M, effects: dict[str, Any]) -> M:
    own = model.on(side)
    vars(own)["effects"] = {x: tuple(y[side.positions] for y in ys) for x, ys in effects.items()}
    return own


def _products(side: Side, users: np.ndarray, items: np.ndarray) -> ByUser:
    return ByUser(side.products(users, items))
