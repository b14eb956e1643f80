"""Ratings that were checked once and never change."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, Self

import numpy as np
import pandas as pd

from bayesmf.data import checks, features, ids, splits
from bayesmf.data.checks import Duplicates, Marker
from bayesmf.data.levels import ANY_SCALE, Scale
from bayesmf.data.table import (
    ColumnKey,
    ColumnKeys,
    Table,
    dense_table,
    is_dask,
    select,
    sparse_table,
    to_pandas,
)
from bayesmf.distributed import Parts, cluster, fields, joined, refuse
from bayesmf.errors import DataError, DataWarning, warn


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ratings(splits.RatingArrays):
    """Ratings of items by users, at most one for each pair, or else pairs alone.

    Make them with `read_ratings`, `from_frame`, `from_pairs`, `from_sparse`, `from_dense` or
    `from_dask`, which check their input. The constructor checks nothing.

    Attributes
    ----------
    users, items : pandas.Index
        Your own ids, as integers or as text. They are sorted, or in a matrix's own order.
    user_index, item_index : ndarray of int32
        Each rating's position in ``users`` and ``items``, in the order of the input.
    values : ndarray of float64
        The ratings, in your own units.
    scale : tuple of float
        The one that was given, or else the lowest and the highest rating.
    times : ndarray or None
        When each rating was given, as numbers or as ``datetime64``. NaN or NaT is a gap.
    weights : ndarray or None
        How many times each rating counts.
    withheld_user_index, withheld_item_index : ndarray of int32
        Pairs known to be rated, whose values are unknown.
    context : dict of ndarray
        Covariates of each rating, by name: floats, or text for a category.
    user_features, item_features : DataFrame or None
        The tables that `with_features` was given.
    source_columns : dict
        The name or position of the column that each of user, item, rating and time came from.

    Examples
    --------
    >>> Ratings.from_frame([("ann", "up", 5), ("ann", "jaws", 2), ("bo", "up", 4)])
    <Ratings: 3 from 2 users on 2 items, scale 2 to 5>
    """

    def __new__(cls, *given: Any, **_: Any) -> Self:
        if given and cls is Ratings:
            raise DataError("To make Ratings of a table or a list, call Ratings.from_frame.")
        return super().__new__(cls)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        user: ColumnKey = None,
        item: ColumnKey = None,
        rating: ColumnKey = None,
        time: ColumnKey = None,
        weight: ColumnKey = None,
        context: ColumnKeys = (),
        scale: Scale | None = None,
        duplicates: Duplicates = "error",
        missing: Marker = None,
        unrated: Marker = None,
    ) -> Ratings:
        """Make ratings from a table with a row for each rating.

        Parameters
        ----------
        frame : table or list of tuples
            A pandas, Polars or Arrow table, or a list of ``(user, item, rating)``.
        user, item, rating, time : str or int, optional
            A column's name, or its position from 0. Usual names are found without these, and
            ``time=False`` leaves the times out.
        weight : str or int, optional
            A column of how many times each rating counts: its number of replicates, or one over
            its squared error. Its noise's variance is divided by that.
        context : list of str or int
            Columns that describe each rating, such as a device or a price. A numeric one is a
            number, and a text or categorical one is a category. Gaps are allowed.
        scale : tuple of float, optional
            The lowest and highest possible rating. By default the data's own extremes are bounds
            only for levels, or where ratings pile up at them.
        duplicates : {"error", "first", "last", "mean"}
            What to do when a user rates an item twice. First and last go by row order. A mean
            of weighted ratings has the sum of their weights.
        missing : float or str, optional
            A marker for a gap, such as 0, "NA", or "" for empty cells. Such rows are left out.
        unrated : float or str, optional
            A marker for "seen, but not rated", such as -1. Such rows become withheld pairs.

        Returns
        -------
        Ratings

        Raises
        ------
        DataError
            For an empty id, a rating that is not a finite number or is outside ``scale``, a
            repeated pair, or ratings that do not vary when no ``scale`` is given.
        """
        wanted = {"user": user, "item": item, "rating": rating, "time": time}
        wanted |= {} if weight is None else {"weight": weight}
        table = select(to_pandas(frame, "(user, item, rating)"), wanted, context=context)
        return cls._checked(checks.without(table, missing), scale, duplicates, unrated)

    @classmethod
    def from_pairs(
        cls, frame: Any, *, user: ColumnKey = None, item: ColumnKey = None, time: ColumnKey = None
    ) -> Ratings:
        """Make pairs alone, such as clicks or purchases, from a table with a row for each.

        Every row is kept, so a pair may repeat, and a `Recommender` learns from how often it does.
        They are held as ratings of 1, and so split and take features as ratings do.

        Parameters
        ----------
        frame : table or list of tuples
            Such as from `read_pairs`, or a list of ``(user, item)``.
        user, item, time
            As in `from_frame`. Other columns are not read.

        Returns
        -------
        Ratings

        Raises
        ------
        DataError
            If a column such as ``clicked`` marks some rows as not chosen.

        Examples
        --------
        >>> Ratings.from_pairs([("ann", "tea"), ("ann", "tea"), ("bo", "jam")])
        <Ratings: 3 pairs from 2 users on 2 items>
        """
        frame = to_pandas(frame, "(user, item)")
        table = select(frame, {"user": user, "item": item, "time": time})
        checks.all_chosen(frame, table)
        return cls._checked(table, (0, 1), "error")

    @classmethod
    def _checked(
        cls, table: Table, scale: Scale | None, duplicates: Duplicates, unrated: Marker = None
    ) -> Ratings:
        if unrated is None:
            return cls(**checks.check(table, scale, duplicates))
        seen = checks.marked(table, unrated)
        pairs = checks.pairs(table.take(seen))
        return cls._checked(table.take(~seen), scale, duplicates).with_withheld(pairs)

    @classmethod
    def from_sparse(
        cls,
        matrix: Any,
        *,
        users: Any = None,
        items: Any = None,
        scale: Scale | None = None,
        duplicates: Duplicates = "error",
    ) -> Ratings:
        """Make ratings from the stored entries of a sparse matrix. A stored 0 is a rating.

        Parameters
        ----------
        matrix : scipy.sparse array or matrix
            A row for each user and a column for each item.
        users, items : sequence, optional
            The ids of the rows and of the columns; by default 0, 1, 2...
        scale, duplicates
            As in `from_frame`.

        Returns
        -------
        Ratings
        """
        return cls._checked(sparse_table(matrix, users, items), scale, duplicates)

    @classmethod
    def from_dense(
        cls,
        matrix: Any,
        *,
        users: Any = None,
        items: Any = None,
        missing: float | None = None,
        scale: Scale | None = None,
        weight: Any = None,
    ) -> Ratings:
        """Make ratings from a matrix in which NaN marks a gap. A 0 is a rating.

        Rows and columns keep their order, rated or not, so that `Fit.to_dense` lines up with it.

        Parameters
        ----------
        matrix : array_like or pandas.DataFrame
            A row for each user and a column for each item.
        users, items : sequence, optional
            The ids of the rows and of the columns; by default a DataFrame's labels, or 0, 1, 2...
        missing : float, optional
            A value that also marks a gap, such as 0 or 99.
        scale
            As in `from_frame`.
        weight : array_like, optional
            A matrix of the same shape, with each cell's weight. See `from_frame`.

        Returns
        -------
        Ratings
        """
        table, at = dense_table(matrix, users, items)
        if weight is not None:
            if np.shape(weight) != np.shape(matrix):
                raise DataError(f"weight must have the matrix's shape, {np.shape(matrix)}.")
            if isinstance(weight, pd.DataFrame) and isinstance(matrix, pd.DataFrame):
                weight = weight.reindex_like(matrix)
            table = table.assign(weight=pd.Series(np.asarray(weight)[at]))
        return cls._checked(checks.without(table, missing), scale, "error")

    @staticmethod
    def from_dask(
        frame: Any,
        *,
        user: ColumnKey = None,
        item: ColumnKey = None,
        rating: ColumnKey = None,
        scale: Scale | None = None,
        duplicates: Duplicates = "error",
        client: Any = None,
    ) -> Ratings:
        """Shard a Dask table by user, and keep the ratings on the cluster's workers.

        The result can be described, and given `with_withheld` pairs. The four PMF models and
        `Recommender` can ``fit`` and ``sample`` it. Anything else raises a `DataError`. It needs
        the extra ``dask``.

        Parameters
        ----------
        frame : dask.dataframe.DataFrame
            Such as from ``read_parquet``, in any order. It is read twice, and again if a worker
            dies, so its files must stay as they are.
        user, item, rating, scale, duplicates
            As in `from_frame`.
        client : dask.distributed.Client, optional
            By default, the current one.

        Returns
        -------
        Ratings
        """
        if not is_dask(frame):
            raise DataError(
                f"from_dask needs a Dask DataFrame, not a {type(frame).__name__}. Make one with "
                "dask.dataframe.read_parquet; the extra bayesmf[dask] installs Dask."
            )
        from bayesmf.distributed.shuffle import shard

        wanted = {"user": user, "item": item, "rating": rating}
        return ShardedRatings(*shard(frame, wanted, scale, duplicates, client))

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each rating, with user, item, rating, any time, weight and context."""
        rating = {"rating": self.values} if self.scale[0] < self.scale[1] else {}
        others = pd.DataFrame(rating | self._columns)
        return pd.concat([as_pairs(self), others], axis=1)

    def describe(self) -> pd.Series:
        """Return what was understood: counts, the scale, the spread, the times and the columns."""
        facts = {
            "ratings": len(self),
            "users": len(self.users),
            "items": len(self.items),
            "withheld": int(self._withheld_counts["item"].sum()),
            "density": len(self) / (len(self.users) * len(self.items)),
            "scale": self.scale,
            "mean": self._mean,
            "sd": self._sd,
        }
        for role, index in (("user", self.users), ("item", self.items)):
            facts[f"{role}_ids"] = "integer" if index.dtype.kind == "i" else "text"
            facts[f"median_per_{role}"] = np.median(self._counts[role])
        facts["distinct_values"] = len(self._distinct_values)
        if self.times is not None:
            known = self.times[pd.notna(self.times)]
            facts |= {"first_time": known.min(), "last_time": known.max()}
            if len(known) < len(self):
                facts["without_time"] = len(self) - len(known)
        if self.context:
            facts["context"] = {
                name: "category" if x.dtype == object else "number"
                for name, x in self.context.items()
            }
        for side in ("user", "item"):
            if (table := self._features(side)) is not None:
                facts[f"{side}_features"] = {name: features.kind(x) for name, x in table.items()}
        facts |= {f"{role}_column": name for role, name in self.source_columns.items()}
        return pd.Series(facts, dtype=object)

    def split(
        self,
        test_size: float = 0.2,
        *,
        seed: int | None = 0,
        by: Literal["random", "user", "time", "user_time"] = "random",
    ) -> tuple[Ratings, Ratings]:
        """Split into a train and a test part.

        Parameters
        ----------
        test_size : float
            The share to hold out.
        seed : int or None
            The same seed gives the same parts.
        by : {"random", "user", "time", "user_time"}
            Hold out ratings at random; that share of each user's ratings, leaving each user at
            least one; the latest ratings; or that share of each user's, taking their latest. The
            seed breaks ties in time, and a rating with no time stays in ``train``.

        Returns
        -------
        train, test : Ratings
            Both keep the scale and the row order. Withheld pairs go with ``train``.

        Warns
        -----
        DataWarning
            If most test ratings have a user or an item that ``train`` lacks.
        """
        return splits.split(self, test_size, seed, by)

    def hold_out(self, pairs: Any) -> tuple[Ratings, Ratings]:
        """Split off the ratings of given pairs, such as the Netflix Prize's probe set.

        Parameters
        ----------
        pairs : Ratings, table or list of tuples
            Users and items. Each pair must have a rating here.

        Returns
        -------
        train, test : Ratings
            The other ratings and those of ``pairs``, as from `split`.
        """
        return splits.hold_out(self, as_pairs(pairs))

    def with_withheld(self, pairs: Any) -> Ratings:
        """Return these ratings with more pairs known to be rated, whose values are unknown.

        Parameters
        ----------
        pairs : Ratings, table or list of tuples
            Users and items, which may be new. A pair that is already rated or withheld adds
            nothing. Ratings from `from_dask` also take a Dask table.

        Returns
        -------
        Ratings
        """
        pairs = as_pairs(pairs)
        users, items = ids.extend(self.users, pairs["user"]), ids.extend(self.items, pairs["item"])
        if self.users.is_monotonic_increasing and self.items.is_monotonic_increasing:
            users, items = users.sort_values(), items.sort_values()
        wider = splits.renumber(
            self, users, ids.locate(users, self.users), items, ids.locate(items, self.items)
        )
        user_index = np.append(wider.withheld_user_index, ids.locate(users, pairs["user"]))
        item_index = np.append(wider.withheld_item_index, ids.locate(items, pairs["item"]))
        keys = pd.Index(ids.pair_keys(user_index, item_index))
        new = ~keys.duplicated() & ~keys.isin(ids.pair_keys(wider.user_index, wider.item_index))
        return replace(
            wider, withheld_user_index=user_index[new], withheld_item_index=item_index[new]
        )

    def with_features(self, *, users: Any = None, items: Any = None) -> Ratings:
        """Return these ratings with what is known about their users or items.

        The four PMF models and `Recommender` learn from every column. Ids that are only in a table
        can be predicted and recommended too.

        Parameters
        ----------
        users, items : DataFrame, optional
            Indexed by id, as from `read_features`. A column of numbers or dates is a number, one
            of text is a category, one of lists of labels is tags or a bag of words, and one of
            equally long arrays is an embedding. Gaps are allowed. It replaces any earlier table.

        Returns
        -------
        Ratings

        Warns
        -----
        DataWarning
            If none of a table's ids is in the ratings.

        Raises
        ------
        DataError
            If the table's ids, or the ratings', have lost the leading zeros that the others have.

        Examples
        --------
        >>> films = pd.DataFrame({"year": [2009, 1975]}, index=["up", "jaws"])
        >>> ratings = Ratings.from_frame([("ann", "up", 5), ("ann", "jaws", 2)])
        >>> ratings.with_features(items=films).item_features["year"].to_dict()
        {'up': 2009.0, 'jaws': 1975.0}
        """
        if self._local is not self:
            refuse("Adding features", "Use ratings that are in memory.")
        tables: dict[str, Any] = {}
        for side, given, known in (("user", users, self.users), ("item", items, self.items)):
            if given is not None:
                tables[f"{side}_features"] = table = features.checked(given, side, known)
                features.warn_if_unmatched(table, side, known)
        return replace(self, **tables)

    @property
    def _local(self) -> Ratings:
        """The ratings that are in this process: all, or a sample of sharded ones."""
        return self

    def __repr__(self) -> str:
        return f"<{self._headline()}>"

    def _repr_html_(self) -> str:
        head = splits.take(self, np.arange(min(5, len(self))), compact=False).to_frame()
        # These classes stop notebooks from typesetting an id such as $x$.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{self._headline()}</p>'
            f"{head.to_html(index=False, border=0).replace('$', '<span>$</span>')}</div>"
        )

    def _headline(self) -> str:
        withheld = self._withheld_counts["item"].sum()
        alone = self.scale[0] == self.scale[1]
        return (
            f"Ratings: {len(self):,}{' pairs' * alone} from {len(self.users):,} users on "
            f"{len(self.items):,} items"
            + f", scale {self.scale[0]:g} to {self.scale[1]:g}" * (not alone)
            + (f", {withheld:,} withheld" if withheld else "")
        )


class ShardedRatings(Ratings):
    """What `Ratings.from_dask` returns. Asking for an array of all the ratings is an error.

    ``sample`` has the fields of a few thousand of them, with all the ids. ``facts`` are those that
    other ratings work out from their arrays.
    """

    def __init__(self, sample: dict[str, Any], parts: Parts, facts: dict[str, Any]) -> None:
        self._sample, self.parts = Ratings(**sample), parts
        vars(self).update(vars(self._sample), **{f"_{name}": x for name, x in facts.items()})

    def _elsewhere(self) -> NoReturn:
        refuse(
            "This",
            "They stay on the workers, and can only be fitted or sampled, by a PMF model or a "
            "Recommender. For anything else, use Ratings.from_frame(frame.compute()) on a "
            "part of the Dask table that fits in memory.",
        )

    user_index = item_index = values = property(_elsewhere)

    def _withheld(self) -> np.ndarray:
        return self._elsewhere() if self._withheld_counts["item"].any() else np.empty(0, np.int32)

    withheld_user_index = withheld_item_index = property(_withheld)

    @property
    def _local(self) -> Ratings:
        return self._sample

    def of_some_users(self, pairs: int, rng: np.random.Generator) -> Ratings:
        """Fetch all that random users have, up to about so many pairs. All items stay."""
        order = rng.permutation(len(self.users))
        sizes = (self._counts["user"] + self._withheld_counts["user"])[order]
        users = np.sort(order[sizes.cumsum() - sizes < pairs])
        part = joined(cluster.gather(self.parts.request(users)))
        part = part._replace(user_index=users.searchsorted(part.user_index).astype(np.int32))
        return replace(self._sample, users=self.users[users], **fields(*part.apart()))

    def describe(self) -> pd.Series:
        facts = dict(super().describe().drop("distinct_values"), shards=len(self.parts.runs))
        return pd.Series(facts, dtype=object)

    def split(self, *_: Any, **__: Any) -> NoReturn:
        refuse("Splitting", "Split the Dask table first, as with its random_split.")

    hold_out = split

    def with_withheld(self, pairs: Any) -> Ratings:
        reshard = self.parts.reached().reshard
        return ShardedRatings(*reshard(pairs if is_dask(pairs) else as_pairs(pairs)))

    def __len__(self) -> int:
        return int(self._counts["item"].sum())

    def _repr_html_(self) -> str:
        return f"<p>{self._headline()}</p>"

    def _headline(self) -> str:
        count = len(self.parts.runs)
        return f"{super()._headline()}, in {count:,} shard{'s' * (count > 1)}"


def as_ratings(data: Any, *, scale: Scale | None = None, context: Collection[str] = ()) -> Ratings:
    """Pass `Ratings` through, and convert a table, with whatever it has of this ``context``."""
    if not isinstance(data, Ratings):
        try:
            frame = to_pandas(data, "(user, item, rating)")
            if scale is None and "weight" in frame:
                cure = "To weigh the ratings, pass Ratings.from_frame(table, weight='weight')."
                warn("The table's column 'weight' is not used.", DataWarning, cure)
            present = [name for name in context if name in frame]
            return Ratings.from_frame(frame, scale=scale, context=present)
        except DataError as error:
            if not error.options:
                raise
            if isinstance(data, list | tuple) and len(frame.columns) < 3:
                raise DataError("Each entry needs a rating: [(user, item, rating), ...].") from None
            where = " That is an option of Ratings.from_frame: convert the table with it first."
            raise DataError(error.cause, error.cure + where) from None
    _ = data.values  # sharded ratings refuse here, before any work is done
    return data


def as_new_ratings(data: Any, context: Collection[str] = ()) -> Ratings:
    """Like `as_ratings`, for a fit that exists: they need not vary, and the caller judges range."""
    return as_ratings(data, scale=ANY_SCALE, context=context)


def as_pairs(pairs: Any) -> pd.DataFrame:
    """Return the columns user and item, with the caller's values, order and index."""
    if isinstance(pairs, Ratings):
        users, items = pairs.users[pairs.user_index], pairs.items[pairs.item_index]
        return pd.DataFrame({"user": users, "item": items})
    frame = to_pandas(pairs, "(user, item)")
    try:
        table = select(frame, {"user": None, "item": None})
    except DataError as error:  # its advice is an option that the caller does not have
        raise DataError(error.cause, "Name the two columns 'user' and 'item'.") from None
    for role in table.columns:
        checks.id_column(table, role)
    return pd.DataFrame(table.columns)
