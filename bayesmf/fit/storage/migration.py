"""Bring a tree in format 1 up to format 2."""

import xarray as xr

from bayesmf.model.blocks import SIDES
from bayesmf.model.description import Description
from bayesmf.model.likelihoods.normal import Normal
from bayesmf.model.likelihoods.ordinal import Ordinal
from bayesmf.model.links import Link
from bayesmf.model.priors.means.history import History
from bayesmf.model.score import Score
from bayesmf.model.terms.base import Term
from bayesmf.model.terms.rows import Bias, Interaction, Offset


def from_format_1(tree: xr.DataTree) -> None:
    """Describe each factor model by the variables and attributes that it has, in place."""
    tree.attrs["estimate"] = "point" if "error_sd" in tree.attrs else "posterior"
    for node in tree.subtree:
        if "population" in node.children:
            description = implied(node["posterior"].to_dataset(), node["population"].attrs)
            node["population"].attrs |= description.to_dataset().attrs


def implied(posterior: xr.Dataset, attrs: dict) -> Description:
    terms: list[Term] = (
        [Interaction(posterior.sizes["factor"])] if "factor" in posterior.sizes else []
    )
    terms += [Bias(side) for side in SIDES if f"{side}_bias" in posterior]
    terms += [Offset()] if "offset" in posterior else []
    return Description(
        Score(tuple(terms)),
        Link(attrs["link"], float(attrs["low"]), float(attrs["span"])),
        Ordinal(levels=tuple(attrs["levels"])) if "cutpoints" in posterior else Normal(),
        {
            name.removesuffix("_history_power"): [History(power)]
            for name, power in attrs.items()
            if name.endswith("_history_power")
        },
    )
