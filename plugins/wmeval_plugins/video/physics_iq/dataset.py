"""The layout of the Physics-IQ download."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.categories import CATEGORY_BY_SCENARIO
from wmeval_sdk.media import VideoFile, visible_files

VIEW_COUNT = 198
"""The views of the complete benchmark. Take 2 of a view has the id of take 1 plus this."""
SOURCE_FPS = 30
"""The rate from which missing rates are resampled."""

_DIRECTORIES = {
    "testing": ("split-videos/testing", "split-videos/testing-videos"),
    "conditioning": ("split-videos/conditioning", "split-videos/conditioning-videos"),
    "masks": ("video-masks/real",),
}
_VIDEO_STEM = re.compile(
    r"(?P<id>\d{4})_[a-z-]+_\d+FPS_perspective-(?P<perspective>[a-z]+)"
    r"_take-(?P<take>[12])_(?:trimmed-)?(?P<scenario>.+)"
)
_RATE_DIRECTORY = re.compile(r"(\d+(?:\.\d+)?)FPS", re.IGNORECASE)


@attrs.frozen(kw_only=True)
class Take:
    """One recording of a view. Each mapping is keyed by the frame rate."""

    testing: Mapping[float, Path]
    """The 5 s to predict."""
    conditioning: Mapping[float, Path]
    """The 3 s before them."""
    masks: Mapping[float, Path]
    """The motion masks of `testing`."""

    def select_rate(self, fps: float) -> Take:
        """Return only the files that a run at `fps` reads: those at that rate, or else at `SOURCE_FPS`."""

        def select_path(paths: Mapping[float, Path]) -> dict[float, Path]:
            return next(({rate: paths[rate]} for rate in (fps, float(SOURCE_FPS)) if rate in paths), {})

        masks = {fps: self.masks[fps]} if fps in self.masks else {}
        return Take(testing=select_path(self.testing), conditioning=select_path(self.conditioning), masks=masks)


@attrs.frozen(kw_only=True)
class View:
    """One camera's recordings of a scenario."""

    id: str
    """The four digits of take 1."""
    perspective: str
    first_take: Take
    second_take: Take
    switch_frame: Path | None
    """The image that an image-to-video model receives."""

    def select_rate(self, fps: float) -> View:
        """Return only the files that a run at `fps` reads."""
        second_take = attrs.evolve(self.second_take, conditioning={}).select_rate(fps)
        return attrs.evolve(self, first_take=self.first_take.select_rate(fps), second_take=second_take)


@attrs.frozen(eq=False)
class Scenario(wm.Episode):
    """One physical event. Its views are not independent, so intervals resample scenarios."""

    views: Sequence[View]

    @override
    def validate(self) -> None:
        for take in (take for view in self.views for take in (view.first_take, view.second_take)):
            for path in (*take.testing.values(), *take.conditioning.values(), *take.masks.values()):
                VideoFile(path).read_frame(0)


def _list_videos(root: Path, kind: str) -> Iterator[tuple[float, Path]]:
    for directory in sorted(child for name in _DIRECTORIES[kind] for child in (root / name).glob("*/")):
        if match := _RATE_DIRECTORY.fullmatch(directory.name):
            yield from ((float(match[1]), path) for path in visible_files(directory, {".mp4"}))


@attrs.frozen(kw_only=True)
class PhysicsIqDataset(wm.Dataset):
    """Physics-IQ or Physics-IQ Verified as downloaded, or any subset of the views and frame rates."""

    root: Path | None = None
    """The directory that contains `split-videos`."""

    @override
    def episodes(self) -> Iterator[Scenario]:
        root = self.location()
        paths: dict[tuple[int, str], dict[float, Path]] = defaultdict(dict)
        names: dict[int, tuple[str, str]] = {}
        with wm.ErrorCollector() as errors:
            for kind in _DIRECTORIES:
                for fps, path in _list_videos(root, kind):
                    if not (match := _VIDEO_STEM.fullmatch(path.stem)):
                        errors.add(f"{path} is not named ID_KIND_FPS_perspective-VIEW_take-N_SCENARIO.mp4. Remove it.")
                        continue
                    file_id, name = int(match["id"]), (match["scenario"], match["perspective"])
                    if (other := paths[file_id, kind].setdefault(fps, path)) != path:
                        errors.add(f"{other} and {path} have the same id and frame rate. Remove one.")
                    view_id = file_id - VIEW_COUNT * (match["take"] == "2")
                    if names.setdefault(view_id, name) != name:
                        errors.add(f"The id of {path} belongs to {' '.join(names[view_id])}. Restore the file names.")
            view_ids = [id_ for id_ in sorted(names) if paths[id_, "testing"] or paths[id_ + VIEW_COUNT, "testing"]]
            if not view_ids:
                candidates = wm.first_few(path.parent for path in sorted(root.glob("*/split-videos")))
                errors.add(
                    f"{root} has no split-videos/testing/<FPS>FPS/*.mp4. Point {wm.format_setting('data')} at the "
                    f"directory that contains split-videos{candidates and f': {candidates}'}."
                )
        image_directory = root / "switch-frames"
        images = {path.name[:4]: path for path in visible_files(image_directory)} if image_directory.is_dir() else {}
        views: dict[str, list[View]] = defaultdict(list)
        for view_id in view_ids:
            (scenario, perspective), id_ = names[view_id], f"{view_id:04d}"
            first, second = (Take(**{kind: paths[view_id + n, kind] for kind in _DIRECTORIES}) for n in (0, VIEW_COUNT))
            views[scenario].append(
                View(
                    id=id_, perspective=perspective, first_take=first, second_take=second, switch_frame=images.get(id_)
                )
            )
        for scenario, scenario_views in views.items():
            category = CATEGORY_BY_SCENARIO.get(scenario)
            yield Scenario(scenario, tuple(scenario_views), tags={"category": category} if category else {})
