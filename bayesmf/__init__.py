"""Bayesian matrix factorization for ratings.

`Ratings` are checked once and never change, a model is a small immutable description, and a
`Fit` is what any model returns. Names load on first use, so that opening a saved model does not
import PyMC. ``__init__.pyi`` lists them.
"""

import lazy_loader as _lazy_loader

from bayesmf.runtime import prepare_caches as _prepare_caches

_prepare_caches()
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
