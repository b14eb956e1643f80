"""A factor model for one set of ratings: its priors and likelihood, joined by the score."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesmf.model.layout import Block, Data, Dims, Layout, Side, State
from bayesmf.model.likelihoods.normal import NormalLikelihood
from bayesmf.model.priors.spreads.base import Prior
from bayesmf.ops import graph
from bayesmf.ops.shards import ByUser, Shard


@dataclass(frozen=True, eq=False)
class Spec:
    """``score = offset + user_bias + item_bias + user_factors . item_factors``.

    The offset and biases are present when ``priors`` covers the biases. This is all that the
    engines see of a model.
    """

    layout: Layout
    priors: tuple[Prior, ...]
    likelihood: NormalLikelihood

    @property
    def has_biases(self) -> bool:
        return any(prior.block.rank is None for prior in self.priors)

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for prior in self.priors for block in prior.blocks()]

    @property
    def _parts(self) -> list[Prior | NormalLikelihood]:
        return [*self.priors, self.likelihood]

    def priors_of(self, side: Side) -> list[Prior]:
        """Return a side's prior on factors, then any on biases."""
        priors = [prior for prior in self.priors if prior.block.side is side]
        return sorted(priors, key=lambda prior: prior.block.rank is None)

    @cached_property
    def coords(self) -> dict[str, Any]:
        factors = np.arange(self.layout.rank)
        ratings = self.layout.ratings
        ids = {"user": ratings.users, "item": ratings.items}
        return ids | {"factor": factors, "other_factor": factors} | self.likelihood.coords()

    @cached_property
    def data(self) -> Data:
        layout = self.layout
        data: Data = {f"{side.name}_index": (("obs",), side.index) for side in layout.sides}
        data["rating_data"] = (("obs",), layout.local.values)
        data |= {"scale_low": ((), layout.low), "scale_span": ((), layout.span)}
        if self.has_biases:
            data |= {"offset_mean": ((), layout.centre), "offset_sd": ((), layout.score_sd)}
        for part in self._parts:
            data |= part.data()
        return data

    @cached_property
    def dims(self) -> Dims:
        """The dims of each variable that has any."""
        dims = {block.name: block.dims for block in self.blocks}
        for part in self._parts:
            dims |= part.dims()
        return dims

    def build(self, extra: Callable[[], Any] | None = None) -> pm.Model:
        """Return the PyMC model. ``extra`` is called inside it, for a term to add to the score."""
        return self._declare(self.data, extra)

    def outline(self) -> pm.Model:
        """Return the same model with only one rating in it, for those who pass data themselves."""
        long = (("obs",), ("pair",))
        return self._declare(
            {name: (dims, x[:1] if dims in long else x) for name, (dims, x) in self.data.items()}
        )

    def _declare(self, data: Data, extra: Callable[[], Any] | None = None) -> pm.Model:
        with pm.Model(coords=self.coords, model=None) as model:
            for name, (dims, value) in data.items():
                pm.Data(name, np.asarray(value), dims=dims or None)
            self.likelihood.declare_noise(model)
            for prior in self.priors:
                prior.declare(model)
            if self.has_biases:
                pm.Normal("offset", model["offset_mean"], model["offset_sd"])
            score = graph.sampled_dot(
                *self.pack(model, pt), model["user_index"], model["item_index"]
            )
            if extra is not None:
                score += pm.Deterministic(
                    "extra_score", extra() + pt.zeros(model["user_index"].shape), dims="obs"
                )
            self.likelihood.declare(model, score)
        model.bayesmf_spec = self
        return model

    def pack(self, values: Any, xp: Any = np) -> tuple[Any, Any]:
        """Return the two matrices whose rows' dot products are the scores.

        Each bias faces a column of ones, so that one pass over the ratings does everything.
        ``values`` is a state, or the PyMC model with ``xp=pytensor.tensor``.
        """
        users, items = values["user_factors"], values["item_factors"]
        if not self.has_biases:
            return users, items
        user_bias = values["user_bias"][:, None]
        item_bias = values["item_bias"][:, None] + values["offset"]
        return (
            xp.concatenate([users, user_bias, xp.ones_like(user_bias)], axis=1),
            xp.concatenate([items, xp.ones_like(item_bias), item_bias], axis=1),
        )

    def noise_evidence(self, state: State) -> np.ndarray:
        """Return the count and the sum of squares that priors tied to the noise add to it."""
        each = [p.noise_evidence(state, p.block.rows(state[p.block.name])) for p in self.priors]
        return np.sum(each, axis=0)

    def scores(self, state: State, dtype: type = float) -> np.ndarray:
        """Return the score of each training rating."""
        users, items = (matrix.astype(dtype, copy=False) for matrix in self.pack(state))
        return self.layout.shards.fill(Shard.sampled, dtype, users=ByUser(users), items=items)


def spec_of(model: pm.Model) -> Spec | None:
    """Return the spec whose `Spec.build` made this model."""
    return getattr(model, "bayesmf_spec", None)
