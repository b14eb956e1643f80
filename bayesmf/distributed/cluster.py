"""Run independent tasks on a Dask cluster. Dask is imported only once a client is given."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from bayesmf.errors import DataError
from bayesmf.runtime import threads

if TYPE_CHECKING:
    from distributed import Client, Future


def _without_size_warning() -> AbstractContextManager[object]:
    import dask

    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})


# Dask's settings belong to the process, so overlapping changes must be undone as one.
_any_size = threads.Shared(_without_size_warning)


def check(client: Any) -> None:
    """Require None, or a client that can take work."""
    if client is None:
        return
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(client, distributed.Client):
        raise DataError(
            f"client must be a dask.distributed.Client, not a {type(client).__name__}. "
            "The extra bayesmf[dask] installs Dask."
        )
    if client.status != "running":
        raise DataError("The Dask client is closed. Start another, or leave client= out.")


def submit[R](client: Client, task: partial[R], *args: Any, **kwargs: Any) -> Future:
    """Start a task. Futures among ``args`` and ``kwargs`` reach it as their values.

    What ``task`` binds travels with it, so Dask can run it again if its worker dies.
    """
    with _any_size:
        return client.submit(task, *args, **kwargs, pure=False)


class Site(NamedTuple):
    """A large result, and the worker that it belongs on. Its tasks go there, unless that is gone.

    Left to itself, Dask moves the result to whichever worker is less busy at the moment.
    """

    future: Future
    workers: list[str]

    def submit[R](self, task: partial[R], *args: Any, **options: Any) -> Future:
        """Start ``task(result, *args)``."""
        where = {"workers": self.workers, "allow_other_workers": True} if self.workers else {}
        return submit(self.future.client, task, self.future, *args, **where, **options)


def sites(futures: Sequence[Future]) -> list[Site]:
    """Wait for some results, and share them out evenly, moving as few as that allows.

    A worker with less than its share would take the others' tasks, and their data, over and over.
    """
    from distributed import wait

    with (client := futures[0].client).as_current():
        wait(futures)
    return list(
        map(Site, futures, _shared_out(client.who_has(futures), client.nthreads(), futures))
    )


def _shared_out(
    holders: dict[Any, Sequence[str]], cores: dict[str, int], futures: Sequence[Future]
) -> list[list[str]]:
    rounds = -(-len(futures) // max(sum(cores.values()), 1))
    room = Counter({worker: count * rounds for worker, count in cores.items()})
    chosen: list[list[str]] = []
    for future in futures:
        chosen.append([x for x in holders.get(future.key, ()) if room[x] > 0][:1])
        room.subtract(chosen[-1])
    for workers in (x for x in chosen if not x):
        workers += [worker for worker, _ in room.most_common(1)]
        room.subtract(workers)
    return chosen


def send(client: Client, value: Any) -> Future:
    """Put a value on the cluster. Unlike scattered data, it outlives the workers that hold it."""
    return submit(client, partial(_itself, value))


def start(
    client: Client, task: Callable[..., Any], shared: Any, pieces: Sequence[Any]
) -> list[Future]:
    """Start ``task(shared, piece)`` for each piece. ``shared`` goes to each worker once."""
    sent = send(client, shared)
    cores = client.nthreads().values() or [1]  # a cluster may grow from no workers
    # A few tasks may each use a whole worker. Many keep to one thread, as Dask expects.
    budget = max(1, min(*cores, sum(cores) // len(pieces)))
    return [submit(client, partial(_within, budget, task), sent, piece) for piece in pieces]


def run(
    client: Client,
    task: Callable[..., Any],
    shared: Any,
    pieces: Sequence[Any],
    done: Callable[[], object] = lambda: None,
) -> list[Any]:
    """`start` and `gather`. After an error or Ctrl-C, the tasks that are left do not run."""
    futures = start(client, task, shared, pieces)
    try:
        return gather(futures, done)
    except BaseException:
        client.cancel(futures)  # a notebook's stored traceback would keep them alive
        raise


def run_stoppable(
    client: Client,
    task: Callable[..., Any],
    shared: Any,
    pieces: Sequence[Any],
    done: Callable[[], object],
) -> tuple[list[Any], bool]:
    """Like `run`, for ``task(event, shared, piece)``. Also return whether Ctrl-C set the event."""
    from distributed import Event

    stop = Event(client=client)
    futures = start(client, partial(_with_event, stop.name, task), shared, pieces)
    try:
        return gather(futures, done), False
    except BaseException as error:
        stop.set()
        if not isinstance(error, KeyboardInterrupt):
            raise
    return gather(futures), True


def _with_event(name: str, task: Callable[..., Any], *args: Any) -> Any:
    from distributed import Event

    return task(Event(name), *args)


def thread_count(client: Client) -> int:
    """Return the workers' threads, or 1 for a cluster that has yet to grow."""
    return max(sum(client.nthreads().values()), 1)


def worker_memory(client: Client) -> float:
    """Return the bytes that any worker is allowed."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return min((worker["memory_limit"] or inf for worker in workers), default=inf)


def _itself[T](value: T) -> T:
    return value


def _within[R](budget: int, task: Callable[..., R], *args: Any) -> R:
    with threads.limited_to(budget):
        return task(*args)


def gather(futures: Sequence[Future], done: Callable[[], object] = lambda: None) -> list[Any]:
    """Return the results in order, calling ``done`` as each is ready. An error comes at once."""
    if not futures:
        return []
    from distributed import as_completed

    for future in as_completed(futures, loop=futures[0].client.loop):
        if future.status != "finished":
            future.result()
        done()
    return [future.result() for future in futures]
