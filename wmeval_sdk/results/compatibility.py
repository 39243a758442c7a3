"""Checks that two runs were scored in the same way on the same input, so that their scores can be ranked."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from wmeval_sdk.errors import format_setting
from wmeval_sdk.results.result import Result
from wmeval_sdk.results.run_directory import find_differences

# Every stored run records these facts as the details of scores, so they are read from the keys.
_VECTOR_COUNT_DETAILS = ("/n_generated", "/n_reference")
_RULE_DETAIL = "/occasions"
RULE_COUNT_DETAIL = "/rules"
"""The detail of a score that averages the run's rules: how many of them had an occasion."""


@attrs.frozen
class Incompatibility:
    """One difference that makes two runs incomparable, and what removes it."""

    cause: str
    remedy: str


def list_shared_metrics(first: Result, second: Result) -> list[str]:
    """Return the names of the metrics that both runs have."""
    return [name for name in first.provenance["metrics"] if name in second.provenance["metrics"]]


def _describe_protocol(run: Result, metrics: Sequence[str]) -> dict[str, Any]:
    """Describe how a run was scored, without the options that belong to its model."""
    provenance = run.provenance

    def describe_part(part: Mapping[str, Any]) -> dict[str, Any]:
        excluded = provenance["model_options"].get(part["name"], ())
        attributes = part.get("options", {}) | part.get("state", {})
        options = {name: value for name, value in attributes.items() if name not in excluded}
        return {"name": part["name"], "version": part["version"], "code": part.get("code"), "options": options}

    return {
        "dataset": describe_part(provenance["dataset"]),
        "task": describe_part(provenance["task"]),
        "metrics": {name: describe_part(provenance["metrics"][name]) for name in metrics},
        **{key: provenance["setup"].get(key) for key in provenance["protocol_setup"]},
        "slice": provenance.get("slice"),
    }


def describe_inputs(run: Result, other: Result) -> dict[str, Any]:
    """Describe what `run` was scored on, with the keys that `other` has too."""
    basis, other_basis = run.provenance.get("basis", {}), other.provenance.get("basis", {})
    samples = {"samples": f"{run.coverage['scored']} scored (digest {run.provenance['scored']})"}
    if not (shared := {key: value for key, value in basis.items() if key in other_basis}):
        return samples | {"data": f"digest {run.provenance['data']}"}
    # A basis describes the listed samples, so it does not cover one that failed or was skipped later.
    has_dropped = any(result.coverage["scored"] < result.provenance["attempted"] for result in (run, other))
    return shared | samples if has_dropped else shared


def _describe_sizes(run: Result) -> dict[str, Any]:
    """Describe the vector counts of set distances and, if the predictions define the samples, the curves' lengths."""
    sizes = {
        f"vector count {key}": round(score.value)
        for key, score in run.items()
        if key.endswith(_VECTOR_COUNT_DETAILS) and score.value is not None
    }
    if run.provenance.get("basis"):
        curves = (key for key, score in run.items() if score.series and not isinstance(score.series[1], str))
        sizes |= Counter(f"scored length of {key.rpartition('/')[0] or 'a curve'}" for key in curves)
    return sizes


def _list_rules(run: Result) -> str:
    return " + ".join(sorted(key.removesuffix(_RULE_DETAIL) for key in run if key.endswith(_RULE_DETAIL))) or "none"


def _compare_shared_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [f"{key}: {value}, not {second[key]}" for key, value in first.items() if second.get(key, value) != value]


def _suggest_common_size(run: Result) -> str:
    """Suggest the task's options that give every model's output one length and one size."""
    placeholders = {"frames": "N", "size": "H,W"}
    options = [option for option in placeholders if option in run.provenance["task"].get("options", {})]
    settings = " and ".join(format_setting(f"task.{option}", placeholders[option]) for option in options)
    remedy = "Score the same real samples and equally many predictions, at one length and size"
    return f"{remedy}: run both with {settings}, at values that both reach." if options else f"{remedy}."


def find_incompatibilities(first: Result, second: Result) -> list[Incompatibility]:
    """Find the differences that would make a ranking of two runs unfair.

    Args:
        first: A run.
        second: The run that it is compared with.

    Returns:
        Each difference, as `what: first's value, not second's`. The list is empty if the runs are comparable.
    """
    metrics = list_shared_metrics(first, second)
    protocol_causes = list(find_differences(_describe_protocol(first, metrics), _describe_protocol(second, metrics)))
    for metric in metrics:
        digests = [run.provenance.get("metric_dependencies", {}).get(metric, {}) for run in (first, second)]
        changed_names = [name for name, digest in digests[0].items() if digests[1].get(name, digest) != digest]
        protocol_causes += [f"the value of {name} that the metric {metric} read" for name in changed_names]
    causes_by_remedy = {"Run both with one recipe, with the same options and code, on the same data.": protocol_causes}

    input_causes = list(find_differences(describe_inputs(first, second), describe_inputs(second, first)))
    size_causes = _compare_shared_keys(_describe_sizes(first), _describe_sizes(second))
    limits, seeds = ({run.provenance[key] for run in (first, second)} for key in ("limit", "seed"))
    if len(limits) > 1 or (limits != {None} and len(seeds) > 1):
        input_remedy = f"Run both with the same {format_setting('limit', 'N')} and {format_setting('seed', 'N')}."
    elif first.provenance.get("basis"):
        input_remedy = _suggest_common_size(first)
    else:
        input_remedy = "Run both on the same data, with a prediction for each of the same samples."
    causes_by_remedy[input_remedy] = input_causes
    causes_by_remedy.setdefault(_suggest_common_size(first), []).extend(size_causes)

    averages = [key for key in first if key.endswith(RULE_COUNT_DETAIL) and key in second]
    if averages and (rules := _list_rules(first)) != (other_rules := _list_rules(second)):
        cause = f"the rules that {averages[0].removesuffix(RULE_COUNT_DETAIL)} averages: {rules}, not {other_rules}"
        causes_by_remedy[f"Run both with the same rules in {format_setting('metrics')}."] = [cause]
    return [Incompatibility(cause, remedy) for remedy, causes in causes_by_remedy.items() for cause in causes]
