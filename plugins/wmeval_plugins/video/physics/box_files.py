"""Readers of per-video box files: nuScenes detection JSON, KITTI tracking text and npz."""

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.video.physics.detections import Detections, reject_unread_keys

MAX_BYTES = 2**30
_KITTI_ROW = (
    "frame, track, type, truncated, occluded, alpha, left, top, right, bottom, "
    "height, width, length, x, y, z, rotation_y and optionally a score"
)
_NUSCENES_KEYS = {"scores": ("detection_score", "tracking_score"), "labels": ("detection_name", "tracking_name")}
_NPZ_ALIASES = {
    "frame": "frames", "box": "boxes", "cuboid": "cuboids", "label": "labels",
    "score": "scores", "confidence": "scores", "confidences": "scores",
}  # fmt: skip
_MASK_PATTERN = re.compile(r"mask|valid|visib|ignore|padd")
_NUMBERED_TOKEN = re.compile(r"(frame[-_ ]?)?(\d{1,9})", re.IGNORECASE)


def _get_frame_indices(tokens: Sequence[str]) -> list[int]:
    """Return each token's frame: its number (`7`, `frame_7`), its rank among timestamps, or else its index."""
    matches = [match for token in tokens if (match := _NUMBERED_TOKEN.fullmatch(token))]
    if len(matches) == len(tokens):
        return [int(match[2]) for match in matches]
    if all(token.isdecimal() and len(token) < 20 for token in tokens):
        return list(np.unique(np.array(tokens, np.uint64), return_inverse=True)[1].tolist())
    return list(range(len(tokens)))


def _read_nuscenes(path: Path) -> dict[str, Any]:
    document = json.loads(path.read_bytes())
    results = document.get("results") if isinstance(document, dict) else None
    if not isinstance(results, dict):
        raise ValueError('It needs "results", with a list of boxes for each frame')
    frames = _get_frame_indices(list(results))
    entries = [(frame, box) for frame, boxes in zip(frames, results.values(), strict=True) for box in boxes]
    reject_unread_keys({key for _, box in entries for key in box}, _NUSCENES_KEYS)
    rows = []
    for _, box in entries:
        (east, north, up), (width, length, height) = box["translation"], box["size"]
        w, x, y, z = map(float, box["rotation"])
        rows.append(
            (east, north, up, length, width, height, np.arctan2(2 * (w * z + x * y), w**2 + x**2 - y**2 - z**2))
        )
    return {
        "frames": [frame for frame, _ in entries],
        "labels": [box.get("detection_name") or box.get("tracking_name", "object") for _, box in entries],
        "scores": [box.get("detection_score", box.get("tracking_score", 1)) for _, box in entries],
        "cuboids": rows,
    }


def _read_kitti(path: Path) -> dict[str, Any]:
    rows, labels = [], []
    for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        cells = line.split()
        if not cells or line.lstrip().startswith("#") or "dontcare" in line.lower():
            continue
        try:
            if len(cells) not in (17, 18):
                raise ValueError(f"it has {len(cells)} values")
            rows.append([float(cell) for cell in (cells[0], *cells[6:], "1")][:13])
        except ValueError as error:
            raise ValueError(
                f"Line {line_number}: {error}. KITTI tracking has, between spaces: {_KITTI_ROW}"
            ) from error
        labels.append(cells[2])
    frames, left, top, right, bottom, height, width, length, x, y, z, rotation, scores = np.reshape(rows, (-1, 13)).T
    columns = {"frames": frames, "labels": labels, "scores": scores}
    # A tracker that works in only 2D or only 3D fills the other's columns with zeros or negative numbers.
    if (right > left).any():
        columns["boxes"] = np.stack([left, top, right, bottom], axis=1)
    if (height > 0).any():
        # The camera's axes point right, down and ahead, and a box's location is its bottom centre.
        columns["cuboids"] = np.stack([z, -x, height / 2 - y, length, width, height, -rotation - np.pi / 2], axis=1)
    return columns


def _read_npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError("It unpacks to more than 1 GiB, which is the limit")
    with np.load(path) as file:
        columns = {_NPZ_ALIASES.get(key.lower(), key.lower()): array for key, array in file.items()}
        if len(columns) < len(file):
            raise ValueError(f"Two of its arrays ({wm.first_few(file, 10)}) name the same field. Keep one")
    if "frames" not in columns or not ("boxes" in columns or "cuboids" in columns):
        raise ValueError("It needs the arrays `frames` (N,), and `cuboids` (N, 7) or `boxes` (N, 4)")
    reject_unread_keys(columns)
    for key, array in columns.items():
        if _MASK_PATTERN.search(key) and array.shape == columns["frames"].shape:
            raise ValueError(f"`{key}` is not read, but could mark rows to omit. Apply it, and then remove it")
    return columns


_READERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    ".json": _read_nuscenes,
    ".txt": _read_kitti,
    ".npz": _read_npz,
}


def read_boxes(path: Path) -> Detections:
    """Read the objects of one video.

    Args:
        path: A nuScenes `.json`, KITTI tracking `.txt` or `.npz` file of at most 1 GiB.

    Returns:
        The detections, sorted by frame. Cuboids have z up in every format.

    Raises:
        UserError: If the file is unreadable or its content is invalid.
    """
    if path.suffix.lower() not in _READERS:
        raise wm.UserError(f"{path} is not a box file. Use nuScenes .json, KITTI tracking .txt, or .npz.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("It is larger than 1 GiB, which is the limit")
        return Detections.from_columns(_READERS[path.suffix.lower()](path), path)
    except KeyError as error:
        raise wm.UserError(f"{path} has a box without {error}. Save it in nuScenes' detection format.") from error
    except UnicodeDecodeError as error:
        raise wm.UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (
        OSError,
        ValueError,
        TypeError,
        OverflowError,
        EOFError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise wm.UserError(f"Cannot read boxes from {path}. {str(error).rstrip('.')}.") from error


def find_box_files(root: Path | None) -> dict[str, list[Path]]:
    """Return the box files at or under `root` by video name: the relative path without the suffix."""
    if root is None or root.is_file():
        return {root.stem: [root]} if root else {}
    files: dict[str, list[Path]] = {}
    for path in sorted(root.rglob("*")):
        name = path.relative_to(root).with_suffix("").as_posix()
        if path.suffix.lower() in _READERS and "/." not in f"/{name}":
            files.setdefault(name, []).append(path)
    return files
