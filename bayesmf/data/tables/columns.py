"""Which column of a table holds the users, the items, the ratings and the times."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from bayesmf.errors import DataError

type Column = str | int | None
type Columns = str | int | Sequence[str | int]

_USERS = "user customer cust reviewer member rater person visitor account reader client"
_ITEMS = "item movie film product book anime song track artist business joke game recipe article"


def _id_names(nouns: str) -> set[str]:
    return {noun + end for noun in nouns.split() for end in ("id", "", "s", "no", "number")}


# For each role, groups of names. A group counts only when no name of an earlier one is present.
_NAMES: dict[str, tuple[set[str], ...]] = {
    "user": (_id_names(_USERS) | {"uid"}, {"username", "reviewername", "customername"}),
    "item": (
        _id_names(_ITEMS) | {"iid"},
        {"isbn", "asin", "sku"},
        {"title", "itemname", "movietitle", "booktitle", "productname", "parentasin"},
    ),
    "rating": (
        {"rating", "ratings", "bookrating", "userrating", "starrating", "stars", "overall"},
        {"myrating", "yourrating", "myscore"},
        {"score", "reviewscore", "rate", "grade", "value", "vote"},
    ),
    "time": (
        {"time", "timestamp", "unixreviewtime", "ratedat", "ratingtimestamp"},
        {"date", "datetime", "ts", "createdat", "reviewdate", "ratingdate"},
    ),
}
_NAMES["id"] = (
    {noun + "id" for noun in ["", "u", "i", *_USERS.split(), *_ITEMS.split()]},
    {"user", "customer", "item", "movie", "film", "product", "isbn", "asin", "sku"},
)
_WIDE = " If each column is an item, read the file with {layout:'wide'} or use Ratings.from_dense."
PAIRS = " Read clicks or purchases, which have no ratings, with read_pairs or a command's --pairs."


@lru_cache(maxsize=2**16, typed=True)
def simplify(name: object) -> str:
    """Reduce a column name to what matters: "User-ID " and "user_id:token" are one name."""
    return re.sub(r":(token|float|int|string)$|[\W_]", "", str(name)).casefold()


def candidates(names: Sequence[object], role: str, given: Column = None) -> list[int]:
    """Return the positions of the columns that could have this role."""
    if isinstance(given, int):
        return [given] if 0 <= given < len(names) else []
    if given is not None and given in names:
        return [i for i, name in enumerate(names) if name == given]
    for accepted in _NAMES.get(role, ()) if given is None else [{simplify(given)}]:
        if found := [i for i, name in enumerate(names) if simplify(name) in accepted]:
            return found
    return []


def find(names: Sequence[object], wanted: Mapping[str, Column], source: str) -> dict[str, int]:
    """Return the position of each wanted role. Only the time may be absent.

    Columns named 0, 1, 2... have no names, and are taken as user, item and rating.
    """
    unnamed = list(names) == list(range(len(names)))
    shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    found: dict[str, int] = {}
    for position, (role, given) in enumerate(wanted.items()):
        if given is False:  # the caller wants no times
            continue
        by_order = unnamed and given is None and role != "time"
        matches = candidates(names, role, position if by_order else given)
        if len(matches) == 1:
            found[role] = matches[0]
        elif role != "time" or given is not None:
            cause = f"no {role} column" if given is None else f"no column {given!r}"
            if matches:
                cause = f"{len(matches)} columns that could be the {role}"
            raise DataError(
                f"{source} has {cause}. Its columns are {shown}.",
                f"Pass {{{role}}} with a name, or a position counted from 0."
                + (_WIDE if role != "time" and "rating" in wanted and not matches else "")
                + (PAIRS if role == "rating" and given is None and not matches else ""),
            )
    for role, position in found.items():
        if (first := next(r for r in found if found[r] == position)) != role:
            raise DataError(
                f"{source}: column {names[position]!r} cannot be both the {first} and the {role}.",
                f"Pass both {{{first}}} and {{{role}}}.",
            )
    return found


def find_all(
    names: Sequence[object], wanted: Sequence[Column], role: str, source: str
) -> list[int]:
    """Return the position of each of several columns that share a role."""
    known: dict[object, int] = {name: n for n, name in enumerate(names) if isinstance(name, str)}
    return [known.get(x) or find(names, {role: x}, source)[role] for x in wanted]


def listed(given: Any) -> list[Any]:
    """Return none, one or several columns as a list."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def has_ids(names: Sequence[object], wanted: Mapping[str, Column]) -> bool:
    """Tell whether some column could be the user, and some the item."""
    return all(candidates(names, role, wanted.get(role)) for role in ("user", "item"))
