import json
import subprocess
import sys

import numpy as np
import pytest

import wmeval_sdk as wm
from tests import fake_plugins
from tests.fake_plugins import Guesser, Guessing, Numbers, error

SUITE_FILE = """
baseline = "Zero"

[recipes.First]
use = "guessing"

[recipes.Second]
use = "guessing"
options.dataset.draw = 1

[models]
Zero = "guesser"
Half = { use = "guesser", scale = 0.5 }

[published]
source = "Table 1"
rows.Prior.Second.error = 0.125
"""
MODELS = {"Zero": "guesser", "Half": Guesser(scale=0.5)}


def compute_error(scale, draw):
    return (1 - scale) * np.abs([episode.values for episode in Numbers(draw=draw).episodes()]).mean()


def build_recipes():
    return {"First": "guessing", "Second": wm.recipe("guessing", options={"dataset.draw": 1})}


def get_values(document):
    return {(row["benchmark"], row["run"]): row["value"] for row in json.loads(document)["rows"]}


EXPECTED = {
    (title, name): compute_error(scale, draw)
    for draw, title in enumerate(["First", "Second"])
    for name, scale in [("Zero", 0), ("Half", 0.5)]
}


@pytest.fixture
def call_log(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_LOG", str(path := tmp_path / "calls.log"))
    return path


@pytest.fixture
def suite_file(tmp_path):
    (path := tmp_path / "suite.toml").write_text(SUITE_FILE)
    return path


def test_evaluate_suite_scores_every_pair_and_resumes(tmp_path, call_log):
    def evaluate():
        call_log.write_text("")
        comparison = wm.evaluate_suite(build_recipes(), MODELS, baseline="Zero", output_directory=tmp_path / "runs")
        assert get_values(comparison.format("json")) == pytest.approx(EXPECTED)
        assert comparison["error"].verdict == "better"
        return len(call_log.read_text().splitlines())

    assert evaluate() == 4 * 60
    assert wm.load(tmp_path / "runs/second/half")["error"].value == pytest.approx(EXPECTED["Second", "Half"])
    assert evaluate() <= 4 * 20  # two work units of each run are verified


def test_models_of_one_recipe_share_cache():
    cached = []

    class Caching(Guessing):
        def prepare(self, job):
            cached.append(job.cache.get("head"))
            job.cache.put("head", "trained", 1)
            return super().prepare(job)

    recipe = wm.Recipe(dataset=Numbers(), task=Caching(), metrics=[error])
    wm.evaluate_suite({"A": recipe, "B": recipe}, MODELS)
    assert cached == [None, "trained", None, "trained"]


def test_evaluate_suite_reports_all_problems_before_any_work(tmp_path, call_log):
    wm.evaluate(wm.recipe("guessing", limit=5), "guesser", out=tmp_path / "runs/second/zero")
    call_log.unlink()
    with pytest.raises(wm.UserError, match=r"(?s)Typo on First: Unknown adapter.*Zero on Second: .*another run"):
        wm.evaluate_suite(build_recipes(), MODELS | {"Typo": "gueser"}, output_directory=tmp_path / "runs")
    assert not call_log.exists()


def test_evaluate_suite_rejects_missing_weights_before_any_work(tmp_path, call_log):
    model = type("Trained", (Guesser,), {"weights": wm.Weights(tmp_path / "absent.pt")})
    with pytest.raises(wm.UserError, match=r"absent\.pt"):
        wm.evaluate_suite(["guessing"], {"Zero": "guesser", "Trained": model})
    assert not call_log.exists()


def test_evaluate_suite_rejects_different_samples_before_any_work(call_log):
    class Selective(Guessing):
        def samples(self, dataset, model):
            return list(super().samples(dataset, model))[int(2 * model.scale) :]

    with pytest.raises(wm.UserError, match=r"different samples \(Zero has 60, Half has 59\)"):
        wm.evaluate_suite([wm.Recipe(dataset=Numbers(), task=Selective(), metrics=[error])], MODELS)
    assert not call_log.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": MODELS, "baseline": "zero"}, "Did you mean 'Zero'"),
        ({"models": {"A b": "guesser", "a/B": "guesser"}}, "would share the directory a-b"),
        ({"models": {"..": "guesser"}}, "no letter or digit"),
        ({"models": ["guesser", Guesser(scale=1)]}, "2 of `models` are named guesser"),
        ({"predictions": {"Saved": {"Third": "file"}}}, "Unknown recipe in the row Saved"),
        ({"predictions": {"Saved": {"First": "file"}}}, "no predictions for Second"),
        ({}, "has no model"),
    ],
)
def test_evaluate_suite_rejects_invalid_argument(arguments, message):
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate_suite(build_recipes(), **arguments)


def test_evaluate_suite_scores_saved_predictions():
    real = {
        name: np.random.default_rng(index).integers(0, 200, (3, 16, 16, 3), np.uint8) for index, name in enumerate("ab")
    }
    predictions = {
        f"+{offset}": {"Clips": {name: video + offset for name, video in real.items()}} for offset in (1, 10)
    }
    recipe = wm.recipe("video-quality", data=real, metrics=["psnr"])
    comparison = wm.evaluate_suite({"Clips": recipe}, predictions=predictions)
    assert comparison["psnr"].value == pytest.approx(20, abs=1e-3)
    assert r"+1 & $\mathbf{48.13}$" in comparison.to_latex() and "PSNR (dB)" in comparison.to_latex()


def test_suite_command_reads_file_and_flags(suite_file, wmeval):
    document = wmeval(
        "suite", suite_file, "--model", f"Mine={fake_plugins.__file__}:Guesser", "--set", "Mine:model.scale=0.75",
        "--set", "second:dataset.draw=2", "--only", "second", "--format", "json",
    ).out  # fmt: skip
    expected = {
        ("Second", name): compute_error(scale, 2) for name, scale in [("Mine", 0.75), ("Half", 0.5), ("Zero", 0)]
    }
    assert get_values(document) == pytest.approx(expected | {("Second", "Prior (published)"): 0.125})
    table = " ".join(wmeval("suite", suite_file).out.split())
    assert f"Half {EXPECTED['First', 'Half']:.3f}*" in table and "Published Prior 0.125" in table


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('recipes.A = "guessing"\nmodels.B = "model.py:Model"', "cannot name code to run"),
        ('recipes.A = "recipe.py:build"', "cannot name code to run"),
        ('recipes = ["guessing"]', "must be a table"),
        ('recipes.A = "guessing"\nmodel.B = "guesser"', "Did you mean 'models'"),
        ('recipes.A = { use = "guessing", limt = 3 }', "Did you mean 'limit'"),
    ],
)
def test_suite_command_rejects_invalid_file(content, message, suite_file, wmeval):
    suite_file.write_text(content)
    assert message in wmeval.error("suite", suite_file)


def test_suite_command_prints_once_under_torchrun(suite_file, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    rendezvous = ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    suite = ["suite", suite_file, "--plugin", fake_plugins.__file__, "--out", tmp_path / "runs", "--format", "json"]
    command = [sys.executable, *launcher, *rendezvous, "-m", "wmeval_sdk", *suite]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert get_values(process.stdout) == pytest.approx(EXPECTED | {("Second", "Prior (published)"): 0.125})
    assert process.stderr.count("Evaluating Half on First") == 1
    assert wm.load(tmp_path / "runs/first/half").provenance["ranks"] == 2


def test_dino_world_takes_three_roots_and_has_published_rows(tmp_path):
    suite = wm.suite("dino-world", data={name: tmp_path / name for name in ("vspw", "cityscapes", "kitti")}, limit=9)
    assert {title: (recipe.dataset.root.name, recipe.limit) for title, recipe in suite.recipes.items()} == {
        "VSPW": ("vspw", 9), "Cityscapes": ("cityscapes", 9), "KITTI": ("kitti", 9),
    }  # fmt: skip
    assert suite.published.rows["DINO-world"]["KITTI"] == {
        "present/rmse": 2.963,
        "short/rmse": 3.214,
        "mid/rmse": 4.268,
    }
    assert "second-hand" in suite.published.format_note()


def test_suite_command_names_flag_for_missing_data(wmeval):
    assert "Pass --data KITTI=PATH" in wmeval.error("suite", "dino-world", "--only", "kitti")
