"""NAVSIM's samples, grouped by log."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.driving.datasets import Scenes
from wmeval_plugins.driving.navsim import cache, scene_cache
from wmeval_plugins.driving.navsim.scene import METRIC_NAMES, NavsimScene
from wmeval_plugins.driving.readers.csv_table import read_table
from wmeval_sdk.media import prefetch

_FILE_NAME = "metric_cache.pkl"


@attrs.frozen(eq=False)
class NavsimSample:
    """One sample of a log, which NAVSIM calls a frame."""

    token: str
    time_us: int
    source: Path | NavsimScene | wm.Sample
    """A file of a metric cache, the scene itself, or a sample of a recorded scene."""
    synthetic: bool = False

    @property
    def recorded(self) -> wm.Sample | None:
        """The source if it is a sample of a recorded scene, otherwise None."""
        return self.source if isinstance(self.source, wm.Sample) else None


def _start_read(frame: NavsimSample, use_cache: bool) -> Callable[[], NavsimScene]:
    """Do the part of the read that releases the GIL, and return a function that completes it."""
    if isinstance(source := frame.source, NavsimScene):
        return lambda: source
    if not isinstance(source, Path):
        raise TypeError(f"`frame.source` must be a path or a NavsimScene, got {type(source).__name__}.")
    if use_cache:
        return scene_cache.start_cached_read(source, frame.token)
    return functools.partial(cache.parse_scene, source, cache.decompress_file(source))


def read_log_scenes(frames: Sequence[NavsimSample], use_cache: bool = False) -> Iterator[NavsimScene]:
    """Yield the scene of each of `frames`, which belong to a `Log`. `use_cache` enables the scene cache."""
    return (finish() for finish in prefetch(functools.partial(_start_read, frame, use_cache) for frame in frames))


@attrs.frozen(eq=False)
class Log(wm.Episode):
    """The samples of one log in time order. Version 1 scores each independently, so its order is arbitrary."""

    frames: tuple[NavsimSample, ...]

    @override
    def validate(self) -> None:
        next(read_log_scenes(self.frames[:1]))


def _group_logs(frames: Iterable[tuple[str, NavsimSample]]) -> Iterator[Log]:
    ordered = sorted(frames, key=lambda pair: (pair[0], pair[1].time_us, pair[1].token))
    for name, group in itertools.groupby(ordered, key=lambda pair: pair[0]):
        yield Log(name, tuple(frame for _, frame in group))


@attrs.frozen(kw_only=True)
class MetricCache(wm.Dataset):
    """A metric cache written by NAVSIM, at any location. Any other `root` is read as recorded scenes."""

    root: Any = None
    """The cache's directory, or any `root` that the dataset `scenes` accepts."""

    def list_files(self) -> Iterator[Path]:
        """List the `<log>/<type>/<token>/metric_cache.pkl` files in the metadata, or all if there is no metadata."""
        if not isinstance(self.root, str | os.PathLike | None):
            return iter(())
        directory = self.location()
        if (directory / "metric_cache").is_dir():
            directory /= "metric_cache"
        if metadata_files := sorted(directory.glob("metadata/[!.]*.csv")):
            # The metadata has absolute paths of the machine that wrote them.
            names = (name for path in metadata_files for name in read_table(path, ["file_name"]).get_text("file_name"))
            return (directory.joinpath(*re.split(r"[/\\]", name)[-4:]) for name in names)
        return directory.glob(f"*/*/*/{_FILE_NAME}")

    def _read_recorded_scenes(self) -> Iterator[wm.Episode]:
        scenes = Scenes(root=self.root).episodes()
        remedy = (
            f"Point {wm.format_setting('data')} at NAVSIM's metric cache, "
            f"which contains LOG/TYPE/TOKEN/{_FILE_NAME}, or at scenes."
        )
        try:
            first = next(scenes, None)
        except wm.UserError as error:
            raise wm.UserError(f"{remedy} Read as scenes: {error}") from error
        if first is None:
            raise wm.UserError(f"{self.root} contains nothing to score. {remedy}")
        return itertools.chain([first], scenes)

    @override
    def episodes(self) -> Iterable[wm.Episode]:
        if not (files := list(dict.fromkeys(self.list_files()))):
            return self._read_recorded_scenes()
        if missing := [path for path in files if not path.is_file()]:
            raise wm.UserError(
                f"The cache is missing {len(missing)} of the {len(files)} files that its metadata lists, such as "
                f"{missing[0]}. Copy them too, or delete the directory `metadata` to score the files present."
            )
        headers = {}
        with wm.ErrorCollector() as errors:
            for path in files:
                with errors.catch():
                    headers[path] = cache.read_header(path)
        if len(path_by_version := {header.version: path for path, header in headers.items()}) > 1:
            raise wm.UserError(
                f"{path_by_version[1]} is of NAVSIM v1 and {path_by_version[2]} of v2. Use one directory per version."
            )
        return _group_logs(
            (path.parts[-4], NavsimSample(path.parts[-2], header.time_us, path, header.synthetic))
            for path, header in headers.items()
        )


@attrs.frozen(kw_only=True)
class LoadedScenes(wm.Dataset):
    """Scenes that are already in memory."""

    scenes: Sequence[NavsimScene]
    """The scenes. Those with the same `log` form one episode."""

    @override
    def episodes(self) -> Iterable[Log]:
        return _group_logs(
            (scene.log or scene.id, NavsimSample(scene.id, scene.time_us, scene)) for scene in self.scenes
        )


def get_metric_name(dataset: wm.Dataset) -> str:
    """Return the name of the one metric that applies to `dataset`."""
    if isinstance(dataset, LoadedScenes):
        if len(names := {scene.metric for scene in dataset.scenes}) != 1:
            raise wm.UserError(
                "`scenes` must be non-empty, of one version, and all with a `reference` or all without; "
                f"got scenes for the metrics {sorted(names)}."
            )
        return names.pop()
    if isinstance(dataset, MetricCache) and (first := next(dataset.list_files(), None)):
        return METRIC_NAMES[cache.read_header(first).version]
    return "scene_pdm"
