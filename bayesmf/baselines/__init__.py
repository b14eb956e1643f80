"""Simpler models to compare with. Each has a ``fit`` that returns the usual `Fit`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayesmf.baselines.margin import MaxMargin as MaxMargin
    from bayesmf.baselines.rbm import RBM as RBM
    from bayesmf.baselines.simple import EASE as EASE
    from bayesmf.baselines.simple import Biases as Biases
    from bayesmf.baselines.simple import GlobalMean as GlobalMean
    from bayesmf.baselines.simple import ItemMean as ItemMean
    from bayesmf.baselines.simple import Popular as Popular
    from bayesmf.baselines.text import MFMSR as MFMSR
    from bayesmf.baselines.text import ConvMF as ConvMF
    from bayesmf.completion import SVT as SVT
    from bayesmf.completion import WNNM as WNNM
    from bayesmf.presets.pmf import SVD as SVD

# Each loads on first use, since some import PyMC, which takes longer than most of these fits.
_HOMES = {
    **dict.fromkeys(["GlobalMean", "ItemMean", "Biases", "Popular", "EASE"], "baselines.simple"),
    **dict.fromkeys(["SVT", "WNNM"], "completion"),
    **dict.fromkeys(["ConvMF", "MFMSR"], "baselines.text"),
    "MaxMargin": "baselines.margin",
    "RBM": "baselines.rbm",
    "SVD": "presets.pmf",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> type:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"bayesmf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
