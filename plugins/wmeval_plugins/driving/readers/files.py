"""Opening JSON and Arrow files, with errors that name the file."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.readers.csv_table import open_text
from wmeval_sdk.arrays import Array

MAX_VALUE_COUNT = 1 << 28
"""The most values that one file may unpack to: 15 times the predictions for Argoverse 2's validation set."""


def check_value_count(value_count: float, source: object) -> None:
    """Reject a `source` that unpacks to more than `MAX_VALUE_COUNT` values."""
    if value_count > MAX_VALUE_COUNT:
        raise wm.UserError(f"{source} unpacks to more than {MAX_VALUE_COUNT:,} numbers, which is the limit. Split it.")


def reject_duplicate_ids(ids: Sequence[str], source: object) -> None:
    """Raise `UserError` if `ids` are not unique."""
    if len(set(ids)) < len(ids):
        duplicates = [name for name, count in Counter(ids).items() if count > 1]
        raise wm.UserError(f"{source} has duplicate ids: {wm.first_few(duplicates)}. Keep one entry for each.")


@contextmanager
def translate_format_errors(format_name: str, source: object) -> Iterator[None]:
    """Translate the lookup and type errors that a malformed `source` causes to a `UserError` that names it."""
    try:
        yield
    except KeyError as error:
        raise wm.UserError(f"{source} lacks {error}, which {format_name} needs. Check that it is complete.") from error
    except (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise wm.UserError(f"{source} is not laid out as {format_name} ({error}). See docs/driving-data.md.") from error


def build_unique_dict(pairs: Sequence[tuple[Any, Any]], source: object) -> dict[str, Any]:
    """Build a dict from `pairs`, rejecting duplicate keys."""
    if len(mapping := dict(pairs)) < len(pairs):
        reject_duplicate_ids([key for key, _ in pairs], source)
    return mapping


def create_json_decoder(source: object, *, check_keys: bool) -> json.JSONDecoder:
    """Create a decoder. With `check_keys` it rejects duplicate keys, which is slower."""
    return json.JSONDecoder(
        object_pairs_hook=functools.partial(build_unique_dict, source=source) if check_keys else None
    )


def read_json(path: Path, *, check_keys: bool = True) -> Any:
    """Parse a complete JSON file. With `check_keys`, a duplicate key is an error."""
    try:
        with open_text(path) as file:
            return create_json_decoder(path, check_keys=check_keys).decode(file.read())
    except RecursionError as error:
        raise wm.UserError(f"{path} nests its JSON values too deeply to be driving data. Check the file.") from error
    except json.JSONDecodeError as error:
        raise wm.UserError(f"{path} is not valid JSON ({error}). Check that it is not truncated.") from error


@contextmanager
def _import_pyarrow(module: str, path: Path, columns: Sequence[str]) -> Iterator[Any]:
    try:
        yield wm.import_extra(f"pyarrow.{module}", extra="pyarrow", feature=path.name)
    except (OSError, KeyError, ValueError) as error:
        raise wm.UserError(
            f"Cannot read {path} ({error}). It must be complete, with the columns: {', '.join(columns)}."
        ) from error


def read_arrow(path: Path, columns: Sequence[str]) -> dict[str, Any]:
    """Read `columns` of a Parquet or Feather file as Arrow arrays."""
    is_parquet = path.suffix.lower() == ".parquet"
    with _import_pyarrow("parquet" if is_parquet else "feather", path, columns) as module:
        table = (
            module.ParquetFile(path).read(list(columns), use_threads=False) if is_parquet else module.read_table(path)
        )
        return {column: table[column].combine_chunks() for column in columns}


def iter_parquet_chunks(path: Path, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield `columns` of a Parquet file as Arrow arrays of at most 1,024 rows."""
    with (
        _import_pyarrow("parquet", path, columns) as module,
        module.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        for batch in file.iter_batches(1024, columns=list(columns), use_threads=False):
            yield {column: batch[column] for column in columns}


def describe_missing_log(field: str) -> str:
    """Return why samples without a log get no interval, where `field` is what would give the log."""
    return (
        f"the samples have no log id, and those of one log are correlated: add {field}, "
        f"or set {wm.format_setting('dataset.independent', True)} if each is from a different log"
    )


def group_rows(labels: Iterable[str]) -> dict[str, list[int]]:
    """Return the row indices of each distinct label, in order of first occurrence."""
    rows = defaultdict(list)
    for row, label in enumerate(labels):
        rows[label].append(row)
    return rows


def encode_labels(labels: Sequence[Any]) -> tuple[list[Any], Array]:
    """Return the distinct `labels` in order of first occurrence, and (N,) each label's index among them."""
    code_by_label: dict[Any, int] = {}
    codes = np.array([code_by_label.setdefault(label, len(code_by_label)) for label in labels], np.intp)
    return list(code_by_label), codes
