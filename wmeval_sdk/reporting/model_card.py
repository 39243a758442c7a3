"""A result as the `eval_results` of a Hugging Face model card."""

from collections.abc import Sequence

from huggingface_hub import EvalResult, parse_hf_uri

from wmeval_sdk.reporting.notebook import build_comparison
from wmeval_sdk.reporting.notes import list_run_notes
from wmeval_sdk.results.result import Result
from wmeval_sdk.storage.files import get_hub_address


def build_eval_results(result: Result, scores: Sequence[str], dataset_id: str | None) -> list[EvalResult]:
    """Build an entry for each defined score that matches `scores`; see `Result.to_eval_results`."""
    comparison, provenance, coverage = build_comparison(result, scores), result.provenance, result.coverage
    [benchmark] = comparison.benchmarks
    address = get_hub_address(provenance["root"])
    uri = parse_hf_uri(address) if address and not dataset_id else None
    # The Hub displays only names and values, so the names state whatever restricts the scores.
    qualifiers = [f"{tag}={value}" for tag, value in provenance.get("slice", {}).items()]
    if coverage["scored"] < coverage["listed"]:
        qualifiers.append(f"{coverage['scored']} of {coverage['listed']} samples")
    if provenance["privileged"] or provenance.get("privileged_inputs"):
        qualifiers.append("privileged")
    suffix = f" ({', '.join(qualifiers)})" if qualifiers else ""
    dataset_name = dataset_id or (uri.id if uri else provenance["dataset"]["name"])
    entries = []
    for key in comparison.select_score_keys(benchmark):
        if (score := result[key]).value is not None:
            interval = {} if score.low is None else {"low": score.low, "high": score.high}
            entries.append(
                EvalResult(
                    task_type=provenance["task"]["name"],
                    dataset_type=dataset_name,
                    dataset_name=dataset_name + suffix,
                    # A card merges the entries of one configuration, so it must differ between datasets and slices.
                    dataset_config=f"{provenance['recipe']}{suffix} {provenance['data']}",
                    dataset_revision=uri.revision if uri else None,
                    metric_type=key,
                    metric_name=f"{key} ({score.unit})" if score.unit else key,
                    metric_value=score.value,
                    metric_args={
                        "n": score.n,
                        **interval,
                        "notes": " ".join(list_run_notes(benchmark, benchmark.baseline)),
                        "fingerprint": provenance["fingerprint"],
                        "wmeval": provenance["versions"]["wmeval"],
                    },
                )
            )
    return entries
