"""Check a Dask table of ratings and regroup it by user, without bringing it to the client.

Every step is a Dask task, so a shard that is lost with its worker is made again from the table.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask import delayed
from distributed import Client

from bayesmf.data import checks, ids
from bayesmf.data.checks import Duplicates
from bayesmf.data.levels import Scale, bounds_of, scale_of
from bayesmf.data.table import ColumnKey, Table, find, has_ids
from bayesmf.distributed import Parts, Triples, cluster, fields, joined
from bayesmf.errors import DataError
from bayesmf.runtime import options

MOST_IN_A_SHARD = 4_000_000
"""This bounds a task's temporaries. Smaller shards would each repeat the items' traffic."""

SAMPLE_SIZE = 5000
_MOST_VALUES = 1000
_SOURCE = "The Dask table"
_ROLES = ["user", "item", "rating"]
# An origin is a partition's number in the high 32 bits and a row's in the low ones.
_ENCODED = {"user": np.int32, "item": np.int32, "rating": np.float64, "origin": np.int64}


class _Survey(NamedTuple):
    """Some partitions' sorted ids, each user's rows, extreme ratings and number of ratings."""

    users: pd.Index
    items: pd.Index
    counts: np.ndarray
    extremes: np.ndarray
    ratings: int


def shard(
    frame: dd.DataFrame,
    wanted: Mapping[str, ColumnKey],
    scale: Scale | None,
    duplicates: Duplicates,
    client: Client | None,
    withheld: Sequence[dd.DataFrame | pd.DataFrame] = (),
) -> tuple[dict[str, Any], Parts, dict[str, Any]]:
    """Return the fields of a sample of the ratings, the parts, and the facts of them all."""
    cluster.check(client)
    options.choice("duplicates", duplicates, checks.DUPLICATES)
    client = client or _current_client()
    partitions = _partitions(frame, wanted)
    partitions += [x for pairs in withheld for x in _partitions_of_pairs(pairs)]

    surveys = [delayed(_survey)(part, k, scale) for k, part in partitions]
    while len(surveys) > 1:
        surveys = [delayed(_merge)(*some) for some in batched(surveys, 8)]
    pending = client.compute(surveys[0])
    if not len((survey := pending.result()).users):
        raise DataError(f"{_SOURCE} holds no ratings.")
    ends = scale_of(Table({}, _SOURCE, _place), survey.extremes, scale)

    cuts = _cuts(survey.counts, threads := cluster.thread_count(client))
    encoded = [delayed(_encode)(part, k, pending) for k, part in partitions]
    meta = pd.DataFrame({name: np.empty(0, dtype) for name, dtype in _ENCODED.items()})
    by_user = dd.from_delayed(encoded, meta).set_index("user", divisions=cuts, shuffle_method="p2p")
    futures = client.compute(
        [
            delayed(_settle)(rows, first, duplicates, pending)
            for rows, first in zip(by_user.to_delayed(), cuts[:-1], strict=True)
        ]
    )
    runs = list(map(slice, cuts, cuts[1:]))
    sample, facts = _describe(futures, runs, survey)
    parts = Parts(
        runs,
        futures,
        lambda x: shard(frame, wanted, scale, duplicates, client, [*withheld, x]),
        threads,
    )
    sample |= {"scale": ends, "_bounds": None if scale else bounds_of(sample["values"], ends)}
    return dict(sample, users=survey.users, items=survey.items), parts, facts


def _partitions_of_pairs(pairs: dd.DataFrame | pd.DataFrame) -> list[tuple[int, Any]]:
    if isinstance(pairs, pd.DataFrame):
        return [(0, delayed(pairs))]
    try:
        return _partitions(pairs, dict.fromkeys(_ROLES[:2]))
    except DataError as error:  # its advice is an option that the caller does not have
        raise DataError(error.cause, "Name the two columns 'user' and 'item'.") from None


def _partitions(frame: dd.DataFrame, wanted: Mapping[str, ColumnKey]) -> list[tuple[int, Any]]:
    """Return each partition's number, and its wanted columns in the order of their roles."""
    if isinstance(frame.index.name, str) and not has_ids(list(frame.columns), wanted):
        frame = frame.assign(**{frame.index.name: frame.index})
    found = find(list(frame.columns), wanted, _SOURCE)
    return list(enumerate(frame[[frame.columns[found[role]] for role in wanted]].to_delayed()))


def _current_client() -> Client:
    try:
        return Client.current()
    except ValueError:
        raise DataError(
            "No Dask client is running. Start one with dask.distributed.Client(), or pass client=."
        ) from None


def _place(origin: int) -> str:
    return f"partition {origin >> 32}, row {origin & 0xFFFFFFFF} (counted from 0)"


def _table(frame: pd.DataFrame, number: int) -> Table:
    named = {role: frame.iloc[:, k] for k, role in enumerate(_ROLES[: frame.shape[1]])}
    return Table(named, _SOURCE, lambda row: _place(number << 32 | row))


def _survey(frame: pd.DataFrame, number: int, scale: Scale | None) -> _Survey:
    table = _table(frame, number)
    (user_index, users), (_, items) = (checks.id_column(table, role) for role in _ROLES[:2])
    extremes, rated = np.empty(0), "rating" in table.columns
    if len(frame) and rated:
        values = checks.rating_column(table)
        extremes = np.array([values.min(), values.max()])
        if scale is not None:
            scale_of(table, values, scale)
    return _Survey(users, items, np.bincount(user_index), extremes, len(frame) * rated)


def _merge(*surveys: _Survey) -> _Survey:
    if not (filled := [survey for survey in surveys if len(survey.users)]):
        return surveys[0]
    users, items, counts, extremes, ratings = zip(*filled, strict=True)
    positions, distinct = ids.encode(users[0].append(list(users[1:])))
    return _Survey(
        distinct,
        ids.encode(items[0].append(list(items[1:])))[1],
        np.bincount(positions, np.concatenate(counts)).astype(np.int64),
        np.unique(np.concatenate(extremes)),
        sum(ratings),
    )


def _cuts(counts: np.ndarray, threads: int) -> list[int]:
    """Return each shard's first user and then the number of users. Threads get equal shares."""
    ends = counts.cumsum()
    shards = threads * -(-ends[-1] // (threads * MOST_IN_A_SHARD))
    firsts = ends.searchsorted(np.arange(shards) * (ends[-1] / shards), side="right")
    return [*np.unique(firsts).tolist(), len(counts)]


def _encode(frame: pd.DataFrame, number: int, survey: _Survey) -> pd.DataFrame:
    table = _table(frame, number)
    rated = len(frame) and "rating" in table.columns
    encoded = {
        "user": ids.locate(survey.users, table.columns["user"]),
        "item": ids.locate(survey.items, table.columns["item"]),
        "rating": checks.rating_column(table) if rated else np.full(len(frame), np.nan),
        "origin": (number << 32) + np.arange(len(frame)),
    }
    if (encoded["user"] < 0).any() or (encoded["item"] < 0).any():
        raise DataError(
            f"{_SOURCE} changed between two readings. Write it to Parquet, and read that."
        )
    return pd.DataFrame(encoded, copy=False)


def _settle(rows: pd.DataFrame, first: int, duplicates: Duplicates, survey: _Survey) -> Triples:
    """Put a shard's rows in an order that the shuffle has no say in, and settle repeated pairs."""
    unrated = rows["rating"].isna().to_numpy()
    rows, pairs = (rows[~unrated] if unrated.any() else rows), rows[unrated]
    order = np.lexsort((rows["origin"], rows.index))
    users = rows.index.to_numpy(np.int32)[order]
    items, values, origins = (rows[name].to_numpy()[order] for name in list(_ENCODED)[1:])
    named = {
        role: pd.Series(pd.Categorical.from_codes(index, known))
        for role, index, known in (("user", users, survey.users), ("item", items, survey.items))
    }
    table = Table(named, "One shard of the Dask table", lambda row: _place(origins[row]))
    repeated = len(users) > 0 and checks.any_repeat(users, items)
    kept, values = checks.settle(table, users, items, values, duplicates, repeated=repeated)
    rated = Triples(users[kept], items[kept], values)
    return joined([rated, _withheld(pairs, rated)]).take(slice(None), -first)


def _withheld(pairs: pd.DataFrame, rated: Triples) -> Triples:
    """Return each of these pairs once, unless it has a rating."""
    users, items = pairs.index.to_numpy(np.int32), pairs["item"].to_numpy()
    keys, rows = np.unique(ids.pair_keys(users, items), return_index=True)
    if len(keys):
        rows = rows[~np.isin(keys, ids.pair_keys(rated.user_index, rated.item_index))]
    return Triples(users[rows], items[rows], np.full(len(rows), np.nan))


def _describe(
    parts: list[Any], runs: list[slice], survey: _Survey
) -> tuple[dict[str, Any], dict[str, Any]]:
    share, items = SAMPLE_SIZE / survey.ratings, len(survey.items)

    def of_each(task: Callable[..., Any], *arguments: Any) -> list[Any]:
        each = zip(parts, runs, strict=True)
        return cluster.gather(
            [cluster.submit(x.client, partial(task, run, *arguments), x) for x, run in each]
        )

    by_user, by_item, means, variances, distinct = zip(*of_each(_digest, items), strict=True)
    sizes = [counts[0].sum() for counts in by_user]
    mean = np.average(means, weights=sizes)
    rated, withheld = (
        {"user": users, "item": items}
        for users, items in zip(np.hstack(by_user), np.sum(by_item, axis=0), strict=True)
    )
    return fields(*joined(of_each(_sample, share, rated["item"] == 0)).apart()), {
        "counts": rated,
        "withheld_counts": withheld,
        "mean": float(mean),
        "sd": float(np.average(variances + (means - mean) ** 2, weights=sizes) ** 0.5),
        "distinct_values": np.unique(np.concatenate(distinct)),
    }


def _sample(run: slice, share: float, unrated_items: np.ndarray, part: Triples) -> Triples:
    """A fit asks the cluster only about users who lack a rating, and never about items.

    So the other users bring all their withheld pairs, as do the items that a fold-in may solve for.
    """
    rated, withheld = part.of_shard()
    chosen = np.random.default_rng(run.start).random(len(rated.values)) < share
    lacking = np.bincount(rated.user_index[~chosen], minlength=run.stop - run.start) > 0
    needed = ~lacking[withheld.user_index] | unrated_items[withheld.item_index]
    return part.take(np.r_[chosen, needed], run.start)


def _digest(run: slice, items: int, part: Triples) -> tuple[Any, ...]:
    both, users = part.of_shard(), run.stop - run.start
    values = both[0].values
    return (
        np.array([np.bincount(x.user_index, minlength=users) for x in both]),
        np.array([np.bincount(x.item_index, minlength=items) for x in both]),
        values.mean() if len(values) else 0.0,
        values.var() if len(values) else 0.0,
        pd.unique(values)[:_MOST_VALUES],
    )
