import functools
import threading

import pytest

from wmeval_sdk.media import prefetch, read_ahead


def test_prefetch_starts_immediately_bounds_submission_and_preserves_order():
    submitted = []

    def generate_jobs():
        for index in range(10):
            submitted.append(index)
            yield functools.partial(int, index)

    results = prefetch(generate_jobs(), depth=3)
    assert submitted == [0, 1, 2]
    assert (next(results), len(submitted)) == (0, 4)
    assert list(results) == list(range(1, 10))


def test_prefetch_raises_job_error_at_its_result():
    results = prefetch(functools.partial(int, text) for text in "1x3")
    assert next(results) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(results)


def test_read_ahead_advances_iterator_on_another_thread():
    items = list(read_ahead(((index, threading.get_ident()) for index in range(5)), depth=2))
    assert [index for index, _ in items] == list(range(5))
    assert threading.get_ident() not in {thread_id for _, thread_id in items}
