"""Rendered streets with known boxes, and a detector that finds their cars in the pixels."""

import attrs
import cv2
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.physics.detections import colour_signatures
from wmeval_sdk import synthetic

CAMERA = synthetic.Camera()


def make_car(x, y, yaw=np.pi / 2, size=(4.4, 1.9, 1.6)):
    return [x, y, size[2] / 2, *size, yaw]


def render_video(get_boxes, length=30):
    """Render `get_boxes(frame)`, a list of cuboids whose first is red and second blue. None omits a cuboid."""
    views = []
    for frame in range(length):
        boxes = [box or make_car(-50, 0) for box in get_boxes(frame)]
        views.append(synthetic.render(CAMERA, np.zeros(3), np.array(boxes), [synthetic.CAR] * len(boxes)))
    return np.stack([view.frame for view in views])


@attrs.frozen
class ColourDetector(wm.Extractor):
    """Finds the red and the blue car by colour, and labels both `car`."""

    def load(self, runtime):
        def detect(frame):
            red, _, blue = frame.astype(int)
            masks = [red > 3 * blue, (blue > 5 * red) & (blue > 100)]
            rectangles = [cv2.boundingRect(mask.astype(np.uint8)) for mask in masks if mask.sum() > 12]
            boxes = np.array([(x, y, x + w, y + h) for x, y, w, h in rectangles], float).reshape(-1, 4)
            return {"boxes": boxes, "appearance": colour_signatures(frame, boxes)}

        return lambda frames: [detect(frame) for frame in frames.numpy()]


def evaluate_metric(metric, generated, real=None, **task):
    # The synthetic videos begin with copies of the real frames, which are not context.
    task = {"generated_context_frames": task.get("context_frames", 0)} | task
    recipe = wm.Recipe(
        dataset=wm.dataset("videos", root=real or generated), task=wm.task("video-generation", **task), metrics=[metric]
    )
    return wm.evaluate(recipe, predictions=generated)


def make_blank_video(length):
    return np.zeros((length, 16, 16, 3), np.uint8)
