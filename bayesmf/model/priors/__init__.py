"""The priors on a block's rows: Gaussians, or mixtures of them, around any mean functions."""

from bayesmf.model.priors import activity, independent, multivariate  # noqa: F401  (to be loaded)
