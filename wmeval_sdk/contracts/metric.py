"""Metrics: stateless functions from a batch to one row per sample, and from rows to scores."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, override

import attrs

from wmeval_sdk.contracts.batch import Batch, Field
from wmeval_sdk.contracts.dataset import Dataset
from wmeval_sdk.contracts.part import Part, overridable
from wmeval_sdk.contracts.rows import Rows, Totals
from wmeval_sdk.contracts.task import Sample, Task
from wmeval_sdk.errors import UserError
from wmeval_sdk.registry.discovery import get_registered_name

type Better = Literal["higher", "lower", "neither"]


@attrs.frozen(eq=False)
class Quantity:
    """A score with metadata that overrides or extends its metric's."""

    value: Any
    """(R,) from `pool`, or a number from `summarize`. NaN or None where it is undefined."""
    unit: str | None = None
    better: Better | None = None
    reason: str | None = None
    """Why the value is undefined. It is shown only if it is."""
    n: int | None = None
    """The number of items that it was computed from. By default, the samples for which it is defined."""
    interval: tuple[float, float] | None = None
    """A 95% interval that `summarize` computed itself."""
    exact: bool = False
    """Whether it is a count that describes the run, and therefore has no interval."""
    series: tuple[str, float | str] | None = None
    """(title, x) for a point of a curve, or (title, label) for a bar. Reports plot it, and tables omit it.

    A title of the form `Error by seconds ahead` labels both axes.
    """
    warning: str | None = None
    """A caveat for the result's warnings and every table, such as a small sample count."""


@attrs.frozen
class ColumnStyle:
    """How a paper table shows a metric, as in `ColumnStyle("mIoU", decimals=1)`."""

    heading: str | None = None
    """By default the metric's name. A subclass, or an instance with another `name`, does not inherit it."""
    decimals: int | None = None
    """By default, enough for three or four significant digits."""
    headline: tuple[str, ...] | None = None
    """The details that a table shows by default; `""` is the main score. None shows that, or else every detail.

    An empty tuple shows the metric only on request, or if no other has a headline score.
    """


class Metric(Part):
    """Implement `needs` and `measure`. The scores are the column means, unless `pool` or `summarize` is overridden.

    Both of those return scores by detail: the key `""` gives the score `NAME`, and `"x"` gives `NAME/x`.
    """

    kind = "metric"
    unit: ClassVar[str] = ""
    better: ClassVar[Better] = "neither"
    """The direction of improvement, for ranking and verdicts."""
    column_style: ClassVar[ColumnStyle] = ColumnStyle()
    """Its heading, decimals and headline scores in a paper table."""
    reason: ClassVar[str] = "no sample has a value"
    """The explanation of an undefined score."""
    across_parts: ClassVar[bool] = False
    """Whether `summarize` receives the rows of all parts together, as a distance between two sets needs.

    They may then be read-only; `rows.part(name)` returns a copy.
    """
    spools: ClassVar[bool] = False
    """With `across_parts`: whether `summarize` reads `Ragged.values` by slices, so that they can stay on disk."""
    resample: ClassVar[bool] = False
    """Whether `summarize` is fast enough to call on 1,000 bootstrap resamples, which gives its scores intervals."""

    @overridable
    def needs(self) -> Sequence[Field]:
        """The required fields, which `measure` reads."""
        return ()

    @overridable
    def companions(self) -> Sequence[Metric]:
        """Metrics without which this one is misleading. A run adds those that its recipe lacks."""
        return ()

    def set_alias(self, name: str) -> None:
        """Report the scores under `name`, as `wm.metric(..., name=)` does. The alias counts as an option."""
        if not name or "/" in name or "." in name:
            raise UserError(f"A metric's `name` must not be empty or contain '/' or '.', got {name!r}.")
        vars(self).update(name=name, _alias=name)

    @override
    def options(self) -> dict[str, Any]:
        return super().options() | ({"name": self.name} if "_alias" in vars(self) else {})

    @override
    def __wmeval_describe__(self) -> dict[str, Any]:
        description = super().__wmeval_describe__()
        if "_alias" in vars(self):  # a loaded run rebuilds the metric from its registered name
            description["use"] = get_registered_name(self.kind, type(self))
        return description

    def configure(self, dataset: Dataset, task: Task) -> Metric:
        """Return a copy with the options that the data determines, such as class names.

        Raises:
            Unavailable: If the metric cannot score this data. A recipe omits it if it is optional.
        """
        return self

    def validate_input(self, task: Task, samples: Sequence[Sample]) -> None:
        """Check the metric's own input files for `samples`, before any weights are fetched. Raise `UserError`."""

    def measure(self, batch: Batch) -> Any:
        """Compute one row per sample.

        Args:
            batch: The fields in `needs`, for B samples.

        Returns:
            A column, or a dict of columns. A column is an array or tensor (B, ...), a list of numbers,
            `defined(...)`, or a list of arrays, which is ragged. The column `records` has a list of JSON objects for
            each sample.
        """
        raise NotImplementedError

    def pool(self, totals: Totals) -> Mapping[str, Any]:
        """Aggregate additive rows. The engine adds bootstrap intervals.

        Args:
            totals: The column sums over R sets of samples.

        Returns:
            By detail, an array (R,) or a `Quantity`.
        """
        if wide_columns := [column for column, sums in totals.sums.items() if sums.ndim > 1]:
            raise UserError(
                f"The metric {self.name} returns several numbers a sample (column '{wide_columns[0]}'). "
                "Reduce them to one in `measure`, or implement `pool`."
            )
        return {column: totals.mean(column) for column in totals.sums}

    def summarize(self, rows: Rows) -> Mapping[str, Any] | None:
        """Aggregate rows that are not additive, as for a median.

        Args:
            rows: The rows of one part, or of all parts with `across_parts`.

        Returns:
            By detail, a number or a `Quantity`. None defers to `pool`.
        """
        return None


def mean_metric(*, better: Better, unit: str = "", version: int = 1) -> Callable[[Callable[..., Any]], type[Metric]]:
    """Return a decorator that turns a function into a metric whose score is the mean of its values.

    The function's parameters without defaults name the fields that it needs, and it returns what `Metric.measure`
    does. For options that users can set, subclass `Metric`.

    Args:
        better: The direction of improvement.
        unit: Shown beside the score.
        version: Increment it whenever a score can change.
    """

    def decorate(function: Callable[..., Any]) -> type[Metric]:
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
        needs = tuple(parameter.name for parameter in parameters if parameter.default is parameter.empty)

        def measure(self: Metric, batch: Batch) -> Any:
            return function(**{field: batch[field] for field in needs})

        declared = {"needs": needs, "better": better, "unit": unit, "version": version, "measure": measure}
        origin = {"__module__": function.__module__, "__doc__": function.__doc__, "__wrapped__": function}
        return type(function.__name__, (Metric,), declared | origin)

    return decorate
