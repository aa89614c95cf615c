"""Work on all cores, with results that do not depend on how many there are."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

SCRATCH_BYTES = 64 << 20


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_one_core() -> AbstractContextManager[object]:
    """BLAS would split each sum among threads of its own, in an order that follows their number."""
    limit: AbstractContextManager[object] = _libraries().limit(limits=1, user_api="blas")
    return limit


def in_order(
    work: Callable[[Item], Result], items: Sequence[Item], bytes_each: int = 1
) -> Iterator[Result]:
    """`map` on threads: as many as there are cores, and as `bytes_each` of scratch space allows."""
    threads = min(cores(), len(items), max(2, SCRATCH_BYTES // bytes_each))
    with on_one_core():
        if threads < 2:
            yield from map(work, items)
            return
        with ThreadPoolExecutor(threads) as pool:
            running: deque[Future[Result]] = deque()
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) > threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


_libraries = cache(ThreadpoolController)
