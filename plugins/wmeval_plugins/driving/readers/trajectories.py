"""Trajectories by sample id, as predictions or as ground truth: npz, JSON, CSV, pickles and submission files."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.coordinate_frames import CoordinateFrame
from wmeval_plugins.driving.readers import files, schemas
from wmeval_plugins.driving.readers.chunked_input import (
    Member,
    MemberStream,
    NpzArrays,
    collect_members,
    to_float_array,
)
from wmeval_plugins.driving.readers.columns import Content, Role, match_column, match_columns, reject_unread_names
from wmeval_plugins.driving.readers.csv_table import CsvReader, open_csv
from wmeval_plugins.driving.readers.json_members import iter_json_members
from wmeval_plugins.driving.readers.masks import find_valid_steps
from wmeval_plugins.driving.readers.planner_pickles import read_planner_pickle
from wmeval_plugins.driving.readers.plausibility import get_dtype_name
from wmeval_plugins.driving.readers.probabilities import convert_to_probabilities
from wmeval_plugins.driving.readers.trajectory_tables import read_csv_columns, read_submission_columns
from wmeval_sdk.arrays import Array

_ARRAY_FIELDS = ("trajectories", "probabilities", "times", "interval", "valid", "mask", "agents")


@attrs.frozen(eq=False, kw_only=True)
class Trajectories:
    """K modes for each of N samples."""

    source: str
    """Their name in error messages."""
    ids: Sequence[str]
    poses: Array
    """(N, K, T, 2 or 3)"""
    dtype_name: str
    """The dtype of the poses in the file."""
    probabilities: Array | None
    """(N, K) Without them, the modes are in descending order of likelihood."""
    mode_counts: Array | None
    """(N,) If they differ. The remaining modes of a sample are copies of its first."""
    times: Array | None
    """(T,) Seconds from now, if the file gives them."""
    steps: Array | None
    """(T,) Step indices, if the file gives those in place of times."""
    frame: CoordinateFrame | None
    """If the file's layout defines it. The poses are then positions, and not offsets."""
    extras: Mapping[str, Any]
    """`logs`, `agents`, `agent_kinds` and `tracks`, where the file has them."""


def _stack_poses(entries: Any, ids: Sequence[str], source: object) -> tuple[Array, Array]:
    """Return the poses (N, K, T, C) as a new array, and each sample's mode count."""
    if len(entries) != len(ids):
        raise wm.UserError(f"{source} has {len(ids)} ids and {len(entries)} trajectories. Expected one for each id.")
    arrays = list(map(to_float_array, entries)) if isinstance(entries, list | tuple) else to_float_array(entries)
    shapes = [array.shape for array in arrays]
    shape = Counter(shape[-2:] for shape in shapes).most_common(1)[0][0]
    if len(shape) != 2 or shape[1] not in (2, 3) or any(len(shape) > 3 or 0 in shape for shape in set(shapes)):
        raise wm.UserError(
            f"{source}: each trajectory has the shape {max(shapes, key=len)}. Give (steps, 2) or (modes, steps, 2), "
            "or 3 in place of 2 with the yaw."
        )
    if mismatches := [f"{name} {actual}" for name, actual in zip(ids, shapes, strict=True) if actual[-2:] != shape]:
        raise wm.UserError(
            f"{source}: most trajectories have the shape {shape}, but not {wm.first_few(mismatches)}. Use one shape."
        )
    mode_counts = np.array([actual[0] if len(actual) == 3 else 1 for actual in shapes])
    files.check_value_count(len(ids) * int(mode_counts.max()) * shape[0] * shape[1], source)
    if isinstance(arrays, np.ndarray):
        return arrays.reshape(len(ids), -1, *shape).copy(), mode_counts
    poses = np.empty((len(ids), mode_counts.max(), *shape))
    for modes, array, mode_count in zip(poses, arrays, mode_counts.tolist(), strict=True):
        modes[:mode_count] = array
        modes[mode_count:] = modes[0]
    return poses, mode_counts


def _stack_scores(entries: Any, ids: Sequence[str], is_mode: Array, source: object) -> Array:
    """Return (N, K) the score of each mode, and -inf for padding."""
    if len(entries) != len(ids):
        raise wm.UserError(f"{source} has {len(ids)} ids and {len(entries)} probabilities. Expected one for each id.")
    rows = [to_float_array(entry).ravel() for entry in entries]
    for name, row, mode_count in zip(ids, rows, is_mode.sum(1).tolist(), strict=True):
        if len(row) != mode_count:
            raise wm.UserError(
                f"{source}: {name} has {len(row)} probabilities and {mode_count} modes. Give one a mode."
            )
    scores = np.full(is_mode.shape, -np.inf)
    scores[is_mode] = np.concatenate(rows)
    return scores


def _rank_modes(poses: Array, scores: Array, is_mode: Array, is_nuscenes: bool) -> Array | None:
    """Return the probabilities. If `scores` only rank the modes, sort `poses` by them in place and return None."""
    if (probabilities := convert_to_probabilities(scores, is_mode)) is not None:
        return probabilities
    values = scores[is_mode]
    if np.isnan(values).any() or not (is_nuscenes or ((values >= 0) & (values <= 1)).all()):
        return np.where(is_mode, scores, 0)  # `SavedPlans` rejects them, by sample
    # The nuScenes devkit ranks the later of two equal modes first.
    tie_order = np.broadcast_to(np.arange(scores.shape[1]) * (-1 if is_nuscenes else 1), scores.shape)
    for modes, order in zip(poses, np.lexsort((tie_order, -scores, ~is_mode)), strict=True):
        modes[:] = modes[order]
    return None


def _read_times(columns: Mapping[str, Any], key: str, step_count: int, source: object) -> Array | None:
    """Return the (T,) values of `times`, `steps` or `interval`, which may be repeated for each sample."""
    if key not in columns:
        return None
    values = to_float_array(columns[key])
    if key == "interval":
        values = values.reshape(-1, 1) * np.arange(1, step_count + 1)
    if values.ndim == 2 and (values != values[0]).any():
        raise wm.UserError(f"{source}: the samples differ in `{key}`. Give them all the same steps.")
    values = values[0] if values.ndim == 2 else values
    if values.shape != (step_count,) or not (np.isfinite(values).all() and (np.diff(values) > 0).all()):
        raise wm.UserError(f"{source}: `times` must be {step_count} increasing numbers, one for each step.")
    if key == "steps" and (values % 1).any():
        raise wm.UserError(f"{source}: the steps are not integers. If they are seconds, name them `t`.")
    return values


def _build_trajectories(columns: Mapping[str, Any], role: Role, source: object) -> Trajectories:
    """Build trajectories from columns that have their field names and units."""
    ids = [name.decode() if isinstance(name, bytes) else str(name) for name in np.asarray(columns["ids"], object)]
    if not ids:
        raise wm.UserError(f"{source} contains no trajectory. Check how it was written.")
    if "tracks" not in columns:
        files.reject_duplicate_ids(ids, source)
    poses, mode_counts = _stack_poses(columns["trajectories"], ids, source)
    if (scale := columns.get("scale", 1)) != 1:
        poses[..., :2] *= scale
    if (is_valid := find_valid_steps(columns, poses, role, source)) is not None:
        poses[~is_valid] = np.nan
    probabilities = None
    if columns.get("probabilities") is not None:
        is_mode = np.arange(poses.shape[1]) < mode_counts[:, None]
        scores = _stack_scores(columns["probabilities"], ids, is_mode, source)
        probabilities = _rank_modes(poses, scores, is_mode, columns.get("is_nuscenes", False))
    return Trajectories(
        source=str(source),
        ids=ids,
        poses=poses,
        dtype_name=get_dtype_name(columns["trajectories"]),
        probabilities=probabilities,
        mode_counts=mode_counts if np.ptp(mode_counts) else None,
        times=_read_times(columns, "times" if "times" in columns else "interval", poses.shape[2], source),
        steps=_read_times(columns, "steps", poses.shape[2], source),
        frame=columns.get("frame"),
        extras={key: columns[key] for key in ("logs", "agents", "agent_kinds", "tracks") if key in columns},
    )


def _rename_keys(content: Mapping[str, Any], role: Role, source: object) -> dict[str, Any]:
    """Return the columns of `content` under their field names, and reject unread keys that could change a score."""
    schema = schemas.TRAJECTORY_KEYS[role]
    matches = match_columns(map(str, content), schema, source)
    columns = {field: content[match.name] for field, match in matches.items()}
    trajectories = columns["trajectories"]
    shape = np.shape(trajectories[0]) if len(trajectories) else ()
    has_modes = any(np.ndim(entry) > 2 and len(entry) > 1 for entry in trajectories)
    if "probabilities" in matches and not matches["probabilities"].priority and not has_modes:
        del columns["probabilities"]  # a score of the only mode changes nothing
    if "times" in matches and not matches["times"].priority:
        times_shape = np.shape(columns["times"])
        if times_shape in ((), (len(trajectories),)) and times_shape != shape[-2:-1]:
            del columns["times"]  # the time of each sample, and not of its steps
    for field in columns.keys() & {"times", "interval"}:
        values = to_float_array(columns.pop(field)) * matches[field].scale
        columns["steps" if matches[field].is_step_index else field] = values
    fields: dict[Content, str] = {"prediction": "`predictions`", "mask": "`valid`"}
    if has_modes and columns.get("probabilities") is None:
        fields["probability"] = "`probabilities`"
    if not columns.keys() & {"times", "interval", "steps"}:
        fields["time"] = "`times` or `interval`, in seconds"
    reject_unread_names((key for key in map(str, content) if not match_column(key, schema)), fields, role, source)
    return columns | {"scale": matches["trajectories"].scale}


def _transpose_entries(entries: Iterable[Member], role: Role) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the columns of entries that are trajectories or objects, and the layout that the entries imply."""
    get_field = functools.cache(lambda key: getattr(match_column(key, schemas.TRAJECTORY_KEYS[role]), "field", None))
    columns: dict[str, list[Any]] = defaultdict(list)
    layout: dict[str, Any] = {}
    entry_count = 0
    for entry_count, (name, entry) in enumerate(entries, 1):  # noqa: B007
        fields = (
            {str(key): value for key, value in entry.items()} if isinstance(entry, Mapping) else {"trajectory": entry}
        )
        if name is None and "instance" in fields:
            name, layout["is_nuscenes"] = f"{fields['instance']}_{fields['sample']}", True
        if name is not None:
            fields = {key: value for key, value in fields.items() if get_field(key) != "ids"} | {"ids": name}
        for key, value in fields.items():
            is_parsed_list = isinstance(value, list) and get_dtype_name(value) == "float64"
            if get_field(key) in _ARRAY_FIELDS and is_parsed_list:
                value = to_float_array(value)  # a quarter of the memory of Python's floats
            columns[key].append(value if get_field(key) else None)
    for key, values in columns.items():
        if get_field(key) and len(values) < entry_count:
            raise KeyError(key)
    return dict(columns) if entry_count else {"ids": [], "trajectories": []}, layout


def _has_columns(content: Mapping[Any, Any], role: Role) -> bool:
    """Return whether the keys of `content` name fields, and not samples."""
    if "ids" in content or "trajectories" in content:
        return True
    matches = (match_column(str(key), schemas.TRAJECTORY_KEYS[role]) for key in content)
    return {"ids", "trajectories"} <= {match.field for match in matches if match}


def parse_trajectories(
    content: Any, source: object, role: Role = "prediction", layout: Mapping[str, Any] | None = None
) -> Trajectories:
    """Parse the content of a file of trajectories.

    Args:
        content: A CSV reader, a dict of columns, a dict by id, or a list of objects with ids.
        source: The file, for error messages.
        role: Whether to read the predictions or the ground truth, if the file has both.
        layout: The `interval` and the `frame`, if the file's layout defines them.
    """
    with files.translate_format_errors("a file of trajectories", source):
        if isinstance(content, CsvReader):
            return _build_trajectories(read_csv_columns(content, role), role, source)
        if isinstance(content, MemberStream):
            content, layout = _transpose_entries(content.iterator, role)
        elif not isinstance(content, Mapping):
            content, layout = _transpose_entries(((None, entry) for entry in content), role)
        elif not _has_columns(content, role):
            content, _ = _transpose_entries(content.items(), role)
        return _build_trajectories(_rename_keys(content, role, source) | dict(layout or {}), role, source)


def open_generic_file(path: Path, role: Role = "truth") -> Any:
    """Open an npz, JSON or CSV file. A long JSON list or object is returned as a `MemberStream`."""
    match path.suffix.lower():
        case ".npz":
            return NpzArrays(path)
        case ".json":
            return collect_members(iter_json_members(path, ("trajectories", "agents")), path)
        case ".csv" | ".tsv":
            return open_csv(path, ("t", "x", "y"), schemas.SERIES_COLUMNS[role])
    raise wm.UserError(f"{path} has an unsupported extension. Save it as .npz, .json or .csv.")


def read_trajectories(source: Any) -> Trajectories:
    """Read predictions from a file, or from a dict or list in the layout of an npz or JSON file."""
    if not isinstance(source, Path):
        return parse_trajectories(source, "The dict of trajectories")
    if not (source := source.expanduser()).is_file():
        raise wm.UserError(f"{source} is not a file. Give one npz, JSON, CSV, Parquet or pickle file of trajectories.")
    match source.suffix.lower():
        case ".parquet":
            with files.translate_format_errors("an Argoverse 2 submission", source):
                return _build_trajectories(read_submission_columns(source), "prediction", source)
        case ".pkl" | ".pickle":
            content, layout = read_planner_pickle(source)
            return parse_trajectories(content, source, layout=layout)
    return parse_trajectories(open_generic_file(source, "prediction"), source)
