"""Building the identity and the provenance of a run."""

import datetime
import importlib.metadata
import platform
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wmeval_sdk.contracts.job import Job
from wmeval_sdk.contracts.metric import Metric
from wmeval_sdk.engine.run_plan import RunPlan
from wmeval_sdk.engine.validation import list_adapters
from wmeval_sdk.registry.discovery import find_entry_for_class
from wmeval_sdk.results.schema import Provenance, RunIdentity
from wmeval_sdk.storage.digests import describe, digest
from wmeval_sdk.storage.introspection import find_dependencies, is_user_defined

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "scipy", "PIL", "av", "cv2", "transformers", "diffusers")


def identify_run(plan: RunPlan, job: Job, weights: Mapping[str, str]) -> RunIdentity:
    """Complete the identity of a run whose networks are loaded. `weights` has the checksum of each fetched file."""
    return {
        **plan.identity,
        "model": describe(plan.model),
        "task": describe(plan.recipe.task),  # now with the weights of any adapter among its options
        "setup": describe(job.setup),
        "weights": dict(weights),
        "precision": job.runtime.precision,
        "units": digest([indices.stop for indices in plan.work_units])[:16],
    }


def digest_metric_dependencies(metrics: Sequence[Metric]) -> dict[str, dict[str, str]]:
    """Digest the helper functions and global settings that each user-defined metric reads."""
    return {
        metric.name: {name: digest(value)[:16] for name, value in find_dependencies(type(metric)).items()}
        for metric in metrics
        if is_user_defined(type(metric))
    }


def _describe_column_style(metric: Metric) -> dict[str, Any]:
    # A variant of a metric must not appear under the canonical heading.
    has_heading = "column_style" in vars(type(metric)) and "name" not in metric.options()
    style = metric.column_style
    headline = None if style.headline is None else list(style.headline)
    return {"heading": style.heading if has_heading else None, "decimals": style.decimals, "headline": headline}


def build_provenance(plan: RunPlan, job: Job, identity: RunIdentity) -> Provenance:
    """Describe a run that is about to start. Every rank must call this."""
    recipe, model, task = plan.recipe, plan.model, plan.recipe.task
    _, *option_adapters = adapters = list_adapters(task, model)
    root = plan.data_address or getattr(recipe.dataset, "root", None)
    parts = (recipe.dataset, task, *plan.metrics)
    entries = [find_entry_for_class(part.kind, type(part)) for part in (*parts, model)]
    versions = {"wmeval": importlib.metadata.version("wmeval-sdk"), "python": platform.python_version()}
    versions |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return {
        **identity,  # type: ignore[typeddict-item]  # mypy requires the optional keys in an unpacked item
        "recipe": recipe.name,
        "about": recipe.about,
        "root": str(root) if isinstance(root, str | Path) else None,
        "label": " in ".join(adapter.name for adapter in (*option_adapters, model)),
        "privileged": any(adapter.privileged for adapter in adapters),
        "privileged_inputs": list(task.list_privileged_inputs(model)),
        "dependence": next(filter(None, (sample.episode.explain_dependence() for sample in job.samples)), None),
        "metric_dependencies": digest_metric_dependencies(plan.metrics),
        "column_styles": {metric.name: _describe_column_style(metric) for metric in plan.metrics},
        "model_options": {part.name: list(part.model_options) for part in parts if part.model_options},
        "protocol_setup": list(task.protocol_setup),
        "basis": job.ranks.run_on_rank_zero(lambda: task.get_comparison_keys(job)),
        "plan": task.plan(model),
        "plugins": sorted({entry.origin for entry in entries if entry}),
        "versions": versions,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "fingerprint": digest(identity)[:16],
        "ranks": job.ranks.size,
        "attempted": len(job.samples),
        "network_precisions": dict(job.runtime.network_precisions),
        "device": job.runtime.get_usage()["device"],
    }


def complete_provenance(provenance: Provenance, plan: RunPlan, job: Job) -> Provenance:
    """Add what is known only after the work: the device and precision used, and which globals were constant."""
    final = digest_metric_dependencies(plan.metrics)
    # A global that the run itself changed is a log or a cache, and not a setting.
    dependencies = {
        metric: dict(sorted(digests.items() & final[metric].items()))
        for metric, digests in provenance["metric_dependencies"].items()
    }
    used = job.runtime.get_usage()
    return {**provenance, "device": used["device"], "precision": used["precision"], "metric_dependencies": dependencies}
