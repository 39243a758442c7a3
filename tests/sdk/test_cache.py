import filelock
import numpy as np
import pytest

from wmeval_sdk.storage import cached_arrays, get_cache_entry


def test_cached_arrays_rebuilds_damaged_entry(empty_cache):
    cached_arrays("namespace", "key", lambda: {"x": np.arange(4)})
    assert cached_arrays("namespace", "key", pytest.fail)["x"].tolist() == [0, 1, 2, 3]
    path = get_cache_entry("namespace", "key").path
    for damaged in (path.read_bytes()[:-1] + b"\x07", b"short"):
        path.write_bytes(damaged)
        assert cached_arrays("namespace", "key", lambda: {"x": np.arange(4)})["x"].tolist() == [0, 1, 2, 3]


def test_unwritable_cache_recomputes_and_warns_once(empty_cache, caplog):
    empty_cache.write_text("a file, because root ignores permission bits")
    for key in ("first", "second", "first"):
        entry = get_cache_entry("namespace", key)
        with entry.lock():
            assert cached_arrays("namespace", key, lambda: {"x": np.arange(2)})["x"].tolist() == [0, 1]
        entry.delete()
    assert caplog.text.count("WMEVAL_CACHE") == 1


def test_unreadable_entry_is_a_cache_miss(empty_cache, caplog):
    get_cache_entry("namespace", "key").path.mkdir(parents=True)
    assert cached_arrays("namespace", "key", lambda: {"x": np.arange(2)})["x"].tolist() == [0, 1]
    assert "Cannot read" in caplog.text


def test_lock_is_exclusive_and_propagates_errors(empty_cache):
    entry = get_cache_entry("namespace", "key")
    with pytest.raises(OSError, match="from the block"), entry.lock():
        (lock_path,) = entry.path.parent.glob(".*.lock")
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(lock_path).acquire(blocking=False)
        raise OSError("from the block")


def test_delete_removes_the_entry(empty_cache):
    entry = get_cache_entry("namespace", "key")
    entry.write({"x": np.arange(2)})
    entry.delete()
    assert entry.read() is None
