import errno
import io
import os
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_array_equal

import wmeval_sdk as wm
from wmeval_sdk.storage import Spool, digest, read_npy, spool

shapes = array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=12)
dtypes = st.sampled_from(["f8", ">f4", "u1", "U3"])


def build_array(shape, dtype):
    return np.random.default_rng(0).integers(200, size=shape).astype(dtype)


@given(shapes, dtypes, st.sampled_from([1, 100, 1 << 20]), st.data())
def test_spool_indexing_and_digest_match_array(shape, dtype, chunk_bytes, data):
    array = build_array(shape, dtype)
    rows = data.draw(st.lists(st.sampled_from(range(len(array))))) if len(array) else []
    row_slice = data.draw(st.slices(len(array)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "_CHUNK_BYTES", chunk_bytes)
        spooled = Spool(np.array_split(array, 3))
        for index in (
            rows,
            row_slice,
            [-1 - row for row in rows],
            np.arange(len(array)) % 2 == 0,
            *rows[:1],
            *[row - len(array) for row in rows[:1]],
        ):
            assert_array_equal(spooled[index], array[index])
        assert_array_equal(np.asarray(spooled), array, strict=True)
        assert_array_equal(np.concatenate(list(spooled.iter_chunks())), array)
        assert digest({"values": spooled}) == digest({"values": array})


@pytest.mark.parametrize("rows", [[2, 3], [-4, 0], [True, False], 3])
def test_spool_rejects_out_of_range_rows(rows):
    with pytest.raises(IndexError):
        Spool([np.zeros((3, 2))])[rows]


@pytest.mark.parametrize("chunk", [np.zeros((1, 3)), np.zeros((1, 2), np.float32)])
def test_spool_rejects_other_dtype_or_row_shape(chunk):
    with pytest.raises(ValueError, match="follow rows of float64"):
        Spool([np.zeros((3, 2)), chunk])


@given(shapes, dtypes, st.sampled_from("CF"))
def test_read_npy_spools_c_ordered_array_with_enough_axes(shape, dtype, order):
    array, file = np.asarray(build_array(shape, dtype), order=order), io.BytesIO()
    np.save(file, array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "_CHUNK_BYTES", 100)
        actual = read_npy(io.BytesIO(file.getvalue()), spool_from_axes=2)
    assert_array_equal(np.asarray(actual), array, strict=True)
    assert isinstance(actual, Spool) == (array.ndim > 1 and array.size > 0 and array.flags.c_contiguous)


@pytest.mark.parametrize(("array", "removed_byte_count"), [(np.zeros((4, 2)), 16), (np.array([[{}]]), 0)])
def test_read_npy_rejects_truncated_or_pickled_stream(array, removed_byte_count):
    np.save(file := io.BytesIO(), array)
    with pytest.raises(ValueError, match=r"reshape|pickle"):
        read_npy(io.BytesIO(file.getvalue()[: -removed_byte_count or None]), spool_from_axes=2)


@pytest.mark.parametrize("length", [1, 100_000])
def test_spool_full_disk_error_names_tmpdir(tmp_path, monkeypatch, length):
    class FullFile(io.FileIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: io.BufferedRandom(FullFile(tmp_path / "full", "w+")))
    with pytest.raises(wm.UserError, match=r"No space left.*TMPDIR"):
        Spool([np.zeros(length)])
