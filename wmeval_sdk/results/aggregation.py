"""Aggregating a run's rows into a `Result`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.rows import Rows
from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.results.evaluation_data import EvaluationData, SampleIndex
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.schema import Coverage, Provenance
from wmeval_sdk.results.scores import is_additive, score_rows
from wmeval_sdk.storage.digests import digest


@attrs.frozen(kw_only=True)
class ListingSummary:
    """What was known before any sample was scored: skip counts by reason, note counts, and omitted metrics."""

    skipped: Mapping[str, int] = attrs.field(factory=dict)
    notes: Mapping[str, int] = attrs.field(factory=dict)
    omitted_metrics: Mapping[str, str] = attrs.field(factory=dict)


def merge_without_additive_rows(work_units: Iterable[EvaluationData], metrics: Sequence[Metric]) -> EvaluationData:
    """Merge what aggregation must have in memory at once. Additive rows can be streamed, so only their layout stays."""
    additive = {metric.name for metric in metrics if is_additive(metric)}
    spooled = {metric.name for metric in metrics if metric.spools}
    return EvaluationData.merge((data.drop_rows(additive) for data in work_units), spooled)


def _compute_coverage(data: EvaluationData, listing: ListingSummary, scored_count: int) -> Coverage:
    skipped = Counter(listing.skipped) + Counter(data.skipped.values()) + Counter(failed=len(data.failed))
    coverage = Coverage(listed=scored_count + skipped.total(), scored=scored_count, skipped=dict(skipped))
    if data.failed:
        coverage["failed"] = data.failed
    if notes := Counter(listing.notes) + Counter(data.notes):
        coverage["notes"] = dict(notes)
    if listing.omitted_metrics:
        coverage["left_out"] = dict(listing.omitted_metrics)
    return coverage


def aggregate_result(
    data: EvaluationData,
    index: SampleIndex,
    metrics: Sequence[Metric],
    listing: ListingSummary,
    provenance: Provenance,
    *,
    mask: Array | None = None,
    streamed: Iterable[EvaluationData] = (),
) -> Result:
    """Score a run's rows.

    Args:
        data: The rows, skips and failures of the run.
        index: The samples of the run.
        metrics: The metrics that measured the rows.
        listing: What listing the samples found.
        provenance: The description of the run.
        mask: (N,) The samples of a slice. `data` then has only their rows.
        streamed: Each work unit in turn, if `data` is from `merge_without_additive_rows`.
    """
    dropped_ids = data.skipped.keys() | data.failed.keys()
    is_scored = np.array([sample_id not in dropped_ids for sample_id in index.samples])
    is_scored = is_scored if mask is None else is_scored & mask
    coverage = _compute_coverage(data, listing, int(is_scored.sum()))
    if not is_scored.any() and mask is None:
        raise UserError(f"No sample could be scored. {first_few([*data.failed.values(), *coverage['skipped']], 2)}")
    episode_of_sample = np.array(index.episode_of)
    episodes = np.unique(episode_of_sample[is_scored])

    def index_episodes(chunk: EvaluationData) -> dict[str, Rows]:
        return {
            metric: attrs.evolve(rows, episodes=np.searchsorted(episodes, episode_of_sample[rows.samples]))
            for metric, rows in chunk.rows.items()
        }

    metrics_by_name = {metric.name: metric for metric in metrics}
    scores, resamples = score_rows(metrics_by_name, index_episodes(data), len(episodes), map(index_episodes, streamed))
    if dependence := provenance.get("dependence"):  # the episodes are not independent, so no interval is valid
        for key, score in scores.items():
            if score.low is not None or key in resamples:
                scores[key] = attrs.evolve(score, low=None, high=None, reason=dependence)
        resamples = {}
    provenance = {**provenance, "scored": digest((provenance["samples"], np.flatnonzero(is_scored)))[:16]}
    return Result(scores, coverage, provenance, in_memory=(data, index, resamples))
