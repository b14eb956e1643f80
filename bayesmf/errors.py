"""The errors and warnings that bayesmf raises on purpose."""

import warnings
from pathlib import Path


class DataError(ValueError):
    """Input that cannot be used. The message names the cause, the place and the cure."""


class FitError(RuntimeError):
    """A fit broke down and has no usable result."""


class FitWarning(UserWarning):
    """A fit has a result, but it collapsed, did not converge or was interrupted."""


class DataWarning(UserWarning):
    """Input was usable but looks like a mistake, such as ids that are all unknown."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's own line, however deep in the package the cause lies."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parent),))
