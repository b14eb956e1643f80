"""numba kernels, and the PyTensor Ops around them: the loops over ratings.

``kernels.products`` and the like load on first use, so that a saved fit needs no compiler.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["graph", "groups", "products"])
