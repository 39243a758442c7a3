import json

import numpy as np
import pytest
from PIL import Image

import wmeval_sdk as wm
from wmeval_sdk.media import ArrayVideo

VIDEO = np.zeros((4, 8, 8, 3), np.uint8)
METADATA = [
    ["SceneIndex", "file_name", "condition", "env", "type"],
    ["7", "Videos/a.mp4", "permanence_x", "None", "1_Impossible"],
    ["7", "Videos/b.mp4", "permanence_x", "None", "1_Possible"],
]


def list_scenes(root):
    return list(wm.dataset("physics-pairs", root=root).episodes())


def list_pair_names(root, frame_step=1):
    return [
        (scene.tags["property"], pair.possible.name, pair.impossible.name)
        for scene in list_scenes(root)
        for pair in scene.list_pairs(frame_step)
    ]


@pytest.mark.parametrize(
    ("possible", "impossible", "property_name"),
    [
        ("gravity/possible/1", "gravity/impossible/1", "gravity"),
        ("Possible/gravity/1", "Impossible/gravity/1", "gravity"),
        ("possible/1", "impossible/1", "all"),
        ("1/possible", "1/impossible", "all"),
    ],
)
def test_user_pairs_match_by_path(tmp_path, possible, impossible, property_name):
    for name in (possible, impossible):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, VIDEO)
    assert list_pair_names(tmp_path) == [(property_name, possible, impossible)]


@pytest.mark.parametrize(
    ("videos", "message"),
    [
        ({"possible/1": VIDEO, "impossible/2": VIDEO}, "No impossible video has the name of possible/1"),
        ({"good/1": VIDEO, "bad/1": VIDEO}, "give no single label"),
        ({"possible": VIDEO, "impossible": VIDEO[:, :6]}, "at one size"),
        ({"possible": ArrayVideo(VIDEO, 30), "impossible": ArrayVideo(VIDEO, 15)}, "at one frame rate"),
        ({"possible": VIDEO, "impossible": VIDEO[:2]}, "too short for a window of 3 video frames"),
    ],
)
def test_unusable_pairs_are_rejected(videos, message):
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(wm.recipe("intuitive-physics", data=videos), "extrapolate", progress=False)


def write_intphys_scene(root, labels):
    for number, (pixels, label) in enumerate(zip(["0000", "0111", "0010", "0101"], labels, strict=True), 1):
        (directory := root / "O1" / "01" / str(number) / "scene").mkdir(parents=True)
        for index, pixel in enumerate(pixels, 1):
            Image.fromarray(VIDEO[0] + int(pixel)).save(directory / f"scene_{index:03}.png", compress_level=number)
        (directory.parent / "status.json").write_text(json.dumps({"header": {"is_possible": label}}))


def test_intphys_pairs_by_pixels(tmp_path):
    write_intphys_scene(tmp_path, [False, True, True, False])
    assert list_pair_names(tmp_path) == [("O1", "O1/01/3", "O1/01/1"), ("O1", "O1/01/2", "O1/01/4")]


@pytest.mark.parametrize(
    ("labels", "message"), [([True, False, True, False], "give one label"), ([None] * 4, "must be true or false")]
)
def test_intphys_rejects_unusable_labels(tmp_path, labels, message):
    write_intphys_scene(tmp_path, labels)
    with pytest.raises(wm.UserError, match=message):
        list_pair_names(tmp_path)


def write_intphys2(root, text):
    (root / "Videos").mkdir()
    for name in "ab":
        (root / "Videos" / f"{name}.mp4").touch()
    (root / "metadata.csv").write_text(text)


@pytest.mark.parametrize(("separator", "prefix"), [(",", ""), (";", "\ufeffIntPhys 2;;\n\n"), ("\t", "")])
def test_intphys2_reads_resaved_metadata(tmp_path, separator, prefix):
    write_intphys2(tmp_path, prefix + "\r\n".join(separator.join(row) for row in [*METADATA, [""] * 5]))
    (scene,) = list_scenes(tmp_path)
    assert (list(scene.possible), list(scene.impossible)) == (["Videos/b"], ["Videos/a"])
    assert scene.tags == {"property": "permanence", "difficulty": "hard"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [(METADATA[:2], "do not pair"), (METADATA + METADATA[1:], "more than once"), (METADATA[1:], "needs the columns")],
)
def test_intphys2_rejects_incomplete_metadata(tmp_path, rows, message):
    write_intphys2(tmp_path, "\n".join(map(",".join, rows)))
    with pytest.raises(wm.UserError, match=message):
        list_scenes(tmp_path)
