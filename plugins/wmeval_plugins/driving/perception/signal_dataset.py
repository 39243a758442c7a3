"""The signal-recognition dataset: a table of labelled traffic lights."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.perception.signal_names import NO_SIGNAL, parse_signal
from wmeval_plugins.driving.readers import schemas
from wmeval_plugins.driving.readers.columns import Role, could_contain, has_role_word, normalize_name
from wmeval_plugins.driving.readers.csv_table import Table, open_csv
from wmeval_plugins.driving.readers.sample_table import (
    Tags,
    explain_missing_log,
    find_table,
    group_by_log,
    read_optional_text,
    read_tags,
    read_unique_ids,
)
from wmeval_sdk.media import read_image
from wmeval_sdk.storage import digest_file

_BOX_COLUMNS = ("left", "top", "right", "bottom")


@attrs.frozen(eq=False)
class LabelledLight:
    """One light in one image."""

    id: str
    signal: int
    """The bit mask from `parse_signal`."""
    tags: Tags
    image: Path | None = None
    box: tuple[float, ...] | None = None


@attrs.frozen(eq=False)
class LightLog(wm.Episode):
    """The lights of one recording."""

    lights: Sequence[LabelledLight]
    _dependence: str | None = attrs.field(default=None, kw_only=True)

    @override
    def explain_dependence(self) -> str | None:
        return self._dependence

    @override
    def validate(self) -> None:
        for image in {light.image for light in self.lights if light.image}:
            read_image(image)


type LightSample = wm.Sample[LabelledLight, LightLog]


def _contains_signals(cells: Sequence[str]) -> bool:
    for cell in set(cells):
        with contextlib.suppress(ValueError):
            if parse_signal(cell) not in (NO_SIGNAL, parse_signal("off")):  # `off` may be the value of any flag
                return True
    return False


def _reject_ambiguous_columns(table: Table, unread_names: Sequence[str]) -> None:
    """Reject unread columns that could be the predictions, where the column that is read could be the labels."""
    with wm.ErrorCollector() as errors:
        for name in unread_names:
            contains_signals = _contains_signals(table.columns.get(normalize_name(name), ()))
            if has_role_word(name, "prediction") or (contains_signals and not has_role_word(name, "truth")):
                errors.add(
                    f"{table.path}: '{name}' is not read, and could be the prediction instead of "
                    f"'{table.fields['signal'].name}'. Name the correct one `prediction`."
                )


def read_signals(file: Path, role: Role, *, rejects_masks: bool = True) -> tuple[Table, dict[str, int]]:
    """Return a table of labels or of predictions, and the signal of each id.

    Args:
        file: A CSV file.
        role: Which to read, if the file has both.
        rejects_masks: Whether a column such as `valid` is an error.
    """
    reader = open_csv(file, ("id", "signal"), schemas.SIGNAL_COLUMNS[role])
    table = reader.read_all()
    for name in reader.unread_names if rejects_masks else ():
        if could_contain(name, "mask", role):
            as_tag = f", or set {wm.format_setting('dataset.tags', (normalize_name(name),))}" if role == "truth" else ""
            raise wm.UserError(
                f"{file}: '{name}' could be a mask, and every row would be scored. Apply it and delete it{as_tag}."
            )
    if role == "prediction" and table.fields["signal"].priority < 2:
        _reject_ambiguous_columns(table, reader.unread_names)
    ids, texts, codes = read_unique_ids(table, "id"), table.get_text("signal", blanks=True), {}
    for text in dict.fromkeys(texts):
        try:
            codes[text] = parse_signal(text)
        except ValueError as error:
            raise table.create_error(texts.index(text), str(error)) from error
    return table, dict(zip(ids, map(codes.__getitem__, texts), strict=True))


def _read_boxes(table: Table) -> list[tuple[float, ...] | None]:
    edges = np.array(
        [
            table.parse_numbers(name, blanks=True) if name in table else np.full(len(table), np.nan)
            for name in _BOX_COLUMNS
        ]
    )
    has_box = np.isfinite(edges).all(0) & (edges[:2] < edges[2:]).all(0)
    if (is_invalid := ~has_box & ~np.isnan(edges).all(0)).any():
        raise table.create_error(
            int(is_invalid.argmax()), "the box needs a left, top, right and bottom, in pixels, with a positive area."
        )
    boxes = zip(*edges[:, has_box].tolist(), strict=True)
    return [next(boxes) if is_present else None for is_present in has_box.tolist()]


@functools.lru_cache(maxsize=1)
def _read_logs(
    file: Path, content_digest: str, tag_columns: tuple[str, ...] | None, is_independent: bool
) -> list[LightLog]:
    """Read the logs. Cached by `content_digest`, since each metric lists the lights to find their subsets."""
    table, signals = read_signals(file, "truth", rejects_masks=tag_columns is None)
    ids, codes = list(signals), list(signals.values())
    if NO_SIGNAL in codes:
        raise table.create_error(codes.index(NO_SIGNAL), "the light has no true signal. Label it, or delete the row.")
    tags = read_tags(table, tag_columns, known=("id", "signal", "image", "log", *_BOX_COLUMNS))
    images = read_optional_text(table, "image")
    paths = {name: table.path.parent / name.replace("\\", "/") for name in set(images) if name}
    lights = list(map(LabelledLight, ids, codes, tags, map(paths.get, images), _read_boxes(table), strict=False))
    # Without a log, the lights of one image form one episode.
    groups = [image or name for image, name in zip(images, ids, strict=True)]
    dependence = explain_missing_log(table, is_independent=is_independent)
    return [
        LightLog(log_id, [lights[row] for row in rows], tags=log_tags, dependence=dependence)
        for log_id, rows, log_tags in group_by_log(table, groups, tags)
    ]


@attrs.frozen(kw_only=True)
class Signals(wm.Dataset):
    """Reads a CSV file with an `id` and a `signal` for each traffic light."""

    root: Path | None = None
    """The file, or a directory that contains it as `labels.csv`."""
    tags: tuple[str, ...] | None = None
    """The columns that define subsets. By default, all unrecognized columns."""
    independent: bool = False
    """Whether the images, or the lights, that have no `log` are each from a different recording."""

    version = 2
    incidental = ("root", "independent")

    @override
    def episodes(self) -> Iterator[LightLog]:
        root = self.location()
        file = root if root.is_file() else find_table(root, "labels.csv")
        return iter(_read_logs(file.absolute(), digest_file(file), self.tags, self.independent))
