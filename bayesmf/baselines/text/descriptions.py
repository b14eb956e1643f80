"""Find each item's description among the features of the training ratings."""

import numpy as np

from bayesmf.data import Ratings, features, ids, splits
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
    items = ids.extend(train.items, table.index).sort_values()
    same = np.arange(len(train.users), dtype=np.int32)
    train = splits.renumber(train, train.users, same, items, ids.locate(items, train.items))
    cells = features.rows_for(table[[column]], items)[column]
    texts = cells.tolist() if column in lists else words(cells)
    return train, [text if isinstance(text, list) else [] for text in texts]
