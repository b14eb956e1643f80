"""A `Spec` as a PyMC model."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesmf.model.blocks import SIDES
from bayesmf.model.links import Link
from bayesmf.model.listing import listing
from bayesmf.model.part import Data
from bayesmf.model.spec import Spec
from bayesmf.ops.graph import sampled_dot
from bayesmf.runtime.progress import double_precision

CHECKSUM = "structure_checksum"
"""Data that no variable reads. It reaches any trace, and tells which model that is of."""


class _Model(pm.Model):
    def __repr__(self) -> str:
        spec = spec_of(self)
        if spec is None:
            return super().__repr__()
        return listing(spec.with_data({x: self[x].get_value()[()] for x in spec.data}), self)


def checksum(spec: Spec, *, extra: bool) -> int:
    spreads = [type(spread).__name__ for prior in spec.priors for spread in prior.spreads]
    return zlib.crc32(f"{spec.description.to_dataset().attrs}{spreads}{extra}".encode()) >> 1


def build(spec: Spec, extra: Callable[[], Any] | None = None) -> pm.Model:
    """Return the PyMC model. ``extra`` is called inside it, for a term to add to the score."""
    data = spec.data | {CHECKSUM: ((), checksum(spec, extra=extra is not None))}
    model = _declare(spec, data, extra)
    del model._repr_latex_  # so that a notebook shows the repr, which has the numbers
    for variable in model.data_vars:
        variable.tag.bayesmf_spec = spec  # unlike the model's attributes, this survives a copy
    return model


def spec_of(model: pm.Model) -> Spec | None:
    """Return the spec from which this model, or the one that it was copied from, was built."""
    return next(
        (x.tag.bayesmf_spec for x in model.data_vars if "bayesmf_spec" in vars(x.tag)), None
    )


def outline(spec: Spec, extra: Callable[[], Any] | None = None) -> pm.Model:
    """Return the same model with only one rating in it, for those who pass data themselves."""
    long = (("obs",), ("pair",))
    data = {name: (dims, x[:1] if dims in long else x) for name, (dims, x) in spec.data.items()}
    return _declare(spec, data, extra)


def location(spec: Spec, model: pm.Model) -> Any:
    """Return the link of each rating's score."""
    halves = (spec.score.packed(side, model, pt) for side in SIDES)
    score = sampled_dot(*halves, model["user_index"], model["item_index"])
    for name in spec.effects:
        score += model[name][model[f"{name}_index"]] * model[f"{name}_value"]
    if "extra_score" in model:
        score += model["extra_score"]
    return Link(spec.layout.link.name, model["scale_low"], model["scale_span"])(score)


def _declare(spec: Spec, data: Data, extra: Callable[[], Any] | None = None) -> pm.Model:
    with double_precision, _Model(coords=spec.coords, model=None) as model:
        for name, (dims, value) in data.items():
            pm.Data(name, np.asarray(value), dims=dims or None)
        sd = spec.noise.declare(model)
        for prior in spec.priors:
            prior.declare(model)
        if spec.score.has_levels:
            pm.Normal("offset", model["offset_mean"], model["offset_sd"])
        if extra is not None:
            pm.Deterministic(
                "extra_score", extra() + pt.zeros_like(model["rating_data"]), dims="obs"
            )
        observed = {"observed": model["rating_data"], "dims": "obs"}
        spec.likelihood.declare(model, location(spec, model), sd, **observed)
    return model
