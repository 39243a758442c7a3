"""Extractors: frozen networks or estimators that metrics and adapters share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from wmeval_sdk.contracts.part import Part, overridable
from wmeval_sdk.registry.build import extractor

if TYPE_CHECKING:
    from wmeval_sdk.contracts.runtime import Runtime


class Extractor(Part):
    """Describes a network. A run loads it once for all parts that request it with the same options.

    A long video is passed in chunks, so output `i` must depend only on the `span` frames from `i * step` on.
    """

    kind = "extractor"

    @overridable
    def span(self) -> int:
        """The number of consecutive frames that one output reads: 1 by default, 2 for optical flow, 16 for a clip."""
        return 1

    @overridable
    def step(self) -> int:
        """The stride between outputs in frames, at most `span`. Chunks overlap by the difference."""
        return 1

    @overridable
    def source(self) -> Extractor | None:
        """A per-frame extractor whose outputs this one reads, as a list, instead of the frames.

        Extractors with the same source share its outputs, which are freed as soon as they have been read.
        """
        return None

    def load(self, runtime: Runtime) -> Callable[..., Any]:
        """Load the network.

        Args:
            runtime: Gives the device, the precision and the batch size.

        Returns:
            The function to call. For video, it takes uint8 RGB frames (T, 3, H, W) on any device.
        """
        raise NotImplementedError


@attrs.frozen
class Extracted:
    """An entry of `Metric.needs` for an extractor's output on a field. Its value has one entry per sample."""

    field: str
    extractor: Extractor = attrs.field(converter=extractor)
    """An extractor, or its registered name."""
    frames: int | None = attrs.field(default=None, kw_only=True)
    """If set, only this many frames of a video are read, evenly spaced from the first to the last."""

    def select_frame_indices(self, frame_count: int) -> Sequence[int]:
        """Return the indices of the frames that are read from a video of `frame_count` frames."""
        if self.frames is None or self.frames >= frame_count:
            return range(frame_count)
        return [round(index * (frame_count - 1) / max(self.frames - 1, 1)) for index in range(self.frames)]

    def compute(self, entry: Any, runtime: Runtime) -> Any:
        """Run the extractor on one sample's `entry`, without chunking. A tuple has videos that are read together."""
        source = self.extractor.source

        def prepare_input(video: Any) -> Any:
            video = video if self.frames is None else video[list(self.select_frame_indices(len(video)))]
            return video if source is None else list(runtime.extractor(source)(video))

        inputs = tuple(map(prepare_input, entry)) if type(entry) is tuple else prepare_input(entry)
        return runtime.extractor(self.extractor)(inputs)
