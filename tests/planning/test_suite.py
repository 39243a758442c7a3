"""The suite `planning`, and `wmeval run --baseline`."""

import pytest

import wmeval_sdk as wm
from wmeval_plugins.driving.synthetic import build_demo_scenes


def test_closed_loop_planner_matches_closed_loop_with_that_policy():
    scenes, recipe = build_demo_scenes(3), wm.suite("planning").recipes["Closed-loop"]
    actual = wm.evaluate(wm.recipe(recipe, data=scenes, options={"task.world": "kinematic-idm"}), "constant-velocity")
    expected_recipe = wm.recipe(
        "closed-loop", data=scenes, metrics=recipe.metrics, options={"task.policy": "constant-velocity"}
    )
    assert actual.scalars() == wm.evaluate(expected_recipe, "kinematic-idm").scalars()


def test_planning_suite_scores_every_procedure():
    options = {"dataset.root": build_demo_scenes(2), "Adversarial:task.variants": 1}
    comparison = wm.evaluate_suite(wm.suite("planning", options=options), progress=False)
    keys = ["dtw", "exact/collision_3s", "expert_indistinguishability", "step_compliance", "success", "min_ttc"]
    for benchmark, key in zip(comparison.benchmarks, keys, strict=True):
        assert benchmark.runs["Constant velocity"][key].value is not None


@pytest.fixture
def recipe_path(tmp_path):
    recipe = wm.Recipe(dataset=wm.dataset("crossroads", count=3), task="trajectory", metrics=["ade"])
    recipe.save(path := tmp_path / "recipe.toml")
    return path


def test_run_baseline_scores_both_models(wmeval, recipe_path):
    document = wmeval.json("run", recipe_path, "--model", "log-replay", "--baseline", "constant-velocity")
    assert document["scores"]["ade"]["value"] == pytest.approx(0, abs=1e-9)
    expected = wm.evaluate(recipe_path, "constant-velocity")["ade"].value
    assert document["baseline"]["scores"]["ade"]["value"] == expected > 1


def test_run_incompatible_baseline_fails_before_model_runs(wmeval, recipe_path, tmp_path):
    message = wmeval.error("run", recipe_path, "--model", "idm", "--baseline", "kinematic", "--out", tmp_path / "run")
    assert "kinematic" in message
    assert not (tmp_path / "run").exists()
