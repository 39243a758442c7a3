"""Scenes in a CSV file with a row for each track and time."""

from collections.abc import Iterator

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import files, plausibility
from wmeval_plugins.driving.readers.columns import reject_unread_names
from wmeval_plugins.driving.readers.csv_table import CsvReader
from wmeval_plugins.driving.readers.long_recordings import SparseScene
from wmeval_plugins.driving.readers.masks import find_valid_steps
from wmeval_plugins.driving.readers.scene_validation import check_sizes, find_ego, parse_kinds, reject_invalid_tracks
from wmeval_plugins.driving.readers.series import SeriesTable
from wmeval_sdk.arrays import Array
from wmeval_sdk.scenes import Scene


def _validate_header(reader: CsvReader, interval: float | None) -> None:
    with wm.ErrorCollector() as errors:
        if missing := [column for column in ("length", "width") if column not in reader]:
            errors.add(f"{reader.path} has tracks and no column {missing[0]}. Add each box's length and width.")
        if reader.fields["t"].is_step_index and interval is None:
            setting = wm.format_setting("dataset.interval", "SECONDS")
            errors.add(f"{reader.path}: the column '{reader.fields['t'].name}' counts steps. Set {setting}.")
        reject_unread_names(reader.unread_names, {"mask": "`valid`"}, "truth", reader.path)


def _read_kinds(reader: CsvReader, table: SeriesTable, rows: Array) -> Array:
    if "kind" not in table:
        return parse_kinds(["vehicle"] * len(rows))
    names, column = table.get_cells("kind", rows).get_text("kind"), reader.fields["kind"]
    if not column.priority and any(map(str.isdecimal, names)):  # every dataset numbers its classes differently
        raise wm.UserError(
            f"{reader.path}: the column '{column.name}' has numbers. Give vehicle, pedestrian, cyclist or static."
        )
    return parse_kinds(names)


def _validate_rows(scene: SparseScene, track: Array, source: object) -> None:
    """Reject a scene whose rows, of the tracks `track` (R,), are incomplete or not in metres, seconds and radians."""
    label, states, ids = f"{source}, scene {scene.id}", scene.states, np.array(scene.ids)
    is_absent, track_count = np.isnan(states[:, :2]), len(ids)
    is_invalid = np.isinf(states).any(1) | (is_absent[:, 0] != is_absent[:, 1]) | ~(scene.sizes > 0).all(1)[track]
    reject_invalid_tracks(ids[np.unique(track[is_invalid])], label)
    is_present = ~is_absent[:, 0]
    pairs = np.flatnonzero((np.diff(track) == 0) & (np.diff(scene.steps) == 1) & is_present[1:] & is_present[:-1])
    has_pair = np.bincount(track[pairs], minlength=track_count) > 0
    if (is_scattered := (np.bincount(track[is_present], minlength=track_count) > 2) & ~has_pair).any():
        raise wm.UserError(
            f"{source}: the tracks {wm.first_few(ids[is_scattered])} have no two steps in a row, so they "
            "would be absent between them. Resample all tracks of a scene to the same times."
        )
    plausibility.check_interval(scene.times, label)
    steps = np.stack([states[pairs], states[pairs + 1]], 1)
    with wm.ErrorCollector() as errors:
        with errors.catch():
            check_sizes(scene.sizes, scene.kinds, label)
        with errors.catch():
            plausibility.check_yaw(steps, label)
        plausibility.check_motion(
            steps[..., :2], np.diff(scene.times)[scene.steps[pairs]], steps[..., 3].mean(1), label
        )


def _build_scene(reader: CsvReader, table: SeriesTable, rows: Array, name: str, seconds_per_unit: float) -> SparseScene:
    ids, track = files.encode_labels(table.get_cells("track", rows).get_labels("track"))
    times, steps = np.unique(table["t"][rows], return_inverse=True)
    table.reject_duplicates(rows, track * len(times) + steps, "track")
    order = np.lexsort((steps, track))
    rows, track = rows[order], track[order]
    offsets = np.searchsorted(track, np.arange(len(ids) + 1))
    columns = ("x", "y", "yaw", "speed", "length", "width")
    values = np.stack([table[column][rows] if column in table else np.full(len(rows), np.nan) for column in columns], 1)
    masks = {key: table[key][rows][None] for key in ("valid", "mask") if key in table}
    if (is_valid := find_valid_steps(masks, values[None], "truth", reader.path)) is not None:
        values[~is_valid[0]] = np.nan
    # A track has its first recorded size, since a later one would leak the future to a planner.
    size_rows = np.where(np.isnan(values[:, 4:]), len(rows), np.arange(len(rows))[:, None])
    sizes = np.vstack([values[:, 4:], [np.nan] * 2])[np.minimum.reduceat(size_rows, offsets[:-1]), [0, 1]]
    scene = SparseScene(
        id=name,
        ego=find_ego(ids),
        ids=tuple(ids),
        kinds=_read_kinds(reader, table, np.minimum.reduceat(rows, offsets[:-1])),
        sizes=sizes,
        times=times * seconds_per_unit,
        offsets=offsets,
        steps=steps[order],
        states=values[:, :4].copy(),
    )
    _validate_rows(scene, track, reader.path)
    return scene


def read_csv_scenes(reader: CsvReader, name: str, interval: float | None) -> Iterator[Scene | SparseScene]:
    """Read the scenes of a CSV file, each as a `SparseScene` if its dense form would be mostly empty.

    Args:
        reader: The file.
        name: The scene's id, if there is no column `scene`.
        interval: The seconds between steps, if the time column has step indices.
    """
    _validate_header(reader, interval)
    table = SeriesTable(reader, ("scene", "track", "kind"), ("x", "y", "yaw", "speed", "length", "width"))
    names, groups = [name], [np.arange(len(table))]
    if "scene" in table:
        names = table.get_labels("scene")
        groups = np.split(np.argsort(table["scene"], kind="stable"), np.bincount(table["scene"]).cumsum()[:-1])
    seconds_per_unit = interval if interval and reader.fields["t"].is_step_index else 1
    with wm.ErrorCollector() as errors:
        for scene_name, rows in zip(names, groups, strict=True):
            with errors.catch():
                scene = _build_scene(reader, table, rows, scene_name, seconds_per_unit)
                yield scene if scene.is_mostly_empty else scene.to_dense()
