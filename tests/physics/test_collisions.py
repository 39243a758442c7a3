import itertools
import json

import attrs
import numpy as np
import pytest
import shapely.affinity
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import wmeval_sdk as wm
from tests.physics.scenes import ColourDetector, evaluate_metric, make_blank_video, make_car, render_video
from wmeval_plugins.video.physics.box_files import read_boxes
from wmeval_plugins.video.physics.collisions import overlapping_pairs
from wmeval_plugins.video.physics.detections import Detections


def get_merging_cars(frame):
    """Return two cars that drive through each other, 4 - frame metres apart, and a parked one."""
    return [make_car(15, 2 - frame / 2), make_car(15, frame / 2 - 2), make_car(25, 8)]


def get_passing_cars(frame):
    return [make_car(15, 2 - frame / 2), make_car(17.5, frame / 2 - 2), make_car(25, 8)]


def save_npz(path, frames):
    np.savez(path, frames=np.repeat(range(len(frames)), list(map(len, frames))), cuboids=np.concatenate(frames))


def save_nuscenes(path, frames):
    def build_entry(x, y, z, length, width, height, yaw):
        rotation = np.roll(Rotation.from_euler("z", yaw).as_quat(), 1).tolist()
        box = {"translation": [x, y, z], "size": [width, length, height], "rotation": rotation}
        return box | {"detection_name": "car", "detection_score": 0.9}

    results = {f"token{99 - index}": [build_entry(*box) for box in boxes] for index, boxes in enumerate(frames)}
    path.write_text(json.dumps({"meta": {}, "results": results}))


def save_kitti(path, frames):
    lines = ["0 -1 DontCare -1 -1 -10 219 188 245 218 -1000 -1000 -1000 -10 -1 -1 -1"]
    for frame, boxes in enumerate(frames):
        for track_id, (x, y, z, length, width, height, yaw) in enumerate(boxes):
            # KITTI's rotation_y is 0 for a car that points right, and -pi/2 for one that points ahead.
            rotation_y = np.arctan2(-np.cos(yaw), -np.sin(yaw))
            lines.append(
                f"{frame} {track_id} Car 0 0 0 1 1 9 9 {height} {width} {length} {-y} {height / 2 - z} {x} {rotation_y}"
            )
    path.write_text("\n".join(lines))


SAVERS = {".npz": save_npz, ".json": save_nuscenes, ".txt": save_kitti}


def evaluate_collisions(directory, frames, task=None, **options):
    save_npz(directory / "street.npz", frames)
    metric = wm.metric("collision_rate", boxes=directory, **options)
    return evaluate_metric(metric, {"street": make_blank_video(len(frames))}, **task or {})


@pytest.mark.parametrize("suffix", SAVERS)
def test_collision_rate_detects_overlapping_cars(tmp_path, suffix):
    for side, get_boxes in (("generated", get_merging_cars), ("real", get_passing_cars)):
        (tmp_path / side).mkdir()
        SAVERS[suffix](tmp_path / side / f"street{suffix}", [get_boxes(frame) for frame in range(10)])
    metric = wm.metric("collision_rate", boxes=tmp_path / "generated", reference_boxes=tmp_path / "real")
    result = evaluate_metric(
        metric, {"street": render_video(get_merging_cars, 10)}, {"street": render_video(get_passing_cars, 10)}
    )
    # The overlap is (4.4 - d) / 4.4, which is above 0.3 where they are less than 3.08 m apart: frames 1 to 7.
    scores = [result[f"collision_rate{key}"].value for key in ("", "/pass_rate", "/pairs", "/frames")]
    assert scores == pytest.approx([70, 30, 100 * 7 / 30, 10])
    assert result["reference/collision_rate/pass_rate"].value == 100
    (record,) = result.records
    assert (record["first_frame"], record["last_frame"], record["overlap"]) == (1, 7, 1)
    assert [shape["role"] for shape in record["sketch"]] == ["alert", "alert", "agent"]


@pytest.mark.parametrize("suffix", SAVERS)
def test_box_formats_give_equal_cuboids(tmp_path, suffix):
    boxes = np.random.default_rng(0).uniform(0.5, 3, (3, 4, 7))
    SAVERS[suffix](tmp_path / f"a{suffix}", boxes.tolist())
    detections = read_boxes(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(detections.cuboids[:, :6], boxes.reshape(-1, 7)[:, :6])
    np.testing.assert_allclose(np.exp(1j * detections.cuboids[:, 6]), np.exp(1j * boxes[..., 6].ravel()))
    assert detections.frames.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_collision_rate_accepts_3d_detector():
    @attrs.frozen
    class Lidar(wm.Extractor):
        def load(self, runtime):
            return lambda frames: [{"cuboids": torch.tensor(get_merging_cars(int(frame[0, 0, 0])))} for frame in frames]

    numbered = make_blank_video(10) + np.arange(10, dtype=np.uint8)[:, None, None, None]
    assert (
        evaluate_metric(wm.metric("collision_rate", detector=Lidar()), {"street": numbered})["collision_rate"].value
        == 70
    )


def test_collision_rate_is_null_with_only_2d_boxes():
    result = evaluate_metric(
        wm.metric("collision_rate", detector=ColourDetector()), {"street": render_video(get_passing_cars, 3)}
    )
    for key in ("collision_rate", "collision_rate/pass_rate", "collision_rate/pass_throughs"):
        assert result[key].value is None
        assert "3D boxes" in result[key].reason


def test_collision_rate_is_unavailable_without_boxes():
    with pytest.raises(wm.Unavailable, match=r"collision_rate\.boxes"):
        evaluate_metric("collision_rate", {"street": make_blank_video(2)})


def test_pedestrian_inside_car_is_collision_by_default(tmp_path):
    frames = [[make_car(0, 0), make_car(0, 0, size=(0.6, 0.6, 1.5))]]
    assert evaluate_collisions(tmp_path, frames)["collision_rate"].value == 100
    assert evaluate_collisions(tmp_path, frames, overlap="iou")["collision_rate"].value == 0
    assert evaluate_collisions(tmp_path, frames, excused=("Object+object",))["collision_rate"].value == 0


def test_excused_classes_ignore_letter_case():
    class Cyclist(wm.Extractor):
        classes = ("Rider", "Bicycle")

        def load(self, runtime):
            detections = {"cuboids": np.array([[5, 0, 1, 2, 1, 2, 0]] * 2), "labels": np.arange(2)}
            return lambda frames: [detections] * len(frames)

    for excused, expected in [((), 100), (("Rider+Bicycle",), 0)]:
        metric = wm.metric("collision_rate", detector=Cyclist(), excused=excused)
        assert evaluate_metric(metric, {"street": make_blank_video(2)})["collision_rate"].value == expected


def test_context_frames_are_dropped_from_boxes(tmp_path):
    result = evaluate_collisions(tmp_path, list(map(get_merging_cars, range(10))), {"context_frames": 6})
    assert result["collision_rate"].value == 50


def test_iou_overlap_matches_closed_form(tmp_path):
    # The IoU is (4.4 - d) / (4.4 + d), which is above 0.3 where they are less than 2.37 m apart: frames 2 to 6.
    assert (
        evaluate_collisions(tmp_path, list(map(get_merging_cars, range(10))), overlap="iou")["collision_rate"].value
        == 50
    )


def test_boxes_follow_generated_context_frames(tmp_path):
    result = evaluate_collisions(
        tmp_path, list(map(get_merging_cars, range(10))), {"context_frames": 0, "generated_context_frames": 6}
    )
    assert result["collision_rate"].value == 50


def test_select_frames_skips_and_repeats_frames():
    detections = Detections.from_columns({"frames": [0, 1, 1, 3], "scores": [0.1, 0.2, 0.3, 0.4]}).select_frames(
        [1, 1, 2, 3]
    )
    assert (detections.frames.tolist(), detections.scores.tolist()) == ([0, 0, 1, 1, 3], [0.2, 0.3, 0.2, 0.3, 0.4])


def test_boxes_past_video_end_are_rejected_unless_task_truncates(tmp_path):
    assert (
        evaluate_collisions(tmp_path, list(map(get_merging_cars, range(10))), {"frames": 4})["collision_rate"].value
        == 75
    )
    with pytest.raises(wm.UserError, match="boxes in frame 9, and the video ends with frame 8"):
        evaluate_metric(wm.metric("collision_rate", boxes=tmp_path), {"street": make_blank_video(9)})


def test_changed_box_file_prevents_resume(tmp_path):
    def evaluate_boxes(get_boxes):
        save_npz(tmp_path / "street.npz", list(map(get_boxes, range(4))))
        metrics = [wm.metric("collision_rate", boxes=tmp_path)]
        recipe = wm.Recipe(dataset=wm.dataset("videos", root=videos), task="video-generation", metrics=metrics)
        return wm.evaluate(recipe, predictions=videos, out=tmp_path / ".run")

    videos = {"street": make_blank_video(4)}
    assert (
        evaluate_boxes(get_merging_cars)["collision_rate"].value
        == evaluate_boxes(get_merging_cars)["collision_rate"].value
        == 75
    )
    with pytest.raises(wm.UserError, match="box_files"):
        evaluate_boxes(get_passing_cars)


@given(st.integers(0, 2**32 - 1))
def test_overlaps_agree_with_shapely(seed):
    random = np.random.default_rng(seed)
    cuboids = random.uniform([0, 0, 0, 1, 1, 1, -4], [9, 9, 2, 6, 3, 2, 4], (14, 7))
    detections = Detections.from_columns({"frames": random.integers(0, 2, 14), "cuboids": cuboids})
    expected = {}
    for (i, a), (j, b) in itertools.combinations(enumerate(detections.cuboids), 2):
        footprints = [shapely.box(c[0] - c[3] / 2, c[1] - c[4] / 2, c[0] + c[3] / 2, c[1] + c[4] / 2) for c in (a, b)]
        footprints = [
            shapely.affinity.rotate(p, c[6], use_radians=True) for p, c in zip(footprints, (a, b), strict=True)
        ]
        height = min(a[5], b[5], (a[5] + b[5]) / 2 - abs(a[2] - b[2]))
        if (volume := shapely.intersection(*footprints).area * height) > 1e-7 and detections.frames[
            i
        ] == detections.frames[j]:
            expected[i, j] = volume / min(a[3:6].prod(), b[3:6].prod())
    pairs, fractions = overlapping_pairs(detections, "smaller")
    assert dict(zip(map(tuple, pairs.tolist()), fractions, strict=True)) == pytest.approx(expected, abs=1e-9)


def test_overlapping_pairs_chunks_split_no_frame():
    detections = Detections.from_columns({"frames": np.repeat(range(1500), 3), "cuboids": get_merging_cars(4) * 1500})
    assert overlapping_pairs(detections)[0].tolist() == [[3 * frame, 3 * frame + 1] for frame in range(1500)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"results": {"t": [{"translation": [0, 0', "Cannot read boxes"),
        ("a.json", "[]", 'needs "results"'),
        ("a.json", '{"results": {"t": [{"translation": [0, 0, 0]}]}}', "without 'size'"),
        ("a.txt", "Car 0 0 0 1 1 9 9 1 1 1 0 0 5 0", "Line 1: it has 15 values"),
        ("a.txt", "3 0 Car 0 0 0 1 1 9 9 1 1 1 nan 0 5 0", "frame 3 has NaN"),
        ("a.npz", "PK", "Cannot read boxes"),
        ("a.npz", {"frames": [0], "boxes": np.ones((1, 7))}, "3D boxes are `cuboids`"),
        ("a.npz", {"frames": [0], "cuboids": np.zeros((1, 7))}, "without volume"),
        ("a.npz", {"frames": [0], "cuboids": [[0, 0, 0, 1, 1, 1, 90]]}, "degrees to radians"),
        ("a.npz", {"frames": [0], "cuboids": np.ones((1, 7)), "det_scores": [0.1]}, "`det_scores` is not read"),
        ("a.npz", {"frames": [0], "cuboids": np.ones((1, 7)), "class_ids": [1]}, "Rename it to `labels`"),
        ("a.npz", {"frames": [0], "cuboids": np.ones((1, 7)), "valid": [False]}, "`valid` is not read"),
        ("a.npz", {"frames": [0], "cuboids": np.ones((1, 7)), "score": [1], "scores": [0]}, "the same field"),
        ("a.json", '{"results": {"t": [{"score": 0.1}]}}', "Rename it to `detection_score`"),
        ("a.npz", {"frames": [0.5], "cuboids": np.ones((1, 7))}, "non-negative integers"),
        ("a.npz", {"frames": np.zeros(2001), "cuboids": np.ones((2001, 7))}, "limit"),
        ("a.npz", {"frames": [0], "cuboids": np.array([print], object)}, "Object arrays cannot be loaded"),
    ],
)
def test_read_boxes_error_names_invalid_file(tmp_path, name, content, message):
    np.savez(tmp_path / name, **content) if isinstance(content, dict) else (tmp_path / name).write_text(content)
    with pytest.raises(wm.UserError, match=message) as raised:
        read_boxes(tmp_path / name)
    assert name in str(raised.value)


def test_missing_and_unreadable_files_are_reported_together(tmp_path):
    (tmp_path / "broken.json").write_text("[]")
    with pytest.raises(wm.UserError, match=r"(?s)2 problems.*broken\.json.*no box files for the video street"):
        evaluate_metric(
            wm.metric("collision_rate", boxes=tmp_path), {"broken": make_blank_video(1), "street": make_blank_video(1)}
        )


def test_npz_key_aliases_are_read_and_track_ids_ignored(tmp_path):
    np.savez(tmp_path / "a.npz", Frame=[3], cuboids=np.ones((1, 7)), confidence=[0.25], label=["Car"], track_ids=[7])
    detections = read_boxes(tmp_path / "a.npz")
    assert (detections.frames[0], detections.scores[0], detections.labels[0]) == (3, 0.25, "car")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(["frame_10", "frame_2"], {10: 0, 2: 1}), (["1532402927647951", "1532402927147951"], {1: 0, 0: 1})],
)
def test_nuscenes_tokens_with_numbers_determine_frames(tmp_path, tokens, expected):
    box = {"size": [1, 1, 1], "rotation": [1, 0, 0, 0]}
    results = {token: [box | {"translation": [index, 0, 0]}] for index, token in enumerate(tokens)}
    (tmp_path / "a.json").write_text(json.dumps({"results": results}))
    detections = read_boxes(tmp_path / "a.json")
    assert dict(zip(detections.frames, detections.cuboids[:, 0], strict=True)) == expected


def test_percent_scores_require_explicit_threshold(tmp_path):
    np.savez(tmp_path / "street.npz", frames=[0, 0, 0], cuboids=get_merging_cars(4), scores=[90, 5, 90])
    with pytest.raises(wm.UserError, match=r"scores from 5 to 90.*collision_rate\.min_score"):
        evaluate_metric(wm.metric("collision_rate", boxes=tmp_path), {"street": make_blank_video(1)})
    result = evaluate_metric(wm.metric("collision_rate", boxes=tmp_path, min_score=50), {"street": make_blank_video(1)})
    assert result["collision_rate"].value == 0


def test_detector_with_unread_score_key_is_rejected():
    with pytest.raises(wm.UserError, match="`pred_scores` is not read"):
        Detections.from_frames([{"cuboids": np.ones((1, 7)), "pred_scores": np.zeros(1)}])
