"""One split of IntPhys 2: `metadata.csv` with `Videos/*.mp4`."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import wmeval_sdk as wm
from wmeval_plugins.forecasting.clips import read_lines
from wmeval_plugins.forecasting.intuitive_physics.scenes import Scene
from wmeval_sdk.media import Video, VideoFile

_COLUMNS = ("SceneIndex", "file_name", "condition", "env", "type")
# The published subsets follow `env`, not the column `Difficulty`. Saving with pandas turns `None` into an empty cell.
_ENVIRONMENTS = {
    "easy": ("basiclevel_0",),
    "medium": ("saltflats_0", "desertmap_0", "racetrack_0", "tropicalisland_0"),
    "hard": ("plvdaylight_0", "egypt_0", "ruralaustralia03_0", "parkinggarage_0", "none", ""),
}
type _Row = Mapping[str, str]


def _normalize_name(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _read_rows(path: Path) -> list[_Row]:
    """Return the rows below the header, by normalized column name."""
    lines = read_lines(path, "Download it again.")
    for index, line in enumerate(lines):
        for separator in ",;\t":
            header = [_normalize_name(name) for name in line.split(separator)]
            if set(header) >= set(map(_normalize_name, _COLUMNS)):
                rows = (row + [""] * len(header) for row in csv.reader(lines[index + 1 :], delimiter=separator))
                return [dict(zip(header, map(str.strip, row), strict=False)) for row in rows if "".join(row).strip()]
    raise wm.UserError(f"{path} needs the columns {', '.join(_COLUMNS)}. Use a labelled split: Main or Debug.")


def _get_tags(row: _Row) -> dict[str, str]:
    difficulty = next((name for name, values in _ENVIRONMENTS.items() if row["env"].lower() in values), "unknown")
    tags = {"property": row["condition"].lower().partition("_")[0] or "all", "difficulty": difficulty}
    return tags | ({"camera": row["camera"].lower()} if row.get("camera") else {})


def _build_scene(root: Path, scene_id: str, rows: Sequence[_Row]) -> Scene:
    location = f"The scene {scene_id} of {root / 'metadata.csv'}"
    videos: dict[str, dict[str, Video]] = {"possible": {}, "impossible": {}}
    digits: dict[str, list[str]] = {"possible": [], "impossible": []}
    # Debug has three renderings of each video, which pair in the order of their names.
    for row in sorted(rows, key=lambda row: (row["type"].lower(), row["filename"])):
        digit, _, label = row["type"].lower().partition("_")
        if label not in videos:
            raise wm.UserError(f"{location} has the `type` {row['type']!r}, expected one such as 1_Possible.")
        if not (path := root / row["filename"]).is_file():
            raise wm.UserError(f"{location} lists {path}, which does not exist. Download it again.")
        videos[label][Path(row["filename"]).with_suffix("").as_posix()] = VideoFile(path)
        digits[label].append(digit)
    if digits["possible"] != digits["impossible"]:
        types = ", ".join(sorted(row["type"] for row in rows))
        raise wm.UserError(f"{location} has the types {types}, which do not pair. Restore the missing rows.")
    if any(_get_tags(row) != _get_tags(rows[0]) for row in rows):
        raise wm.UserError(f"{location} has rows that differ in `condition`, `env` or `Camera`. Download it again.")
    return Scene(scene_id, tags=_get_tags(rows[0]), possible=videos["possible"], impossible=videos["impossible"])


def read_intphys2(root: Path) -> Iterator[Scene]:
    """List the scenes of the split in `root`."""
    rows, rows_by_scene = _read_rows(root / "metadata.csv"), defaultdict(list)
    for row in rows:
        rows_by_scene[row["sceneindex"]].append(row)
    with wm.ErrorCollector() as errors:
        if repeated := [name for name, count in Counter(row["filename"] for row in rows).items() if count > 1]:
            errors.add(f"{root / 'metadata.csv'} lists {wm.first_few(repeated)} more than once. Remove the extra rows.")
        for scene_id in sorted(rows_by_scene, key=lambda index: (len(index), index)):
            with errors.catch():
                yield _build_scene(root, scene_id, rows_by_scene[scene_id])
