"""Matrix products on several threads."""

import threading
from collections.abc import Callable, Sequence
from functools import cache

from threadpoolctl import ThreadpoolController

from bayesmf.threads import in_parallel

_turn = threading.Lock()


def share_out[T, R](task: Callable[[T], R], pieces: Sequence[T]) -> list[R]:
    """Like `in_parallel`, with BLAS held to one thread, since its threads would fight ours."""
    if len(pieces) == 1:
        return [task(pieces[0])]
    # The limit is global, so callers take turns. Each uses every core anyway.
    with _turn, _libraries().limit(limits=1, user_api="blas"):
        return in_parallel(task, pieces)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
