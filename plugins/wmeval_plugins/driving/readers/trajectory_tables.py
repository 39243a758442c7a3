"""Tables of trajectories, CSV and Argoverse 2's Parquet, converted to the layout of an npz file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import files
from wmeval_plugins.driving.readers.columns import Content, Role, reject_unread_names
from wmeval_plugins.driving.readers.csv_table import CsvReader
from wmeval_plugins.driving.readers.series import SeriesTable
from wmeval_sdk.arrays import Array


def _select_probabilities(per_step: Array, ids: Sequence[str], source: object) -> Array:
    """Reduce the probabilities at each step (N, K, T) to (N, K)."""
    low, high = np.fmin.reduce(per_step, -1), np.fmax.reduce(per_step, -1)
    if (is_inconsistent := (low < high).any(1)).any():
        raise wm.UserError(f"{source}: a mode of {ids[is_inconsistent.argmax()]} has several probabilities. Give one.")
    return np.asarray(low)


def _validate_header(reader: CsvReader, role: Role) -> None:
    fields: dict[Content, str] = {"prediction": "`pred_x` or `pred_y`", "mask": "`valid`"}
    if "mode" in reader and "probability" not in reader:
        fields["probability"] = "`probability`"
    with wm.ErrorCollector() as errors:
        if "id" not in reader:
            errors.add(f"{reader.path} has no column id. Add one with each row's sample.")
        reject_unread_names(reader.unread_names, fields, role, reader.path)


def read_csv_columns(reader: CsvReader, role: Role) -> dict[str, Any]:
    """Read a CSV file with a row for each sample, mode and time."""
    _validate_header(reader, role)
    has_probability = "probability" in reader and ("mode" in reader or reader.fields["probability"].priority > 0)
    log_column = "log" if "log" in reader or role == "prediction" else "scene"
    labels = ("id", "mode", log_column) if role == "truth" else ("id", "mode")
    table = SeriesTable(reader, labels, ("x", "y", "yaw", *["probability"] * has_probability))
    ids, modes = table.get_labels("id"), table.get_labels("mode") if "mode" in table else [""]
    mode_indices = np.arange(len(modes))
    if all(name.isdecimal() for name in modes):  # so that sorting the rows does not change which mode is first
        mode_indices = np.argsort(np.argsort([int(name) for name in modes]))
    times = np.unique(table["t"])
    if len(times) > 4 * np.bincount(table["id"]).max():
        raise wm.UserError(
            f"{table.path}: the samples have different times. Give `t` in seconds from each sample's time 0."
        )
    shape = len(ids), len(modes), len(times)
    files.check_value_count(2 * np.prod(shape, dtype=float), f"{reader.path}, with {len(times)} distinct times,")
    mode_index = mode_indices[table["mode"]] if "mode" in table else 0
    cells = np.ravel_multi_index((table["id"], mode_index, np.searchsorted(times, table["t"])), shape)
    table.reject_duplicates(np.arange(len(table)), cells, "id")

    def scatter_columns(names: Sequence[str], fill_value: float = np.nan) -> Array:
        grid = np.full((*shape, len(names)), fill_value)
        for channel, name in enumerate(names):
            grid.reshape(-1, len(names))[cells, channel] = table[name]
        return grid

    columns = {
        "ids": ids,
        "steps" if reader.fields["t"].is_step_index else "times": times,
        "trajectories": scatter_columns([name for name in ("x", "y", "yaw") if name in table]),
    }
    if "probability" in table:
        columns["probabilities"] = _select_probabilities(scatter_columns(["probability"])[..., 0], ids, reader.path)
    columns |= {name: scatter_columns([name], 1)[..., 0] for name in ("valid", "mask") if name in table}
    if log_column in table:
        first_rows = np.unique(table["id"], return_index=True)[1]
        columns["logs"] = np.array(table.get_labels(log_column), object)[table[log_column][first_rows]]
    return columns


def read_submission_columns(path: Path) -> dict[str, Any]:
    """Read an Argoverse 2 submission, which has a row for each scenario, track and mode."""
    axes = ["predicted_trajectory_x", "predicted_trajectory_y"]
    modes: list[Array] = []
    probabilities: list[float] = []
    rows_by_track: dict[tuple[str, str], list[int]] = {}
    with files.translate_format_errors("an Argoverse 2 submission", path):
        for chunk in files.iter_parquet_chunks(path, ["scenario_id", "track_id", "probability", *axes]):
            pairs = zip(chunk["scenario_id"].to_pylist(), chunk["track_id"].to_pylist(), strict=True)
            for row, (scenario, track) in enumerate(pairs, len(modes)):
                rows_by_track.setdefault((scenario, str(track)), []).append(row)
            lengths = np.concatenate([chunk[axis].value_lengths().to_numpy() for axis in axes])
            if (lengths != (len(modes[0]) if modes else lengths[0])).any():
                raise wm.UserError(f"{path}: its trajectories differ in their number of steps. Use one step count.")
            files.check_value_count((len(modes) + len(lengths) / 2) * 2 * lengths[0], path)
            coordinates = [chunk[axis].flatten().to_numpy(False).reshape(len(chunk[axis]), -1) for axis in axes]
            modes.extend(np.stack(coordinates, -1))
            probabilities += chunk["probability"].to_pylist()
    return {
        "ids": [scenario for scenario, _ in rows_by_track],
        "tracks": [track for _, track in rows_by_track],
        "trajectories": [np.array([modes[row] for row in rows]) for rows in rows_by_track.values()],
        "probabilities": [[probabilities[row] for row in rows] for rows in rows_by_track.values()],
        "interval": 0.1,
    }
