import itertools
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import wmeval_sdk as wm
from wmeval_sdk.media import ArrayLayout, find_videos

FRAMES = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
TCHW = FRAMES.transpose(0, 3, 1, 2)


def read_videos(source, **layout):
    return {name: np.array(list(video.frames())) for name, video in find_videos(source, ArrayLayout(**layout)).items()}


@pytest.mark.parametrize(
    ("array", "layout"),
    [
        (FRAMES, {}),
        (TCHW, {}),
        (FRAMES.transpose(3, 0, 1, 2), {}),
        (FRAMES.astype(np.int64), {}),
        (FRAMES / 255, {}),
        ((FRAMES / 255).astype(np.float16), {}),
        (FRAMES / 127.5 - 1, {"value_range": "-1..1"}),
        (FRAMES.astype(">f4"), {"value_range": "0..255"}),
        (np.concatenate([FRAMES, FRAMES[..., :1]], -1), {}),
    ],
)
def test_find_videos_returns_same_frames_for_every_layout(tmp_path, array, layout):
    np.save(tmp_path / "raw.npy", array)
    np.savez_compressed(tmp_path / "packed.npz", video=array, fps=10, poses=np.zeros((6, 4, 4)))
    videos = read_videos(tmp_path, **layout) | read_videos(array, **layout)
    assert list(videos) == ["packed", "raw", "0"]
    for frames in videos.values():
        np.testing.assert_array_equal(frames, FRAMES)


def test_find_videos_reads_tensors_and_greyscale_arrays():
    tensor = (torch.from_numpy(TCHW) / 255).requires_grad_()
    np.testing.assert_array_equal(read_videos(tensor)["0"], FRAMES)
    assert np.abs(read_videos(tensor.bfloat16())["0"] - FRAMES.astype(int)).max() <= 1
    for grey in (FRAMES[..., 0], FRAMES[..., :1], TCHW[:, :1]):
        np.testing.assert_array_equal(read_videos(grey)["0"], FRAMES[..., :1].repeat(3, -1))


def test_find_videos_splits_array_of_several_videos(tmp_path):
    videos = np.stack([FRAMES, FRAMES[::-1]])
    np.save(tmp_path / "set.npy", videos)
    np.savez(tmp_path / "named.npz", a=videos[0], b=videos[1])
    assert list(read_videos(tmp_path)) == ["named/a", "named/b", "set/0", "set/1"]
    for source in (videos, list(videos), tmp_path / "set.npy"):
        np.testing.assert_array_equal(read_videos(source)["1"], FRAMES[::-1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (FRAMES / 127.5 - 1, "dataset.value_range"),
        (FRAMES * 1.0, "dataset.value_range"),
        (FRAMES / 250, "dataset.value_range"),
        (FRAMES.astype(np.uint16) * 257, "outside 0..255"),
        (FRAMES * np.nan, "NaN"),
        (FRAMES > 0, "bool"),
        (TCHW[:3], "could be TCHW or CTHW.*dataset.axes"),
        (FRAMES[0], "dataset.axes.*stack the frames"),
        (TCHW[0], "dataset.axes"),
        (FRAMES[..., :2], "dataset.axes"),
        (FRAMES[:0], "empty"),
    ],
)
def test_find_videos_rejects_ambiguous_or_invalid_array(array, message):
    with pytest.raises(wm.UserError, match=message):
        read_videos(array)


@pytest.mark.parametrize("masks", [FRAMES[..., 0], FRAMES[..., :1]])
def test_find_videos_rejects_masks_beside_frames(tmp_path, masks):
    np.savez(tmp_path / "a.npz", frames=FRAMES, masks=masks)
    with pytest.raises(wm.UserError, match=r"one channel \(masks\)"):
        read_videos(tmp_path)


def test_array_layout_resolves_ambiguity_and_rejects_mismatch():
    np.testing.assert_array_equal(read_videos(TCHW[:3], axes="TCHW")["0"], FRAMES[:3])
    assert read_videos(np.full((2, 8, 8, 3), 1.1), value_range="0..1")["0"].min() == 255
    with pytest.raises(wm.UserError, match=r"outside 0\.\.1"):
        read_videos(FRAMES / 127.5 - 1, value_range="0..1")
    with pytest.raises(wm.UserError, match="TCHW video"):
        read_videos(FRAMES, axes="TCHW")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_find_videos_rejects_truncated_and_pickled_files(tmp_path, name, save):
    path = tmp_path / name
    save(path, FRAMES)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(wm.UserError, match=name):
        read_videos(path)
    save(path, np.array([{"frames": FRAMES}]))
    with pytest.raises(wm.UserError, match=name):
        read_videos(path)


def test_find_videos_rejects_archive_above_size_limit(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", FRAMES)
    monkeypatch.setattr("wmeval_sdk.media.limits.MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(wm.UserError, match="limit"):
        read_videos(tmp_path)


@pytest.mark.parametrize("name", ["videos.npy", "videos.npz"])
def test_value_range_is_validated_across_all_videos_of_file(tmp_path, name):
    save = np.save if name.endswith("npy") else np.savez_compressed
    videos = np.random.default_rng(0).integers(256, size=(3, 2, 6, 8, 3))
    save(tmp_path / name, videos / 255)
    np.testing.assert_array_equal(list(read_videos(tmp_path / name).values()), videos)
    videos[-1, -1, -1] = 510
    save(tmp_path / name, videos / 255)
    with pytest.raises(wm.UserError, match="values from 0 to 2,"):
        find_videos(tmp_path / name)


@pytest.mark.parametrize("axes", [*list(map("".join, itertools.permutations("NTHWC")))[::13], "TNHW", "hwt"])
def test_array_layout_accepts_any_axis_order(tmp_path, axes, monkeypatch):
    monkeypatch.setattr("wmeval_sdk.media.array_files._MAX_IN_MEMORY_BYTES", 0)
    videos = np.stack([FRAMES, FRAMES[::-1]])[: 2 if "N" in axes else 1, ..., : 3 if "C" in axes else 1]
    array = np.einsum(f"NTHWC->{axes.upper()}", videos)
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "a.npz", array)
    for source in (array, tmp_path / "a.npy", tmp_path / "a.npz"):
        actual = list(read_videos(source, axes=axes).values())
        np.testing.assert_array_equal(actual, np.broadcast_to(videos, (len(videos), *FRAMES.shape)))


@pytest.mark.parametrize("axes", ["THH", "HWC", "TXHW", ""])
def test_invalid_axes_are_rejected(axes):
    with pytest.raises(wm.UserError, match="is invalid"):
        ArrayLayout(axes=axes)


@pytest.mark.parametrize(
    "wrap", [lambda video: video, lambda video: video / 255, list, lambda video: {"video": video, "fps": 8}]
)
def test_torch_file_loads(tmp_path, wrap):
    torch.save(wrap(torch.from_numpy(TCHW)), tmp_path / "a.pt")
    torch.save(torch.zeros(6, 2), tmp_path / "steering.pt")
    (frames,) = read_videos(tmp_path).values()
    np.testing.assert_array_equal(frames, FRAMES)


def test_torch_file_with_objects_or_truncation_is_rejected(tmp_path):
    path = tmp_path / "a.pt"
    torch.save(ArrayLayout(), path)
    with pytest.raises(wm.UserError, match="objects other than tensors"):
        read_videos(path)
    torch.save(torch.from_numpy(TCHW), path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(wm.UserError, match=r"a\.pt is truncated"):
        read_videos(path)


def test_stated_range_clips_rare_outliers():
    array = FRAMES / 255
    array[0, 0, 0] = 1.3, -0.6, 2.5
    assert read_videos(array, value_range="0..1")["0"][0, 0, 0].tolist() == [255, 0, 255]
    with pytest.raises(wm.UserError, match=r"value_range.*0\.\.255"):
        read_videos(np.where(array > 2, 255.0, 0), value_range="0..1")


def test_list_of_frames_is_one_video():
    for frames in (list(FRAMES), [Image.fromarray(frame) for frame in FRAMES]):
        np.testing.assert_array_equal(read_videos([frames, frames])["1"], FRAMES)


@pytest.mark.parametrize("wrap", [lambda video: video, lambda video: (video, 7), lambda video: {"x": video, "y": "a"}])
def test_map_style_dataset_is_read_by_length(wrap):
    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 3
            return wrap(torch.from_numpy(TCHW).roll(index, 0))

    np.testing.assert_array_equal(
        list(read_videos(Clips()).values()), [np.roll(FRAMES, index, 0) for index in range(3)]
    )


def test_iterator_is_rejected():
    with pytest.raises(wm.UserError, match="__len__"):
        read_videos(itertools.repeat(FRAMES))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1 << 40,), None),
        ((1 << 30, 8, 8, 3), "1,000,000 frames"),
        ((1 << 20, 900, 64, 64, 3), "32 GiB"),
        ((900, 1024, 1024, 3), "not a readable array"),
    ],
)
def test_npz_member_is_validated_from_header(tmp_path, shape, message):
    np.savez(tmp_path / "a.npz", video=FRAMES)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive, archive.open("large.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    if message is None:
        np.testing.assert_array_equal(read_videos(tmp_path)["a"], FRAMES)
    else:
        with pytest.raises(wm.UserError, match=message):
            read_videos(tmp_path)
