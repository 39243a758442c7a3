import itertools
import subprocess
import sys
import uuid

import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from wmeval_sdk.testing import check_adapter, check_dataset, check_metric


class Centred(wm.Metric):
    needs = ("truth",)

    def measure(self, batch):
        return batch["truth"] - batch["truth"].mean()


class Positional(Centred):
    def measure(self, batch):
        return np.cumsum(batch["truth"])


class MutatesInput(Centred):
    def measure(self, batch):
        return np.abs(batch["truth"], out=batch["truth"]) + batch["truth"].__iadd__(1)


class RetainsState(Centred):
    def __init__(self):
        self._seen = []

    def measure(self, batch):
        self._seen += list(batch["truth"])
        return batch["truth"]


class ReadsUndeclaredField(Centred):
    def measure(self, batch):
        return batch["guess"]


class NeedsUnknownField(Centred):
    needs = ("trouth",)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (Centred, "reduce over every axis but the first"),
        (Positional, "from its own sample"),
        (MutatesInput, "Work on a copy"),
        (RetainsState, "keeps state"),
        (ReadsUndeclaredField, "Add it to `needs`"),
        (NeedsUnknownField, "No task yields"),
    ],
)
def test_check_metric_reports_contract_violation(metric, message):
    with pytest.raises(wm.UserError, match=message):
        check_metric(metric)


def build_pixel_model(transform):
    def forecast(self, past, steps):
        return transform(past.frames[:, -1:].expand(-1, steps, -1, -1, -1))

    return type("Model", (wm.PixelAdapter,), {"forecast": forecast})()


call_counter = itertools.count(1)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frames: frames.movedim(2, -1), r"\(B, steps, 3, H, W\)"),
        (lambda frames: frames * 255, r"scaled and clamped to \[0, 1\]"),
        (lambda frames: frames * torch.nan, "NaN"),
        (lambda frames: frames / next(call_counter), "Two runs with one seed differ"),
        (lambda frames: frames.mean(0, keepdim=True).expand_as(frames), "other samples in its batch"),
    ],
)
def test_check_adapter_reports_contract_violation(transform, message):
    with pytest.raises(wm.UserError, match=message):
        check_adapter(build_pixel_model(transform))


@pytest.mark.parametrize(
    ("ids", "message"),
    [(lambda: "aba", "ids repeat: a"), (lambda: [uuid.uuid4().hex], "listings differ"), (lambda: [1], "strings")],
)
def test_check_dataset_reports_contract_violation(ids, message):
    with pytest.raises(wm.UserError, match=message):
        check_dataset(type("Data", (wm.Dataset,), {"episodes": lambda self: map(wm.Episode, ids())}))


def test_check_and_run_accept_unpackaged_file(tmp_path, wmeval):
    (file := tmp_path / "custom.py").write_text(
        "import wmeval_sdk as wm\n"
        "@wm.mean_metric(better='lower')\ndef bias(guess, truth):\n    return guess - truth\n"
        "@wm.mean_metric(better='lower')\ndef spread(truth):\n    return truth - truth.mean()\n"
    )
    lines = wmeval("check", file, status=1).out.splitlines()
    assert [line.split()[:3] for line in lines] == [["passed", "metric", "bias"], ["FAILED", "metric", "spread:"]]
    document = wmeval.json(
        "run", "guessing", "--model", "guesser", "--set", "model.scale=1", "--metrics", f"{file}:bias"
    )
    assert document["scores"]["bias"]["value"] == 0


def test_new_writes_installable_packages_with_passing_tests(tmp_path, wmeval, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"metric": "my-score", "adapter": "my-model", "dataset": "my_data"}
    for kind, name in names.items():
        wmeval("new", name, "--kind", kind)
    assert "exists already" in wmeval.error("new", "my-score")
    assert "cannot name a package" in wmeval.error("new", "../up")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, *(f"./{name}" for name in names.values())], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    listed = [line.split()[:2] for line in wmeval.process("list").stdout.splitlines()]
    assert all([name, name] in listed for name in names.values())
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", *names.values()], capture_output=True, text=True)
    assert "3 passed" in tests.stdout, tests.stdout
