import functools
import hashlib
import os
import time
import weakref
from pathlib import Path

import attrs
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wmeval_sdk.storage import Deferred, Files, digest, digests


def test_digest_of_png_ignores_name_and_detects_one_pixel(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(300, 300), dtype=np.uint8)
    for name in ("a.png", "b.png"):
        Image.fromarray(pixels).save(tmp_path / name)
    assert digest(tmp_path / "a.png") == digest(tmp_path / "b.png")
    pixels[150, 150] ^= 1
    Image.fromarray(pixels).save(tmp_path / "b.png")
    assert digest(tmp_path / "a.png") != digest(tmp_path / "b.png")


def test_digest_equals_sha256_of_token_text_for_any_token_count(tmp_path):
    """Stored runs are identified by these digests, so the format is fixed."""
    for count in (0, 1365, 1366, 9000):
        tokens = [count, *(token for index in range(count) for token in (2, index, "é"))]
        assert digest([(n, "é") for n in range(count)]) == hashlib.sha256(ascii(tokens).encode()).hexdigest()
    (tmp_path / "a").write_bytes(b"a")
    contents = hashlib.sha256(ascii([2, hashlib.sha256(b"a").hexdigest(), "missing"]).encode()).hexdigest()
    expected = hashlib.sha256(ascii([3, (0,), (1,), (0,), contents]).encode()).hexdigest()
    paths = [tmp_path / name for name in "aba"]
    assert digest(paths) == digest(Files(paths)) == expected


@given(st.lists(st.text("ab/é.0 ", max_size=6).map(Path), max_size=5))
def test_files_round_trips_paths(paths):
    files = Files(paths)
    assert list(files) == paths == [files[index - len(paths)] for index in range(len(files))]
    assert files[::-2] == tuple(paths[::-2])


def test_digest_of_deferred_matches_value_and_releases_it():
    @attrs.frozen(eq=False)
    class Record:
        content: object

    shared, live_records, live_counts = Record("map"), weakref.WeakSet(), []

    def load(index):
        live_counts.append(len(live_records))
        live_records.add(record := Record([index, Record(index % 2), shared]))
        return record

    deferred = digest([Deferred(functools.partial(load, index)) for index in range(50)])
    assert live_counts == [0] * 50
    assert deferred == digest([load(index) for index in range(50)])


def test_cached_digest_detects_change_with_preserved_mtime(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(digests, "_MIN_CACHED_FILE_COUNT", 1)
    monkeypatch.setattr(digests.time, "time_ns", lambda: 2**62)
    (file := tmp_path / "data.bin").write_bytes(b"one")
    first, status = digest(file), file.stat()
    assert any(empty_cache.rglob("digests/*")) and digest(file) == first
    time.sleep(0.02)
    file.write_bytes(b"two")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest(file) != first
