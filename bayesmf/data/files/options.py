"""What the caller said about a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bayesmf.data.tables.columns import Column
from bayesmf.errors import DataError


@dataclass(frozen=True)
class Options:
    """The options of the readers that bear on finding the cells."""

    wanted: Mapping[str, Column]
    header: bool | None
    separator: str | None
    encoding: str
    sheet: str | None
    items: list[Column] | None = None
    wide: bool = False
    skip: bool = False
    skipped: list[str] = field(default_factory=list)

    def reject(self, cause: str, cure: str, rows: int = 1) -> None:
        """Refuse damaged rows, or note the cause for each if they are to be skipped."""
        if not self.skip:
            skip = " To leave such rows out, pass {bad_rows:'skip'}." * ("rating" in self.wanted)
            raise DataError(cause, cure + skip) from None
        self.skipped.extend([cause] * rows)
