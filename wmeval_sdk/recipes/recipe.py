"""The specification of an evaluation: everything but the model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from wmeval_sdk.contracts.dataset import Dataset
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.contracts.task import Task
from wmeval_sdk.errors import UserError, unknown
from wmeval_sdk.recipes.serialization import save_recipe
from wmeval_sdk.registry import build
from wmeval_sdk.registry.options import replace_options
from wmeval_sdk.storage.digests import describe, digest


def _build_metrics(metrics: Iterable[Any]) -> tuple[Metric, ...]:
    return tuple(map(build.metric, [metrics] if isinstance(metrics, str) else metrics))


def _to_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@attrs.frozen(kw_only=True)
class Recipe:
    """A dataset, a task and metrics, each given as an object or by its registered name."""

    dataset: Dataset = attrs.field(converter=build.dataset)
    task: Task = attrs.field(converter=build.task)
    metrics: tuple[Metric, ...] = attrs.field(converter=_build_metrics)
    name: str = "custom"
    about: str = ""
    """Shown with the scores."""
    seed: int = 0
    """Seeds the model and head training, and by default the subset."""
    subset_seed: int | None = None
    """Seeds the subset that `limit` selects. Set it to vary `seed` on the same samples."""
    limit: int | None = None
    """Score a seeded subset of this many samples."""
    allow_failures: float = 0.0
    """The fraction of samples that may fail without failing the run."""
    optional: tuple[str, ...] = attrs.field(default=(), converter=_to_tuple)
    """Metrics that are omitted, with the reason, if they are unavailable."""
    baselines: tuple[str, ...] = attrs.field(default=(), converter=_to_tuple)
    """The names of adapters to suggest as baselines."""

    def __attrs_post_init__(self) -> None:
        if not self.metrics:
            raise UserError("The recipe has no metric. Name at least one.")
        name, count = Counter(metric.name for metric in self.metrics).most_common(1)[0]
        if count > 1:
            raise UserError(f"The recipe has two metrics named {name}. Rename one, with wm.metric(..., name=NAME).")
        if self.limit is not None and self.limit < 1:
            raise UserError(f"`limit` must be at least 1, got {self.limit}.")
        if not 0 <= self.allow_failures <= 1:
            raise UserError(f"`allow_failures` must be a fraction from 0 to 1, got {self.allow_failures}.")

    def with_metrics(self, metrics: Iterable[Any]) -> Recipe:
        """Return a copy with only `metrics`. One that the recipe already has keeps its options if given by name."""
        existing = {metric.name: metric for metric in self.metrics}
        requested = [metrics] if isinstance(metrics, str) else metrics
        selected = [existing.get(metric, metric) if isinstance(metric, str) else metric for metric in requested]
        return attrs.evolve(self, metrics=selected, optional=())

    def with_options(self, settings: Mapping[str, Any]) -> Recipe:
        """Return a copy with options set, as `--set` does: `{"task.stride": 200, "miou.rule": "union"}`."""
        parts = {"dataset": self.dataset, "task": self.task, **{m.name: m for m in self.metrics}}
        changes: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            owner, _, option = key.partition(".")
            if owner not in parts or not option:
                raise unknown(f"part to set (as PART.OPTION) in '{key}':", owner, [*parts, "model"])
            changes.setdefault(owner, {})[option] = value
        parts |= {owner: replace_options(parts[owner], options) for owner, options in changes.items()}
        dataset, task, *metrics = parts.values()
        return attrs.evolve(self, dataset=dataset, task=task, metrics=metrics)

    @property
    def fingerprint(self) -> str:
        """A digest that changes with any option or version."""
        # An unset `subset_seed` is omitted, so that it does not change the fingerprints of format 1.
        return digest({k: v for k, v in describe(self).items() if (k, v) != ("subset_seed", None)})

    def save(self, path: str | Path) -> None:
        """Write the recipe to `path` as TOML, which `wm.recipe(path)` and `wmeval run` read."""
        save_recipe(self, Path(path))
