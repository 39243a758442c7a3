import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wmeval_sdk as wm
from tests.physics.scenes import ColourDetector, evaluate_metric, make_blank_video, make_car, render_video
from wmeval_plugins.video.physics.detections import Detections, colour_signatures
from wmeval_plugins.video.physics.tracking import Tracking, track_objects
from wmeval_sdk import synthetic

PERMANENCE = wm.metric("object_permanence", detector=ColourDetector())
PARKED = make_car(12, 0)


def track_frames(frames, **options):
    """Track objects in 100x100 frames, each a list of boxes or a dict."""
    detections = [frame if isinstance(frame, dict) else {"boxes": np.reshape(frame, (-1, 4))} for frame in frames]
    return track_objects(Detections.from_frames(detections), len(frames), (100, 100), Tracking(**options))


def make_square(x, y=40, side=10):
    return [x, y, x + side, y + side]


def test_vanishing_object_is_penalised():
    intact = render_video(lambda frame: [make_car(15, 3 - frame / 10), make_car(15, -6)])
    vanishing = render_video(lambda frame: [make_car(15, 3 - frame / 10) if frame < 12 else None, make_car(15, -6)])
    result = evaluate_metric(PERMANENCE, {"street": vanishing}, {"street": intact})
    assert result["object_permanence"].value == pytest.approx(100 * (12 / 30 + 1) / 2)
    assert result["object_permanence/identity"].value == 50
    assert result["reference/object_permanence"].value == result["reference/object_permanence/identity"].value == 100
    assert [(r["event"], r["last_frame"], r["frames_missing"]) for r in result.records] == [("vanished", 11, 18)]


def test_copied_context_is_rejected_because_it_inflates_permanence():
    real = render_video(lambda frame: [make_car(15, 3 - frame / 10)])
    generated = render_video(lambda frame: [make_car(15, 3 - frame / 10) if frame < 12 else None])
    generated[6:, 0, 0] ^= 1  # only the first 6 frames are copies
    videos = {"street": generated}, {"street": real}
    with pytest.raises(wm.UserError, match="begins with 6 more frames copied"):
        evaluate_metric(PERMANENCE, *videos, generated_context_frames=None)
    values = [evaluate_metric(PERMANENCE, *videos, context_frames=count)["object_permanence"].value for count in (0, 6)]
    assert values == pytest.approx([100 * 12 / 30, 100 * 6 / 24])


def test_occluded_object_is_not_penalised():
    video = render_video(lambda frame: [make_car(22, 12 - frame / 2), PARKED], length=48)
    detect = ColourDetector().load(None)
    occluded_count = sum(len(detections["boxes"]) == 1 for detections in detect(torch.from_numpy(video).movedim(-1, 1)))
    assert occluded_count > Tracking().max_gap
    result = evaluate_metric(PERMANENCE, {"street": video})
    assert [result[f"object_permanence{key}"].value for key in ("", "/identity", "/objects")] == [100, 100, 2]


def test_object_that_never_reappears_is_penalised():
    video = render_video(lambda frame: [make_car(22, 12 - frame / 2) if frame < 24 else None, PARKED], length=48)
    result = evaluate_metric(PERMANENCE, {"street": video})
    assert result["object_permanence/identity"].value == 50
    assert result["object_permanence"].value < 85


def test_leaving_view_is_not_penalised():
    result = evaluate_metric(PERMANENCE, {"street": render_video(lambda frame: [make_car(12, -0.8 * frame)])})
    assert result["object_permanence"].value == result["object_permanence/identity"].value == 100


def test_colour_change_loses_identity():
    video = render_video(lambda frame: [PARKED, None] if frame < 6 else [None, PARKED], 12)
    result = evaluate_metric(PERMANENCE, {"street": video}, {"street": video[:6]})
    assert (result["object_permanence"].value, result["object_permanence/identity"].value) == (100, 0)
    assert [(record["event"], record["changed_at"]) for record in result.records] == [("changed", 6)]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_traffic_from_moving_camera_is_permanent(seed):
    drive, frames = synthetic.Drive(seed), []
    for pose, boxes, kinds in map(drive.world, range(45)):
        view = synthetic.render(drive.camera, pose, boxes[kinds == synthetic.CAR], kinds[kinds == synthetic.CAR])
        masks = [np.argwhere(view.instances == index)[:, ::-1] for index in range(5)]
        detections = np.array([[*mask.min(0), *mask.max(0) + 1] for mask in masks if len(mask) >= 12], float)
        frames.append({"boxes": detections, "appearance": colour_signatures(view.frame.transpose(2, 0, 1), detections)})
    tracks = track_objects(Detections.from_frames(frames), 45, drive.camera.size)
    assert [(t.permanence, t.is_preserved) for t in tracks] == [(1, True)] * 5


@pytest.mark.parametrize(("gap", "is_preserved"), [(5, True), (6, False)])
def test_gap_above_max_gap_loses_track(gap, is_preserved):
    first, *others = track_frames([[make_square(40)]] * 4 + [[]] * gap + [[make_square(40)]] * 4)
    assert (first.is_preserved, len(others)) == (is_preserved, 0 if is_preserved else 1)
    assert first.permanence == (8 / 13 if is_preserved else 4 / 14)


def test_vanished_object_is_missed_until_predicted_exit():
    (track,) = track_frames([[make_square(4 * frame + 1)] for frame in range(5)] + [[]] * 60)
    assert (track.seen_count, track.missed_count) == (5, 19)  # its centre, at 4 * frame + 6, is inside up to frame 23


def test_assignment_is_optimal_where_greedy_is_not():
    tracks = track_frames([[make_square(20 + 7 * frame), make_square(28 + 7 * frame, y=41)] for frame in range(8)])
    assert [(t.seen_count, round(100 * t.velocity[0])) for t in tracks] == [(8, 7), (8, 7)]


def test_crossing_objects_retain_tracks():
    tracks = track_frames([[make_square(10 + 5 * frame), make_square(80 - 5 * frame, y=42)] for frame in range(15)])
    assert [(t.seen_count, round(100 * t.box[0])) for t in tracks] == [(15, 80), (15, 10)]


def test_replacing_object_is_not_occluder():
    cat, dog = track_frames(
        [{"boxes": [make_square(40)], "labels": ["cat" if frame < 5 else "dog"]} for frame in range(15)]
    )
    assert (cat.permanence, cat.is_lost, dog.permanence) == (5 / 15, True, 1)


def test_farther_object_is_not_occluder():
    wall = [20, 10, 80, 45]
    assert track_frames([[make_square(40, 36, 12), wall]] * 3 + [[wall]] * 9)[0].permanence == 3 / 12


def test_low_score_continues_but_does_not_start_track():
    frames = [
        {"boxes": [make_square(10), make_square(60)], "scores": [0.6 if frame else 0.95, 0.6]} for frame in range(9)
    ]
    assert [t.seen_count for t in track_frames(frames)] == [9]


@given(st.integers(0, 2**32 - 1))
def test_tracking_is_invariant_to_detection_order(seed):
    random = np.random.default_rng(seed)
    corners = random.uniform(10, 70, (5, 2)) + np.arange(12)[:, None, None] * random.uniform(-1, 1, (5, 2))
    frames = [np.hstack([c, c + random.uniform(9, 11, (5, 2))])[random.random(5) < 0.8] for c in corners]
    outcomes = [
        sorted((t.first_frame, t.seen_count, t.missed_count) for t in track_frames(video))
        for video in (frames, [random.permutation(frame) for frame in frames])
    ]
    assert outcomes[0] == outcomes[1]
    assert sum(seen for _, seen, _ in outcomes[0]) == sum(map(len, frames))


@pytest.mark.parametrize("video", [make_blank_video(4), render_video(lambda frame: [make_car(12, 0)], 1)])
def test_permanence_is_undefined_without_trackable_object(video):
    result = evaluate_metric(PERMANENCE, {"street": video})
    assert result["object_permanence"].value is None
    assert "no video has an object" in result["object_permanence"].reason


def test_detections_on_real_videos_are_cached(empty_cache):
    calls = []

    class Counting(wm.Extractor):
        def load(self, runtime):
            detect = ColourDetector().load(runtime)
            return lambda frames: calls.append(len(frames)) or detect(frames)

    metric, real = wm.metric("object_permanence", detector=Counting()), render_video(lambda frame: [PARKED], 3)
    first, second = (evaluate_metric(metric, {"street": make_blank_video(2) + 90}, {"street": real}) for _ in range(2))
    assert (calls.count(3), first.scalars()) == (1, second.scalars())


def test_box_file_needs_no_detector(tmp_path):
    np.savez(tmp_path / "street.npz", frames=np.arange(4), boxes=[[4, 4, 9, 9]] * 4)
    result = evaluate_metric(wm.metric("object_permanence", boxes=tmp_path), {"street": make_blank_video(16)})
    assert result["object_permanence"].value == 25
    assert not result.provenance["weights"]


@pytest.mark.parametrize("box", [[0.2, 0.2, 0.6, 0.6], [40, 40, 90, 90]])
def test_boxes_in_other_coordinates_are_rejected(tmp_path, box):
    np.savez(tmp_path / "street.npz", frames=np.arange(4), boxes=[box] * 4)
    with pytest.raises(wm.UserError, match="in the pixels of those frames"):
        evaluate_metric(wm.metric("object_permanence", boxes=tmp_path), {"street": make_blank_video(4)})


def test_detector_with_invalid_output_is_named():
    class Bare(wm.Extractor):
        def load(self, runtime):
            return lambda frames: np.zeros((len(frames), 2, 4))

    with pytest.raises(wm.UserError, match="The detector bare must return per frame a dict"):
        evaluate_metric(wm.metric("object_permanence", detector=Bare()), {"street": make_blank_video(2)})
