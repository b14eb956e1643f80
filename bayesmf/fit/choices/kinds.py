"""Every model of choices, by the name under which it is saved."""

import numpy as np
import xarray as xr

from bayesmf.data import Ratings
from bayesmf.errors import DataError
from bayesmf.fit.choices.base import Choices
from bayesmf.fit.choices.ease import DualEase, PrimalEase
from bayesmf.fit.choices.interactions import Interactions
from bayesmf.fit.choices.logit import LogitChoices
from bayesmf.fit.choices.popular import PopularChoices

KINDS: dict[str, type[Choices]] = {
    kind.kind: kind for kind in (LogitChoices, PopularChoices, PrimalEase, DualEase)
}


def restore_choices(tree: xr.DataTree, train: Ratings) -> Choices | None:
    """Return the model of choices of a saved fit, if it has one."""
    if "choices" not in tree.children:
        return None
    if (kind := tree["choices"].attrs["kind"]) not in KINDS:
        raise DataError(f"This bayesmf cannot use choices of the kind {kind!r}. Upgrade bayesmf.")
    choices = KINDS[kind].restore(tree["choices"].to_dataset())
    # A missing or misshapen array should show now, and not in the first list.
    last = np.array([len(train.users) - 1])
    if choices.scores(Interactions.of(train), last).shape != (1, len(train.items)):
        raise ValueError("its choices are not among the items of its ratings")
    return choices
