import importlib.metadata
import io
import math
import sys

import attrs
import numpy as np
import pytest
from huggingface_hub import ModelCard, ModelCardData
from PIL import Image

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Numbers, guessing
from tests.sdk.test_report import MARKUP_NAME, Violations


@pytest.fixture(scope="module")
def recipe():
    return guessing().with_metrics([*guessing().metrics, Violations])


@pytest.fixture(scope="module")
def runs(recipe):
    models = type("Named", (Guesser,), {"name": MARKUP_NAME})(scale=0.5), Guesser()
    return [wm.evaluate(recipe, model) for model in models]


def test_score_converts_and_formats_as_its_value():
    score, undefined = wm.Score(value=1.256, n=1), wm.Score(value=None, n=0, reason="no rows")
    assert (float(score), f"{score:.2f}", f"{score:>+7.1f}", f"{score}") == (1.256, "1.26", "   +1.3", str(score))
    assert f"{undefined:6.2f}" == "   n/a"
    with pytest.raises(wm.UserError, match="no rows"):
        float(undefined)


def test_version_and_registry_match_installation(wmeval):
    assert wm.__version__ == importlib.metadata.version("wmeval-sdk")
    listed = [line.split()[0] for line in wmeval("list", "metrics").out.splitlines()[1:]]
    assert [entry["name"] for entry in wm.list_registry("metrics")] == listed
    with pytest.raises(wm.UserError, match="Did you mean 'metric'"):
        wm.list_registry("metrik")


def test_html_has_scores_coverage_and_escaped_names(runs):
    for page in (runs[0]._repr_html_(), wm.compare(*runs)._repr_html_()):
        assert f"{runs[0]['error']:.3f}" in page and "Scored 60 of 60" in page
        assert "<img" not in page and "&lt;img" in page


def test_dataframes_have_scores_and_differences(runs, monkeypatch):
    frame = runs[0].to_dataframe()
    assert list(frame.index) == list(runs[0]) and frame.loc["error", "high"] == runs[0]["error"].high
    frame = wm.compare(*runs, scores=["error"]).to_dataframe().set_index("run")
    assert frame.loc[MARKUP_NAME, "difference"] == pytest.approx(-0.5 * float(runs[1]["error"]))
    assert frame.loc[MARKUP_NAME, "verdict"] == "better" and math.isnan(frame.loc["guesser", "difference"])
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(wm.Unavailable, match=r"wmeval-sdk\[pandas\]"):
        runs[0].to_dataframe()


def test_plot_draws_values_on_labelled_axes(runs):
    figure = wm.compare(*runs, scores=["error"]).plot()
    [axes] = figure.axes
    assert [bar.get_width() for bar in axes.patches] == [float(run["error"]) for run in runs]
    assert axes.get_xlabel() == "error (m) ↓"
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"
    assert runs[0].plot().axes[0].patches[0].get_width() == float(runs[0]["violations/bar"])
    with pytest.raises(wm.UserError, match="Did you mean 'error'"):
        runs[0].plot("eror")


@pytest.mark.parametrize("source", ["memory", "directory", "slice"])
def test_saved_result_loads_complete(recipe, tmp_path, source):
    result = wm.evaluate(recipe, Guesser(), out=tmp_path / "run" if source == "directory" else None)
    result = result.by("parity")["odd"] if source == "slice" else result
    loaded = wm.load(result.save(tmp_path / "saved")).using(recipe.metrics)
    assert loaded.scores == result.scores and loaded.coverage == result.coverage
    assert (loaded.rows(), loaded.records) == (result.rows(), result.records)
    assert (loaded.pictures, loaded.fixed_pictures) == (result.pictures, result.fixed_pictures)
    np.testing.assert_equal(loaded.resamples, result.resamples)
    slices = loaded.by("parity")
    assert slices["odd"].scores == result.by("parity")["odd"].scores
    assert list(slices) == (["odd"] if source == "slice" else ["even", "odd"])


def test_save_never_overwrites_and_merged_rows_are_not_resumed(recipe, runs, tmp_path):
    runs[1].save(tmp_path)
    with pytest.raises(wm.UserError, match="is not empty"):
        runs[0].save(tmp_path)
    with pytest.raises(wm.UserError, match=r"merged by Result\.save"):
        wm.evaluate(recipe, Guesser(), out=tmp_path)
    assert wm.load(wm.load(tmp_path).save(tmp_path)).rows() == runs[1].rows()


def test_eval_results_round_trip_through_model_card(recipe, runs):
    subset = wm.evaluate(wm.recipe(recipe, limit=20), Guesser())
    other_data = wm.evaluate(attrs.evolve(recipe, dataset=Numbers(draw=1)), Guesser())
    results = runs[1], subset, other_data
    entries = [entry for result in results for entry in result.to_eval_results("error", dataset_id="owner/numbers")]
    card = ModelCard(f"---\n{ModelCardData(model_name='ours', eval_results=entries).to_yaml()}\n---\n")
    assert card.data.eval_results == entries
    assert [entry.metric_value for entry in entries] == [float(result["error"]) for result in results]
    assert entries[1].dataset_name == "owner/numbers (20 of 60 samples)"


def test_fixed_pictures_depend_on_neither_model_nor_work_units(recipe, runs):
    other = wm.evaluate(recipe.with_options({"task.unit": 3}), Guesser(noise=5))
    samples = [[picture["sample"] for picture in run.fixed_pictures] for run in (*runs, other)]
    assert samples[0] == samples[1] == samples[2] and len(samples[0]) == 3
    errors = {row["sample"]: row["error"] for row in other.rows()}
    assert [picture["value"] for picture in other.fixed_pictures] == [errors[sample] for sample in samples[2]]
