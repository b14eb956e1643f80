"""The errors and warnings that bayesmf raises on purpose."""


class DataError(ValueError):
    """Input that cannot be used. The message names the cause, the place and the cure."""


class FitError(RuntimeError):
    """A fit broke down and has no usable result."""


class FitWarning(UserWarning):
    """A fit has a result, but it collapsed, did not converge or was interrupted."""


class DataWarning(UserWarning):
    """Input was usable but looks like a mistake, such as ids that are all unknown."""
