import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import wmeval_sdk as wm

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_outside_package_installs_and_runs(tmp_path, wmeval, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, EXAMPLES / "outside_package"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    wmeval.process("run", "bouncing", "--model", "shift", "--out", "run")
    rows = json.loads(wmeval.process("compare", "run", "--by", "bounces", "--format", "json").stdout)["rows"]
    error = {row["benchmark"]: row["value"] for row in rows if row["score"] == "position_error"}
    assert error["bouncing, bounces=no"] == pytest.approx(0, abs=1e-5) and error["bouncing, bounces=yes"] > 1
    assert wmeval.process("check", "wmeval-bouncing").stdout.count("passed") == 3


def test_checkpoint_sweep_trains_one_head(empty_cache, capsys):
    runpy.run_path(str(EXAMPLES / "checkpoint_sweep.py"))
    assert len(list(empty_cache.rglob("heads/*.safetensors"))) == 1
    assert wm.compare("runs/step-1000", "runs/step-2000")["short/miou"].verdict == "worse"
    assert "Δ step-1000 vs copy-last" in capsys.readouterr().out


def test_training_loop_example_improves_psnr(capsys):
    network = runpy.run_path(str(EXAMPLES / "training_loop.py"))["network"]
    psnr = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(psnr) == 3 and psnr[0] < psnr[-1] and network.training


def test_action_conditioned_example_beats_copy_last():
    comparison = runpy.run_path(str(EXAMPLES / "action_conditioned.py"))["comparison"]
    assert [comparison[key].verdict for key in ("psnr", "ssim", "delta_psnr")] == ["better"] * 3
