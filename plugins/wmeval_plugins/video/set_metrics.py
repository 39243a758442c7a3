"""Metrics that compare the generated set with the reference set: FID, FVD and related distances."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, override

import attrs
import numpy as np
from attrs.validators import ge, optional

import wmeval_sdk as wm
from wmeval_plugins.video.batch_builder import GENERATED
from wmeval_plugins.video.distances import (
    ConcatenatedRows,
    compute_frechet_influences,
    compute_grouped_kernel_distance,
    frechet_distance,
)
from wmeval_plugins.video.networks import i3d, inception
from wmeval_plugins.video.networks.pooled import Pooled
from wmeval_plugins.video.uncertainty import MIN_VIDEO_COUNT, compute_interval, estimate_floor
from wmeval_sdk.arrays import Array, to_numpy

_OPTIONAL_POSITIVE: Any = optional(ge(1))
_MIN_VECTORS_PER_DIMENSION = 4
"""Fewer are flagged. The usual protocols have about 5: 2,048 clips for FVD, and at least 10,000 images for FID."""


@attrs.frozen(eq=False)
class _VideoFeatures:
    """A lazy view of one video's feature vectors, which may be on disk."""

    values: Array
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> _VideoFeatures:
        return _VideoFeatures(self.values, self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.values[self.rows.start : self.rows.stop], dtype)


@attrs.frozen(eq=False)
class _FeatureSet:
    """The videos of one side that have at least one feature vector."""

    videos: list[_VideoFeatures]
    episodes: Array

    @classmethod
    def from_rows(cls, rows: wm.Rows, part: str) -> _FeatureSet:
        features = rows["features"]
        is_selected = (rows.parts == part) & (features.lengths > 0)
        spans = itertools.compress(itertools.pairwise([0, *features.lengths.cumsum().tolist()]), is_selected)
        return cls([_VideoFeatures(features.values, range(*span)) for span in spans], rows.episodes[is_selected])

    @property
    def lengths(self) -> list[int]:
        return [len(video) for video in self.videos]

    @property
    def episode_count(self) -> int:
        return len(np.unique(self.episodes))

    def group_by_episode(self) -> list[Any]:
        """Return the feature vectors of each episode, whose clips and cameras are not independent."""
        groups = itertools.groupby(zip(self.episodes, self.videos, strict=True), key=lambda pair: pair[0])
        episodes = ([video for _, video in group] for _, group in groups)
        return [videos[0] if len(videos) == 1 else ConcatenatedRows(videos) for videos in episodes]

    @property
    def features(self) -> ConcatenatedRows:
        return ConcatenatedRows(self.videos)

    @property
    def groups(self) -> Array:
        """The episode index of each feature vector."""
        return np.repeat(self.episodes, self.lengths)


def _build_interval_fields(value: float, compute_influences: Callable[[], Array], *sets: _FeatureSet) -> dict[str, Any]:
    """Return a `Quantity`'s `interval`, or the `reason` for none. Influences are computed only for an interval."""
    if (video_count := min(side.episode_count for side in sets)) < MIN_VIDEO_COUNT:
        return {"reason": f"an interval needs {MIN_VIDEO_COUNT} videos on each side, and one has {video_count}"}
    return {"interval": compute_interval(value, compute_influences(), video_count)}


class SetDistance(wm.Metric):
    """A distance between all generated and all real feature vectors, and between those of each camera."""

    better = "lower"
    across_parts = True
    spools = True

    @override
    def measure(self, batch: wm.Batch) -> Any:
        outputs = [to_numpy(output) for output in batch[self.needs[0]]]  # (N, D), or (K, N, D) for K futures
        return {"features": [o.reshape(-1, o.shape[-1]) if o.size else np.zeros((0, 0), np.float32) for o in outputs]}

    @override
    def summarize(self, rows: wm.Rows) -> Mapping[str, Any]:
        scores = self._summarize_part(rows, "")
        for part in dict.fromkeys(rows.parts.tolist()):
            if part.endswith("/reference"):
                scores |= self._summarize_part(rows, part.removesuffix("/reference"))
        return scores

    def _summarize_part(self, rows: wm.Rows, part: str) -> dict[str, wm.Quantity]:
        generated, real = (_FeatureSet.from_rows(rows, name) for name in (part, f"{part}/reference".lstrip("/")))
        counts = {"n_generated": sum(generated.lengths), "n_reference": sum(real.lengths)}
        scores = {
            name: attrs.evolve(q, n=counts["n_generated"]) for name, q in self.compare_sets(generated, real).items()
        }
        scores |= {name: wm.Quantity(n, better="neither", n=n, exact=True) for name, n in counts.items()}
        if part:  # the warning of the complete sets covers their subsets
            scores = {name: attrs.evolve(score, warning=None) for name, score in scores.items()}
        return {"/".join(filter(None, (self.get_key_prefix(), part, name))): score for name, score in scores.items()}

    def get_key_prefix(self) -> str:
        """Return the prefix of the score keys, if the metric's name does not identify its features."""
        return ""

    def compare_sets(self, generated: _FeatureSet, real: _FeatureSet) -> dict[str, wm.Quantity]:
        """Return the distance and its details, by score key."""
        raise NotImplementedError


@attrs.frozen(kw_only=True)
class _Frechet(SetDistance):
    ddof: Literal[0, 1] = 1
    """Covariances are divided by N - ddof."""

    vector_noun: ClassVar[str] = "frames"

    @override
    def compare_sets(self, generated: _FeatureSet, real: _FeatureSet) -> dict[str, wm.Quantity]:
        if min(counts := (sum(generated.lengths), sum(real.lengths))) < 2:
            reason = "needs 2 {} on each side, and has {} generated and {} real".format(self.vector_noun, *counts)
            return {"": wm.Quantity(None, reason=reason), "floor": wm.Quantity(None, better="neither", reason=reason)}
        features = generated.features, real.features
        value = frechet_distance(*features, ddof=self.ddof)

        def compute_influences() -> Array:
            row_influences = np.concatenate(compute_frechet_influences(*features, ddof=self.ddof))
            return np.bincount(np.concatenate([generated.groups, real.groups]), row_influences)

        fields = _build_interval_fields(value, compute_influences, generated, real)
        if "interval" in fields:
            fields["interval"] = max(fields["interval"][0], 0), fields["interval"][1]
        dimension_count = np.asarray(real.videos[0][:1]).shape[1]
        if min(counts) < _MIN_VECTORS_PER_DIMENSION * dimension_count:
            key = "/".join(filter(None, (self.name, self.get_key_prefix())))
            fields["warning"] = (
                f"{key} is biased upward: {counts[0]:,} generated and {counts[1]:,} real {self.vector_noun} "
                f"are few for {dimension_count:,} dimensions. Compare it only at equal counts, "
                f"and against {key}/floor."
            )
        floor = estimate_floor(real.group_by_episode(), list(map(len, generated.group_by_episode())), self.ddof)
        floor_reason = "too few real videos to split into two sets" if floor is None else None
        return {"": wm.Quantity(value, **fields), "floor": wm.Quantity(floor, better="neither", reason=floor_reason)}


@attrs.frozen(kw_only=True)
class Fid(_Frechet):
    """The Frechet distance between Inception features of frames."""

    preprocessing: inception.Preprocessing = "pytorch-fid"
    """The library whose resizing and scaling to reproduce."""
    frames: int | None = attrs.field(default=16, validator=_OPTIONAL_POSITIVE)
    """Evenly spaced frames of each video. None takes all."""
    checkpoint: Path | None = None
    """A local copy of the published weights."""

    incidental = ("checkpoint",)
    column_style = wm.ColumnStyle("FID", decimals=1)

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        network = inception.Inception(preprocessing=self.preprocessing, checkpoint=self.checkpoint, published=True)
        return (wm.Extracted(GENERATED, network, frames=self.frames),)


@attrs.frozen(kw_only=True)
class Fvd(_Frechet):
    """The Frechet distance between I3D logits of all clips that do not overlap."""

    preprocessing: i3d.Preprocessing = "stretch"
    """`stretch` as cd-fvd, `tensorflow` as Google's code, or `crop`: short side to 224, then the centre."""
    clip: int = attrs.field(default=16, validator=ge(9))
    """Frames in a clip."""
    checkpoint: Path | None = None
    """A local copy of i3d_pretrained_400.pt."""

    version = 2
    incidental = ("checkpoint",)
    vector_noun = "clips"
    column_style = wm.ColumnStyle("FVD", decimals=1)

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        network = i3d.I3d(preprocessing=self.preprocessing, clip=self.clip, checkpoint=self.checkpoint, published=True)
        return (wm.Extracted(GENERATED, network),)


@attrs.frozen(kw_only=True)
class FdDinoV2(_Frechet):
    """The Frechet distance between DINOv2 class tokens of frames."""

    size: Literal["small", "base", "large", "giant"] = "base"
    """The ViT variant."""
    frames: int | None = attrs.field(default=16, validator=_OPTIONAL_POSITIVE)
    """Evenly spaced frames of each video. None takes all."""

    column_style = wm.ColumnStyle("FD-DINOv2", decimals=1)

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        return (wm.Extracted(GENERATED, wm.extractor("dinov2-pooled", size=self.size), frames=self.frames),)


@attrs.frozen(kw_only=True, slots=False)
class _ExtractorDistance(SetDistance):
    extractor: wm.Extractor = attrs.field(factory=lambda: wm.extractor("dinov2-pooled"), converter=wm.extractor)
    """The feature extractor. Its outputs are averaged over all axes but the first and last."""
    frames: int | None = attrs.field(default=16, validator=_OPTIONAL_POSITIVE)
    """Evenly spaced frames of each video, for an extractor of single frames."""

    @property
    @override
    def needs(self) -> tuple[wm.Extracted]:
        frames = self.frames if self.extractor.span == 1 else None
        return (wm.Extracted(GENERATED, Pooled(self.extractor), frames=frames),)

    @override
    def get_key_prefix(self) -> str:
        return self.extractor.name


@attrs.frozen(kw_only=True)
class FrechetDistance(_ExtractorDistance, _Frechet):
    """The Frechet distance between the features of any extractor."""

    name: str = "frechet_distance"
    """The score key, to distinguish several instances in a run."""

    vector_noun = "feature vectors"


@attrs.frozen(kw_only=True)
class KernelDistance(_ExtractorDistance):
    """The squared MMD of KID between the features of any extractor, unbiased at any video count."""

    name: str = "kernel_distance"
    """The score key, to distinguish several instances in a run."""

    @override
    def compare_sets(self, generated: _FeatureSet, real: _FeatureSet) -> dict[str, wm.Quantity]:
        if min(counts := (generated.episode_count, real.episode_count)) < 2:
            reason = "needs 2 videos on each side, and has {} generated and {} real".format(*counts)
            return {"": wm.Quantity(None, reason=reason)}
        groups = np.unique(np.concatenate([generated.groups, real.groups]), return_inverse=True)[1]
        sides = np.split(groups, [sum(generated.lengths)])
        value, leave_one_out = compute_grouped_kernel_distance(generated.features, real.features, *sides)
        return {
            "": wm.Quantity(
                value, **_build_interval_fields(value, lambda: leave_one_out - leave_one_out.mean(), generated, real)
            )
        }
