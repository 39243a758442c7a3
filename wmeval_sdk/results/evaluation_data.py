"""The output of a work unit or of a run, and its serialization as one safetensors file."""

import functools
import heapq
import json
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import attrs
import numpy as np
import safetensors.numpy

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.rows import Column, Ragged, Rows
from wmeval_sdk.contracts.task import Sample
from wmeval_sdk.results.row_buffer import RowBuffer

WORST_SAMPLE_COUNT = 4
"""The number of samples in each part of a run that get a picture."""

type WorkUnit = range
"""The indices of the samples that are scheduled and committed together."""


def select_worst_per_part[T](
    samples: Sequence[T], get_part: Callable[[T], str], get_badness: Callable[[T], float]
) -> list[T]:
    """Select up to `WORST_SAMPLE_COUNT` samples of each part, in descending order of badness."""
    return [
        sample
        for part in dict.fromkeys(map(get_part, samples))
        for sample in heapq.nlargest(
            WORST_SAMPLE_COUNT, (item for item in samples if get_part(item) == part), get_badness
        )
    ]


@attrs.frozen(eq=False)
class SampleIndex:
    """The samples of a run and their episodes. The field names are the keys of `samples.json`.

    Attributes:
        samples: The sample ids, in order.
        episode_of: For each sample, an index into `episodes`.
        episodes: The episode ids.
        tags: Each episode's tags.
    """

    samples: list[str]
    episode_of: list[int]
    episodes: list[str]
    tags: list[Mapping[str, str]]

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> SampleIndex:
        """Index `samples` in their order."""
        episodes = {sample.episode.id: sample.episode for sample in samples}
        episode_indices = {name: index for index, name in enumerate(episodes)}
        intern_tags: Callable[..., dict[str, str]] = functools.cache(dict)  # many episodes have equal tags
        return cls(
            [sample.id for sample in samples],
            [episode_indices[sample.episode.id] for sample in samples],
            list(episodes),
            [
                intern_tags(tuple((key, str(value)) for key, value in episode.tags.items()) if episode.tags else ())
                for episode in episodes.values()
            ],
        )


@attrs.frozen(eq=False)
class EvaluationData:
    """The output of one work unit, or of a complete run. The field names are stored keys.

    Attributes:
        rows: Each metric's rows.
        records: The metrics' records, each a line of JSON.
        pictures: The visualizations of the worst samples, and of the fixed samples, which have `is_fixed`.
        skipped: Reasons by sample id.
        failed: Causes by sample id.
        notes: Counts by the text of a note.
    """

    rows: Mapping[str, Rows]
    records: list[str]
    pictures: list[dict[str, Any]]
    skipped: dict[str, str]
    failed: dict[str, str]
    notes: dict[str, int]

    @classmethod
    def merge(cls, work_units: Iterable[EvaluationData], spooled_metrics: Collection[str] = ()) -> EvaluationData:
        """Concatenate work units without retaining them, and select the worst pictures.

        The ragged values of `spooled_metrics` are written to a temporary file.
        """
        buffers: dict[str, RowBuffer] = {}
        merged = cls({}, [], [], {}, {}, {})
        notes: Counter[str] = Counter()
        for work_unit in work_units:
            for metric, rows in work_unit.rows.items():
                if metric not in buffers:
                    buffers[metric] = RowBuffer(spools=metric in spooled_metrics)
                buffers[metric].append(rows)
            merged.records.extend(work_unit.records)
            merged.pictures.extend(work_unit.pictures)
            merged.skipped.update(work_unit.skipped)
            merged.failed.update(work_unit.failed)
            notes.update(work_unit.notes)
        fixed = [picture for picture in merged.pictures if picture.get("is_fixed")]
        ranked = [picture for picture in merged.pictures if not picture.get("is_fixed")]
        return attrs.evolve(
            merged,
            rows={metric: buffer.to_rows() for metric, buffer in buffers.items()},
            pictures=select_worst_per_part(ranked, itemgetter("part"), itemgetter("badness")) + fixed,
            notes=dict(notes),
        )

    def drop_rows(self, metrics: Collection[str]) -> EvaluationData:
        """Return a copy with only the first record, and with empty columns for `metrics`."""
        rows = {metric: rows.take(np.arange(0)) if metric in metrics else rows for metric, rows in self.rows.items()}
        return attrs.evolve(self, rows=rows, records=self.records[:1])

    def to_bytes(self) -> bytes:
        """Serialize to the content of a safetensors file."""
        arrays: dict[str, Array] = {}
        layout = {}
        for metric_index, (metric, rows) in enumerate(self.rows.items()):
            parts = list(dict.fromkeys(rows.parts.tolist()))
            layout[metric] = {"parts": parts, "columns": list(rows.columns)}
            arrays[f"{metric_index}/samples"] = rows.samples
            arrays[f"{metric_index}/parts"] = sum(
                (index * (rows.parts == part) for index, part in enumerate(parts)),
                np.zeros(len(rows), np.int64),
            )
            for name, column in rows.columns.items():
                if isinstance(column, Ragged):
                    arrays[f"{metric_index}/lengths/{name}"] = column.lengths
                arrays[f"{metric_index}/values/{name}"] = column.values if isinstance(column, Ragged) else column
        metadata = attrs.asdict(self, recurse=False) | {"rows": layout}
        arrays["json"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return safetensors.numpy.save(arrays | {"checksum": _compute_checksum(arrays)})

    @classmethod
    def from_bytes(cls, content: bytes) -> EvaluationData:
        """Deserialize the output of `to_bytes`. Raises `ValueError` if `content` is corrupt."""
        try:
            arrays = safetensors.numpy.load(content)
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error
        if not np.array_equal(arrays.pop("checksum", ()), _compute_checksum(arrays)):
            raise ValueError("checksum mismatch")
        metadata = json.loads(arrays["json"].tobytes())
        rows = {}
        for metric_index, (metric, layout) in enumerate(metadata.pop("rows").items()):
            columns: dict[str, Column] = {}
            for name in layout["columns"]:
                values, lengths = arrays[f"{metric_index}/values/{name}"], arrays.get(f"{metric_index}/lengths/{name}")
                columns[name] = values if lengths is None else Ragged(values, lengths)
            samples = arrays[f"{metric_index}/samples"]
            rows[metric] = Rows(
                columns, samples, samples, np.array(layout["parts"], str)[arrays[f"{metric_index}/parts"]]
            )
        return cls(rows, **metadata)


def _compute_checksum(arrays: Mapping[str, Array]) -> Array:
    """Compute the CRC-32 of the arrays' bytes, in the order of their names."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return np.array([checksum], np.int64)
