"""The PDM scores as metrics. Exactly one of them applies to a dataset."""

from collections.abc import Mapping
from typing import Any, ClassVar, override

import attrs

import wmeval_sdk as wm
from wmeval_plugins.driving.navsim.dataset import get_metric_name
lazy from wmeval_plugins.driving.navsim.score import EC, score_paths  # imports torch

_REQUIRED_DATA = {
    "pdms": "a metric cache of NAVSIM v1",
    "epdms": "a metric cache of NAVSIM v2",
    "scene_pdm": "recorded scenes, which have no plan of PDM-Closed",
}


class _PdmScore(wm.Metric):
    _canonical_name: ClassVar[str]
    unit = "%"
    better = "higher"
    reason = "no sample has one 0.5 s before it in its log"

    @override
    def configure(self, dataset: wm.Dataset, task: wm.Task) -> wm.Metric:
        if (applicable := get_metric_name(dataset)) != self._canonical_name:
            raise wm.Inapplicable(
                f"{self.name} is for {_REQUIRED_DATA[self._canonical_name]}, "
                f"and the data is {_REQUIRED_DATA[applicable]}. Use {applicable}."
            )
        return self

    @staticmethod
    def _to_columns(scores: Mapping[str, Any]) -> dict[str, Any]:
        return {"" if name == "score" else name: 100 * values[:, 0] for name, values in scores.items()}


@attrs.frozen(kw_only=True)
class Pdms(_PdmScore):
    """The PDM score of NAVSIM v1.1, and its sub-scores."""

    _canonical_name = "pdms"
    needs = ("navsim_scenes", "navsim_paths")
    column_style = wm.ColumnStyle("PDMS", decimals=1)

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        return self._to_columns(score_paths(batch["navsim_scenes"], batch["navsim_paths"][:, None]))


@attrs.frozen(kw_only=True)
class Epdms(_PdmScore):
    """The extended PDM score of NAVSIM v2, in one stage with replayed traffic, and its sub-scores."""

    human_filter: bool = True
    """Whether to set a sub-score to 1 where the recorded trajectory scores 0, as the benchmark does."""

    _canonical_name = "epdms"
    needs = ("navsim_scenes", "navsim_paths", "navsim_earlier")
    column_style = wm.ColumnStyle("EPDMS", decimals=1)

    @override
    def measure(self, batch: wm.Batch) -> dict[str, Any]:
        scenes, paths, previous = (batch[field] for field in self.needs)
        columns = self._to_columns(score_paths(scenes, paths[:, None], previous, self.human_filter))
        return columns | {EC: wm.defined(columns[EC], where=previous.steps > 0)}


@attrs.frozen(kw_only=True)
class ScenePdm(Epdms):
    """The rules of EPDMS on recorded scenes, with progress relative to the recorded trajectory. It is not EPDMS."""

    version = 2
    _canonical_name = "scene_pdm"
