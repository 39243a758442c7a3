"""A run reuses stored rows only if recomputation confirms them, and keeps only rows of unchanged input."""

import json
import os
import shutil
import types
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers, error, guessing
from wmeval_sdk.engine import data_monitor
from wmeval_sdk.storage import Deferred, describe

GROUND_TRUTH = np.concatenate([episode.values for episode in Numbers().episodes()])


class CallbackModel(wm.ModelAdapter):
    """Its digest cannot see what the callback does."""

    def __init__(self):
        self._callback = lambda ids, truth: truth

    def guess(self, ids, truth):
        return self._callback(ids, truth)


def make_model(callback):
    model = CallbackModel()
    model._callback = callback
    return model


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("gain", [0.25, 0.501])
@pytest.mark.parametrize("is_finished", [True, False])
def test_resume_rejects_edit_that_digest_misses(tmp_path, gain, is_finished):
    wm.evaluate(guessing(), make_model(lambda ids, truth: 0.5 * truth), out=tmp_path)
    if not is_finished:
        (tmp_path / "result.json").unlink()
        (tmp_path / "units/000003.safetensors").unlink()
    before, worst = read_files(tmp_path), np.abs(GROUND_TRUTH[:10]).argmax()
    stored, actual = (abs(GROUND_TRUTH[worst]) * (1 - value) for value in (0.5, gain))
    message = f"error of the sample e{worst // 5}/{worst % 5} is stored as {stored:.6g}, and is now {actual:.6g}"
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(guessing(), make_model(lambda ids, truth: gain * truth), out=tmp_path)
    assert read_files(tmp_path) == before


def test_resume_rejects_edit_that_affects_only_a_later_part(tmp_path):
    class TwoParts(Guessing):
        def prepare(self, job):
            def run(samples):
                (batch,) = Guessing.prepare(self, job)(samples)
                yield wm.Batch(samples, {"guess": batch["truth"], "truth": batch["truth"]}, "present")
                yield attrs.evolve(batch, part="future")

            return run

    recipe = wm.Recipe(dataset=Numbers(), task=TwoParts(), metrics=[error])
    wm.evaluate(recipe, make_model(lambda ids, truth: truth), out=tmp_path)
    with pytest.raises(wm.UserError, match="future/error of the sample"):
        wm.evaluate(recipe, make_model(lambda ids, truth: truth + 1), out=tmp_path)


def test_resume_rejects_model_that_no_longer_refuses(tmp_path):
    def refuse(ids, truth):
        if "e0/1" in ids:
            raise wm.Refusal("guardrail")
        return truth

    for _ in range(2):
        assert wm.evaluate(guessing(), make_model(refuse), out=tmp_path).coverage["scored"] == 59
    with pytest.raises(wm.UserError, match="e0/1 was skipped, and is now scored"):
        wm.evaluate(guessing(), make_model(lambda ids, truth: truth), out=tmp_path)


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-2])
def test_resume_accepts_nondeterministic_model_and_reports_reuse(tmp_path, caplog, noise):
    random = np.random.default_rng(0)  # not among the generators that a run seeds

    def make_noisy_model(gain):
        return make_model(lambda ids, truth: gain * truth + noise * random.normal(size=len(ids)))

    expected = wm.evaluate(guessing(), make_noisy_model(0.5), out=tmp_path).scalars()
    for _ in range(10):
        assert wm.evaluate(guessing(), make_noisy_model(0.5), out=tmp_path).scalars() == expected
    assert "Reusing 6 of 6 work units" in caplog.text
    with pytest.raises(wm.UserError, match="another run"):
        wm.evaluate(guessing(), make_noisy_model(0.3), out=tmp_path)


def test_resume_allows_rounding_of_another_device(tmp_path):
    wm.evaluate(guessing(), make_model(lambda ids, truth: 0.5 * truth), out=tmp_path)
    model = make_model(lambda ids, truth: 0.5002 * truth)
    with pytest.raises(wm.UserError, match="another run"):
        wm.evaluate(guessing(), model, out=tmp_path)
    run_file = tmp_path / "run.json"
    run_file.write_text(json.dumps(json.loads(run_file.read_text()) | {"devices": ["another GPU"]}))
    assert wm.evaluate(guessing(), model, out=tmp_path).coverage["scored"] == 60


def test_description_ignores_state_of_diffusers_scheduler():
    from diffusers import DPMSolverMultistepScheduler

    def make_pipeline(**config):
        return types.SimpleNamespace(scheduler=DPMSolverMultistepScheduler(**config))

    pipeline = make_pipeline()
    pipeline.scheduler.set_timesteps(3)
    pipeline.scheduler.step(torch.ones(1, 3, 2, 2), pipeline.scheduler.timesteps[0], torch.ones(1, 3, 2, 2))
    assert describe(pipeline) == describe(make_pipeline()) != describe(make_pipeline(solver_order=1))


@pytest.mark.parametrize("model", [Guesser(), Guesser(scale=1.0)])
def test_finished_run_without_units_is_not_overwritten(tmp_path, model):
    wm.evaluate(guessing(), Guesser(), out=tmp_path)
    shutil.rmtree(tmp_path / "units")
    before = read_files(tmp_path)
    with pytest.raises(wm.UserError, match="which is unchanged"):
        wm.evaluate(guessing(), model, out=tmp_path)
    assert read_files(tmp_path) == before


@attrs.frozen(eq=False)
class FileEpisode(wm.Episode):
    source: object

    @property
    def values(self):
        return self.source.load() if isinstance(self.source, Deferred) else np.loadtxt(self.source)


@attrs.frozen
class NumberFiles(wm.Dataset):
    root: Path
    form: str

    def episodes(self):
        for path in sorted(self.root.iterdir()):
            deferred = Deferred(lambda path=path: np.loadtxt(path), path=path if self.form == "tracked" else None)
            yield FileEpisode(path.name, path if self.form == "path" else deferred)


@pytest.fixture
def data_directory(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for index in range(4):
        (directory / f"{index}.txt").write_text("1 1")
    return directory


def make_editing_model(edit):
    def guess(ids, truth):
        if "2.txt/0" in ids:
            edit()
        return 0 * truth

    return make_model(guess)


@pytest.mark.parametrize("form", ["path", "tracked", "untracked"])
@pytest.mark.parametrize("preserves_times", [False, True])
def test_data_change_fails_run_and_discards_its_rows(tmp_path, data_directory, form, preserves_times):
    recipe = wm.Recipe(dataset=NumberFiles(data_directory, form), task=Guessing(unit=2), metrics=[error])
    status = (path := data_directory / "3.txt").stat()

    def edit():
        path.write_text("5 5")
        if preserves_times:
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(wm.UserError, match="changed during the run"):
        wm.evaluate(recipe, make_editing_model(edit), out=tmp_path / "run")
    path.write_text("1 1")
    assert wm.evaluate(recipe, make_editing_model(lambda: None), out=tmp_path / "run")["error"].value == 1


def test_data_change_keeps_rows_from_before_last_check(tmp_path, data_directory, monkeypatch):
    monkeypatch.setattr(data_monitor.DataMonitor, "is_check_due", True)
    recipe = wm.Recipe(dataset=NumberFiles(data_directory, "path"), task=Guessing(unit=2), metrics=[error])
    with pytest.raises(wm.UserError, match=r"3\.txt"):
        wm.evaluate(recipe, make_editing_model((data_directory / "3.txt").unlink), out=tmp_path / "run")
    assert sorted(path.stem for path in tmp_path.glob("run/units/*")) == ["000000", "000001"]


def test_permission_change_does_not_fail_run(data_directory):
    recipe = wm.Recipe(dataset=NumberFiles(data_directory, "path"), task=Guessing(unit=2), metrics=[error])
    assert wm.evaluate(recipe, make_editing_model(lambda: (data_directory / "3.txt").chmod(0o600)))["error"].value == 1


def test_change_of_in_memory_data_fails_run():
    @attrs.frozen(eq=False)
    class InMemory(wm.Dataset):
        root: np.ndarray

        def episodes(self):
            return [FileEpisode("2.txt", Deferred(lambda: self.root, path=Path(__file__)))]

    values = np.ones(3)
    with pytest.raises(wm.UserError, match="changed during the run: the data"):
        wm.evaluate(attrs.evolve(guessing(), dataset=InMemory(values)), make_editing_model(lambda: values.fill(2)))


SETTINGS, CALL_LOG = {"threshold": 0.5}, []


def get_threshold():
    return SETTINGS["threshold"]


class Exceeds(wm.Metric):
    needs, better = ("truth",), "lower"

    def measure(self, batch):
        CALL_LOG.append(len(batch))
        return batch["truth"] > get_threshold()


def test_compare_rejects_metric_whose_global_setting_changed(monkeypatch):
    recipe = guessing().with_metrics([Exceeds()])
    first, second = (wm.evaluate(recipe, Guesser(scale=scale)) for scale in (0.0, 1.0))
    assert wm.compare(second, first)["exceeds"].value == 0
    monkeypatch.setitem(SETTINGS, "threshold", 0.0)
    with pytest.raises(wm.UserError, match="SETTINGS"):
        wm.compare(wm.evaluate(recipe, Guesser()), first)
