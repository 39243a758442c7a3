"""The properties that two runs must have in common to be compared, since generated videos may have any names."""

from collections.abc import Collection

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import has_paired_metric
from wmeval_plugins.video.sources import count_generated_frames
from wmeval_plugins.video.streaming import Side
from wmeval_plugins.video.video_slices import get_readable_videos, get_videos
from wmeval_sdk.geometry import Size
from wmeval_sdk.storage import digest


def _summarize_values[T: (int, Size)](values: Collection[T]) -> str:
    """Return the one value of `values`, or their range with a digest of them all."""
    low, high = ("x".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in (min(values), max(values)))
    return low if low == high else f"{low} to {high} (digest {digest(sorted(values))[:16]})"


def build_comparison_keys(job: wm.Job) -> dict[str, str]:
    """Describe the real videos, and the count, lengths and sizes of the generated ones."""
    model = job.model
    videos = {sample.id: get_videos(sample) for sample in job.samples}
    real = {name: sides["reference"] for name, sides in videos.items() if "reference" in sides}
    generated_side: Side = "reference" if isinstance(model, wm.PixelAdapter) else "generated"
    generated_names = {name for name, sides in videos.items() if generated_side in sides}
    keys = {"real videos": f"{len(real)} (digest {digest(real)[:16]})", "generated videos": str(len(generated_names))}

    lengths: dict[str, int] = {}
    sizes: dict[str, Size] = {}
    for sample in job.samples:
        if video := get_readable_videos(sample).get(generated_side):
            length = count_generated_frames(model, video) if isinstance(model, wm.PixelAdapter) else len(video)
            lengths[sample.id] = length
            sizes[sample.id] = video.size
    if lengths:
        keys["scored frames per video"] = _summarize_values(lengths.values())
    # A distance between sets resizes to its network's input size, so it is comparable across frame sizes.
    if sizes and not all(metric.across_parts for metric in job.metrics):
        keys["scored frame size"] = _summarize_values(sizes.values())
    if has_paired_metric(job.metrics) and (pairs := sorted(generated_names & real.keys())):
        identity = [(name, lengths.get(name), sizes.get(name)) for name in pairs]
        keys["pairs"] = f"{len(pairs)} (digest {digest(identity)[:16]})"
    return keys
