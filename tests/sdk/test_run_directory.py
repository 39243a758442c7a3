import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers

FORMAT_SAMPLES = Path(__file__).parents[1] / "formats"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def pop_predicted_ids(tmp_path, monkeypatch):
    """A function that returns the ids of the samples predicted since its last call."""
    log = tmp_path / "log"
    monkeypatch.setenv("TOY_LOG", str(log))

    def read():
        sample_ids = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return sample_ids

    return read


def test_load_equals_returned_result(tmp_path):
    result = wm.evaluate("guessing", "guesser", out=tmp_path)
    loaded = wm.load(tmp_path)
    assert dict(loaded) == dict(result) == dict(wm.evaluate("guessing", "guesser"))
    assert loaded.rows() == result.rows()
    assert [p["value"] for p in loaded.pictures] == sorted((row["error"] for row in result.rows()), reverse=True)[:4]


def test_full_disk_loses_one_work_unit_and_leaves_run_unfinished(tmp_path, monkeypatch, pop_predicted_ids):
    model, synced = Guesser(noise=1), []
    expected = wm.evaluate("guessing", model)
    pop_predicted_ids()

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) > 4:  # two files that describe the run, and two units
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(wm.UserError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        wm.evaluate("guessing", model, out=tmp_path / "run")
    with pytest.raises(wm.UserError, match="not finished"):
        wm.load(tmp_path / "run")
    assert len(pop_predicted_ids()) == 30
    assert dict(wm.evaluate("guessing", model, out=tmp_path / "run")) == dict(expected)
    assert len(pop_predicted_ids()) == 10 + 40  # one work unit is verified


def test_corrupt_work_unit_is_recomputed(tmp_path, pop_predicted_ids):
    expected = wm.evaluate("guessing", "guesser", out=tmp_path / "run")
    pop_predicted_ids()
    unit = tmp_path / "run/units/000002.safetensors"
    content = bytearray(unit.read_bytes())
    content[content.index(b'"records"') - 200] ^= 1
    unit.write_bytes(content)
    assert dict(wm.evaluate("guessing", "guesser", out=tmp_path / "run")) == dict(expected)
    assert len(pop_predicted_ids()) == 10 + 10


@pytest.mark.parametrize(
    ("options", "settings", "model", "message"),
    [
        ({"dataset.draw": 1}, {}, {}, "dataset.draw: 0, not 1"),
        ({"task.unit": 5}, {}, {}, "task.unit: 10, not 5"),
        ({}, {"limit": 9}, {}, "limit: None, not 9"),
        ({}, {"seed": 3}, {}, "seed: 0, not 3"),
        ({}, {}, {"scale": 2.0}, "model.scale: 0.0, not 2.0"),
    ],
)
def test_evaluate_rejects_directory_of_different_run_without_changing_it(tmp_path, options, settings, model, message):
    wm.evaluate("guessing", "guesser", out=tmp_path)
    expected = read_files(tmp_path)
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(wm.recipe("guessing", options=options, **settings), Guesser(**model), out=tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["notes.txt", "run.json"])
def test_evaluate_rejects_directory_with_other_files(tmp_path, name):
    (tmp_path / name).write_text('{"format": 1, "custom": true}')
    with pytest.raises(wm.UserError, match="Choose a new out="):
        wm.evaluate("guessing", "guesser", out=tmp_path)
    assert json.loads((tmp_path / name).read_text())["custom"]


def test_load_rejects_newer_format(tmp_path):
    shutil.copytree(FORMAT_SAMPLES / "run-1", tmp_path / "run")
    file = tmp_path / "run/result.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(wm.UserError, match=r"format 99.*Upgrade"):
        wm.load(tmp_path / "run")


@pytest.mark.parametrize("unit", [1, 7, 60])
def test_streamed_aggregation_equals_mean_of_all_rows(tmp_path, unit):
    class Curve(wm.Metric):
        """One step for a negative value and three otherwise, so that work units differ in width."""

        needs = ("truth",)

        def measure(self, batch):
            truth = batch["truth"]
            steps = np.where(truth < 0, 1, 3)
            return wm.defined(truth[:, None] * np.arange(1, steps.max() + 1), where=steps[:, None] > range(steps.max()))

        def pool(self, totals):
            return {"first": totals.mean("")[:, 0], "third": totals.mean("")[:, 2]}

    def evaluate_curve(unit, out):
        return wm.evaluate(
            wm.Recipe(dataset=Numbers(), task=Guessing(unit=unit), metrics=[Curve()]), "guesser", out=out
        )

    result, truth = evaluate_curve(unit, tmp_path), np.concatenate([episode.values for episode in Numbers().episodes()])
    assert result["curve/first"].value == pytest.approx(truth.mean(), rel=1e-12)
    assert result["curve/third"].value == pytest.approx(3 * truth[truth >= 0].mean(), rel=1e-12)
    assert (result["curve/first"].n, result["curve/third"].n) == (60, (truth >= 0).sum())
    assert dict(result) == dict(evaluate_curve(60, None))
