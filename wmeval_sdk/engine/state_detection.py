"""Detecting a metric whose scores come from state that `measure` accumulates, and not from its rows."""

from collections.abc import Sequence

import numpy as np

from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.rows import Rows
from wmeval_sdk.engine.measure import Measurement
from wmeval_sdk.errors import UserError
from wmeval_sdk.results.scores import score_rows
from wmeval_sdk.storage.introspection import is_user_defined

STATE_REMEDY = "Return all that it needs in the rows of `measure`, and combine them in `pool` or `summarize`."


def _score_measurement(metric: Metric, measurement: Measurement) -> list[float] | None:
    indices = np.arange(len(measurement.samples))
    rows = Rows(measurement.columns, indices, np.zeros_like(indices), np.full(len(indices), measurement.part))
    try:
        scores, _ = score_rows({metric.name: metric}, {metric.name: rows.take(indices)}, 1)
    except Exception:  # one batch may be too small to score; any other error recurs on the complete rows
        return None
    return [np.nan if score.value is None else score.value for score in scores.values()]


def _are_equal(first: list[float] | None, second: list[float] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return first is second
    return bool(np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))


class StateDetector:
    """Scores the first batch of each user-defined metric, and later checks that the same rows score the same."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._pending = {
            metric.name: metric
            for metric in metrics
            if any(is_user_defined(base) and vars(base).keys() & {"pool", "summarize"} for base in type(metric).__mro__)
        }
        self._baselines: list[tuple[Metric, Measurement, list[float] | None]] = []

    def record(self, measurements: Sequence[Measurement]) -> None:
        """Score each metric's first measurement. Call it before that metric measures another batch."""
        for measurement in measurements if self._pending else ():
            if metric := self._pending.pop(measurement.metric, None):
                scores = _score_measurement(metric, measurement)
                if _are_equal(scores, _score_measurement(metric, measurement)):  # unless it draws random numbers
                    self._baselines.append((metric, measurement, scores))

    def check(self) -> None:
        """Raise `UserError` if the scores of a recorded measurement have changed."""
        for metric, measurement, scores in self._baselines:
            if not _are_equal(scores, _score_measurement(metric, measurement)):
                raise UserError(
                    f"The metric {metric.name} keeps state: the same rows score differently after it has measured "
                    f"other batches, so parts, slices and resumed runs would be wrong. {STATE_REMEDY}"
                )
