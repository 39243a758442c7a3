"""The notes under a table: coverage, warnings, privileged inputs, and why an interval is missing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from wmeval_sdk.errors import first_few
from wmeval_sdk.results.comparison import Benchmark
from wmeval_sdk.results.compatibility import RULE_COUNT_DETAIL
from wmeval_sdk.results.intervals import ZERO_WIDTH_REASON
from wmeval_sdk.results.result import LIMITED

INTERVAL_LEGEND = "Brackets show 95% intervals."


def list_run_notes(benchmark: Benchmark, name: str) -> list[str]:
    """List what a reader needs in order to interpret any score of the run `name`. Every format shows it."""
    run = benchmark.runs[name]
    coverage = f"Scored {run.coverage['scored']} of {run.coverage['listed']} samples"
    limit = f", a subset with a limit of {run.provenance['limit']}" if LIMITED in run.coverage["skipped"] else ""
    return [f"{coverage}{limit}.", *_list_caveats(benchmark, name)]


def _list_caveats(benchmark: Benchmark, name: str) -> list[str]:
    """List the warnings and privileges of the run `name`."""
    run = benchmark.runs[name]
    notes = run.warnings()
    if run.provenance["privileged"]:
        notes.append("Privileged: the model was given the future, so it is not ranked.")
    if inputs := run.provenance.get("privileged_inputs"):
        notes.append(f"Privileged inputs, derived from the future: {', '.join(inputs)}.")
    for key in (key for key in run if key.endswith(RULE_COUNT_DETAIL)):
        if len({other[key].value for other in benchmark.runs.values() if key in other}) > 1:
            average = key.removesuffix(RULE_COUNT_DETAIL)
            notes.append(f"Rules that had an occasion, and so count in {average}: {run[key].value or 0:g}.")
    return notes


def _group_by_reason(label: str, reasons: Iterable[tuple[str, str | None]]) -> list[str]:
    """Format (key, reason) pairs as one line for each reason."""
    keys_by_reason: dict[str, dict[str, None]] = {}
    for key, reason in reasons:
        if reason:
            keys_by_reason.setdefault(reason, {})[key] = None
    return [f"{label} ({first_few(keys, 8)}): {reason}" for reason, keys in keys_by_reason.items()]


def list_table_notes(benchmark: Benchmark, keys: Sequence[str], *, with_differences: bool = True) -> list[str]:
    """List the notes under a table.

    Args:
        benchmark: The table's runs.
        keys: The table's scores.
        with_differences: Whether the table has differences, whose missing or unpaired intervals are then explained.

    Returns:
        Unescaped lines. A line that does not apply to every run starts with the names of those that it applies to.
    """
    names_by_note: dict[str, list[str]] = {}
    for name in benchmark.runs:
        for note in list_run_notes(benchmark, name):
            names_by_note.setdefault(note, []).append(name)
    lines = [
        note if len(names) == len(benchmark.runs) else f"{', '.join(names)}: {note}"
        for note, names in names_by_note.items()
    ]
    scores = [(key, run[key]) for run in benchmark.runs.values() for key in keys if key in run]
    lines += _group_by_reason("n/a", ((key, score.reason) for key, score in scores if score.value is None))
    interval_reasons = [(key, score.reason) for key, score in scores if score.value is not None]
    lines += _group_by_reason("No brackets", interval_reasons)
    if with_differences:
        changes = [(key, benchmark.compute_difference(name, key)) for name in benchmark.candidates for key in keys]
        reasons = [(key, change.reason) for key, change in changes if change.value is not None]
        explained = set(interval_reasons)
        lines += _group_by_reason("Δ", (pair for pair in reasons if pair not in explained))
    return lines


def list_display_notes(benchmark: Benchmark, keys: Sequence[str], *, with_differences: bool = True) -> list[str]:
    """List the notes of a terminal or HTML table: `list_table_notes`, a legend, and the recipe's description."""
    has_intervals = any(run[key].low is not None for run in benchmark.runs.values() for key in keys if key in run)
    return [
        *list_table_notes(benchmark, keys, with_differences=with_differences),
        *([INTERVAL_LEGEND] if has_intervals else []),
        *filter(None, [next(iter(benchmark.runs.values())).provenance["about"]]),
    ]


def _summarize_coverage(benchmark: Benchmark, get_label: Callable[[str], str], noun: str) -> str:
    """Format the scored and listed sample counts, once if all runs agree."""
    counts = {}
    for name, run in benchmark.runs.items():
        scored, listed = run.coverage["scored"], run.coverage["listed"]
        count = f"all {listed:,}" if scored == listed else f"{scored:,} of {listed:,}"
        limit = f" (limit of {run.provenance['limit']:,})" if LIMITED in run.coverage["skipped"] else ""
        counts[get_label(name)] = count + noun + limit
    if len(distinct_counts := set(counts.values())) == 1:
        return distinct_counts.pop()
    return " and ".join(f"{count} for {name}" for name, count in counts.items())


def _iterate_paper_caveats(
    benchmark: Benchmark, keys: Sequence[str], get_label: Callable[[str], str], *, with_intervals: bool
) -> Iterator[str]:
    names_by_caveat: dict[str, list[str]] = {}
    for name in benchmark.runs:
        for caveat in _list_caveats(benchmark, name):
            names_by_caveat.setdefault(caveat, []).append(get_label(name))
    for caveat, names in names_by_caveat.items():
        yield caveat if len(names) == len(benchmark.runs) else f"{', '.join(names)}: {caveat}"
    scores = [run[key] for run in benchmark.runs.values() for key in keys if key in run]
    yield from (f"n/a: {score.reason}" for score in scores if score.value is None)
    # A missing mark must not read as a test that found no difference.
    changes = [benchmark.compute_difference(name, key) for name in benchmark.candidates for key in keys]
    untested = [
        change.reason
        for change in changes
        if change.value is not None and (change.low is None or (change.reason == ZERO_WIDTH_REASON and change.value))
    ]
    untested_count = len(reasons := list(filter(None, untested)))
    scope = "" if untested_count == sum(change.value is not None for change in changes) else " for some scores"
    # Without the clause that has a count, datasets with one cause share a sentence.
    yield from (f"No significance test{scope}: {reason.partition(', and ')[0]}" for reason in reasons)
    if with_intervals:
        explained = (None, *reasons)
        yield from (f"No brackets: {s.reason}" for s in scores if s.value is not None and s.reason not in explained)
    setups = [benchmark.get_setup(name) for name in benchmark.runs]
    setup_keys = dict.fromkeys(key for setup in setups for key in setup)
    if differing := [key for key in setup_keys if any(setup.get(key) != setups[0].get(key) for setup in setups)]:
        yield f"The models' setups differ in: {', '.join(differing).replace('_', ' ')}"


def list_paper_notes(
    keys_by_benchmark: Mapping[Benchmark, Sequence[str]], get_label: Callable[[str], str], *, with_intervals: bool
) -> list[str]:
    """List the sentences under a paper's table: the coverage, and then each caveat once, without hashes.

    Args:
        keys_by_benchmark: The table's scores.
        get_label: Returns the displayed name of a benchmark or a run.
        with_intervals: Whether the table has intervals, whose absence is then explained.

    Returns:
        Unescaped sentences. One that does not apply to every benchmark ends with the titles that it applies to.
    """
    coverage: list[str] = []
    titles_by_caveat: dict[str, dict[str, None]] = {}
    for benchmark, keys in keys_by_benchmark.items():
        title = get_label(benchmark.title)
        counts = _summarize_coverage(benchmark, get_label, noun="" if coverage else " samples")
        coverage.append(f"{counts} on {title}" if len(keys_by_benchmark) > 1 else counts)
        for caveat in _iterate_paper_caveats(benchmark, keys, get_label, with_intervals=with_intervals):
            titles_by_caveat.setdefault(caveat.removesuffix("."), {})[title] = None
    return [
        f"Scored {', '.join(coverage)}.",
        *(
            f"{caveat}." if len(titles) == len(keys_by_benchmark) else f"{caveat} ({', '.join(titles)})."
            for caveat, titles in titles_by_caveat.items()
        ),
    ]
