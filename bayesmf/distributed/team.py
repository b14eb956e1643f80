"""States that stay on the workers and change in place, for work of many short steps.

A Dask task costs tens of milliseconds, and a call from one worker to another about one. So each
state is a Dask actor, and one task, the leader, calls them. Dask cannot make an actor's state
again, so if one is lost, the client starts them all afresh and repeats its tasks.
"""

import asyncio
import io
import pickle
from collections import UserList
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any

from bayesmf.distributed import cluster
from bayesmf.distributed.executor import RemoteShards, usual
from bayesmf.errors import FitError
from bayesmf.model.shards import joined
from bayesmf.runtime import threads

FAN_OUT = 8
"""The most members to which one passes a call on."""

_ATTEMPTS = 4

type _Place = tuple[str, str]
"""An actor's worker and key."""


class _LostError(Exception):
    """A member is gone, or is not at the step where the leader expects it."""


class _Member:
    """``calls`` counts those made of all members. A task that Dask has repeated is out of step."""

    def __init__(self, _: Any, state: Any) -> None:
        from distributed import get_worker

        self.state, self.calls, self.worker = state.copy(), 0, get_worker()
        pool = ThreadPoolExecutor(self.worker.state.nthreads)  # the leader has one of Dask's
        self.pool = self.worker.executors.setdefault("bayesmf", pool)

    async def answer(self, calls: range, steps: list[bytes], others: Sequence[_Place]) -> Any:
        """Return the sum of its own answer and the others', in a tree of a fixed shape."""
        if self.calls != calls.start:
            raise _LostError
        self.calls, branches = calls.stop, batched(others, -(-len(others) // FAN_OUT) or 1)
        own = asyncio.wrap_future(self.pool.submit(self._take, steps))
        theirs = (_call(self.worker, x, calls, steps) for x in branches)
        return joined(await asyncio.gather(own, *theirs))

    def _take(self, steps: list[bytes]) -> Any:
        with threads.one_blas_thread, threads.limited_to(1):
            return [pickle.loads(step)(self.state) for step in steps][-1]


async def _call(worker: Any, places: Sequence[_Place], calls: range, steps: list[bytes]) -> Any:
    from distributed.protocol import Serialize

    (address, key), arguments = places[0], (calls, steps, places[1:])
    if address == worker.address and key in worker.state.actors:
        return await worker.state.actors[key].answer(*arguments)
    try:
        reply = await worker.rpc(address).actor_execute(
            actor=key, function="answer", args=list(map(Serialize, arguments))
        )
    except (OSError, KeyError) as error:
        raise _LostError from error
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"]


@dataclass
class Leader:
    """The members, as a task on a worker reaches them."""

    places: list[_Place]
    calls: int = 0

    def ask(self, steps: list[bytes], only: int | None = None) -> Any:
        """Run pickled functions on each state, or ``only`` one. Return the sum of the last's."""
        from distributed import get_worker

        calls, worker = range(self.calls, self.calls + (only is None)), get_worker()
        self.calls, places = calls.stop, self.places if only is None else [self.places[only]]
        call = _call(worker, places, calls, steps)
        return usual(asyncio.run_coroutine_threadsafe(call, worker.loop.asyncio_loop).result())


class Team:
    """The client's hold on members that start as copies of some states.

    The ``constants`` go to a worker once, however many tasks and results refer to them.
    """

    def __init__(self, first: RemoteShards[Any], constants: list[Any]) -> None:
        self.first, self.constants = first, constants
        # Dask would move a plain list piece by piece, and part what the pieces share.
        self.sent = cluster.send(first.client, UserList(constants))
        self.done: list[bytes] = []
        self.actors: list[Any] = []

    def ask(self, steps: list[bytes]) -> Any:
        return self.run(partial(Leader.ask, steps=steps))

    def run(self, task: Callable[[Leader], Any]) -> Any:
        """Return ``task(leader)``, in one round trip."""
        request = _dumps(task, self.constants)
        for _ in range(_ATTEMPTS):
            try:
                if not self.actors or any(x.status != "finished" for x in self.actors):
                    self._start()
                reply = self._lead(request)
            except _LostError:
                self.actors = []
            else:
                self.done.append(request)
                return _loads(reply, self.constants)
        raise FitError("The cluster keeps losing workers. Their logs may say why.")

    def _start(self) -> None:
        each = zip(self.first.sites, self.first.each, strict=True)
        self.actors = [site.submit(partial(_Member), x, actor=True) for site, x in each]
        cluster.gather(self.actors)
        holders = self.first.client.who_has(self.actors)
        self.leader = Leader([(y, x.key) for x in self.actors for y in holders[x.key][:1]])
        if len(self.leader.places) < len(self.actors):
            raise _LostError
        for request in self.done:
            self._lead(request)

    def _lead(self, request: bytes) -> bytes:
        site = cluster.Site(self.sent, [self.leader.places[0][0]])
        future = site.submit(partial(_lead, self.leader, request))
        try:
            self.leader, reply = future.result()
        finally:
            future.release()  # Dask would keep an error, whose traceback holds every team
        return reply


def _lead(leader: Leader, request: bytes, constants: Any) -> tuple[Leader, bytes]:
    leader = replace(leader)
    with threads.one_blas_thread, threads.limited_to(1):
        return leader, _dumps(_loads(request, constants)(leader), constants)


def _dumps(value: Any, constants: list[Any]) -> bytes:
    numbers = {id(x): k for k, x in enumerate(constants)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            return numbers.get(id(x))

    Pickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def _loads(data: bytes, constants: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return constants[number]

    return Unpickler(io.BytesIO(data)).load()
