"""Find each item's description among the features of the training ratings."""

from dataclasses import replace

from bayesmf.data import Ratings, features, ids
from bayesmf.data.tables.lists import words
from bayesmf.errors import DataError


def described(train: Ratings, column: str | None) -> tuple[Ratings, list[list[str]]]:
    """Return the ratings with every item of their feature table, and each item's words."""
    table = train.item_features
    if table is None:
        raise DataError(
            "This model reads the items' descriptions, and the ratings have no item features. "
            "Add them with with_features(items=...), or with --item-features and --text."
        )
    kinds = {str(name): features.kind(table[name]) for name in table}
    lists = [name for name, kind in kinds.items() if kind == "tags"]
    usable = [name for name, kind in kinds.items() if kind in ("tags", "category")]
    if not usable:
        raise DataError("No item feature holds text. Add a column of descriptions.")
    if column is None and len(likely := lists or usable) == 1:
        (column,) = likely
    if column not in usable:
        cause = f"No item feature named {column!r} holds text."
        if column is None:
            cause = "Several item features could be the descriptions."
        raise DataError(cause, f"Set the model's text to one of {', '.join(map(repr, usable))}.")
    items = ids.extend(train.items, table.index)
    cells = features.rows_for(table[[column]], items)[column]
    texts = [x if isinstance(x, list) else [] for x in (cells if column in lists else words(cells))]
    if not any(texts[at] for at in train._counts["item"].nonzero()[0]):
        raise DataError(
            f"No rated item has any text in the feature {column!r}. "
            "Are the features' ids written another way?"
        )
    return replace(train, items=items), texts
