"""The dataset `scenes`: driving data in any supported format, which is detected from its path."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.driving.coordinate_frames import CoordinateFrame
from wmeval_plugins.driving.episodes import DrivingEpisode, LoadedScene, SceneEpisode
from wmeval_plugins.driving.readers import argoverse
from wmeval_plugins.driving.readers.generic_scenes import contains_scenes, parse_scenes
from wmeval_plugins.driving.readers.long_recordings import LongRecording, SparseScene
from wmeval_plugins.driving.readers.nuscenes import NuScenesEpisode, list_nuscenes_episodes
from wmeval_plugins.driving.readers.samples import list_sample_episodes
from wmeval_plugins.driving.readers.scene_validation import validate_scene
from wmeval_plugins.driving.readers.trajectories import open_generic_file, parse_trajectories
from wmeval_sdk import media
from wmeval_sdk.scenes import Scene
from wmeval_sdk.storage import Deferred
lazy from wmeval_plugins.driving.readers.commonroad import read_commonroad  # imports shapely

_MAX_NESTING = 32
_GENERIC_SUFFIXES = (".npz", ".json", ".csv", ".tsv")
type _Reader = Callable[[Path], list[Scene | SparseScene]]


@attrs.frozen(eq=False)
class CommonRoadEpisode(SceneEpisode):
    """One CommonRoad file. Each of its vehicles is the ego in turn."""

    file: Path

    @override
    def read(self) -> Scene:
        return read_commonroad(self.file)


def _open_recording(path: Path) -> SceneEpisode | None:
    """Return the episode of a CommonRoad or Argoverse 2 scenario file, or None for any other format."""
    if path.suffix.lower() == ".xml":
        return CommonRoadEpisode(path.stem, path)
    return argoverse.open_forecasting_scenario(path) if path.suffix.lower() == ".parquet" else None


def _read_scenes(path: Path, interval: float | None) -> list[Scene | SparseScene]:
    if not contains_scenes(content := open_generic_file(path)):
        # It may be the predictions, which must never be read as ground truth.
        raise wm.UserError(
            f"{path} contains no scene. Move it out of the directory, "
            f"or pass it alone: {wm.format_setting('data', str(path))}."
        )
    return list(parse_scenes(content, path.stem, path, interval))


def _create_episode(scene: Scene | SparseScene) -> SceneEpisode:
    return LongRecording(scene.id, scene) if isinstance(scene, SparseScene) else LoadedScene(scene.id, scene)


def _get_scene(read: _Reader, path: Path, index: int) -> Any:
    return read(path)[index]


def _list_file(path: Path, read: _Reader) -> Iterator[SceneEpisode]:
    """Yield the episodes of a file. Dense scenes are loaded on demand by `read`, which caches one file."""
    if not path.exists():
        raise wm.UserError(
            f"{path} is a link to {path.readlink()}, which does not exist. Restore it, or delete the link."
        )
    if episode := _open_recording(path):
        yield episode
    elif path.suffix.lower() in _GENERIC_SUFFIXES and not path.name.startswith("log_map_archive_"):
        for index, scene in enumerate(read(path)):
            content = Deferred(functools.partial(_get_scene, read, path, index), path=path)
            yield LoadedScene(scene.id, content) if isinstance(scene, Scene) else _create_episode(scene)


def _reject_revisit(path: Path, target: Path, visited: dict[Path, Path]) -> None:
    """Reject a link that loops, or by which some scenes would be scored twice."""
    if path.name.startswith("log_map_archive_"):  # scenarios may link to one map
        return
    if path.is_symlink() and path.parent.resolve().is_relative_to(target):
        raise wm.UserError(f"{path} is a link that loops back to {target}. Delete it.")
    if (first := visited.setdefault(target, path)) != path:
        raise wm.UserError(f"{path} and {first} are the same through a link, and would count twice. Delete one.")


@attrs.frozen(kw_only=True)
class Scenes(wm.Dataset):
    """CommonRoad, nuScenes, Argoverse 2 or generic npz, JSON and CSV files: one, or all under a directory."""

    root: Any = None
    """A path. In Python also a `Scene`, a list of them, or a dict in the layout of an npz or JSON file."""
    split: Literal["train", "val", "all"] | None = None
    """Of nuScenes. By default `val` of `v1.0-trainval`, and all of any other version."""
    challenge: bool = False
    """Of nuScenes: whether the samples are the prediction challenge's agents, and not the ego."""
    frame: CoordinateFrame = "map"
    """Of generic samples. An ego frame gives the pose at time 0 where the file does not."""
    interval: float | None = attrs.field(default=None, validator=attrs.validators.optional(attrs.validators.gt(0)))
    """Of a generic file that has step indices or no times: the seconds between steps."""
    independent: bool = False
    """Of generic samples that have no log: whether each is from a different one, so that intervals can be given."""

    version = 2
    incidental = ("root", "independent")

    @override
    def episodes(self) -> Iterator[DrivingEpisode]:
        for episode in self._list_episodes():
            if (self.split not in (None, "all") or self.challenge) and not isinstance(episode, NuScenesEpisode):
                name, value = ("challenge", True) if self.challenge else ("split", self.split)
                raise wm.UserError(
                    f"{wm.format_setting(f'dataset.{name}', value)} chooses from nuScenes, and {episode.id} has "
                    f"another format. Omit it, and pass one split as {wm.format_setting('data', 'PATH')}."
                )
            yield episode

    def _list_episodes(self) -> Iterator[DrivingEpisode]:
        root = [self.root] if isinstance(self.root, Scene) else self.root
        if isinstance(root, list | tuple) and all(isinstance(scene, Scene) for scene in root):
            return (LoadedScene(scene.id, validate_scene(scene, "The data")) for scene in root)
        if isinstance(root, Mapping | list):
            return self._parse_generic(root, "scene", "The data")
        if not isinstance(root, str | os.PathLike | None):
            raise wm.UserError(f"The data is a {type(root).__name__}. Expected a path, scenes, or a dict of arrays.")
        if (path := self.location()).is_dir():
            read = functools.lru_cache(1)(functools.partial(_read_scenes, interval=self.interval))
            return self._list_directory(path, 0, read, {})
        return (
            iter([episode])
            if (episode := _open_recording(path))
            else self._parse_generic(open_generic_file(path), path.stem, path)
        )

    def _parse_generic(self, content: Any, name: str, source: object) -> Iterator[DrivingEpisode]:
        if contains_scenes(content):
            return map(_create_episode, parse_scenes(content, name, source, self.interval))
        ground_truth = parse_trajectories(content, source, "truth")
        return list_sample_episodes(
            ground_truth, frame=self.frame, interval=self.interval, is_independent=self.independent
        )

    def _list_directory(
        self, directory: Path, depth: int, read: _Reader, visited: dict[Path, Path]
    ) -> Iterator[DrivingEpisode]:
        """List recursively. `visited` maps each resolved path to the path by which it was first reached."""
        if depth > _MAX_NESTING:
            raise wm.UserError(f"{directory} is nested more than {_MAX_NESTING} deep, which is the limit. Move it up.")
        visited.setdefault(directory.resolve(), directory)
        names = sorted(
            (path.name for path in directory.iterdir() if not path.name.startswith(".")), key=media.get_natural_sort_key
        )
        versions = [name for name in names if name.startswith("v1.0-") and (directory / name / "scene.json").exists()]
        if versions:
            version = next((name for name in ("v1.0-trainval", "v1.0-mini") if name in versions), versions[0])
            yield from self._list_directory(directory / version, depth + 1, read, visited)
        elif "scene.json" in names and "sample.json" in names:
            yield from list_nuscenes_episodes(directory, split=self.split, challenge=self.challenge)
        elif "city_SE3_egovehicle.feather" in names:
            yield argoverse.open_sensor_log(directory)
        else:
            resolved = directory.resolve()
            with wm.ErrorCollector() as errors:
                for path in (directory / name for name in names):
                    with errors.catch():
                        target = path.resolve() if path.is_symlink() else resolved / path.name
                        is_directory = path.is_dir()
                        if is_directory or path.suffix.lower() in (*_GENERIC_SUFFIXES, ".xml", ".parquet"):
                            _reject_revisit(path, target, visited)
                        if is_directory:
                            yield from self._list_directory(path, depth + 1, read, visited)
                        else:
                            yield from _list_file(path, read)
