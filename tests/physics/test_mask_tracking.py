import attrs
import cv2
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.physics.scenes import ColourDetector, evaluate_metric, make_blank_video, make_car, render_video
from wmeval_plugins.video.physics.detections import Detections, colour_signatures
from wmeval_plugins.video.physics.mask_tracking import track_masks
from wmeval_plugins.video.physics.masks import crop_masks
from wmeval_plugins.video.physics.tracking import track_objects
from wmeval_sdk import synthetic

Y, X = np.mgrid[:200, :200] + 0.5


def make_disc(x, y=100, radius=12):
    return np.hypot(X - x, Y - y) < radius


def make_rectangle(left, top, right, bottom):
    return (left < X) & (right > X) & (top < Y) & (bottom > Y)


def build_output(masks):
    """Return the detector output for the visible parts of `masks`, which are ordered from far to near."""
    masks = [mask & ~np.any(masks[index + 1 :], axis=0) for index, mask in enumerate(masks)]
    masks = [mask for mask in masks if mask.sum() >= 6]
    if not masks:
        return {"boxes": np.empty((0, 4))}
    boxes = np.array([cv2.boundingRect(mask.astype(np.uint8)) for mask in masks], float)
    boxes[:, 2:] += boxes[:, :2]
    return {"boxes": boxes, "box_masks": crop_masks(np.array(masks), boxes)}


def track_scene(get_masks, length=30, track_video=track_masks):
    detections = Detections.from_frames([build_output(get_masks(frame)) for frame in range(length)])
    return track_video(detections, length, (200, 200))


def summarize(tracks):
    return [(track.missed_count, track.is_lost, track.has_appeared, track.has_shrunk) for track in tracks]


INTACT = (0, False, False, False)
WALL = make_rectangle(70, 60, 130, 150)


@pytest.mark.parametrize("speed", [2, 3, 5])
def test_object_that_passes_behind_mask_is_not_penalised(speed):
    tracks = track_scene(lambda frame: [make_disc(30 + speed * frame), WALL], length=140 // speed)
    assert summarize(tracks) == [INTACT] * 2
    assert tracks[0].seen_count < tracks[1].seen_count - 5


def test_vanishing_inside_box_but_outside_mask_is_penalised():
    def get_masks(frame):
        return [make_disc(100)] * (frame < 10) + [make_rectangle(50, 50, 150, 160) & ~make_rectangle(70, 70, 130, 160)]

    assert summarize(track_scene(get_masks)) == [(20, True, False, False), INTACT]
    assert track_scene(get_masks, track_video=track_objects)[0].missed_count == 0


def test_vanishing_in_front_of_mask_is_penalised():
    assert summarize(track_scene(lambda frame: [WALL] + [make_disc(100)] * (frame < 10))) == [
        INTACT,
        (20, True, False, False),
    ]


def test_abrupt_appearance_is_penalised():
    (track,) = track_scene(lambda frame: [make_disc(100)] * (frame >= 12))
    assert (track.has_appeared, track.permanence) == (True, 18 / 30)


def test_entering_view_and_emerging_from_occlusion_are_not_appearances():
    assert summarize(track_scene(lambda frame: [make_disc(-50 + 4 * frame)])) == [INTACT]
    tracks = track_scene(lambda frame: [make_disc(90 + 3 * frame), WALL])
    assert summarize(tracks) == [INTACT] * 2
    assert tracks[1].first_frame > 6


def test_rising_confidence_is_not_appearance():
    outputs = [build_output([make_disc(100)]) | {"scores": [0.6 if frame < 12 else 0.95]} for frame in range(20)]
    assert summarize(track_masks(Detections.from_frames(outputs), 20, (200, 200))) == [INTACT]


def test_shrinking_away_and_growing_from_nothing_are_penalised():
    def get_masks(frame):
        return [make_disc(100, radius=20 - frame)]

    # In frame 18 its diameter is 4 pixels, below 0.03 * 200, and frames 19 to 29 remain.
    assert summarize(track_scene(get_masks)) == [(11, True, False, True)]
    assert summarize(track_scene(lambda frame: get_masks(29 - frame))) == [(11, False, True, False)]
    assert track_scene(get_masks, track_video=track_objects)[0].permanence == 1


def test_receding_object_has_not_shrunk():
    assert summarize(track_scene(lambda frame: [make_disc(100, radius=100 / (5 + frame))], 60)) == [INTACT]


def test_mask_shape_resolves_equal_boxes():
    square = make_rectangle(80, 80, 120, 120)
    halves = [square & (X > Y), square & (X < Y)]
    tracks = track_scene(lambda frame: halves[:: (-1) ** frame], length=4)
    assert [track.rows for track in tracks] == [[0, 3, 4, 7], [1, 2, 5, 6]]


def test_traffic_from_moving_camera_is_permanent():
    drive, outputs = synthetic.Drive(0), []
    for pose, boxes, kinds in map(drive.world, range(45)):
        view = synthetic.render(drive.camera, pose, boxes[kinds == synthetic.CAR], kinds[kinds == synthetic.CAR])
        outputs.append(build_output([view.instances == index for index in range(5)]))
    assert summarize(track_masks(Detections.from_frames(outputs), 45, drive.camera.size)) == [INTACT] * 5


def test_colour_signature_ignores_pixels_outside_mask():
    mask, box = make_disc(100, radius=40), np.array([[60.0, 60, 140, 140]])
    frame = np.where(mask, *np.uint8([[255, 0, 0], [0, 0, 255]])[..., None, None])
    assert colour_signatures(frame, box, crop_masks(mask[None], box))[0, 48] == pytest.approx(1)


@attrs.frozen
class RedSegmenter(wm.Extractor):
    def load(self, runtime):
        return lambda frames: [build_output([red > 3 * blue]) for red, _, blue in frames.numpy().astype(int)]


def test_metric_reports_appeared_object():
    real = render_video(lambda frame: [make_car(15, 0)], 12)
    generated = render_video(lambda frame: [make_car(15, 0) if frame >= 9 else None], 12)
    metric = wm.metric("object_permanence", detector=RedSegmenter(), segmenter="detector")
    result = evaluate_metric(metric, {"street": generated}, {"street": real})
    assert [result[f"object_permanence{key}"].value for key in ("", "/appeared", "/shrank")] == [25, 100, 0]
    assert result["reference/object_permanence/appeared"].value == 0
    assert [(record["event"], record["first_frame"]) for record in result.records] == [("appeared", 9)]


def test_masks_are_read_from_npz(tmp_path):
    np.savez(tmp_path / "street.npz", frames=[7], boxes=[[4, 4, 9, 9]], box_masks=np.ones((1, 32, 32), bool))
    videos = {"street": make_blank_video(8)}
    metric = wm.metric("object_permanence", boxes=tmp_path, segmenter="detector")
    assert evaluate_metric(metric, videos)["object_permanence"].value == 12.5
    with pytest.raises(wm.UserError, match="cannot be prompted from box files"):
        evaluate_metric(wm.metric("object_permanence", boxes=tmp_path, tracker="masks"), videos)


def test_detector_without_masks_is_rejected():
    metric = wm.metric("object_permanence", detector=ColourDetector(), segmenter="detector")
    with pytest.raises(wm.UserError, match="has no `box_masks`"):
        evaluate_metric(metric, {"street": render_video(lambda frame: [make_car(15, 0)], 2)})
