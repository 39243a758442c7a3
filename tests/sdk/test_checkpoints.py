import argparse
import os
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as numpy_strategies

import wmeval_sdk as wm
from wmeval_sdk.storage import load_strictly, load_tensors, strip_wrapper_prefixes


def save_checkpoint(content, path, replacements=()):
    """Save in the uncompressed legacy format, in which the pickle's module names can be replaced."""
    torch.save(content, path, _use_new_zipfile_serialization=not replacements)
    for old, new in replacements:
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize("is_zip", [True, False])
def test_load_tensors_never_runs_pickled_code(tmp_path, is_zip):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "weights.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(wm.UserError, match="code would run"):
        load_tensors(tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_load_strictly_error_names_mismatched_keys(tmp_path):
    with pytest.raises(wm.UserError, match="missing: bias; unexpected: extra; of another shape: weight"):
        load_strictly(torch.nn.Linear(2, 2), {"weight": torch.zeros(3), "extra": torch.zeros(1)}, tmp_path)


@given(
    numpy_strategies.arrays(
        numpy_strategies.boolean_dtypes()
        | numpy_strategies.integer_dtypes()
        | numpy_strategies.floating_dtypes()
        | numpy_strategies.unicode_string_dtypes(endianness="="),
        numpy_strategies.array_shapes(min_dims=0, min_side=0),
    )
)
def test_numpy_arrays_and_scalars_round_trip(tmp_path_factory, array):
    content = [array, array.T, *array.flat[:2]]
    actual = load_tensors(save_checkpoint(content, tmp_path_factory.getbasetemp() / "arrays.pt"))
    for actual_value, expected in zip(actual, content, strict=True):
        np.testing.assert_array_equal(actual_value, expected)
        assert np.shape(actual_value) == expected.shape


@pytest.mark.parametrize(
    "replacements",
    [(), [(b"numpy._core", b"numpy.core")], [(b"cpathlib\n", b"cpathlib._local\n")]],
    ids=["current", "numpy-1", "python-3.13"],
)
def test_training_arguments_load_as_inert_values(tmp_path, replacements):
    arguments = argparse.Namespace(
        colours=np.arange(3, dtype=np.uint8), loss=np.float32(0.5), names=np.array(["a", None]),
        root=Path("/data"), other_root=PureWindowsPath("C:/data"),
    )  # fmt: skip
    actual = load_tensors(save_checkpoint(arguments, tmp_path / "first.pt", replacements))
    actual = load_tensors(save_checkpoint(actual, tmp_path / "second.pt"))
    assert (actual.colours.tolist(), actual.colours.dtype, actual.names.tolist()) == ([0, 1, 2], np.uint8, ["a", None])
    assert (actual.loss, actual.root, actual.other_root) == (0.5, PurePosixPath("/data"), PureWindowsPath("C:/data"))


def test_legacy_format_round_trips_and_truncation_is_rejected(tmp_path):
    matrix, path = torch.arange(6.0).view(2, 3), tmp_path / "model.pth"
    expected = torch.nn.BatchNorm1d(2).state_dict()
    expected.update(matrix=matrix, view=matrix.T[1:], empty=torch.zeros(0), half=torch.nn.Parameter(matrix.half()))
    torch.save(expected, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_tensors(path), expected, rtol=0, atol=0)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(wm.UserError, match=r"model\.pth"):
            load_tensors(path)


def test_file_bytes_are_never_read_as_object_pointers(tmp_path):
    class ObjectScalar:
        def __reduce__(self):
            return np.float64(0).__reduce__()[0], (np.dtype(object), bytes(8))

    with pytest.raises(wm.UserError, match="not a readable checkpoint"):
        load_tensors(save_checkpoint(ObjectScalar(), tmp_path / "model.pt"))


def test_callers_allowlist_neither_interferes_nor_changes(tmp_path):
    path = save_checkpoint(np.arange(2), tmp_path / "model.pt")
    with torch.serialization.safe_globals([argparse.Namespace, np.dtype, np.ndarray]):
        expected = set(torch.serialization.get_safe_globals())
        assert load_tensors(path, [np.dtype]).tolist() == [0, 1]
        assert set(torch.serialization.get_safe_globals()) == expected


@pytest.mark.parametrize(
    ("text", "cause"), [("<!DOCTYPE html>", "HTML page"), ("version https://git-lfs.github.com/spec/v1", "LFS pointer")]
)
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_text_file_error_names_its_type(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(wm.UserError, match=cause):
        load_tensors(tmp_path / name)


def test_torchscript_archive_error_names_its_type(tmp_path):
    path = save_checkpoint({}, tmp_path / "model.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model/constants.pkl", b"")
    with pytest.raises(wm.UserError, match="is a TorchScript archive"):
        load_tensors(path)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_load_strictly_accepts_wrapper_prefixes(tmp_path, prefix):
    network = torch.nn.Sequential(torch.nn.Linear(1, 1))
    load_strictly(
        network, {f"{prefix}0.bias": torch.ones(1), f"{prefix}0._orig_mod.weight": torch.ones(1, 1)}, tmp_path
    )
    assert network(torch.tensor([2.0])).item() == 3


@pytest.mark.parametrize("state", [{"module.weight": 1, "bias": 2}, {"_orig_mod.weight": 1, "weight": 2}])
def test_strip_wrapper_prefixes_retains_submodule_names_and_colliding_keys(state):
    assert strip_wrapper_prefixes(state) == state
