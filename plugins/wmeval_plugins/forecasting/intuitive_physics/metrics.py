"""Scores of surprise curves, as jepa-intuitive-physics defines them.

Each is computed within a property and then averaged over the properties. The unqualified score reads the curve
`minimum`, which needs no choice of a context length, and therefore no labels.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.forecasting.intuitive_physics.windows import MINIMUM
from wmeval_sdk.arrays import Array

_LABELS = ("possible", "impossible")
_NEEDS = ("possible_surprise", "impossible_surprise")
_SELECTION_WARNING = (
    "`selected_on_test` takes each property's best context length by the test labels, as published tables do. "
    "With 60 pairs and 6 settings, random surprise reaches 58%."
)

type Reduction = Literal["mean", "max"]


def compute_auroc(possible: Array, impossible: Array) -> float:
    """Return the probability that an `impossible` score (N,) exceeds a `possible` one (M,). A tie counts half."""
    ordered = np.sort(possible)
    lower_counts = ordered.searchsorted(impossible, "left") + ordered.searchsorted(impossible, "right")
    return float(lower_counts.sum() / (2 * len(possible) * len(impossible)))


def compute_absolute_accuracy(possible: Array, impossible: Array) -> float:
    """Return the percentage of scores strictly on their side of the possible scores' 90th percentile.

    The threshold is element ceil(0.9 N), from 0, of the sorted `possible` (N,), so the result is NaN for N < 10.
    """
    if (index := math.ceil(0.9 * len(possible))) >= len(possible):
        return math.nan
    threshold = np.partition(possible, index)[index]
    correct_count = np.count_nonzero(possible < threshold) + np.count_nonzero(impossible > threshold)
    return 100 * float(correct_count) / (len(possible) + len(impossible))


def _order_settings(columns: Mapping[str, Any]) -> list[str]:
    """Return the context lengths among the names of `columns` in ascending order, and then `MINIMUM`."""
    return [*sorted(filter(str.isdigit, columns), key=int), MINIMUM]


def _average_defined(values: Array) -> Array:
    """Average over the last axis, omitting NaN: the properties of which a slice or a resample has no pair."""
    return wm.Totals.ratio(np.nansum(values, -1), np.isfinite(values).sum(-1))


@attrs.frozen(kw_only=True)
class _PairMetric(wm.Metric):
    """Its rows have a column for each context length and for `minimum`."""

    reduction: Reduction = "mean"
    """How a curve is reduced to the score of its video."""
    properties: tuple[str, ...] = ()
    """The names of the properties. A run sets them from the data."""

    needs = _NEEDS
    better = "higher"

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> Self:
        names = {scene.tags.get("property", "all") for scene in dataset.episodes()}
        return attrs.evolve(self, properties=tuple(sorted(names)))

    def _index_properties(self, batch: wm.Batch) -> Array:
        return np.array([self.properties.index(sample.episode.tags.get("property", "all")) for sample in batch.samples])

    def _reduce_curves(self, batch: wm.Batch) -> dict[str, Array]:
        """Return by setting the scores (B, 2) of the possible and the impossible video."""
        reduce, pairs = getattr(np, self.reduction), list(zip(*(batch[field] for field in _NEEDS), strict=True))
        return {name: np.array([[reduce(curves[name]) for curves in pair] for pair in pairs]) for name in pairs[0][0]}

    def _list_context_scores(self, values: Mapping[str, Any]) -> dict[str, wm.Quantity]:
        title = f"{self.name} by context length"
        lengths = _order_settings(values)[:-1]
        return {f"context/{name}": wm.Quantity(values[name], series=(title, int(name))) for name in lengths}


@attrs.frozen(kw_only=True)
class RelativeAccuracy(_PairMetric):
    """The percentage of pairs whose impossible video scores strictly higher. A tie is wrong.

    `/pooled` weights pairs equally instead of properties. `/selected_on_test` is the published headline.
    """

    unit = "%"
    reason = "no pair of this property was scored"

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        has_property = self._index_properties(batch)[:, None] == np.arange(len(self.properties))
        return {
            name: wm.defined(100.0 * (scores[:, :1] < scores[:, 1:]) * has_property, where=has_property)
            for name, scores in self._reduce_curves(batch).items()
        }

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        accuracies = {name: totals.mean(name) for name in totals.sums}  # (R, properties)
        selected = np.max(list(accuracies.values()), axis=0)
        pair_counts = np.broadcast_to(totals.counts[MINIMUM], selected.shape).sum(1)
        names = list(enumerate(self.properties)) if len(self.properties) > 1 else []
        title = f"{self.name}, selected on the test labels"
        return {
            "": _average_defined(accuracies[MINIMUM]),
            **{f"property/{name}": accuracies[MINIMUM][:, index] for index, name in names},
            "pooled": totals.ratio(totals.sums[MINIMUM].sum(1), pair_counts),
            "selected_on_test": wm.Quantity(
                _average_defined(selected), warning=_SELECTION_WARNING if len(accuracies) > 2 else None
            ),
            **{f"selected_on_test/{name}": wm.Quantity(selected[:, i], series=(title, name)) for i, name in names},
            **self._list_context_scores({name: _average_defined(values) for name, values in accuracies.items()}),
        }


@attrs.frozen(kw_only=True)
class _UnpairedMetric(_PairMetric):
    """Compares all possible videos of a property with all of its impossible ones."""

    resample = True

    def compute_score(self, possible: Array, impossible: Array) -> float:
        """Return the score of one property from those of its videos, each (N,)."""
        raise NotImplementedError

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Array]:
        return {"property": self._index_properties(batch), **self._reduce_curves(batch)}

    @override
    def summarize(self, rows: wm.Rows) -> dict[str, Any]:
        groups = {self.properties[i]: np.flatnonzero(rows["property"] == i) for i in np.unique(rows["property"])}
        scores = {
            name: [self.compute_score(*rows[name][indices].T) for indices in groups.values()]
            for name in _order_settings(rows.columns)
        }
        means = {name: sum(values) / len(values) for name, values in scores.items()}
        by_property = {
            f"property/{name}": wm.Quantity(value, n=len(indices), series=(f"{self.name} by property", name))
            for (name, indices), value in zip(groups.items(), scores[MINIMUM], strict=True)
            if len(self.properties) > 1
        }
        return {"": means[MINIMUM], **by_property, **self._list_context_scores(means)}


@attrs.frozen(kw_only=True)
class AbsoluteAccuracy(_UnpairedMetric):
    """The percentage of videos that one threshold classifies correctly: the possible videos' 90th percentile."""

    reduction: Reduction = "max"
    """How a curve is reduced to the score of its video."""

    unit = "%"
    reason = "the threshold needs 10 pairs of each property"

    @override
    def compute_score(self, possible: Array, impossible: Array) -> float:
        return compute_absolute_accuracy(possible, impossible)


@attrs.frozen(kw_only=True)
class SurpriseAuroc(_UnpairedMetric):
    """The area under the ROC curve of surprise as a detector of impossible videos. Chance is 0.5."""

    @override
    def compute_score(self, possible: Array, impossible: Array) -> float:
        return compute_auroc(possible, impossible)


@attrs.frozen
class SurpriseCurves(wm.Metric):
    """The mean surprise at possible and at impossible videos, whose scale is specific to the model.

    Its rows store every curve, as `LABEL/CONTEXT`, and its records plot the `minimum` curves of each pair.
    """

    needs = _NEEDS

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        columns = {
            f"{label}/{name}": [curves[name] for curves in batch[field]]
            for label, field in zip(_LABELS, _NEEDS, strict=True)
            for name in batch[field][0]
        }
        records = [
            [{"curves": {label: curves[MINIMUM] for label, curves in zip(_LABELS, pair, strict=True)}}]
            for pair in zip(*(batch[field] for field in _NEEDS), strict=True)
        ]
        return {**columns, "records": records}

    @override
    def summarize(self, rows: wm.Rows) -> dict[str, wm.Quantity]:
        means = {label: np.mean([curve.mean() for curve in rows[f"{label}/{MINIMUM}"]]) for label in _LABELS}
        return {label: wm.Quantity(mean) for label, mean in means.items()}
