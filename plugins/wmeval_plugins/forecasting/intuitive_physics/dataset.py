"""The benchmarks' layouts and published settings, and the dataset that detects them."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.forecasting.intuitive_physics.inflevel import read_inflevel
from wmeval_plugins.forecasting.intuitive_physics.intphys import read_intphys
from wmeval_plugins.forecasting.intuitive_physics.intphys2 import read_intphys2
from wmeval_plugins.forecasting.intuitive_physics.scenes import Scene, build_pair_scenes
from wmeval_sdk.media import ArrayLayout, Axes, ValueRange, Video, find_videos


@attrs.frozen(kw_only=True)
class Settings:
    """How videos are cut into windows. `Surprise` documents the fields that are its options.

    Attributes:
        has_leading_contexts: Whether a curve starts with the first window's surprise at each shorter even context.
    """

    frame_step: int = 1
    window: int = 16
    context_lengths: tuple[int, ...] = (2, 4, 6, 8, 10)
    crops_to_square: bool = False
    has_leading_contexts: bool = False


@attrs.frozen(kw_only=True)
class Benchmark:
    """A published benchmark.

    Attributes:
        name: Its name in messages and footnotes.
        marker: A glob pattern that matches only in its directory.
        subdirectories: Where that directory may be under the dataset's root.
        read_scenes: Lists the scenes in that directory.
        pair_count: The number of pairs behind its published scores.
        settings: Its published settings.
        model_settings: The settings that it publishes for specific adapters, by their names.
    """

    name: str
    marker: str
    subdirectories: tuple[str, ...]
    read_scenes: Callable[[Path], Iterator[Scene]]
    pair_count: int
    settings: Settings
    model_settings: Mapping[str, Settings] = attrs.field(factory=dict)


def _read_grasp(root: Path) -> Iterator[Scene]:
    def list_videos(prefix: str) -> dict[Any, tuple[str, Video]]:
        videos = find_videos({directory.name: directory for directory in root.glob(f"{prefix}*/")})
        return {tuple(name.removeprefix(prefix).split("/")): (name, video) for name, video in videos.items()}

    return build_pair_scenes(list_videos("P_"), list_videos("IP_"))


def _read_labelled_paths(root: Any, layout: ArrayLayout) -> Iterator[Scene]:
    """Pair the videos whose relative paths differ only in the component `possible` or `impossible`."""
    videos: dict[str, dict[Any, tuple[str, Video]]] = {"possible": {}, "impossible": {}}
    unlabelled = []
    with wm.ErrorCollector() as errors:
        for name, video in find_videos(root, layout).items():
            labels = [part.lower() for part in name.split("/") if part.lower() in videos]
            key = tuple(part for part in name.split("/") if part.lower() not in videos)
            if len(labels) != 1:
                unlabelled.append(name)
            elif videos[labels[0]].setdefault(key, (name, video))[0] != name:
                errors.add(f"{videos[labels[0]][key][0]} and {name} have one label and one name. Rename or remove one.")
        if unlabelled:
            errors.add(
                f"The data has no benchmark's layout ({', '.join(benchmark.name for benchmark in BENCHMARKS)}), and "
                f"the paths of {wm.first_few(unlabelled, 3)} give no single label. Save pairs as "
                "[PROPERTY/]possible/NAME and [PROPERTY/]impossible/NAME."
            )
    return build_pair_scenes(videos["possible"], videos["impossible"])


_INTPHYS2 = Settings(
    frame_step=10, context_lengths=(4, 6, 8, 10, 12, 14), crops_to_square=True, has_leading_contexts=True
)
BENCHMARKS = (
    Benchmark(
        name="IntPhys", marker="O[0-9]/*/1/scene", subdirectories=("dev",), read_scenes=read_intphys, pair_count=180,
        settings=Settings(frame_step=2),
    ),
    Benchmark(
        name="IntPhys 2", marker="Videos/../metadata.csv", subdirectories=("Main",), read_scenes=read_intphys2,
        pair_count=506, settings=_INTPHYS2,
        model_settings={"vjepa2": attrs.evolve(_INTPHYS2, window=48, context_lengths=(12, 18, 24, 30, 36, 42))},
    ),
    Benchmark(
        name="GRASP", marker="IP_*/*.mp4", subdirectories=("level2", "videos/level2"), read_scenes=_read_grasp,
        pair_count=2048, settings=Settings(frame_step=10, crops_to_square=True),
    ),
    Benchmark(
        name="InfLevel", marker="[cgs]*ity/*__[cgs]*ity__*.mp4", subdirectories=("inflevel_lab",),
        read_scenes=read_inflevel, pair_count=2748,
        settings=Settings(frame_step=5, window=32, context_lengths=(4, 8, 12, 16, 20)),
    ),
)  # fmt: skip


@attrs.frozen(eq=False, kw_only=True)
class PhysicsPairs(wm.Dataset):
    """Matched possible and impossible videos: a benchmark in its official layout, or a user's pairs.

    Attributes:
        root: A benchmark's directory; or a directory or a dict with `[PROPERTY/]possible/NAME` and
            `[PROPERTY/]impossible/NAME`.
        axes: The axis order of arrays, where it is ambiguous.
        value_range: The value range of arrays, where it is ambiguous.
    """

    root: Any = None
    axes: Axes | None = None
    value_range: ValueRange | None = None

    @property
    def _is_in_memory(self) -> bool:
        return not isinstance(self.root, str | os.PathLike | None)

    def find_benchmark(self) -> tuple[Benchmark, Path] | None:
        """Return the benchmark at `root` and its directory, or None for a user's pairs.

        Raises:
            UserError: If `root` contains several benchmarks.
        """
        if self._is_in_memory:
            return None
        matches = [
            (benchmark, directory)
            for benchmark in BENCHMARKS
            for directory in map(self.location().joinpath, ("", *benchmark.subdirectories))
            if any(directory.glob(benchmark.marker))
        ]
        if len(matches) > 1:
            names = " and ".join(f"{benchmark.name} in {directory}" for benchmark, directory in matches)
            raise wm.UserError(f"The data contains {names}. Point {wm.format_setting('data')} at one of them.")
        return matches[0] if matches else None

    @override
    def episodes(self) -> Iterator[Scene]:
        if match := self.find_benchmark():
            return match[0].read_scenes(match[1])
        root = self.root if self._is_in_memory else self.location()
        return _read_labelled_paths(root, ArrayLayout(self.value_range, self.axes))
