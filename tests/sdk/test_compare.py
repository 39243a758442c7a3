import csv
import io
import json

import numpy as np
import pytest

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Numbers, error

GROUND_TRUTH = np.array([episode.values for episode in Numbers().episodes()])


def evaluate_guesser(scale, out=None, **changes):
    return wm.evaluate(wm.recipe("guessing", **changes), Guesser(scale=scale), out=out)


@pytest.fixture
def run_directories(tmp_path):
    return [evaluate_guesser(scale, tmp_path / name).directory for name, scale in [("good", 0.5), ("poor", 0.0)]]


def test_compare_subtracts_last_run_from_first():
    change = wm.compare(evaluate_guesser(0.5), evaluate_guesser(0.0))["error"]
    assert change.value == pytest.approx(-0.5 * np.abs(GROUND_TRUTH).mean())
    assert change.low < change.value < change.high < 0 and change.verdict == "better"


def test_gate_exits_with_1_on_regression(run_directories, wmeval):
    good, poor = run_directories
    assert "Δ good" in wmeval("compare", good, poor, "--fail-on-regression").out
    assert "poor on guessing: error" in wmeval("compare", poor, good, "--fail-on-regression", status=1).err
    wmeval("compare", poor, good)


def test_gate_exits_with_2_if_inconclusive(tmp_path, wmeval):
    runs = [evaluate_guesser(s, tmp_path / str(s), options={"dataset.episodes_count": 3}).directory for s in (0.0, 0.5)]
    assert "needs 10 episodes" in wmeval.error("compare", *runs, "--fail-on-regression")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"options": {"dataset.draw": 1}}, "dataset.draw: 1, not 0"),
        ({"limit": 30}, "samples: 30 scored"),
        ({"metrics": [type("error", (error,), {"version": 2})]}, "metrics.error.version: 2, not 1"),
    ],
)
def test_compare_rejects_different_protocol(changes, message):
    with pytest.raises(wm.UserError, match=message):
        wm.compare(evaluate_guesser(0.5, **changes), evaluate_guesser(0.0))


def test_compare_rejects_different_failed_samples():
    runs = [wm.evaluate(wm.recipe("guessing", allow_failures=0.1), Guesser(fails_on=(s,))) for s in ("e0/0", "e1/1")]
    with pytest.raises(wm.UserError, match="samples"):
        wm.compare(*runs)


def test_compare_slices_stored_runs_by_tag(run_directories, wmeval):
    rows = json.loads(wmeval("compare", *run_directories, "--by", "parity", "--format", "json").out)["rows"]
    actual = {row["benchmark"]: row["difference"] for row in rows if row["run"] == "good"}
    expected = {"guessing, parity=even": GROUND_TRUTH[::2], "guessing, parity=odd": GROUND_TRUTH[1::2]}
    assert actual == pytest.approx({title: -0.5 * np.abs(values).mean() for title, values in expected.items()})
    assert "Did you mean 'parity'" in wmeval.error("compare", *run_directories, "--by", "party")


def test_latex_shows_two_datasets_with_best_in_bold(tmp_path):
    class OtherNumbers(Numbers):
        pass

    other = wm.Recipe(dataset=OtherNumbers(draw=1), task="guessing", metrics=["error"], name="others")
    runs = [
        evaluate_guesser(0.5),
        evaluate_guesser(0.0),
        *(wm.evaluate(other, Guesser(scale=scale)) for scale in (0.5, 0.9)),
    ]
    lines = wm.compare(*runs, names=["model-a", "model-b"] * 2).format("latex").splitlines()
    assert r" & \multicolumn{1}{c}{guessing} & \multicolumn{1}{c}{others} \\" in lines
    first_row, second_row = (
        next(line for line in lines if line.startswith(name)).split("&") for name in ("model-a", "model-b")
    )
    assert ["mathbf" in cell for cell in (*first_row[1:], *second_row[1:])] == [True, False, False, True]
    assert f"{runs[0]['error'].value:.3f}" in first_row[1]


def test_format_escapes_run_names():
    comparison = wm.compare(evaluate_guesser(0.5), evaluate_guesser(0.0), names=["=1+1|<b>", r"\input{x}_100%&"])
    assert r"\textbackslash{}input\{x\}\_100\%\&" in comparison.format("latex")
    assert r"=1+1\|\<b\>" in comparison.format("markdown")
    first = next(csv.DictReader(io.StringIO(comparison.format("csv"))))
    assert first["run"] == "'=1+1|<b>" and float(first["difference"]) == comparison["error"].value
