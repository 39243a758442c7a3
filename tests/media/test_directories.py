import numpy as np
import pytest
from PIL import ExifTags, Image

import wmeval_sdk as wm
from wmeval_sdk.media import ImageSequence, find_videos, list_videos, read_image


def create_files(root, *names):
    for level, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.lower().endswith((".png", ".bmp")):
            Image.new("RGB", (6, 5), (level,) * 3).save(root / name)
        else:
            (root / name).touch()
    return root


def test_find_videos_sorts_naturally_in_any_letter_case(tmp_path):
    frames = ["b/c/f8.png", "b/c/F9.PNG", "b/c/f10.png"]
    create_files(
        tmp_path, *frames, "b/c/._f1.png", "b/c/Thumbs.db", "v10.MP4", "v2.1.webm", "README.md", ".hidden/x.mp4"
    )
    videos = find_videos(tmp_path)
    assert list(videos) == ["b/c", "v2.1", "v10"]
    assert [frame[0, 0, 0] for frame in videos["b/c"].frames()] == [0, 1, 2]
    assert (list(find_videos(tmp_path / "b/c")), list(find_videos(tmp_path / "v10.MP4"))) == (["c"], ["v10"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "contains no video"),
        (["a.mp4", "a.gif"], r"a\.gif and .*a\.mp4 would both be"),
        (["a.mp4", "a/0.png"], "would both be the video 'a'"),
        (["a.mp4", "preview.png"], r"both images \(preview.png\) and videos"),
        (["a/0.png", "a/0.bmp"], "duplicate frames"),
        (["d/" * 34 + "a.mp4"], "nested more than 32"),
    ],
)
def test_find_videos_rejects_ambiguous_directory(tmp_path, names, message):
    with pytest.raises(wm.UserError, match=message):
        find_videos(create_files(tmp_path, *names))


@pytest.mark.parametrize(("target", "message"), [(".", "contains it"), ("missing", "broken link")])
def test_find_videos_rejects_cyclic_and_broken_links(tmp_path, target, message):
    (create_files(tmp_path, "a.mp4") / "link").symlink_to(target)
    with pytest.raises(wm.UserError, match=message):
        find_videos(tmp_path)


def test_read_image_converts_modes_and_rejects_invalid_files(tmp_path):
    path = tmp_path / "a.png"
    for mode, colour, expected in [
        ("L", 7, [7] * 3),
        ("RGBA", (1, 2, 3, 9), [1, 2, 3]),
        ("I;16", 257 * 200, [200] * 3),
    ]:
        Image.new(mode, (6, 5), colour).save(path)
        np.testing.assert_array_equal(read_image(path), np.broadcast_to(expected, (5, 6, 3)))
    Image.new("F", (6, 5), 0.5).save(tmp_path / "a.tif")
    path.write_bytes(path.read_bytes()[:45])
    for invalid_path in (path, tmp_path / "a.tif"):
        with pytest.raises(wm.UserError, match=invalid_path.name):
            read_image(invalid_path)


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.tif"])
def test_read_image_rejects_animation_and_accepts_mpo(tmp_path, name):
    first, second = (Image.new("RGB", (6, 5), colour) for colour in ("red", "blue"))
    first.save(tmp_path / name, save_all=True, append_images=[second])
    with pytest.raises(wm.UserError, match=f"{name} is an animation"):
        read_image(tmp_path / name)
    first.save(tmp_path / "photo.jpg", "MPO", save_all=True, append_images=[second])
    assert read_image(tmp_path / "photo.jpg")[0, 0, 0] > 250


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_read_image_applies_exif_orientation(tmp_path, name):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste((255, 255, 255), (0, 0, 8, 8))
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn clockwise
    image.save(tmp_path / name, exif=exif)
    frame = read_image(tmp_path / name)
    assert ImageSequence((tmp_path / name,)).size == frame.shape[:2] == (32, 16)
    assert frame[0, -1].min() > 240


def list_frame_names(root, **options):
    videos = list_videos(root, **options).videos
    return {name: [path.stem for path in getattr(video, "paths", ())] for name, video in videos.items()}


@pytest.mark.parametrize(
    "stems",
    [
        ["0.0", "0.05", "0.1", "0.15"],
        ["0", "0.5", "1", "1.5"],
        ["t=0.8s", "t=0.9s", "t=1.0s", "t=1.1s"],
        ["0", "3", "6", "9"],
        ["0", "33", "67", "100"],
        ["0_cond", "1_pred", "2_pred"],
        ["frame_1_a3f9", "frame_2_77c", "frame_3_b"],
        ["v2_0009_8bit", "v2_0010_8bit"],
        ["a", "b", "c"],
    ],
)
def test_list_videos_orders_one_sequence(tmp_path, stems):
    assert list_frame_names(create_files(tmp_path, *(f"v/{stem}.png" for stem in stems))) == {"v": stems}


@pytest.mark.parametrize(
    ("template", "clips", "name_template"),
    [
        ("DRIVE_{clip}_{frame:04}", ["000000", "000001"], "DRIVE_{}"),
        ("{clip}-{frame}", ["bear", "traffic_flow"], "{}"),
        ("{clip}_frame{frame}", ["3fa9", "b7"], "{}"),
        ("frame_{frame}_clip_{clip}", ["1", "2"], "clip_{}"),
        ("shot{clip}.{frame}", ["1", "2"], "shot{}"),
    ],
)
def test_list_videos_splits_flat_directory_into_clips(tmp_path, template, clips, name_template):
    expected = {name_template.format(c): [template.format(clip=c, frame=f) for f in range(12)] for c in clips}
    create_files(tmp_path, *(f"{stem}.png" for stems in expected.values() for stem in stems))
    assert list_frame_names(tmp_path) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["v/0.png", "v/1.png", "v/3.png"], "between 1.png and 3.png"),
        (["v/0.0.png", "v/0.05.png", "v/0.1.png", "v/0.2.png"], "between 0.1.png and 0.2.png"),
        (["a_0_0.png", "a_0_1.png", "a_1_0.png", "a_1_1.png", "a_1_3.png"], "between a_1_1.png and a_1_3.png"),
        (["v/0.png", "v/1.png", "v/0_depth.png", "v/1_depth.png"], "mixes differently named"),
        (["v/rgb_0.png", "v/rgb_1.png", "v/depth_0.png", "v/depth_1.png"], "mixes differently named"),
        (["v/0.png", "v/1.png", "v/cat.png"], "mixes differently named"),
        (["a.mp4", "b.MPG"], "b.MPG has an unsupported video format"),
        (["a.h5"], "format that is not read.*a.h5"),
    ],
)
def test_list_videos_rejects_ambiguous_frames(tmp_path, names, message):
    with pytest.raises(wm.UserError, match=message):
        list_videos(create_files(tmp_path, *names))


def test_list_videos_reports_all_problems_together(tmp_path):
    create_files(tmp_path, "a/0.png", "a/1.png", "a/3.png", "b.flv", "c.npy", "d/0.png")
    (tmp_path / "d/1.png").symlink_to("missing.png")
    with pytest.raises(wm.UserError, match="has 4 problems"):
        list_videos(tmp_path)


@pytest.mark.parametrize(
    ("names", "frames", "ignored_name"),
    [
        (["v/0.png", "v/1.png", "v/video.mp4"], ["0", "1"], "video.mp4"),
        (["v/0.png", "v/1.png", "v/first.png"], ["0", "1"], "first.png"),
        (["v/0.png", "v/1.png", "v.gif"], ["0", "1"], "v.gif"),
        (["v_0.png", "v_1.png", "v.mp4"], ["v_0", "v_1"], "v.mp4"),
        (["v/output.mp4", "v/input.png"], [], "input.png"),
        (["v/pred.mp4", "v/gt.mp4"], [], "gt.mp4"),
        (["v.mp4", "v.png"], [], "v.png"),
        (["v.mp4", "v.gif"], [], "v.gif"),
        (["v.mp4", "v_gt.mp4"], [], "v_gt.mp4"),
        (["v.mp4", "sheet.png"], [], "sheet.png"),
        (["v.mp4", "latents.pt"], [], "latents.pt"),
    ],
)
def test_expected_names_resolve_previews(tmp_path, names, frames, ignored_name):
    assert list_frame_names(create_files(tmp_path, *names), expected_names=["v"]) == {"v": frames}
    (warning,) = list_videos(tmp_path, expected_names=["v"]).describe_ignored()
    assert ignored_name in warning


def test_list_videos_counts_each_format_of_a_video_once(tmp_path):
    create_files(tmp_path, "images/a/0.png", "images/a/1.png", "videos/a.mp4", "videos/real_estate.mp4")
    assert list(list_videos(tmp_path, expected_names=["b"]).videos) == ["images/a", "videos/real_estate"]


def test_list_videos_counts_linked_duplicate_once_unless_expected(tmp_path):
    (create_files(tmp_path, "seed0/a.mp4", "seed0/b/0.png") / "latest").symlink_to("seed0")
    listing = list_videos(tmp_path)
    assert list(listing.videos) == ["seed0/a", "seed0/b"] and list(listing.describe_ignored().values()) == [2]
    assert list(find_videos(tmp_path, expected_names=["latest/a", "seed0/a"])) == ["latest/a", "seed0/a", "seed0/b"]
