"""What the caller said about a file."""

from collections.abc import Mapping
from dataclasses import dataclass

from bayesmf.data.tables.columns import Column


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of the readers that bear on finding the cells."""

    wanted: Mapping[str, Column]
    header: bool | None
    separator: str | None
    encoding: str
    sheet: str | None
    wide: bool = False
