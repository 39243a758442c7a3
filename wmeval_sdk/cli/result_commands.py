"""Commands that read finished runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import wmeval_sdk as wm
from wmeval_sdk.cli import arguments
from wmeval_sdk.text import escape_control_characters
lazy from wmeval_sdk.reporting.terminal import print_comparison

app = typer.Typer()
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="Run directories. The last run of each dataset is its baseline.")
]
OutputFormat = Annotated[
    str, typer.Option("--format", metavar="terminal|markdown|latex|csv|json", help="The output format.")
]
Scores = Annotated[str | None, typer.Option(metavar="A,B", help="Score keys or glob patterns, such as '*/miou'.")]
Names = Annotated[str | None, typer.Option(metavar="A,B", help="A display name for each run.")]
Intervals = Annotated[bool, typer.Option("--intervals", help="In LaTeX, show each value's 95% interval.")]
Differences = Annotated[bool, typer.Option("--differences", help="In LaTeX, add the differences from the baseline.")]


def format_comparison(comparison: wm.Comparison, output_format: str, *, intervals: bool, differences: bool) -> str:
    """Format `comparison` for `--format`. Formats other than LaTeX always have intervals and differences."""
    if output_format == "latex":
        return comparison.to_latex(intervals=intervals, differences=differences)
    return comparison.format(output_format)


@app.command("compare")
def compare_runs(
    runs: Runs,
    output_format: OutputFormat = "terminal",
    scores: Scores = None,
    names: Names = None,
    intervals: Intervals = False,
    differences: Differences = False,
    by: Annotated[str | None, typer.Option(metavar="TAG", help="Compare on each value of an episode tag.")] = None,
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression",
            help="Exit with 1 if a run is significantly worse, or with 2 if that cannot be ruled out.",
        ),
    ] = False,
    plugins: arguments.Plugins = None,
) -> None:
    """Compare runs on the same samples, with paired intervals."""
    arguments.add_plugins(plugins)
    comparison = wm.compare(*runs, names=arguments.split_names(names), scores=arguments.split_names(scores), by=by)
    if output_format == "terminal":
        print_comparison(comparison)
    else:
        print(format_comparison(comparison, output_format, intervals=intervals, differences=differences), end="")
    if fail_on_regression and (regressions := comparison.regressions()):
        print("Significantly worse:", *map(escape_control_characters, regressions), sep="\n  ", file=sys.stderr)
        raise typer.Exit(1)


@app.command("report")
def write_report(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="The HTML file. Only an earlier report is replaced.")] = Path("report.html"),
    names: Names = None,
) -> None:
    """Write a self-contained HTML report of the runs."""
    print(escape_control_characters(str(wm.report(*runs, names=arguments.split_names(names), out=out))))
