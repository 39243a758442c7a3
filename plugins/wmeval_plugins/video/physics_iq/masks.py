"""Motion masks, computed one frame at a time. A sequence of masks is stored with 8 pixels in a byte."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

import wmeval_sdk as wm
from wmeval_sdk.arrays import Array
from wmeval_sdk.geometry import Size
from wmeval_sdk.media import Frame, Video, VideoFile

type MaskCodec = Literal["mp4v", "lossless"]

_BACKGROUND_RATE = 0.3
_THRESHOLD = 10
_STRIP_PIXEL_COUNT = 1 << 15
"""A strip of the float64 background stays in the CPU cache between its update and its rounding."""
_SQUARE_5, _SQUARE_9 = np.ones((5, 5), np.uint8), np.ones((9, 9), np.uint8)


class MotionDetector:
    """Marks the pixels that differ from a running average of the frames so far."""

    def __init__(self) -> None:
        self._background: Array | None = None

    def compute_mask(self, frame: Frame) -> Array:
        """Update the background with the next uint8 (H, W, 3) RGB frame, and return its (H, W) mask of 0 and 255."""
        gray = cv2.GaussianBlur(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (5, 5), 0)
        if self._background is None:
            self._background = gray.astype(np.float64)
            return np.zeros_like(gray)
        if gray.shape != self._background.shape:
            raise wm.UserError(f"The frame size changes from {self._background.shape} to {gray.shape}. Use one size.")
        mask, row_count = np.empty_like(gray), max(_STRIP_PIXEL_COUNT // gray.shape[1], 1)
        for top in range(0, len(gray), row_count):
            rows = slice(top, top + row_count)
            cv2.accumulateWeighted(gray[rows], self._background[rows], _BACKGROUND_RATE)
            cv2.convertScaleAbs(self._background[rows], mask[rows])  # rounds through float32, unlike NumPy
        cv2.threshold(cv2.absdiff(gray, mask, mask), _THRESHOLD, 255, cv2.THRESH_BINARY, mask)
        # An opening and a closing, whose two dilations merge. Only pixels near the eroded mask can be set.
        cv2.erode(mask, _SQUARE_5, mask)
        left, top, width, height = cv2.boundingRect(mask)
        if width:
            margin = len(_SQUARE_9)
            region = mask[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin]
            region[:] = cv2.erode(cv2.dilate(region, _SQUARE_9), _SQUARE_5)
        return mask


def resize_bilinear(image: Array, size: Size) -> Array:
    """Resize a uint8 frame or mask to (H, W) without antialiasing, as the benchmark does."""
    return cv2.resize(image, size[::-1])


def _pack_mask(mask: Array) -> Array:
    return np.packbits(mask > 127, axis=None)


def read_masks(video: Video, size: Size) -> Array:
    """Decode a video of masks, and return them at `size` as packed bits (T, ceil(H * W / 8))."""
    frames = (decode() for decode in video.decoders(range(len(video))))
    return np.stack([_pack_mask(resize_bilinear(frame, size)[..., 2]) for frame in frames])  # upstream reads blue


class MaskRecorder:
    """Computes a video's masks, and returns them as they are after a round trip through a codec.

    Args:
        stack: Owns the temporary file.
        codec: `mp4v` needs OpenCV's encoder, because its noise decides the pixels that a resize leaves at 128.
        fps: The video's frame rate, which sets the encoder's bit rate.
        size: The (H, W) of the returned masks.
    """

    def __init__(self, stack: contextlib.ExitStack, codec: MaskCodec, fps: float, size: Size) -> None:
        self._stack, self._codec, self._fps, self._size = stack, codec, fps, size
        self._detector = MotionDetector()
        self._masks: list[Array] = []
        self._frame_count = 0
        self._writer: Any = None
        if codec == "mp4v":
            self._path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wmeval-"))) / "masks.mp4"

    def record_frames(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Yield `frames` unchanged, and record the mask of each."""
        for frame in frames:
            mask = self._detector.compute_mask(frame)
            self._frame_count += 1
            if self._codec == "lossless":
                self._masks.append(_pack_mask(resize_bilinear(mask, self._size)))
            else:
                self._encode_mask(mask[: len(mask) // 2 * 2, : mask.shape[1] // 2 * 2])  # the codec needs even sides
            yield frame

    def _encode_mask(self, mask: Array) -> None:
        if self._writer is None:
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._writer = cv2.VideoWriter(str(self._path), codec, self._fps, mask.shape[::-1], isColor=False)
            self._stack.callback(self._writer.release)
            if not self._writer.isOpened():
                raise wm.UserError(
                    f"OpenCV cannot encode {mask.shape} masks at {self._fps:g} fps as mp4v in {self._path.parent}. "
                    "Check the frame size, and that TMPDIR is writable."
                )
        self._writer.write(mask)

    def read_masks(self) -> Array:
        """Finish the recording, and return the masks as packed bits (T, ceil(H * W / 8))."""
        if self._codec == "lossless":
            return np.stack(self._masks)
        self._writer.release()
        if len(video := VideoFile(self._path)) != self._frame_count:  # OpenCV does not raise if a write fails
            raise wm.UserError(f"{self._path} has {len(video)} of {self._frame_count} masks. Free space in TMPDIR.")
        return read_masks(video, self._size)


def count_active_frames(masks: Array) -> Array:
    """Return the number of packed `masks` (T, N) in which each of the 8 N pixels is set."""
    counts = np.zeros(8 * masks.shape[1], np.uint16)
    for mask in masks:
        counts += np.unpackbits(mask)
    return counts
