"""Evaluate world models."""

lazy from wmeval_sdk.contracts.adapter import ModelAdapter
lazy from wmeval_sdk.contracts.batch import Batch, Picture, Shape
lazy from wmeval_sdk.contracts.dataset import Dataset, Episode
lazy from wmeval_sdk.contracts.extractor import Extracted, Extractor
lazy from wmeval_sdk.contracts.forecasters import Constraints, Encoder, LatentAdapter, Past, PixelAdapter
lazy from wmeval_sdk.contracts.job import Job
lazy from wmeval_sdk.contracts.memory_cache import MemoryCache
lazy from wmeval_sdk.contracts.metric import ColumnStyle, Metric, Quantity, mean_metric
lazy from wmeval_sdk.contracts.part import Part
lazy from wmeval_sdk.contracts.planner import Observation, PlannerAdapter, Plans
lazy from wmeval_sdk.contracts.predictions import SavedPredictions
lazy from wmeval_sdk.contracts.rows import Ragged, Rows, Totals, defined
lazy from wmeval_sdk.contracts.runtime import Runtime
lazy from wmeval_sdk.contracts.signals import Sightings, SignalAdapter
lazy from wmeval_sdk.contracts.surprise import SurpriseAdapter, SurpriseInput
lazy from wmeval_sdk.contracts.task import Example, Note, Runner, Sample, Skip, Task
lazy from wmeval_sdk.contracts.torchmetric import wrap_torchmetric
lazy from wmeval_sdk.contracts.worlds import Action, Traffic, WorldAdapter
lazy from wmeval_sdk.distributed.ranks import Ranks
lazy from wmeval_sdk.engine.evaluator import Evaluator, evaluate
lazy from wmeval_sdk.errors import (
    ErrorCollector,
    Inapplicable,
    Refusal,
    Unavailable,
    UserError,
    explain,
    first_few,
    format_setting,
    import_extra,
    out_of_memory,
    unknown,
)
lazy from wmeval_sdk.recipes.loading import recipe
lazy from wmeval_sdk.recipes.recipe import Recipe
lazy from wmeval_sdk.registry.build import adapter, dataset, extractor, metric, task
lazy from wmeval_sdk.registry.catalog import __version__ as __version__
lazy from wmeval_sdk.registry.catalog import list_registry
lazy from wmeval_sdk.registry.discovery import add_plugin
lazy from wmeval_sdk.registry.hookspecs import Entries, hookimpl
lazy from wmeval_sdk.reporting.report import report
lazy from wmeval_sdk.results.comparison import Comparison
lazy from wmeval_sdk.results.grouping import compare
lazy from wmeval_sdk.results.published import Published
lazy from wmeval_sdk.results.result import Result, load
lazy from wmeval_sdk.results.scores import Score
lazy from wmeval_sdk.storage.weights import Weights
lazy from wmeval_sdk.suites.evaluation import evaluate_suite
lazy from wmeval_sdk.suites.loading import suite
lazy from wmeval_sdk.suites.suite import Suite

__all__ = [
    "Action",
    "Batch",
    "ColumnStyle",
    "Comparison",
    "Constraints",
    "Dataset",
    "Encoder",
    "Entries",
    "Episode",
    "ErrorCollector",
    "Evaluator",
    "Example",
    "Extracted",
    "Extractor",
    "Inapplicable",
    "Job",
    "LatentAdapter",
    "MemoryCache",
    "Metric",
    "ModelAdapter",
    "Note",
    "Observation",
    "Part",
    "Past",
    "Picture",
    "PixelAdapter",
    "PlannerAdapter",
    "Plans",
    "Published",
    "Quantity",
    "Ragged",
    "Ranks",
    "Recipe",
    "Refusal",
    "Result",
    "Rows",
    "Runner",
    "Runtime",
    "Sample",
    "SavedPredictions",
    "Score",
    "Shape",
    "Sightings",
    "SignalAdapter",
    "Skip",
    "Suite",
    "SurpriseAdapter",
    "SurpriseInput",
    "Task",
    "Totals",
    "Traffic",
    "Unavailable",
    "UserError",
    "Weights",
    "WorldAdapter",
    "adapter",
    "add_plugin",
    "compare",
    "dataset",
    "defined",
    "evaluate",
    "evaluate_suite",
    "explain",
    "extractor",
    "first_few",
    "format_setting",
    "hookimpl",
    "import_extra",
    "list_registry",
    "load",
    "mean_metric",
    "metric",
    "out_of_memory",
    "recipe",
    "report",
    "suite",
    "task",
    "unknown",
    "wrap_torchmetric",
]
