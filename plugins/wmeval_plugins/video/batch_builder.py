"""Conversion of a sample's videos to metric batches."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, override

import attrs
import numpy as np
import torch

import wmeval_sdk as wm
from wmeval_plugins.video.streaming import PAIR, Request, Side, SourceOutputs, start_extraction
from wmeval_sdk.geometry import resize
from wmeval_sdk.media import ArrayVideo, Video
from wmeval_sdk.reference_cache import ReferenceCache
from wmeval_sdk.storage import digest
from wmeval_sdk.synthetic import Drive

GENERATED, REFERENCE, PAIRED = "generated_frames", "reference_frames", "paired_frames"
_THUMBNAIL_HEIGHT = 96


@attrs.frozen
class _Frames(wm.Extractor):
    """The identity extractor, for a metric that reads complete videos."""

    @override
    def load(self, runtime: wm.Runtime) -> Callable[[Any], Any]:
        return lambda frames: torch.stack(frames, 1) if isinstance(frames, tuple) else frames.contiguous()


@attrs.frozen
class _FrameSize(wm.Extractor):
    @override
    def load(self, runtime: wm.Runtime) -> Callable[[torch.Tensor], Any]:
        return lambda frames: np.array([frame.shape[1:] for frame in frames])


def draw_thumbnails(frames: torch.Tensor) -> Any:
    """Resize uint8 frames (T, 3, H, W) to an array (T, h, w, 3) of the report's height."""
    height, width = frames.shape[-2:]
    size = _THUMBNAIL_HEIGHT, int(np.clip(_THUMBNAIL_HEIGHT * width // height, 1, 4 * _THUMBNAIL_HEIGHT))
    stride = max(1, height // (2 * _THUMBNAIL_HEIGHT))  # skipping pixels first makes the resize cheap
    return np.stack([resize(frame, size) for frame in frames[..., ::stride, ::stride].movedim(1, -1).numpy()])


@attrs.frozen
class _Thumbnails(wm.Extractor):
    @override
    def load(self, runtime: wm.Runtime) -> Callable[[torch.Tensor], Any]:
        return draw_thumbnails


_SIZE = wm.Extracted(GENERATED, _FrameSize(), frames=1)
_THUMBNAILS = wm.Extracted(GENERATED, _Thumbnails(), frames=16)
_REFERENCE_PREVIEW: Request = ("reference",), _THUMBNAILS


def _get_field(need: str | wm.Extracted) -> str:
    return need if isinstance(need, str) else need.field


def has_paired_metric(metrics: Sequence[wm.Metric]) -> bool:
    """Return whether any metric compares a generated video with the real one of the same name."""
    return any(_get_field(need) in (REFERENCE, PAIRED) for metric in metrics for need in metric.needs)


def _run_probe(extractor: wm.Extractor, runtime: wm.Runtime) -> Any:
    """Return the extractor's first two outputs on a fixed synthetic video with objects, motion and noise."""
    scene, random = Drive(0).view(0).frame, np.random.RandomState(0)
    frames = [
        np.roll(scene, 3 * index, axis=1) * random.uniform(0.6, 1.3, 3) + random.normal(0, 4, scene.shape)
        for index in range(extractor.span + extractor.step)
    ]
    video = ArrayVideo(np.clip(frames, 0, 255).astype(np.uint8))
    request: Request = ("reference",), wm.Extracted(GENERATED, extractor)
    return start_extraction({"reference": video}, [request], runtime)()[request]


class BatchBuilder:
    """Computes the fields that a run's metrics need, and caches extractor outputs on real videos.

    Args:
        metrics: The metrics of the run.
        runtime: Loads and runs the extractors.
        shared: The fields that are equal for all samples.
    """

    def __init__(self, metrics: Sequence[wm.Metric], runtime: wm.Runtime, shared: Mapping[Any, Any]) -> None:
        self.metrics, self.runtime, self.shared = metrics, runtime, shared
        requests = self._build_requests({GENERATED: ("reference",), REFERENCE: ("reference",), PAIRED: PAIR})
        needs = [_SIZE, *(need for sides, need in requests.values() if sides != PAIR)]
        settings = runtime.device.type, str(runtime.dtype), *sorted(runtime.network_precisions.items())
        # Built before any sample is seeded, since a probe may consume random numbers.
        self.caches = {
            extractor: ReferenceCache(extractor, functools.partial(_run_probe, extractor, runtime), settings)
            for extractor in dict.fromkeys(need.extractor for need in needs)
            if not isinstance(extractor, _Frames)
        }

    def _build_requests(self, sides: Mapping[str, tuple[Side, ...]]) -> dict[Any, Request]:
        """Map each need to its request, for the metrics whose video fields are all in `sides`."""
        requests: dict[Any, Request] = {}
        for metric in self.metrics:
            streamed = {
                need: need if isinstance(need, wm.Extracted) else wm.Extracted(need, _Frames())
                for need in metric.needs
                if _get_field(need) in (GENERATED, REFERENCE, PAIRED)
            }
            if all(need.field in sides for need in streamed.values()):
                # Normalize the field, so that both parts share one output on the real video.
                requests |= {
                    key: (sides[need.field], attrs.evolve(need, field=GENERATED)) for key, need in streamed.items()
                }
        return requests

    def _start_cached_extraction(
        self, videos: Mapping[Side, Video], requests: list[Request], retained: SourceOutputs | None = None
    ) -> Callable[[], dict[Request, Any]]:
        """Call `start_extraction` for the requests that miss the reference cache."""
        real = videos.get("reference")
        reads_real_only = any(sides == ("reference",) for sides, _ in requests)
        video_digest = digest(real) if reads_real_only and real is not None and real.cacheable else ""
        cacheable: dict[Request, tuple[ReferenceCache, list[Any]]] = {
            (sides, need): (self.caches[need.extractor], [video_digest, need.frames])
            for sides, need in requests
            if video_digest and sides == ("reference",) and need.extractor in self.caches
        }
        cached = {request: cache.read(entry_key) for request, (cache, entry_key) in cacheable.items()}
        cache_hits = {request: output for request, output in cached.items() if output is not None}
        missing = [request for request in requests if request not in cache_hits]
        if (("generated",), _THUMBNAILS) in requests and any("reference" in sides for sides, _ in missing):
            missing.append(_REFERENCE_PREVIEW)  # too large to cache, and cheap while the video is being decoded
        compute = start_extraction(videos, missing, self.runtime, retained)

        def get_outputs() -> dict[Request, Any]:
            computed = compute()
            for request in computed.keys() & cacheable:
                cache, entry_key = cacheable[request]
                cache.write(entry_key, computed[request])
            return cache_hits | computed

        return get_outputs

    def _build_side_requests(self, videos: Mapping[Side, Video], side: Side) -> dict[Any, Request]:
        is_paired = side == "generated" and len(videos) == 2
        pairing: dict[str, tuple[Side, ...]] = {REFERENCE: ("reference",), PAIRED: PAIR} if is_paired else {}
        return self._build_requests({GENERATED: (side,), **pairing})

    def compute_outputs(
        self, videos: Mapping[Side, Video], side: Side, retained: SourceOutputs | None = None
    ) -> dict[Any, Any]:
        """Return the output for each need of the batch of `side`. `retained` is as in `start_extraction`."""
        needs = self._build_side_requests(videos, side)
        outputs = self._start_cached_extraction(videos, list(needs.values()), retained)() if needs else {}
        return {need: outputs[request] for need, request in needs.items()}

    def start_batches(self, sample: wm.Sample, videos: Mapping[Side, Video]) -> Iterator[wm.Batch | wm.Note]:
        """Start decoding. The returned iterator runs the extractors and yields one batch per video."""
        needs = {side: self._build_side_requests(videos, side) for side in videos}
        requests = [request for side in videos for request in (*needs[side].values(), ((side,), _SIZE))]
        requests += [(("generated",), _THUMBNAILS)] if "generated" in videos else []
        return self._iterate_batches(sample, videos, needs, self._start_cached_extraction(videos, requests))

    def _draw_videos(self, generated: Any, reference: Any, index: int) -> wm.Picture:
        """Return both previews. `reference` is a preview, a video that is not decoded yet, or None."""
        if isinstance(reference, Video):
            outputs = start_extraction({"reference": reference}, [_REFERENCE_PREVIEW], self.runtime)()
            reference = outputs[_REFERENCE_PREVIEW]
        return {"generated": generated} | ({} if reference is None else {"reference": reference})

    def _iterate_batches(
        self,
        sample: wm.Sample,
        videos: Mapping[Side, Video],
        needs: Mapping[Side, Mapping[Any, Request]],
        compute: Callable[[], dict[Request, Any]],
    ) -> Iterator[wm.Batch | wm.Note]:
        outputs = compute()
        sizes = {side: outputs[(side,), _SIZE] for side in videos}
        for side, video in videos.items():
            fields: dict[Any, Any] = {need: [outputs[request]] for need, request in needs[side].items()}
            if PAIRED in fields:
                fields[PAIRED] = [fields[PAIRED][0].unbind(1)]
            fields |= {"frame_size": sizes[side], "frame_count": np.array([len(video)]), "fps": [video.fps]}
            if side == "generated":
                previews = outputs[(side,), _THUMBNAILS], outputs.get(_REFERENCE_PREVIEW, videos.get("reference"))
                draw = functools.partial(self._draw_videos, *previews)
                yield wm.Batch([sample], fields, shared=self.shared, draw=draw)
            else:
                yield wm.Batch([sample], fields, "reference", self.shared)
        if len(videos) < 2 and has_paired_metric(self.metrics):
            yield wm.Note("videos whose name is missing on the other side, which paired metrics skip")
        if any(sides == PAIR for sides, _ in outputs):
            if (sizes["generated"] != sizes["reference"]).any():
                yield wm.Note("pairs of two sizes, whose real frames were stretched to the generated ones")
            if len(videos["generated"]) != len(videos["reference"]):
                yield wm.Note("pairs of two lengths, which were compared from their start up to the shorter")
