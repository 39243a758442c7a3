"""Decoding on worker threads, ahead of the computation that consumes the results."""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

_MAX_THREAD_COUNT = 32


def _get_thread_count() -> int:
    """Return the number of cores available to this process, divided among the ranks on its machine."""
    core_count = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count, 1), _MAX_THREAD_COUNT)


@functools.cache  # keyed by `process_id`, because a forked child does not inherit the threads
def _get_pool(name: str, thread_count: int, process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, f"wmeval-{name}")


def prefetch[T](jobs: Iterable[Callable[[], T]], depth: int | None = None) -> Iterator[T]:
    """Run jobs on a thread pool, a bounded number ahead of the consumer. The first ones start immediately.

    Args:
        jobs: Functions without arguments. All callers share one pool, so a job must not wait on `prefetch`.
        depth: The maximum number of jobs submitted ahead. Defaults to four for each thread.

    Returns:
        The results, in the order of `jobs`. A job's exception is raised when its result is reached.
    """
    thread_count = _get_thread_count()
    return _get_pool("decode", thread_count, os.getpid()).map(operator.call, jobs, buffersize=depth or 4 * thread_count)


def read_ahead[T](items: Iterator[T], depth: int) -> Iterator[T]:
    """Advance an iterator on a background thread, starting immediately.

    Args:
        items: An iterator that never yields None. All callers share one thread, so it may wait on `prefetch` but not
            on `read_ahead`.
        depth: The maximum number of items produced ahead of the consumer.

    Returns:
        The same items, in order.
    """
    pool = _get_pool("read", 1, os.getpid())
    results = pool.map(lambda _: next(items, None), itertools.count(), buffersize=depth)
    return cast(Iterator[T], itertools.takewhile(lambda item: item is not None, results))
