"""The metadata of a LeRobot dataset, in the formats v2.0, v2.1 and v3.0."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import attrs

from wmeval_sdk.errors import UserError, first_few, format_setting, import_extra, unknown
from wmeval_sdk.media.condition_files import parse_json, read_text
from wmeval_sdk.media.conditions import CONDITION_ALIASES
from wmeval_sdk.media.limits import check_length

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_TEMPLATE_FIELD = re.compile(r"\{\w+(:0?\d{0,2}d)?\}")
_EPISODE_RANGES = re.compile(r"\d+:\d+(,\d+:\d+)*")


def is_lerobot_directory(directory: Path) -> bool:
    """Return whether `directory` is the root of a LeRobot dataset."""
    path = directory / "meta" / "info.json"
    # An empty or damaged file must not make the shared video files pass as plain videos.
    return path.is_file() and ("codebase_version" in read_text(path) or any(path.parent.glob("episodes*")))


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Open a parquet file, and raise `UserError` if reading it fails."""
    parquet = import_extra("pyarrow.parquet", extra="pyarrow", feature="Reading a LeRobot dataset")
    try:
        with path.open("rb") as file:
            yield parquet.ParquetFile(file)
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. Download it again.") from error
    except (OSError, parquet.core.pa.ArrowException) as error:
        raise UserError(f"{path} is not a readable parquet file ({error}). Download it again.") from error


@contextlib.contextmanager
def translate_metadata_errors(root: Path) -> Iterator[None]:
    """Report a missing or mistyped entry in the dataset at `root` as a `UserError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"lacks the entry {error}" if isinstance(error, KeyError) else f"has an invalid entry ({error})"
        raise UserError(f"The LeRobot dataset {root} {cause}. Download or write it again.") from error


def _read_json_lines(path: Path) -> list[Any]:
    lines = enumerate(read_text(path).split("\n"), 1)
    return [parse_json(line, f"Line {line_number} of {path}") for line_number, line in lines if line.strip()]


def _read_parquet_records(path: Path) -> list[Any]:
    with open_parquet(path) as file:
        return list(file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist())


def _is_depth_map(feature: Mapping[str, Any]) -> bool:
    entries = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return bool(entries.get("is_depth_map") or entries.get("video.is_depth_map"))


@attrs.frozen(eq=False)
class Metadata:
    """The directory of a dataset, and the content of its `meta/info.json`."""

    root: Path
    info: Mapping[str, Any]

    @classmethod
    def read(cls, root: Path) -> Metadata:
        """Read `meta/info.json`, and reject an unsupported version or storage format."""
        path = root / "meta" / "info.json"
        info = parse_json(read_text(path), path)
        if (version := info["codebase_version"]) not in _VERSIONS:
            raise UserError(f"{path} has codebase_version {version}. Convert it to one of {', '.join(_VERSIONS)}.")
        if (storage_format := info.get("storage_format")) not in (None, "lerobot"):
            raise UserError(
                f"{path} has the unsupported storage_format '{storage_format}'. Convert it to parquet and mp4 files."
            )
        if not info["fps"] > 0:
            raise UserError(f"The fps in {path} must be positive, got {info['fps']}. Correct it.")
        return cls(root, info)

    @property
    def has_shared_files(self) -> bool:
        """Whether several episodes share a file, as they do from v3.0 on."""
        return bool(self.info["codebase_version"] == "v3.0")

    def read_episodes(self) -> dict[int, Mapping[str, Any]]:
        """Return the record of every episode by its index, in ascending order."""
        if self.has_shared_files:
            paths = sorted(self.root.glob("meta/episodes/[!.]*/[!.]*.parquet"))
            records = [record for path in paths for record in _read_parquet_records(path)]
        else:
            records = _read_json_lines(self.root / "meta" / "episodes.jsonl")
        episodes = {record["episode_index"]: record for record in records}
        if not len(records) == len(episodes) == (expected_count := self.info["total_episodes"]):
            raise UserError(
                f"{self.root / 'meta'} has {len(records)} records of {len(episodes)} episodes, but total_episodes in "
                f"info.json is {expected_count}. Download the directory again, or correct that number."
            )
        for index, episode in episodes.items():
            check_length(episode["length"], f"Episode {index} of {self.root}")
        return dict(sorted(episodes.items()))

    def read_tasks(self) -> dict[int, str]:
        """Return the text of each task by its index."""
        if not self.has_shared_files:
            return {task["task_index"]: task["task"] for task in _read_json_lines(self.root / "meta" / "tasks.jsonl")}
        tasks = _read_parquet_records(self.root / "meta" / "tasks.parquet")
        # The text is a pandas index, which release 0.4 leaves unnamed.
        return {task["task_index"]: task["task" if "task" in task else "__index_level_0__"] for task in tasks}

    def select_episodes(self, indices: Collection[int], split: str | None) -> list[int]:
        """Return those of `indices` that are in `split`: a name in `info.json`, or ranges such as `0:10,20:30`."""
        if split is None:
            return list(indices)
        splits = self.info.get("splits") or {}
        if not _EPISODE_RANGES.fullmatch(text := splits.get(split, split).replace(" ", "")):
            raise UserError(f"{unknown('split', split, splits)} Or give episode indices as START:STOP.")
        ranges = [range(*map(int, item.split(":"))) for item in text.split(",")]
        if not (selected := [index for index in indices if any(index in item for item in ranges)]):
            raise UserError(f"The split {split} selects none of the {len(indices)} episodes of {self.root}. Change it.")
        return selected

    def list_cameras(self) -> list[str]:
        """Return the keys of all video and image features."""
        return [key for key, feature in self.info["features"].items() if feature["dtype"] in ("video", "image")]

    def select_cameras(self, names: Sequence[str] | None) -> list[str]:
        """Return the keys that `names` give in full or by their last components. By default, all but depth maps."""
        keys, features = self.list_cameras(), self.info["features"]
        selected = (
            [] if names else [key for key in keys if not ("depth" in key.lower() or _is_depth_map(features[key]))]
        )
        for name in names or ():
            matches = [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]
            if len(matches) != 1:
                raise unknown("camera", name, matches or keys)
            if _is_depth_map(features[matches[0]]):
                raise UserError(f"The camera {matches[0]} of {self.root} is a depth map. Select a colour camera.")
            selected += matches
        if not selected:
            raise UserError(f"{self.root} has no colour camera among its features ({first_few(features)}).")
        return [key for key in keys if key in selected]

    def select_columns(self, name: str, keys: Sequence[str] | None) -> Sequence[str]:
        """Return the features that are concatenated to the condition `name`: `keys`, or by default the usual one."""
        features = self.info["features"]
        numeric_keys = [key for key in features if features[key]["dtype"].startswith(("float", "int", "uint", "bool"))]
        for key in keys or ():
            if key not in numeric_keys:
                setting = format_setting(f"dataset.{name.removesuffix('s')}_keys", keys)
                raise UserError(f"{setting} is invalid. {unknown('numeric feature', key, numeric_keys)}")
        return keys or [key for key in CONDITION_ALIASES[name] if key in numeric_keys][:1]

    def locate_file(self, episode: Mapping[str, Any], camera: str | None = None) -> Path:
        """Return the video file of `camera` for an episode, or its data file if `camera` is None."""
        template = self.info["video_path" if camera else "data_path"]
        if self.has_shared_files:  # each camera starts new files independently of the rows
            prefix = f"videos/{camera}" if camera else "data"
            fields = {name: episode[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            index = episode["episode_index"]
            fields = {"episode_index": index, "episode_chunk": index // max(self.info["chunks_size"], 1)}
        name = "" if "{" in _TEMPLATE_FIELD.sub("", template) else template.format(video_key=camera, **fields)
        if not name or (path := PureWindowsPath(name)).anchor or ".." in path.parts:  # splits at both separators
            raise UserError(f"The template '{template}' of {self.root} must name a file inside it. Correct info.json.")
        return self.root / name
