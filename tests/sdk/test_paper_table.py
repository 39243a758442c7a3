import csv
import io
import re

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers, error

MEAN_MAGNITUDE = np.abs([episode.values for episode in Numbers().episodes()]).mean()


class Horizons(Guessing):
    def prepare(self, job):
        def run(samples):
            truth = np.array([sample.episode.values[sample.locator] for sample in samples])
            for part, guess in [("present", truth), ("short", job.model.scale * truth)]:
                yield wm.Batch(samples, {"guess": guess, "truth": truth}, part)

        return run


class Mae(wm.Metric):
    needs, unit, better = ("guess", "truth"), "m", "lower"
    column_style = wm.ColumnStyle("MAE", decimals=2)

    def measure(self, batch):
        difference = batch["guess"] - batch["truth"]
        return {"": np.abs(difference), "squared": difference**2}


class Secondary(Mae):
    column_style = wm.ColumnStyle("δ₁", headline=())


def evaluate(scale, metrics=(Mae, Secondary), out=None, dataset=None, **settings):
    recipe = wm.Recipe(dataset=dataset or Numbers(), task=Horizons(), metrics=metrics, name="numbers", **settings)
    return wm.evaluate(recipe, Guesser(scale=scale), out=out, progress=False)


def get_row(latex, name):
    return (
        next(line for line in latex.splitlines() if line.startswith(f"{name} &")).removesuffix(r" \\").split(" & ")[1:]
    )


@pytest.fixture(scope="module")
def comparison():
    return wm.compare({"Ours": evaluate(0.5), "Base": evaluate(0.0)})


def test_to_latex_shows_headline_scores_with_best_and_significance(comparison):
    latex = comparison.to_latex()
    assert r" & \multicolumn{2}{c}{MAE (m) $\downarrow$} \\" in latex
    assert get_row(latex, "Model") == ["Present", "Short"]
    assert get_row(latex, "Ours") == ["$0.00$", rf"$\mathbf{{{MEAN_MAGNITUDE / 2:.2f}}}$\rlap{{$^*$}}"]
    assert get_row(latex, "Base") == ["$0.00$", f"${MEAN_MAGNITUDE:.2f}$"]
    assert "difference from Base excludes 0" in latex and "Scored all 60 samples." in latex
    assert comparison.format("latex") == latex


def test_to_latex_bolds_values_that_tie_after_rounding():
    latex = wm.compare({"A": evaluate(0.5), "B": evaluate(0.50001), "C": evaluate(0.0)}).to_latex()
    assert ["mathbf" in get_row(latex, name)[1] for name in "ABC"] == [True, True, False]


def test_to_latex_options_add_intervals_differences_labels_and_decimals(comparison):
    labels = {"numbers": "N&M", "short": "0.2 s", "MAE": "Error", "Base": "Zero"}
    latex = comparison.to_latex(intervals=True, differences=True, labels=labels, decimals={"mae": 4})
    score = comparison.benchmarks[0].runs["Ours"]["short/mae"]
    assert f"[{score.low:.4f}, {score.high:.4f}]" in latex
    assert get_row(latex.partition("Difference from Zero")[2], "Ours") == ["$+0.0000$", f"${-MEAN_MAGNITUDE / 2:.4f}$"]
    assert r"{N\&M}" in latex and "{Error (m)" in latex and get_row(latex, "Model") == ["Present", "0.2 s"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"shrot": "x"}}, "Did you mean 'short'"),
        ({"decimals": {"mea": 1}}, "Did you mean 'mae'"),
        ({"decimals": -1}, "from 0 to 12, got -1"),
        ({"published": {"P": {"number": {"short/mae": 1}}}}, "Did you mean 'numbers'"),
        ({"published": {"P": {"numbers": {"shrt/mae": 1}}}}, "Did you mean 'short/mae'"),
        ({"published": {"P": {"short/mae": 1}}}, "must have the form"),
    ],
)
def test_to_latex_rejects_invalid_option(comparison, options, message):
    with pytest.raises(wm.UserError, match=message):
        comparison.to_latex(**options)


def test_published_rows_are_marked_and_never_ranked(comparison):
    published = wm.Published({"Prior": {"numbers": {"short/mae": 0.01}}}, "Table 3")
    latex = comparison.to_latex(published=published)
    assert get_row(latex.partition(r"\emph{Published}")[2], "Prior") == ["--", "$0.01$"]
    assert "mathbf" in get_row(latex, "Ours")[1]
    with_rows = attrs.evolve(comparison, published=published)
    assert all("not ranked: Table 3" in with_rows.format(kind) for kind in ("markdown", "latex", "csv", "json"))
    *_, row = csv.DictReader(io.StringIO(with_rows.format("csv")))
    assert (row["run"], row["score"], row["value"], row["n"]) == ("Prior (published)", "short/mae", "0.01", "")


def test_to_latex_names_scores_without_significance_test():
    runs = [evaluate(scale, dataset=Numbers(episodes_count=3)) for scale in (0.5, 0.0)]
    latex = wm.compare(runs).to_latex()
    assert "rlap" not in latex and re.search("No significance test: .*needs 10 episodes", latex)


def test_to_latex_splits_wide_table_between_metrics():
    metrics = [wm.metric(Mae, name=f"variant{index}") for index in range(12)]
    latex = wm.compare(evaluate(0.5, metrics)).to_latex()
    column_counts = [len(columns) for columns in re.findall(r"begin\{tabular\}\{l(r+)\}", latex)]
    assert sum(column_counts) == 24 and len(column_counts) > 1 and all(count % 2 == 0 for count in column_counts)


def test_variant_does_not_inherit_canonical_heading():
    latex = wm.compare(evaluate(0.5, [type("Mine", (Mae,), {}), wm.metric(Mae, name="other")])).to_latex()
    assert "MAE" not in latex and "{mine (m)" in latex and "{other (m)" in latex


def test_secondary_metric_is_shown_alone_or_on_request():
    assert r"$\delta$$_1$" in wm.compare(evaluate(0.5, [Secondary])).to_latex()
    assert "{MAE, squared" in wm.compare(evaluate(0.5), scores=["*/mae/squared"]).to_latex()


def test_stored_run_keeps_column_style_and_older_run_falls_back(tmp_path):
    result = wm.load(evaluate(0.0, [Mae], out=tmp_path).directory)
    assert "{MAE (m)" in wm.compare(result).to_latex()
    provenance = {key: value for key, value in result.provenance.items() if key != "column_styles"}
    latex = wm.compare(attrs.evolve(result, provenance=provenance), names=["Old"]).to_latex()
    assert "{mae (m)" in latex and get_row(latex, "Old") == ["$0.000$", f"${MEAN_MAGNITUDE:.3f}$"]


def test_single_run_has_no_difference():
    with pytest.raises(wm.UserError, match="needs two runs"):
        wm.compare(evaluate(0.5))["short/mae"]


def test_compare_tabulates_one_named_model_on_two_datasets():
    runs = [evaluate(0.5, [error], dataset=dataset) for dataset in (Numbers(), type("Other", (Numbers,), {})())]
    assert len(get_row(wm.compare({"Ours": runs}).to_latex(), "Ours")) == 4
    with pytest.raises(wm.UserError, match="cannot be compared"):
        wm.compare(runs)


def test_report_takes_display_names(comparison, tmp_path):
    runs = list(comparison.benchmarks[0].runs.values())
    for arguments, names in [(comparison, ()), ({"Ours": runs[0], "Base": [runs[1]]}, ()), (runs, ["Ours", "Base"])]:
        page = wm.report(arguments, names=names, out=tmp_path / "report.html").read_text()
        assert "Ours" in page and "Base" in page
