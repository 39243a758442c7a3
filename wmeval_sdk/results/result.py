"""The result of a run: its scores, and the rows that they were computed from."""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import safetensors.numpy

from wmeval_sdk.arrays import Array
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.rows import Ragged
from wmeval_sdk.errors import UserError, first_few, format_setting, unknown
from wmeval_sdk.registry import build
from wmeval_sdk.results.evaluation_data import EvaluationData, SampleIndex
from wmeval_sdk.results.run_directory import RunDirectory, find_differences
from wmeval_sdk.results.schema import Coverage, Provenance
from wmeval_sdk.results.scores import Score, format_score_key
from wmeval_sdk.storage.digests import describe
from wmeval_sdk.storage.files import check_local_path, get_hub_address
from wmeval_sdk.storage.hub import resolve_path
from wmeval_sdk.text import escape_control_characters
lazy from wmeval_sdk.reporting.charts import plot_comparison
lazy from wmeval_sdk.reporting.model_card import build_eval_results
lazy from wmeval_sdk.reporting.notebook import build_comparison, build_result_dataframe, format_html
lazy from wmeval_sdk.reporting.terminal import format_result
lazy from wmeval_sdk.results.aggregation import ListingSummary, aggregate_result
lazy from wmeval_sdk.results.saving import save_result

if TYPE_CHECKING:
    from huggingface_hub import EvalResult
    from matplotlib.figure import Figure

LIMITED = "outside the subset that the limit takes"
_UNSLICED_PREFIX = "before slicing, "


class UnknownScoreError(UserError, KeyError):
    """Raised for a score key that the result does not have."""

    __str__ = UserError.__str__


@attrs.frozen(eq=False, repr=False, slots=False)
class Result(Mapping[str, Score]):
    """The scores of one run, as a mapping from `[part/]metric[/detail]` to `Score`.

    `evaluate` and `load` return it, as in `result["short/miou"].value`. `str(result)` is a table with its notes.

    Attributes:
        scores: The scores by key.
        coverage: The counts of `listed` and `scored` samples, and the counts of `skipped` samples by reason.
        provenance: What was run: the parts and their options, digests of the data and the weights, and versions.
    """

    scores: Mapping[str, Score]
    coverage: Coverage
    provenance: Provenance
    directory: Path | None = None
    """The run directory, or None if the run was not stored."""
    _in_memory: tuple[EvaluationData, SampleIndex, Mapping[str, Array]] | None = None
    _metrics: Sequence[Metric] = ()

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __getitem__(self, key: str) -> Score:
        if key not in self.scores:
            choices = [name for name, score in self.items() if not score.series]
            raise UnknownScoreError(str(unknown("score", key, choices)))
        return self.scores[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        summaries = (f"{key}={value:.4g}" for key, value in self.scalars().items() if not self[key].series)
        return escape_control_characters(
            f"<Result of {self.model} on {self.provenance['recipe']}: {first_few(summaries, 8)}>"
        )

    def __str__(self) -> str:
        return format_result(self)

    def _repr_html_(self) -> str:
        return format_html(build_comparison(self))

    @property
    def model(self) -> str:
        """The model's name, followed by `(privileged)` if it had access to the future."""
        return str(self.provenance["label"]) + (" (privileged)" if self.provenance["privileged"] else "")

    def scalars(self, prefix: str = "") -> dict[str, float]:
        """Return the defined values as a flat dict, for an experiment logger.

        Args:
            prefix: Text to prepend to each key, such as `val/`.
        """
        return {prefix + key: score.value for key, score in self.scores.items() if score.value is not None}

    def to_json(self) -> dict[str, Any]:
        """Return the document that `wmeval run --json` prints, with `scores`, `coverage` and `provenance`."""
        required_fields = ("value", "low", "high", "n", "unit")
        scores = {
            key: {
                name: value
                for name, value in attrs.asdict(score).items()
                if name in required_fields or value is not None
            }
            for key, score in self.scores.items()
        }
        return {"scores": scores, "coverage": self.coverage, "provenance": self.provenance}

    def to_dataframe(self) -> Any:
        """Return a pandas data frame with a row for each score, indexed by key. It needs the extra `pandas`."""
        return build_result_dataframe(self)

    def to_eval_results(self, *scores: str, dataset_id: str | None = None) -> list[EvalResult]:
        """Return the defined scores as the `eval_results` of `huggingface_hub.ModelCardData`.

        Args:
            *scores: Keys or glob patterns, such as `*/miou`. By default, all scores but the points of charts.
            dataset_id: The dataset's id on the Hub. By default, the repository that it was read from, or its name.
        """
        return build_eval_results(self, scores, dataset_id)

    def plot(self, *scores: str) -> Figure:
        """Return a Matplotlib figure of the run's charts, which a notebook displays.

        Args:
            *scores: Keys or glob patterns. Each matching score is then a bar with its interval.
        """
        return plot_comparison(build_comparison(self, scores))

    def save(self, directory: str | Path) -> Path:
        """Write a run directory that `load` opens, with the rows, resamples, records and pictures.

        Args:
            directory: A new or empty directory.

        Returns:
            Its path.

        Raises:
            UserError: If `directory` contains anything, unless it is the result's own.
        """
        check_local_path(directory)
        path = Path(directory).expanduser()
        if path.resolve() != self.directory:
            save_result(self, path, self.directory or self._data_and_index)
        return path

    def warnings(self) -> list[str]:
        """Return a line for each skip reason, input note, omitted metric and metric warning."""
        coverage = self.coverage
        return [
            *(
                f"Skipped {count} of {coverage['listed']} samples: {reason}"
                for reason, count in coverage["skipped"].items()
                if reason != LIMITED
            ),
            *(f"{text[:1].upper()}{text[1:]}: {count}" for text, count in coverage.get("notes", {}).items()),
            *(f"Left out {metric}: {reason}" for metric, reason in coverage.get("left_out", {}).items()),
            *dict.fromkeys(score.warning for score in self.scores.values() if score.warning),
        ]

    @functools.cached_property
    def _data_and_index(self) -> tuple[EvaluationData, SampleIndex]:
        if self._in_memory:
            return self._in_memory[:2]
        directory = RunDirectory(Path(str(self.directory)))
        return EvaluationData.merge(directory.read_work_units()), directory.read_sample_index()

    @functools.cached_property
    def resamples(self) -> Mapping[str, Array]:
        """Each score's values on the bootstrap resamples, which are paired between runs on the same samples."""
        if self._in_memory:
            return self._in_memory[2]
        file = Path(str(self.directory)) / "resamples.safetensors"
        try:
            return safetensors.numpy.load(file.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{file} is missing or damaged. Run the same command again to restore it.") from error

    @functools.cached_property
    def records(self) -> list[dict[str, Any]]:
        """The metrics' non-numeric output, such as rule violations. Each record names its `sample` and `metric`."""
        return [json.loads(line) for line in self._data_and_index[0].records]

    @property
    def pictures(self) -> list[dict[str, Any]]:
        """The task's visualizations of the worst samples."""
        return [picture for picture in self._data_and_index[0].pictures if not picture.get("is_fixed")]

    @property
    def fixed_pictures(self) -> list[dict[str, Any]]:
        """The visualizations of a few samples that are selected by id, and so are the same for every model."""
        return [picture for picture in self._data_and_index[0].pictures if picture.get("is_fixed")]

    def rows(self) -> list[dict[str, Any]]:
        """Return the per-sample measurements, in a form that `pandas.DataFrame` accepts.

        Returns:
            One dict for each sample and part, with `sample`, `episode`, `part`, `tag/NAME` for each tag of the
            episode, and `metric[/column]` for each column of each metric.
        """
        data, sample_index = self._data_and_index
        table: dict[tuple[int, str], dict[str, Any]] = {}
        for metric, rows in data.rows.items():
            columns = {
                format_score_key("", metric, name): (
                    list(column) if isinstance(column, Ragged) or column.ndim > 1 else column.tolist()
                )
                for name, column in rows.columns.items()
            }
            for index, (sample, part) in enumerate(zip(rows.samples.tolist(), rows.parts.tolist(), strict=True)):
                episode = sample_index.episode_of[sample]
                identifiers = {
                    "sample": sample_index.samples[sample],
                    "episode": sample_index.episodes[episode],
                    "part": part,
                }
                tags = {f"tag/{tag}": value for tag, value in sample_index.tags[episode].items()}
                row = table.setdefault((sample, part), identifiers | tags)
                row.update({name: column[index] for name, column in columns.items()})
        return [table[key] for key in sorted(table, key=lambda key: key[0])]

    def by(self, tag: str) -> dict[str, Result]:
        """Slice the run by an episode tag, and aggregate each slice from the stored rows.

        Args:
            tag: The name of a tag, such as `city`.

        Returns:
            A result for each value of the tag. Episodes without the tag are in no slice.

        Raises:
            UserError: If no episode has the tag, or a metric of a loaded run is unregistered or has another version.
        """
        data, sample_index = self._data_and_index
        outer_slice = self.provenance.get("slice", {}).items()
        episode_values = [tags.get(tag) if outer_slice <= tags.items() else None for tags in sample_index.tags]
        values = sorted({value for value in episode_values if value is not None})
        if not values:
            raise unknown("tag", tag, {name for tags in sample_index.tags for name in tags})
        metrics = self._metrics or [_rebuild_metric(*item) for item in self.provenance["metrics"].items()]
        # Notes, and samples skipped while listing, have no tags. Every slice reports those of the complete run.
        untagged = Counter(self.coverage["skipped"]) - Counter(data.skipped.values())
        notes = {f"skipped, {reason}": count for reason, count in untagged.items() if reason != "failed"}
        notes |= self.coverage.get("notes", {})
        listing = ListingSummary(
            notes={_UNSLICED_PREFIX + text.removeprefix(_UNSLICED_PREFIX): count for text, count in notes.items()},
            omitted_metrics=self.coverage.get("left_out", {}),
        )
        slices = {}
        for value in values:
            mask = np.array([episode_value == value for episode_value in episode_values])[sample_index.episode_of]
            ids = {sample_index.samples[index] for index in np.flatnonzero(mask)}
            slice_data = EvaluationData(
                {metric: rows.take(mask[rows.samples]) for metric, rows in data.rows.items()},
                [line for line, record in zip(data.records, self.records, strict=True) if record["sample"] in ids],
                [picture for picture in data.pictures if picture["sample"] in ids],
                {sample: reason for sample, reason in data.skipped.items() if sample in ids},
                {sample: cause for sample, cause in data.failed.items() if sample in ids},
                {},
            )
            provenance: Provenance = {**self.provenance, "slice": {**self.provenance.get("slice", {}), tag: value}}
            result = aggregate_result(slice_data, sample_index, metrics, listing, provenance, mask=mask)
            slices[value] = result.using(metrics)
        return slices

    def using(self, metrics: Sequence[Metric]) -> Result:
        """Return a copy whose `by` aggregates with `metrics`.

        Args:
            metrics: All of the run's metrics, for a loaded run whose metrics are not registered.
        """
        return attrs.evolve(self, metrics=[build.metric(metric) for metric in metrics])


def _rebuild_metric(name: str, description: Mapping[str, Any]) -> Metric:
    """Build a registered metric from its description in a run's provenance."""

    def to_recipe_table(value: Any) -> Any:
        is_part = isinstance(value, Mapping) and {"name", "options"} <= value.keys()
        if not is_part:
            return value
        options = {key: to_recipe_table(option) for key, option in value["options"].items()}
        return {"use": value.get("use", value["name"]), **options}

    remedy = "Register it (--plugin FILE on the command line), or pass it to result.using([...]) in Python."
    try:
        metric = build.metric(to_recipe_table(description))
    except UserError as error:
        raise UserError(f"Slicing needs the metric {name}, which cannot be rebuilt. {remedy} {error}") from error
    if metric.version != description["version"]:
        differences = first_few(find_differences(description, describe(metric), name))
        raise UserError(f"The run used another version of its metric ({differences}). Run it again to slice it.")
    return metric


def load(folder: str | Path) -> Result:
    """Open a finished run, without the model or the data.

    Args:
        folder: The run directory, which was `out` of `evaluate`, or its Hub address.

    Returns:
        The stored result. Its rows are read when they are first needed.

    Raises:
        UserError: If the directory has no finished run, or a later release wrote it in a newer format.
    """
    run = RunDirectory(resolve_path(folder).resolve())
    if not (run.path / "result.json").exists():
        folder = get_hub_address(folder) or folder
        if (run.path / "run.json").exists():
            raise UserError(f"The run in {folder} is not finished. Run the same command again to finish it.")
        raise UserError(f"{folder} is not a run directory. Pass one written with {format_setting('out', 'DIR')}.")
    document = run.read_json("result.json")
    scores = {
        key: Score(**fields | {"series": tuple(fields["series"]) if "series" in fields else None})
        for key, fields in document["scores"].items()
    }
    return Result(scores, document["coverage"], document["provenance"], run.path)
