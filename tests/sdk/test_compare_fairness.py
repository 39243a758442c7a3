"""Verdicts, the regression gate, rejected comparisons, and what every output format must state."""

import base64
import csv
import html
import io
import json
import re
from xml.etree import ElementTree

import attrs
import numpy as np
import pytest
import safetensors.numpy

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers, Series, error
from wmeval_sdk.reporting.terminal import print_comparison

FORMATS = ["terminal", "markdown", "latex", "csv", "json", "report"]


def evaluate(scale, *, dataset=None, task=None, metrics=(error,), out=None, model_type=Guesser, **settings):
    recipe = wm.Recipe(dataset=dataset or Numbers(), task=task or Guessing(), metrics=metrics, **settings)
    return wm.evaluate(recipe, model_type(scale=scale), out=out, progress=False)


def replace_provenance(result, **changes):
    return attrs.evolve(result, provenance={**result.provenance, **changes})


@pytest.fixture
def render(tmp_path, capsys):
    def render_runs(kind, *runs, **options):
        if kind == "report":
            return html.unescape(wm.report(*runs, out=tmp_path / "report.html").read_text())
        if kind != "terminal":
            return wm.compare(*runs, **options).format(kind)
        capsys.readouterr()
        print_comparison(wm.compare(*runs, **options))
        return capsys.readouterr().out

    return render_runs


@wm.mean_metric(better="lower")
def guess_ratio(guess, truth):
    return guess / truth


class UnloggedSeries(Series):
    def explain_dependence(self):
        return "the samples have no log id"


class UnloggedNumbers(Numbers):
    def episodes(self):
        return (UnloggedSeries(series.id, series.values, tags=series.tags) for series in super().episodes())


def test_dependent_episodes_have_no_interval_and_no_verdict(tmp_path):
    dataset = UnloggedNumbers(episodes_count=24)
    worse, better = (evaluate(scale, dataset=dataset, out=tmp_path / str(scale)) for scale in (0.0, 0.5))
    comparison = wm.compare(worse.directory, better.directory)
    for item in (worse["error"], worse.by("parity")["odd"]["error"], comparison["error"]):
        assert (item.low, item.high, item.reason) == (None, None, "the samples have no log id")
    assert comparison["error"].verdict is None
    with pytest.raises(wm.UserError, match=r"cannot be ruled out.*no log id"):
        comparison.regressions()
    assert "no log id" in json.loads(comparison.format("json"))["inconclusive"]


def test_constant_difference_has_no_verdict_and_does_not_pass_gate(tmp_path, wmeval):
    high, low = (evaluate(scale, metrics=[error, guess_ratio], out=tmp_path / str(scale)) for scale in (0.5, 0.25))
    change = wm.compare(high, low)["guess_ratio"]
    assert (change.value, change.high - change.low, change.verdict) == (pytest.approx(0.25), 0, None)
    assert wm.compare(high, low)["error"].verdict == "better"
    assert "worse on guess_ratio by 0.25" in wmeval.error(
        "compare", high.directory, low.directory, "--fail-on-regression"
    )
    assert wm.compare(low, high, scores=["guess_ratio"]).regressions() == []


def test_identical_runs_pass_gate():
    assert wm.compare(evaluate(0.5), evaluate(0.5)).regressions() == []


def test_gate_rejects_missing_score():
    with pytest.raises(wm.UserError, match="has no guess_ratio"):
        wm.compare(evaluate(0.5), evaluate(0.5, metrics=[error, guess_ratio])).regressions()


def test_run_stored_without_jackknife_is_paired(tmp_path):
    new, old = (evaluate(scale, out=tmp_path / str(scale)) for scale in (0.5, 0.0))
    expected = wm.compare(new, old)["error"]
    safetensors.numpy.save_file({"error": old.resamples["error"]}, old.directory / "resamples.safetensors")
    assert wm.compare(new.directory, old.directory)["error"] == expected and expected.reason is None


def test_unpaired_difference_is_explained(tmp_path):
    runs = [evaluate(scale, out=tmp_path / str(scale)).directory for scale in (0.5, 0.0)]
    safetensors.numpy.save_file({}, runs[1] / "resamples.safetensors")
    assert "unpaired: from the two scores' own intervals, since a run has no resamples" in str(wm.compare(*runs))


class Pixels(wm.Extractor):
    def load(self, runtime):
        return lambda frames: frames.float().flatten(1)[:, :4]


@pytest.mark.parametrize(
    ("metric", "cause"), [("psnr", "scored length of psnr: 3, not 6"), ("fd", "n_generated: 9, not 18")]
)
def test_compare_rejects_other_video_length_and_remedy_works(metric, cause):
    random = np.random.default_rng(0)
    real, generated = ({name: random.integers(0, 256, (6, 16, 16, 3), np.uint8) for name in "abc"} for _ in range(2))
    truncated = {name: video[:3] for name, video in generated.items()}
    metrics = [wm.metric("frechet_distance", extractor=Pixels(), name="fd") if metric == "fd" else metric]

    def evaluate_videos(videos, frame_count):
        recipe = wm.recipe("video-quality", data=real, metrics=metrics, options={"task.frames": frame_count})
        return wm.evaluate(recipe, predictions=videos, progress=False)

    # Unequal lengths are scored at 3 frames, and recorded as runs stored in format 1 record them.
    short, long = evaluate_videos(truncated, 3), evaluate_videos(generated, 6)
    short = replace_provenance(short, task=long.provenance["task"], basis=long.provenance["basis"])
    with pytest.raises(wm.UserError, match=f"{cause}.*task.frames"):
        wm.compare(short, long)
    comparison = wm.compare(evaluate_videos(truncated, 3), evaluate_videos(generated, 3))
    assert {change.value for *_, change in comparison.iterate_differences()} <= {0, None}


def test_compare_rejects_other_rule_set_of_equal_size():
    def evaluate_rules(*rules):
        recipe = wm.Recipe(dataset="crossroads", task="traffic-rules", metrics=["overall", *rules], limit=2)
        return wm.evaluate(recipe, "constant-velocity", progress=False)

    red_light, off_road = evaluate_rules("red_light"), evaluate_rules("off_road")
    with pytest.raises(wm.UserError, match=r"rules that overall averages: red_light, not off_road.*metrics="):
        wm.compare(red_light, off_road)
    assert wm.compare(off_road, evaluate_rules("off_road"))["overall"].value == 0


def test_compare_rejects_other_metric_dependency_between_any_two_runs():
    first, second, baseline = (
        replace_provenance(evaluate(0.5), metric_dependencies={"error": digests})
        for digests in ({"CONFIG": "1"}, {"CONFIG": "2"}, {})
    )
    assert wm.compare(first, baseline)["error"].value == 0
    with pytest.raises(wm.UserError, match="CONFIG that the metric error read"):
        wm.compare(first, second, baseline)


class WarningMetric(wm.Metric):
    needs = ("guess",)

    def measure(self, batch):
        return batch["guess"]

    def pool(self, totals):
        return wm.Quantity(totals.mean(""), warning="Too few vectors")


class Commanded(Guessing):
    def samples(self, dataset, model):
        yield wm.Note("odd input", 3)
        yield from super().samples(dataset, model)

    def list_privileged_inputs(self, model):
        return ["the route"] if model.scale else []


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_states_coverage_warnings_and_privileged_inputs(kind, render):
    runs = [evaluate(scale, task=Commanded(), metrics=[error, WarningMetric], limit=50) for scale in (0.5, 0.0)]
    text = render(kind, *runs)
    for expected in ("Scored 50 of 60 samples", "limit of 50", "Odd input: 3", "Too few vectors", "future: the route"):
        assert expected in text
        assert expected in str(runs[0])
    assert not re.search(r"\*\*|mathbf|class=\"best\"", text)
    if kind != "report":
        sliced = render(kind, *runs, by="parity")
        assert all(expected in sliced for expected in ("limit takes: 10", "odd input: 3", "future: the route"))


def test_run_command_shows_warning_once(wmeval):
    arguments = ("run", "guessing", "--model", "guesser", "--metrics", f"{__file__}:WarningMetric")
    table, document = wmeval(*arguments), wmeval(*arguments, "--json")
    assert (table.out.count("Too few vectors"), table.err.count("Too few vectors")) == (1, 0)
    assert document.err.count("Warning: Too few vectors") == 1


@pytest.mark.parametrize("kind", FORMATS[:-1])
def test_renamed_privileged_run_is_still_marked(kind, render):
    runs = replace_provenance(evaluate(1.0), privileged=True), evaluate(0.0)
    assert "was given the future" in render(kind, *runs, names=["model-a", "model-b"])


CONTROL_TEXT = "a\x1b[2J\x9b\u202e\x07b"


class ControlText(WarningMetric):
    unit = CONTROL_TEXT

    def measure(self, batch):
        return {"": batch["guess"], "records": [[{CONTROL_TEXT: CONTROL_TEXT}]] * len(batch)}

    def pool(self, totals):
        mean = totals.mean("")
        return {
            CONTROL_TEXT: wm.Quantity(mean * np.nan, reason=CONTROL_TEXT, warning=CONTROL_TEXT),
            "bar": wm.Quantity(mean, series=(CONTROL_TEXT, CONTROL_TEXT)),
            "point": wm.Quantity(mean, series=(f"{CONTROL_TEXT} curve", 1)),
        }


@pytest.mark.parametrize("kind", FORMATS)
def test_control_characters_are_escaped_in_every_format(kind, render):
    model_type = type("Named", (Guesser,), {"name": CONTROL_TEXT})
    runs = [evaluate(scale, metrics=[ControlText], model_type=model_type, name=CONTROL_TEXT) for scale in (0.5, 0.0)]
    text = render(kind, *runs)
    charts = [base64.b64decode(svg).decode() for svg in re.findall('svg\\+xml;base64,([^"]*)', text)]
    assert len(charts) == (2 if kind == "report" else 0) and all(len(ElementTree.fromstring(svg)) for svg in charts)
    assert "u202e" in text
    assert not set("".join([text, *charts, str(runs[0]), repr(runs[0])])) & set("\x1b\x9b\u202e\x07")


def test_markup_in_names_is_escaped():
    comparison = wm.compare(evaluate(0.5), evaluate(0.0), names=["\uff1d1+1\n--`x`", "www.example.org a@b ftp://c"])
    assert r"www\.example.org a\@b ftp\://c" in comparison.format("markdown")
    assert r"-{}-\textasciigrave{}x" in comparison.format("latex")
    assert next(csv.DictReader(io.StringIO(comparison.format("csv"))))["run"] == "'\uff1d1+1\\n--`x`"


@pytest.mark.parametrize(
    "target", ["run/result.json", "run/records.jsonl", "run/units/000099.safetensors", "run", "other.html", "link.html"]
)
def test_report_replaces_no_other_file(target, tmp_path, wmeval):
    run_directory = evaluate(0.5, out=tmp_path / "run").directory
    (tmp_path / "other.html").write_text("<!doctype html><title>coverage</title>")
    (tmp_path / "link.html").symlink_to(run_directory / "result.json")

    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    expected = read_files()
    assert "--out FILE" in wmeval.error("report", run_directory, "--out", tmp_path / target)
    assert read_files() == expected


def test_report_replaces_earlier_report(tmp_path):
    first, second = evaluate(0.5, out=tmp_path / "run"), evaluate(0.5, name="second recipe")
    wm.report(first, out=first.directory / "report.html")
    assert "second recipe" in wm.report(second, out=first.directory / "report.html").read_text()
