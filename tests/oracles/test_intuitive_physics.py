import json
import tarfile

import numpy as np
import pytest

import wmeval_sdk as wm
from tests.intuitive_physics.helpers import score_curves


@pytest.fixture(scope="module")
def directory(shared):
    return shared / "oracles" / "intuitive_physics"


@pytest.fixture(scope="module")
def config(directory):
    return json.loads((directory / "config.json").read_text())


@pytest.fixture(scope="module")
def expected(directory):
    return json.loads((directory / "expected.json").read_text())


def run_case(wmeval, directory, config, name, tmp_path):
    """Run one case through the command line, setting only what differs from the benchmark's published settings."""
    case = config["cases"][name]
    data = directory / case["path"]
    if data.suffix == ".gz":
        with tarfile.open(data) as archive:
            archive.extractall(data := tmp_path / "data")
    settings = {
        "model.checkpoint": directory / config["checkpoint"],
        "model.heads": config["model"]["encoder"]["heads"],
        "model.clip_frames": config["model"]["frames"],
    }
    if name not in ("intphys", "grasp", "inflevel_window32", "intphys2"):
        settings |= {f"task.{key}": case[key] for key in ("frame_step", "window", "stride")}
        settings["task.context_lengths"] = ",".join(map(str, case["context_lengths"]))
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    wmeval("run", "intuitive-physics", "--data", data, "--model", "vjepa", "--out", tmp_path / "run", *flags)
    return wm.load(tmp_path / "run")


def assert_case_matches(result, directory, config, expected, name):
    case, surprises = config["cases"][name], np.load(directory / "surprises.npz")
    rows, pairs = {row["sample"]: row for row in result.rows()}, expected["pairs"][case["dataset"]]
    assert sorted(rows) == sorted(pair["impossible"] for pair in pairs)
    assert sum(result.coverage["skipped"].values()) == len(expected["unpaired"].get(case["dataset"], ()))
    for pair in pairs:
        row = rows[pair["impossible"]]
        assert (row["tag/property"], row.get("tag/difficulty")) == (pair["property"], pair.get("difficulty"))
        for label in ("possible", "impossible"):
            for length, curve in zip(case["context_lengths"], surprises[f"{name}/{pair[label]}"], strict=True):
                actual = row[f"surprise/{label}/{length}"]
                np.testing.assert_allclose(actual, curve[~np.isnan(curve)], atol=config["tolerance"], rtol=0)


@pytest.mark.parametrize(
    "name", ["grasp", "grasp_other_settings", "inflevel_window16", "inflevel_window32", "intphys2"]
)
def test_curves_and_pairs_match_upstream(wmeval, directory, config, expected, name, tmp_path):
    assert_case_matches(run_case(wmeval, directory, config, name, tmp_path), directory, config, expected, name)


def get_setting_key(metric, setting):
    return metric if setting == "minimum" else f"{metric}/context/{setting}"


def test_intphys_curves_and_accuracies_match_upstream(wmeval, directory, config, expected, tmp_path):
    result = run_case(wmeval, directory, config, "intphys", tmp_path)
    assert_case_matches(result, directory, config, expected, "intphys")
    headline = result["masked/relative_accuracy/selected_on_test"].value
    assert headline == pytest.approx(expected["intphys_headline"], abs=1e-3)
    for property_name, accuracies in expected["intphys_accuracies"].items():
        fixed_accuracy = result[f"masked/relative_accuracy/property/{property_name}"].value
        assert fixed_accuracy == pytest.approx(accuracies["minimum"]["relative_accuracy_mean"], abs=1e-3)
        rows = [row for row in result.rows() if row["tag/property"] == property_name]
        curves = [
            [{setting: row[f"surprise/{label}/{setting}"] for setting in accuracies} for row in rows]
            for label in ("possible", "impossible")
        ]
        for reduction in ("mean", "max"):  # the maxima test that equal windows tie exactly
            scores = score_curves(wm.metric("relative_accuracy", reduction=reduction), *curves)
            for setting, values in accuracies.items():
                actual = scores[get_setting_key("relative_accuracy", setting)].value
                assert actual == pytest.approx(values[f"relative_accuracy_{reduction}"], abs=1e-3)


@pytest.mark.parametrize(
    ("key", "metric", "reduction", "tolerance"),
    [
        ("relative_accuracy_mean", "relative_accuracy", "mean", 1e-4),
        ("relative_accuracy_max", "relative_accuracy", "max", 1e-4),
        ("absolute_accuracy", "absolute_accuracy", "max", 1e-4),
        ("auroc_mean", "surprise_auroc", "mean", 1e-6),
        ("auroc_max", "surprise_auroc", "max", 1e-6),
    ],
)
def test_scores_match_upstream_without_zero_padding(directory, key, metric, reduction, tolerance):
    surprises = np.load(directory / "scores" / "surprises.npz")
    for name, case in json.loads((directory / "scores" / "expected.json").read_text())["sets"].items():
        settings = [*map(str, case["context_lengths"]), "minimum"]
        curves = [
            [
                {setting: row[~np.isnan(row)] for setting, row in zip(settings, [*table, table.min(0)], strict=True)}
                for table in surprises[f"{name}/{label}"].astype(float)
            ]
            for label in ("possible", "impossible")
        ]
        scores = score_curves(wm.metric(metric, reduction=reduction), *curves)
        for setting, values in case["metrics"].items():
            actual = scores[get_setting_key(metric, setting)].value
            assert actual == pytest.approx(values[key], abs=tolerance)
            if key == "auroc_mean" and "mistake_zero_padded" in case:
                assert abs(actual - case["mistake_zero_padded"][setting][key]) > 0.1
