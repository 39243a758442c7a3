"""Chunked decoding of a video or a pair, shared by all the extractors that read it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_sdk.geometry import Size, resize
from wmeval_sdk.media import Frame, Video, read_ahead

type Side = Literal["generated", "reference"]
type Request = tuple[tuple[Side, ...], wm.Extracted]
"""The sides to read, and the extractor output to compute from them."""
type Chunk = dict[Side, dict[int, Frame]]
"""Decoded frames by side and frame index."""
type SourceOutputs = dict[wm.Extractor, dict[int, Any]]
"""The outputs of source extractors, by frame index."""

PAIR: tuple[Side, ...] = ("generated", "reference")


def stack_frames(frames: Sequence[Frame]) -> torch.Tensor:
    """Stack frames (H, W, 3) into (T, 3, H, W), in the channels-last memory format that convolutions prefer."""
    return torch.from_numpy(np.stack(frames)).movedim(-1, 1)


class _ExtractorBuffer:
    """Buffers the input of one extractor, and collects its outputs."""

    def __init__(self, request: Request, length: int, runtime: wm.Runtime) -> None:
        self.sides, need = request
        self.extractor, self.runtime = need.extractor, runtime
        indices = need.select_frame_indices(length)
        self.indices = frozenset(indices[: self._count_frames(self._count_outputs(len(indices)))])
        self.pending: list[tuple[Any, ...]] = []
        self.outputs: list[Any] = []

    def _count_outputs(self, frame_count: int) -> int:
        return max((frame_count - self.extractor.span) // self.extractor.step + 1, 0)

    def _count_frames(self, output_count: int) -> int:
        return output_count and (output_count - 1) * self.extractor.step + self.extractor.span

    def run_extractor(self, min_frame_count: int) -> None:
        """Run the extractor if at least `min_frame_count` frames are pending, and retain the overlap."""
        output_count = self._count_outputs(len(self.pending))
        if not output_count or len(self.pending) < min_frame_count:
            return
        collate = stack_frames if self.extractor.source is None else list
        inputs = tuple(collate(side) for side in zip(*self.pending[: self._count_frames(output_count)], strict=True))
        output = self.runtime.extractor(self.extractor)(inputs if len(inputs) > 1 else inputs[0])
        if not isinstance(output, torch.Tensor | np.ndarray | list) or len(output) != output_count:
            raise wm.UserError(
                f"The extractor {self.extractor.name} must return an array, a tensor or a list of {output_count} "
                f"outputs for {len(inputs[0])} frames. One that reads several frames per output declares `span` and "
                "`step`."
            )
        self.outputs.append(output)
        del self.pending[: output_count * self.extractor.step]

    def concatenate_outputs(self) -> Any:
        """Return all outputs, concatenated on the CPU."""
        if not self.outputs or isinstance(self.outputs[0], list):
            return [item for output in self.outputs for item in output]
        if isinstance(self.outputs[0], torch.Tensor):
            return torch.cat(self.outputs).cpu()
        return np.concatenate(self.outputs)


def _decode_chunks(
    videos: Mapping[Side, Video], requested: Mapping[Side, set[int]], pixel_count: int
) -> Iterator[Chunk]:
    """Decode the requested frames of all sides together, in chunks of about `pixel_count` pixels per side."""
    decoded = {side: videos[side].frames(sorted(indices)) for side, indices in requested.items() if indices}
    shapes: dict[Side, tuple[int, ...]] = {}
    chunk: Chunk = {}
    for index in sorted(set().union(*requested.values())):
        for side in (side for side in decoded if index in requested[side]):
            frame = chunk.setdefault(side, {})[index] = next(decoded[side])
            if shapes.setdefault(side, frame.shape) != frame.shape:
                raise wm.UserError(
                    f"Frame {index} of the {side} video is {frame.shape[0]}x{frame.shape[1]}, and earlier ones are "
                    f"{shapes[side][0]}x{shapes[side][1]}. Remove that frame, or use "
                    f"{wm.format_setting('task.size', 'H,W')}."
                )
        if any(len(frames) * shapes[side][0] * shapes[side][1] >= pixel_count for side, frames in chunk.items()):
            yield chunk
            chunk = {}
    if chunk:
        yield chunk


def _dispatch_chunk(
    chunk: Chunk, buffers: Collection[_ExtractorBuffer], runtime: wm.Runtime, retained: SourceOutputs | None
) -> None:
    """Append to each buffer its frames of `chunk`, or its source extractor's outputs on them."""
    source_outputs: dict[tuple[Side, Size, wm.Extractor], dict[int, Any]] = {}

    def resize_frames(side: Side, indices: list[int], size: Size) -> list[Frame]:
        return [resize(chunk[side][index], size) for index in indices]

    def get_inputs(side: Side, indices: list[int], size: Size, source: wm.Extractor | None) -> list[Any]:
        if source is None:
            return resize_frames(side, indices, size)
        cached = source_outputs.setdefault((side, size, source), {})
        if side == "reference" and retained is not None:
            cached = retained.setdefault(source, {})
        if missing := [index for index in indices if index not in cached]:
            frames = stack_frames(resize_frames(side, missing, size))
            cached.update(zip(missing, runtime.extractor(source)(frames), strict=True))
        return [cached[index] for index in indices]

    for buffer in buffers:
        first_side_frames, source = chunk.get(buffer.sides[0], {}), buffer.extractor.source
        if indices := [index for index in first_side_frames if index in buffer.indices]:
            size = first_side_frames[indices[0]].shape[:2]
            buffer.pending += zip(*(get_inputs(side, indices, size, source) for side in buffer.sides), strict=True)
            # A source's outputs may be far larger than frames, so they are not buffered up to a batch.
            buffer.run_extractor(min_frame_count=runtime.batch_size(cpu=8, gpu=32) if source is None else 0)


def start_extraction(
    videos: Mapping[Side, Video],
    requests: Collection[Request],
    runtime: wm.Runtime,
    retained: SourceOutputs | None = None,
) -> Callable[[], dict[Request, Any]]:
    """Start decoding in the background.

    Args:
        videos: The video of each side. A pair is truncated to its shorter video, and its reference is resized to
            the generated frames.
        requests: The outputs to compute.
        runtime: Loads and runs the extractors.
        retained: If passed, source outputs on the reference are read from it and added to it, for later calls with
            the same frames. Both sides must then have one size.

    Returns:
        A function that runs the extractors and returns the output of each request. An output is empty if the video
        is too short for it.
    """
    buffers = {
        request: _ExtractorBuffer(request, min(len(videos[side]) for side in request[0]), runtime)
        for request in requests
    }
    requested = {
        side: {index for buffer in buffers.values() if side in buffer.sides for index in buffer.indices}
        for side in videos
    }
    pixel_count = runtime.batch_size(cpu=2, gpu=32) * 256 * 256
    chunks = read_ahead(_decode_chunks(videos, requested, pixel_count), depth=runtime.batch_size(cpu=2, gpu=8))

    def get_outputs() -> dict[Request, Any]:
        for chunk in chunks:
            _dispatch_chunk(chunk, buffers.values(), runtime, retained)
        for buffer in buffers.values():  # launch all kernels before the first copy to the host synchronizes
            buffer.run_extractor(min_frame_count=0)
        return {request: buffer.concatenate_outputs() for request, buffer in buffers.items()}

    return get_outputs
