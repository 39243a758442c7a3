"""Comparison of runs: grouping into benchmarks, differences from a baseline, and the regression gate."""

import fnmatch
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

from wmeval_sdk.errors import UserError, first_few, format_setting, unknown
from wmeval_sdk.results.compatibility import find_incompatibilities, list_shared_metrics
from wmeval_sdk.results.intervals import ZERO_WIDTH_REASON, compute_interval, format_jackknife_key
from wmeval_sdk.results.published import Published, PublishedRows
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.scores import Score
from wmeval_sdk.text import escape_control_characters
lazy from wmeval_sdk.reporting.charts import plot_comparison
lazy from wmeval_sdk.reporting.latex import format_latex
lazy from wmeval_sdk.reporting.notebook import build_comparison_dataframe, format_html
lazy from wmeval_sdk.reporting.tables import FORMATTERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_log = logging.getLogger("wmeval")


@attrs.frozen(kw_only=True)
class Difference:
    """A run's score minus the baseline's, with a 95% confidence interval.

    Attributes:
        value: The difference, or None if either score is undefined.
        low: The interval's lower bound, or None if there is no interval.
        high: The interval's upper bound, or None if there is no interval.
        verdict: `better` or `worse` if the score has a direction, and the interval has a width and excludes 0.
        reason: Why `value` is None, or else why there is no paired interval.
    """

    value: float | None
    low: float | None = None
    high: float | None = None
    verdict: str | None = None
    reason: str | None = None


def _get_rounding_error(*scores: Score) -> float:
    """Return the largest difference between the scores that rounding alone may cause."""
    return 1e-9 * max(abs(score.value or 0) for score in scores)


def _compute_paired_interval(run: Result, baseline: Result, key: str, value: float) -> tuple[float, float] | str:
    """Compute the interval of the difference `value` from the two runs' resamples."""
    jackknife_key, jackknife = format_jackknife_key(key), None
    if jackknife_key in run.resamples and jackknife_key in baseline.resamples:
        jackknife = run.resamples[jackknife_key] - baseline.resamples[jackknife_key]
    episode_count = min(run[key].episodes or 0, baseline[key].episodes or 0)
    return compute_interval(value, run.resamples[key] - baseline.resamples[key], episode_count, jackknife=jackknife)


def compute_difference(run: Result, baseline: Result, key: str) -> Difference:
    """Subtract the baseline's score from the run's. The interval is paired if they scored the same samples."""
    score, baseline_score = run.get(key), baseline.get(key)
    if score is None or baseline_score is None or score.value is None or baseline_score.value is None:
        return Difference(value=None, reason="one of the runs has no value")
    value, reason = score.value - baseline_score.value, None
    has_same_samples = run.provenance["scored"] == baseline.provenance["scored"]
    if has_same_samples and key in run.resamples and key in baseline.resamples:
        bounds = _compute_paired_interval(run, baseline, key, value)
        if isinstance(bounds, str) and bounds != ZERO_WIDTH_REASON:
            return Difference(value=value, reason=bounds)
        low, high = (value, value) if isinstance(bounds, str) else bounds
    elif score.low is None or score.high is None or baseline_score.low is None or baseline_score.high is None:
        reason = score.reason or baseline_score.reason
        if reason == ZERO_WIDTH_REASON:  # of one score, which says nothing of their difference
            reason = "no interval, since the runs cannot be paired and one score has none"
        return Difference(value=value, reason=reason)
    else:
        low = value - math.hypot(score.value - score.low, baseline_score.high - baseline_score.value)
        high = value + math.hypot(score.high - score.value, baseline_score.value - baseline_score.low)
        cause = "a run has no resamples of it" if has_same_samples else "the runs' samples differ"
        reason = f"unpaired: from the two scores' own intervals, since {cause}"
    rounding = _get_rounding_error(score, baseline_score)
    if high - low <= rounding:
        return Difference(value=value, low=value, high=value, reason=ZERO_WIDTH_REASON)
    verdict = None
    if score.better != "neither" and (low > rounding or high < -rounding):
        verdict = "better" if (value > 0) == (score.better == "higher") else "worse"
    return Difference(value=value, low=low, high=high, verdict=verdict, reason=reason)


def list_incompatibility_causes(first: Result, second: Result) -> list[str]:
    """List the reasons that two runs cannot be compared."""
    causes = [incompatibility.cause for incompatibility in find_incompatibilities(first, second)]
    return causes if causes or list_shared_metrics(first, second) else ["metrics: they have none in common"]


def _select_unique_names(*alternatives: Sequence[str]) -> list[str]:
    """Select each item's first unique name. Each of `alternatives` has one name for each item."""
    counters = [Counter(names) for names in alternatives]
    unique_names = []
    for index, candidates in enumerate(zip(*alternatives, strict=True)):
        unique = (name for name, counter in zip(candidates, counters, strict=True) if counter[name] == 1)
        unique_names.append(next(unique, f"{candidates[0]} #{index + 1}"))
    return unique_names


@attrs.frozen(eq=False)
class Benchmark:
    """Comparable runs by name. The last is the baseline."""

    title: str
    runs: Mapping[str, Result]

    @classmethod
    def from_runs(cls, title: str, runs: Sequence[Result], names: Mapping[Result, str]) -> Self:
        """Name each run from `names` or after its model, or after its directory if that name is not unique."""
        paths = [run.directory or Path(run.model) for run in runs]
        suffixes = [" (privileged)" if run.directory and run.provenance["privileged"] else "" for run in runs]
        labels = _select_unique_names(
            [names.get(run, run.model) for run in runs],
            [path.name + suffix for path, suffix in zip(paths, suffixes, strict=True)],
            ["/".join(path.parts[-2:]) + suffix for path, suffix in zip(paths, suffixes, strict=True)],
        )
        return cls(title, dict(zip(labels, runs, strict=True)))

    @property
    def baseline(self) -> str:
        """The name of the baseline run."""
        return list(self.runs)[-1]

    @property
    def candidates(self) -> list[str]:
        """The names of the runs other than the baseline."""
        return list(self.runs)[:-1]

    def list_score_keys(self) -> list[str]:
        """List the keys of the scores that any run has."""
        return list(dict.fromkeys(key for run in self.runs.values() for key in run))

    def list_main_score_keys(self) -> list[str]:
        """List each metric's main score in each part, or its details if it has no main score."""
        keys = [key for key in self.list_score_keys() if not self.get_score(key).series]
        return [key for key in keys if not any(key.startswith(f"{other}/") for other in keys)]

    def get_score(self, key: str) -> Score:
        """Return the score of the first run that has `key`, for its unit and direction."""
        return next(run[key] for run in self.runs.values() if key in run)

    def compute_difference(self, name: str, key: str) -> Difference:
        """Subtract the baseline's score from that of the run `name`."""
        return compute_difference(self.runs[name], self.runs[self.baseline], key)

    def find_best_runs(self, key: str, decimals: int | None = None) -> set[str]:
        """Find the unprivileged runs with the best score, unless all tie or a privileged input may explain it.

        With `decimals`, scores that are equal when rounded to that many digits tie.
        """
        sign = {"higher": 1, "lower": -1, "neither": 0}[self.get_score(key).better]
        values = {
            name: sign * (value if decimals is None else round(value, decimals))
            for name, run in self.runs.items()
            if key in run and not run.provenance["privileged"] and (value := run[key].value) is not None
        }
        winners = {name for name, value in values.items() if value == max(values.values())}
        inputs = {name: set(self.runs[name].provenance.get("privileged_inputs", ())) for name in values}
        unaided_winners = {name for name in winners if all(inputs[name] <= other for other in inputs.values())}
        return unaided_winners if len(winners) < len(values) else set()

    def get_setup(self, name: str) -> dict[str, Any]:
        """Return the model-specific setup that affects the scores of the run `name`: the encoder, head and fit."""
        provenance = self.runs[name].provenance
        setup = provenance["setup"]
        setup = {key: setup[key] for key in setup if key != "predictions" and not key.endswith("_probe")}
        precisions = {run.provenance["precision"] for run in self.runs.values()}
        return setup | ({"precision": provenance["precision"]} if len(precisions) > 1 else {})

    def format_footnotes(self) -> dict[str, str]:
        """Format the setup of each run that has one."""
        setups = {name: setup for name in self.runs if (setup := self.get_setup(name))}
        return {name: "; ".join(f"{key}: {value}" for key, value in setup.items()) for name, setup in setups.items()}


def build_benchmarks(groups: Sequence[Sequence[Result]], names: Mapping[Result, str]) -> list[Benchmark]:
    """Build a benchmark with a unique title from each group of runs."""
    provenances = [group[0].provenance for group in groups]
    titles = _select_unique_names(
        [provenance["recipe"] for provenance in provenances],
        [f"{item['recipe']} ({Path(item['root'] or item['dataset']['name']).name})" for item in provenances],
    )
    return [Benchmark.from_runs(title, group, names) for title, group in zip(titles, groups, strict=True)]


def group_runs(runs: Sequence[Result], is_compatible: Callable[[Result, Result], bool]) -> list[list[Result]]:
    """Add each run to the first group whose members are all compatible with it, or to a new group."""
    groups: list[list[Result]] = []
    for run in runs:
        group = next((group for group in groups if all(is_compatible(other, run) for other in group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return groups


@attrs.frozen(eq=False)
class Comparison:
    """Runs side by side on one or more benchmarks, as `compare` returns them.

    `comparison[key]` is the first run's score minus its baseline's, with `value`, `low`, `high`, `verdict`
    (`better`, `worse` or None) and `reason`. `str(comparison)` is the Markdown table.

    Attributes:
        benchmarks: The runs, grouped by dataset or slice. The last run of each group is its baseline.
        scores: Keys or glob patterns, such as `*/miou`, that select the scores to show and to test.
        published: Rows of published numbers, which tables show below the measured ones and never rank.
    """

    benchmarks: Sequence[Benchmark]
    scores: tuple[str, ...] = ()
    published: Published = attrs.field(factory=Published)

    def __getitem__(self, key: str) -> Difference:
        first = self.benchmarks[0]
        if key not in first.list_score_keys():
            raise unknown("score", key, first.list_score_keys())
        if not first.candidates:
            raise UserError(f"A difference needs two runs, and {first.title} has only {first.baseline}.")
        return first.compute_difference(next(iter(first.runs)), key)

    def __str__(self) -> str:
        return self.format("markdown")

    def _repr_html_(self) -> str:
        return format_html(self)

    def to_dataframe(self) -> Any:
        """Return a pandas data frame with a row for each benchmark, run and score. It needs the extra `pandas`."""
        return build_comparison_dataframe(self)

    def plot(self) -> Figure:
        """Return a Matplotlib figure of each benchmark's charts, or of a bar chart for each of `scores`."""
        return plot_comparison(self)

    def select_score_keys(self, benchmark: Benchmark) -> list[str]:
        """Return the benchmark's keys that match `scores`, or by default all but the points of charts."""
        keys = benchmark.list_score_keys()
        if self.scores:
            return [key for key in keys if any(fnmatch.fnmatchcase(key, pattern) for pattern in self.scores)]
        return [key for key in keys if not benchmark.get_score(key).series]

    def iterate_differences(self) -> Iterator[tuple[Benchmark, str, str, Difference]]:
        """Yield (benchmark, run name, score key, difference) for each selected score of each non-baseline run."""
        for benchmark in self.benchmarks:
            for name, key in itertools.product(benchmark.candidates, self.select_score_keys(benchmark)):
                yield benchmark, name, key, benchmark.compute_difference(name, key)

    def _check_verdicts(self) -> None:
        """Raise `UserError` if a regression may hide behind a missing verdict, and warn of other untested scores."""
        tested_count, untested, blocking = 0, [], []
        for benchmark, name, key, change in self.iterate_differences():
            score, baseline_score = benchmark.runs[name].get(key), benchmark.runs[benchmark.baseline].get(key)
            if baseline_score is None or baseline_score.value is None or baseline_score.better == "neither":
                continue
            if score is None or change.value is None:
                blocking.append(f"{name} has no {key}")
                continue
            loss = -change.value if score.better == "higher" else change.value
            rounding = _get_rounding_error(score, baseline_score)
            # An interval of zero width rules out a regression only if every episode agrees that the run is no worse.
            if change.low is not None and (change.reason != ZERO_WIDTH_REASON or loss <= rounding):
                tested_count += 1
            elif loss > rounding and change.reason:
                blocking.append(f"{name} is worse on {key} by {loss:.4g}, without a verdict ({change.reason})")
            else:
                untested.append((f"{key} of {name} ({change.reason or 'an exact count'})", abs(loss) > rounding))
        if not blocking and not tested_count:
            blocking = [f"there is no verdict on {description}" for description, _ in untested]
            blocking = blocking or ["no score with a direction has a baseline"]
        if blocking:
            raise UserError(
                f"A regression cannot be ruled out: {first_few(blocking, 3)}. "
                f"Remove that cause, or choose other scores with {format_setting('scores')}."
            )
        if changed := [description for description, has_changed in untested if has_changed]:
            _log.warning("Not tested for a regression: %s.", escape_control_characters(first_few(changed, 3)))

    def regressions(self) -> list[str]:
        """List the scores on which a run is significantly worse than its baseline.

        Returns:
            A line for each such score. An empty list means that the scores were tested, and none is worse.

        Raises:
            UserError: If none is significantly worse, but a score is missing, a score is worse and has no interval,
                or no score could be tested.
        """
        worse_scores = [
            f"{name} on {benchmark.title}: {key}"
            for benchmark, name, key, change in self.iterate_differences()
            if change.verdict == "worse"
        ]
        if not worse_scores:
            self._check_verdicts()
        return worse_scores

    def format(self, kind: str) -> str:
        """Format the comparison as text.

        Args:
            kind: `markdown`, `latex` (as `to_latex` by default), `csv` or `json`.

        Returns:
            The table and its notes, with users' names escaped for the format.
        """
        if kind not in FORMATTERS:
            raise unknown("format", kind, ["terminal", *FORMATTERS])
        return FORMATTERS[kind](self)

    def to_latex(
        self,
        *,
        intervals: bool = False,
        differences: bool = False,
        labels: Mapping[str, str] | None = None,
        decimals: int | Mapping[str, int] | None = None,
        published: Published | PublishedRows | None = None,
        max_width: float = 397,
    ) -> str:
        """Format a booktabs table for a paper: the headline scores, or those that `scores` selects, and one note.

        Args:
            intervals: Whether to show each value's 95% interval below it.
            differences: Whether to add each model's difference from the baseline.
            labels: Replacements for the names of datasets, metrics, horizons and models, such as `{"mid": "0.5 s"}`.
            decimals: The digits after the decimal point, for all columns or by metric name.
            published: Replaces the rows of published numbers, as in `{"Prior work": {"VSPW": {"mid/miou": 47.0}}}`.
            max_width: The text width in points. Columns that are estimated not to fit continue in a tabular below.

        Returns:
            The body of a `table` environment.

        Raises:
            UserError: If `labels`, `decimals` or `published` names something that the comparison lacks.
        """
        comparison = self
        if published is not None:
            comparison = attrs.evolve(self, published=Published.convert(published))
            comparison.published.check_keys({item.title: item.list_score_keys() for item in self.benchmarks})
        return format_latex(
            comparison, intervals=intervals, differences=differences, labels=labels, decimals=decimals,
            max_width=max_width,
        )  # fmt: skip
