"""Estimates a vehicle's path from the video of its forward camera."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import override

import attrs
import cv2
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.perception.camera import Camera
from wmeval_plugins.driving.perception.two_views import TOLERANCE, Matches, Motion, compute_road_homography, fit_motion
from wmeval_sdk.arrays import Array

_MAX_FOCAL_LENGTH = 300  # pixels; frames are downscaled to it, so that pixel tolerances are comparable
_ROAD_LENGTH, _ROAD_HALF_WIDTH = 14, 4  # in camera heights: about 22 m ahead and 6 m to each side
_INITIAL_DISTANCES = (0, 0.3, 0.6, 1, 1.5, 2, 2.5, 3, -0.5)  # per step, in camera heights
_FLOW_WINDOW, _FLOW_CRITERIA = (13, 13), (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02)
_CORNER_RADIUS = 4  # pixels that affect a corner response, so rows further above a mask are skipped
_MIN_POINT_COUNT = 10
_MIN_INLIER_RATIO, _GOOD_INLIER_RATIO = 0.1, 0.3  # of road corners: to accept a step, and to skip other guesses
_MAX_GAP_STEP_COUNT = 2


@attrs.frozen(eq=False)
class EgoPath:
    """An ego-motion extractor's output for T frames."""

    poses: Array
    """(T, 3) x ahead, y to the left and yaw, in metres and radians from the vehicle at the first frame."""
    readable: Array
    """(T - 1,) Whether each step was measured."""


@attrs.frozen(kw_only=True)
class RoadPlane(wm.Extractor):
    """Estimates ego-motion from tracked corners, with the scale from the camera's height above a flat road."""

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Iterable[Array], Camera], EgoPath]:
        return read_path


def _build_masks(camera: Camera) -> tuple[Array, Array]:
    """Return (H, W) uint8 masks of the scene without the hood, and of the expected road region."""
    rows, columns = np.indices(camera.size)
    left, down = (camera.cx - columns) / camera.fx, (rows - camera.cy) / camera.fy + camera.pitch
    scene_mask = rows < camera.size[0] * (1 - camera.hood)
    road_mask = scene_mask & (down > 1 / _ROAD_LENGTH) & (np.abs(left) < _ROAD_HALF_WIDTH * down)
    return scene_mask.astype(np.uint8), road_mask.astype(np.uint8)


def _track_corners(before: Array, after: Array, mask: Array) -> tuple[Matches, int]:
    """Return the corner matches that pass a forward-backward check, and the number of corners detected."""
    # Optical flow assumes brightness constancy, which auto-exposure and flicker violate.
    before = cv2.convertScaleAbs(before, alpha=(cv2.mean(after, mask)[0] + 1) / (cv2.mean(before, mask)[0] + 1))
    # Accept weak, evenly spaced corners: ranked by response, those of one car would outnumber the road's.
    spacing = max(np.sqrt(np.count_nonzero(mask) / 250), 3)
    top = max(int(mask.any(1).argmax()) - _CORNER_RADIUS, 0)
    start = cv2.goodFeaturesToTrack(before[top:], 150, 1e-4, spacing, mask=mask[top:])
    if start is None:
        return Matches(np.empty((3, 0)), np.empty((3, 0))), 0
    start[..., 1] += top
    track = functools.partial(cv2.calcOpticalFlowPyrLK, winSize=_FLOW_WINDOW, criteria=_FLOW_CRITERIA)
    end, forward_status, _ = track(before, after, start, None)
    round_trip, backward_status, _ = track(after, before, end, None)
    start, end, round_trip = (points.reshape(-1, 2).T for points in (start, end, round_trip))
    is_tracked = (forward_status & backward_status).ravel().astype(bool)
    is_consistent = is_tracked & (np.linalg.norm(round_trip - start, axis=0) < 0.5)
    ones = np.ones(is_consistent.sum())
    return Matches(*(np.vstack([points[:, is_consistent], ones]) for points in (start, end))), len(is_consistent)


def _estimate_step(
    before: Array, after: Array, camera: Camera, masks: tuple[Array, Array], previous_motion: Motion | None
) -> Motion | None:
    """Return the motion between two greyscale frames, or None if the road's inlier ratio is too low."""
    scene_mask, road_mask = masks
    scene_matches, _ = _track_corners(before, after, scene_mask)
    # If most of the scene moves, static points travel with the camera: the hood, a caption, the leading car.
    min_shift = TOLERANCE if (scene_matches.shifts > TOLERANCE).sum() > len(scene_matches) / 2 else 0
    scene_matches = scene_matches[scene_matches.shifts >= min_shift]

    def fit_from_guess(guess: Motion) -> tuple[float, Motion]:
        # The road deforms too much between frames to track, so warp it by `guess` and track the residual.
        homography, size = compute_road_homography(guess, camera), camera.size[::-1]
        expected = cv2.warpPerspective(before, homography, size, borderMode=cv2.BORDER_REPLICATE)
        visible_mask = cv2.warpPerspective(scene_mask, homography, size, flags=cv2.INTER_NEAREST)
        road_matches, corner_count = _track_corners(expected, after, road_mask & visible_mask)
        sources = np.linalg.solve(homography, road_matches.before)
        road_matches = Matches(sources / sources[2], road_matches.after)
        road_matches = road_matches[road_matches.shifts >= min_shift]
        if len(road_matches) < _MIN_POINT_COUNT:
            return 0.0, guess
        motion, inlier_count = fit_motion(guess, camera, road_matches, scene_matches)
        return inlier_count / corner_count * (inlier_count >= _MIN_POINT_COUNT), motion

    inlier_ratio, motion = fit_from_guess(previous_motion) if previous_motion else (0.0, Motion())
    if inlier_ratio < _GOOD_INLIER_RATIO:
        for guess in [Motion(step * camera.height, motion.yaw) for step in _INITIAL_DISTANCES]:
            inlier_ratio, motion = max((inlier_ratio, motion), fit_from_guess(guess))
            if inlier_ratio > 2 * _GOOD_INLIER_RATIO:
                break
    # Refit from the estimate, since tracking is most accurate for a small residual.
    if inlier_ratio and (not previous_motion or abs(motion.distance - previous_motion.distance) > 0.05 * camera.height):
        inlier_ratio, motion = fit_from_guess(motion)
    return motion if inlier_ratio >= _MIN_INLIER_RATIO else None


def _estimate_steps(frames: Iterable[Array], camera: Camera) -> Iterator[Motion | None]:
    scale = min(_MAX_FOCAL_LENGTH / camera.fx, 1), min(_MAX_FOCAL_LENGTH / camera.fy, 1)
    camera = camera.resized((round(camera.size[0] * scale[1]), round(camera.size[1] * scale[0])))
    grey_frames = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    resized_frames = (cv2.resize(grey, camera.size[::-1], interpolation=cv2.INTER_AREA) for grey in grey_frames)
    masks, previous_motion = _build_masks(camera), None
    for before, after in itertools.pairwise(resized_frames):
        yield (previous_motion := _estimate_step(before, after, camera, masks, previous_motion))


def read_path(frames: Iterable[Array], camera: Camera) -> EgoPath:
    """Estimate a vehicle's path from its camera's frames.

    Gaps of up to two unreadable steps are interpolated. Any other unreadable step has zero motion, so that a video
    that degrades gets no credit for further travel.

    Args:
        frames: T frames, (H, W, 3) uint8 RGB, that show the camera's complete view at any size.
        camera: The camera that recorded them.

    Returns:
        The poses (T, 3), and which of the T - 1 steps were measured.
    """
    motions = list(_estimate_steps(frames, camera))
    readable = np.array([motion is not None for motion in motions], bool)
    steps = np.array(
        [(motion.distance, motion.course, motion.yaw) if motion else (0, 0, 0) for motion in motions], float
    ).reshape(-1, 3)
    for start, end in itertools.pairwise(np.flatnonzero(readable)):
        if end - start <= _MAX_GAP_STEP_COUNT + 1:
            steps[start : end + 1] = np.linspace(steps[start], steps[end], end - start + 1)
    distance, course, turn = steps.T
    yaw = np.append(0, turn.cumsum())
    position = np.append(0, (distance * np.exp(1j * (yaw[:-1] + course))).cumsum())
    position -= camera.ahead * (np.exp(1j * yaw) - 1)
    return EgoPath(np.stack([position.real, position.imag, yaw], axis=1), readable)
