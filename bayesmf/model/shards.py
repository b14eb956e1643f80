"""The executor that runs a task on each run of users, and joins the results."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bayesmf.runtime.threads import call_all


class ByUser(NamedTuple):
    """Marks rows of users. In an argument a shard gets only its own, and results are stacked."""

    rows: np.ndarray


class Shards[T]:
    """Something for each of the ``runs`` of users, on which ``task(own, *arguments)`` is run.

    These are in this process, and share its threads. `distributed.executor` has those on a cluster,
    for which a task must be a module-level function.
    """

    def __init__(self, runs: list[slice], each: list[Any]) -> None:
        self.runs, self.each = runs, each

    def calls(self, task: Callable[..., Any], *arguments: Any) -> list[Callable[[], Any]]:
        """Return, for each shard, a function that gives the task's result."""
        return [
            partial(task, own, *cut(arguments, run))
            for own, run in zip(self.each, self.runs, strict=True)
        ]

    def map[R](self, task: Callable[..., R], *arguments: Any) -> "Shards[R]":
        """Return the results, which stay where their shards are."""
        return Shards(self.runs, call_all(self.calls(task, *arguments)))

    def total(self, task: Callable[..., Any], *arguments: Any) -> Any:
        """Return the results, `joined`."""
        return joined(call_all(self.calls(task, *arguments)))


def cut(value: Any, run: slice) -> Any:
    """Return an argument, or a tuple or dict of them, as the shard of these users gets it."""
    if type(value) is tuple:
        return tuple(cut(x, run) for x in value)
    if type(value) is dict:
        return {name: cut(x, run) for name, x in value.items()}
    return value.rows[run] if isinstance(value, ByUser) else value


def joined(parts: Any) -> Any:
    """Stack the shards' `ByUser` and add up their other arrays, alone or in tuples and dicts."""
    if isinstance(first := parts[0], ByUser):
        return np.concatenate([x.rows for x in parts]) if parts[1:] else first.rows
    if isinstance(first, tuple):
        return tuple(map(joined, zip(*parts, strict=True)))
    if isinstance(first, dict):
        return {name: joined([x[name] for x in parts]) for name in first}
    return sum(parts[1:], first)


def local_cuts(index: np.ndarray, users: int, items: int) -> tuple[list[slice], list[slice]]:
    """Return each shard's users and its ratings, which must be in order of user to be cut at all.

    The cuts depend on the ratings alone, so no sum depends on the number of threads.
    """
    # Each shard works through all the items' rows once, which has to stay a small part of it.
    count = 2 ** int(np.log2(np.clip(len(index) / max(40 * items, 30_000), 1, 64)))
    firsts = index[np.arange(1, count) * len(index) // count]
    firsts = np.unique(firsts[(firsts > index[0]) & np.all(index[1:] >= index[:-1])])
    edges = [0, *firsts.tolist(), users], [0, *index.searchsorted(firsts), len(index)]
    runs, positions = ([slice(*ends) for ends in pairwise(x)] for x in edges)
    return runs, positions
