"""What the caller said about a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike

from bayesmf.data.tables.columns import Column, Columns, listed
from bayesmf.errors import DataError

type Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


@dataclass(frozen=True)
class Options:
    """The options of the readers that bear on finding the cells."""

    wanted: Mapping[str, Column]
    header: bool | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    context: Columns = ()
    categories: Columns = ()
    items: list[Column] | None = None
    wide: bool = False
    skip: bool = False
    skipped: list[str] = field(default_factory=list)

    @property
    def covariates(self) -> list[Column]:
        """The columns that are wanted as context, of either kind."""
        return listed(self.context) + listed(self.categories)

    @property
    def features(self) -> bool:
        """Whether each row describes one id."""
        return "id" in self.wanted

    @property
    def needed(self) -> int:
        """The fewest fields that a row can have."""
        return 3 if {"user", "rating"} <= self.wanted.keys() and not self.wide else 2

    def reject(self, cause: str, cure: str, rows: int = 1) -> None:
        """Refuse damaged rows, or note the cause for each if they are to be skipped."""
        if not self.skip:
            skip = " To leave such rows out, pass {bad_rows:'skip'}." * ("rating" in self.wanted)
            raise DataError(cause, cure + skip) from None
        self.skipped.extend([cause] * rows)
