"""Traffic light classification metrics, overall and in each tagged subset."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, override

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving.perception.signal_names import NO_SIGNAL, format_signal, parse_signal
from wmeval_sdk.arrays import Array
lazy from wmeval_plugins.driving.perception.signal_dataset import LightLog


def _parse_signals(signals: Iterable[str | None]) -> Array:
    return np.fromiter(map(parse_signal, signals), np.uint8)


def _count_confusions(true_codes: Array, predicted_codes: Array, codes: Array) -> Array:
    cells = np.searchsorted(codes, true_codes) * len(codes) + np.searchsorted(codes, predicted_codes)
    return np.bincount(cells, minlength=len(codes) ** 2).reshape(len(codes), len(codes))


def confusion_matrix(truth: Sequence[str], predicted: Sequence[str | None]) -> tuple[list[str], Array]:
    """Count each pair of a true and a predicted signal.

    Args:
        truth: The ground-truth signal of each light, in any accepted spelling.
        predicted: The predicted signal of each light, or None for no prediction.

    Returns:
        The canonical names of the K signals that occur, and counts (K, K) with the ground truth along the rows.
    """
    code_arrays = _parse_signals(truth), _parse_signals(predicted)
    codes = np.union1d(*code_arrays)
    return list(map(format_signal, codes)), _count_confusions(*code_arrays, codes)


@attrs.frozen(kw_only=True)
class _SubsetMetric(wm.Metric):
    subsets: tuple[str, ...] | None = None
    """The subsets to report, each as `tag=value`. By default, all in the dataset."""

    needs = ("true_signal", "predicted_signal", "tags")

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> Self:
        lights = (light for log in dataset.episodes() if isinstance(log, LightLog) for light in log.lights)
        tag_dicts = {id(light.tags): light.tags for light in lights}.values()  # lights with equal tags share a dict
        available = [f"{name}={value}" for name, value in sorted({tag for tags in tag_dicts for tag in tags.items()})]
        for subset in set(self.subsets or ()) - set(available):
            raise wm.unknown("subset", subset, available)
        return attrs.evolve(self, subsets=tuple(available)) if self.subsets is None else self

    def _compute_membership(self, batch: wm.Batch) -> Array:
        """Return (B, S) whether each light is in each subset."""
        tags = [subset.partition("=")[::2] for subset in self.subsets or ()]
        tag_values = {
            name: np.array([light_tags.get(name) for light_tags in batch["tags"]], object) for name in dict(tags)
        }
        return np.stack([tag_values[name] == value for name, value in tags], 1)


@attrs.frozen(kw_only=True)
class SignalAccuracy(_SubsetMetric):
    """The percentage of lights whose colour and arrows are both correct."""

    unit, better = "%", "higher"
    reason = "no light that was scored is in this subset"
    version = 2

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        is_correct = _parse_signals(batch["true_signal"]) == _parse_signals(batch["predicted_signal"])
        if not self.subsets:
            return {"": is_correct}
        members = self._compute_membership(batch)
        return {"": is_correct, "members": members, "right": members & is_correct[:, None]}

    @override
    def pool(self, totals: wm.Totals) -> dict[str, Any]:
        overall = 100 * totals.mean("")
        if not self.subsets:
            return {"": overall, "worst_subset": wm.Quantity(overall * np.nan, reason="the data has no tags")}
        accuracies = 100 * totals.ratio(totals.sums["right"], totals.sums["members"])
        worst = np.fmin.reduce(accuracies, axis=1)
        worst_sample_count = totals.sums["members"][0, np.nan_to_num(accuracies[0], nan=np.inf).argmin()]
        # The minimum of several estimates is biased low, so its resamples give no valid interval.
        worst_subset = wm.Quantity(worst, n=int(worst_sample_count), exact=len(self.subsets) > 1)
        return {"": overall, "worst_subset": worst_subset} | dict(zip(self.subsets, accuracies.T, strict=True))


@attrs.frozen(kw_only=True)
class SignalConfusion(_SubsetMetric):
    """The error count, and confusion counts as `TRUE/PREDICTED` and, if nonzero, `SUBSET/TRUE/PREDICTED`."""

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        columns = {"true": _parse_signals(batch["true_signal"]), "predicted": _parse_signals(batch["predicted_signal"])}
        return columns | ({"members": self._compute_membership(batch)} if self.subsets else {})

    @override
    def summarize(self, rows: wm.Rows) -> dict[str, Any]:
        true_codes, predicted_codes = rows["true"], rows["predicted"]
        codes = np.union1d(true_codes, predicted_codes)
        scores = {"errors": wm.Quantity((true_codes != predicted_codes).sum(), better="lower", exact=True)}
        masks = {name: rows["members"][:, index] for index, name in enumerate(self.subsets or ())}
        for subset, is_member in {"": np.ones(len(rows), bool), **masks}.items():
            for (row, column), count in np.ndenumerate(
                _count_confusions(true_codes[is_member], predicted_codes[is_member], codes)
            ):
                true_name, predicted_name = format_signal(codes[row]), format_signal(codes[column])
                if count or not (subset or codes[row] == NO_SIGNAL):
                    series = f"Signals and their readings{subset and ', '}{subset}", f"{true_name} as {predicted_name}"
                    key = f"{subset}/{true_name}/{predicted_name}".lstrip("/")
                    scores[key] = wm.Quantity(count, n=int(is_member.sum()), exact=True, series=series)
        return scores
