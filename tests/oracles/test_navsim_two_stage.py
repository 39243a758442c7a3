"""The two-stage EPDMS against NAVSIM's own scorer."""

import json
import shutil

import numpy as np
import pytest
import shapely
import torch

import wmeval_sdk as wm
from wmeval_plugins.driving.motion import wrap_angle
from wmeval_plugins.driving.navsim import cache
from wmeval_plugins.driving.navsim.score import COLUMNS, compute_total
from wmeval_plugins.driving.navsim.two_stage import maps, scoring, traffic
from wmeval_plugins.driving.navsim.two_stage.dataset import read_mapping
from wmeval_sdk.scenes import Kind


@pytest.fixture(scope="module")
def pipeline(shared):
    return shared / "oracles/navsim_two_stage/pipeline"


@pytest.fixture(scope="module")
def lane_map(pipeline):
    return maps.read_map(next(pipeline.glob("maps/*/*/map.gpkg")))


def make_recipe(pipeline, options=None, **settings):
    paths = {"dataset.maps": pipeline / "maps", "dataset.mapping": pipeline / "mapping.yaml"}
    return wm.recipe("navsim-two-stage", data=pipeline / "metric_cache", options=paths | (options or {}), **settings)


def test_aggregation_matches_upstream(pipeline):
    oracle = json.loads((pipeline.parent / "aggregation.json").read_text())
    inputs, expected, rows = oracle["inputs"], oracle["expected"], []

    def approx(value):
        return pytest.approx(value, abs=oracle["tolerance"])

    for name, (now, previous, pairs) in zip(oracle["group_names"], oracle["reactive_all_mapping"], strict=True):
        tokens = [[now, previous], *pairs]

        def collect(source, key, tokens=tokens):
            return np.array([[source[token][key] for token in pair] for pair in tokens], np.float64)

        scores = {key: collect(inputs, key) for key in COLUMNS[2]}
        scores["score"] = compute_total({key: torch.from_numpy(values) for key, values in scores.items()}, 2).numpy()
        weights = scoring.compute_weights(
            collect(inputs, "end_point", tokens[:1])[0], collect(inputs, "start_point")[1:]
        )
        assert scores["score"] == approx(collect(expected["tokens"], "score"))
        assert weights == approx(collect(expected["tokens"], "weight")[1:])
        rows.append(scoring.aggregate_group(scores, weights))
        assert {key: rows[-1][key] for key in expected["groups"][name]} == approx(expected["groups"][name])
    means = {key: np.mean([row[key] for row in rows]) for key in rows[0]}
    assert means == approx(
        {key: expected[key] for key in ("stage_one", "stage_two", "combined")} | expected["sub_score_means"]
    )
    assert means["combined"] != approx(oracle["contrast_product_of_stage_means"]["value"])


def test_projected_map_matches_upstream(pipeline, lane_map):
    expected = json.loads((pipeline / "map_projected.json").read_text())
    segments = [*expected["lanes"].values(), *expected["connectors"].values()]
    layers = [
        (lane_map.polygons, [segment["polygon"] for segment in segments]),
        (lane_map.baselines, [segment["baseline"] for segment in segments]),
        (lane_map.intersections, [area["polygon"] for area in expected["intersections"].values()]),
    ]
    for geometries, coordinates in layers:
        assert len(geometries) == len(coordinates)
        for points in coordinates:
            errors = (
                np.abs(actual - points).max()
                for actual in map(shapely.get_coordinates, geometries)
                if len(actual) == len(points)
            )
            assert min(errors) < 1e-6
    limits = np.array([segment["speed_limit_mps"] for segment in segments], np.float64)
    np.testing.assert_allclose(np.sort(lane_map.speed_limits), np.sort(limits))


def test_traffic_matches_upstream(pipeline, lane_map):
    oracle = np.load(pipeline / "traffic.npz")
    names = sorted({key.rpartition("/")[0] for key in oracle})
    paths = {path.parent.name: path for path in pipeline.glob("metric_cache/*/*/*/*.pkl")}
    scenes = {token: cache.parse_reactive_scene(path, cache.decompress_file(path)) for token, path in paths.items()}
    selected = [scenes[name.partition("/")[2]] for name in names]
    placements = [scoring.place_scene_vehicles(scene, lane_map) for scene in selected]
    simulated = traffic.simulate_traffic(placements, np.array([oracle[f"{name}/ego"] for name in names]))
    for name, scene, actual in zip(names, selected, simulated, strict=True):
        expected = oracle[f"{name}/vehicles"].swapaxes(0, 1)
        assert (
            np.array(scene.current.ids)[scene.current.kinds == Kind.VEHICLE].tolist() == oracle[f"{name}/ids"].tolist()
        )
        actual[..., 2] = expected[..., 2] + wrap_angle(actual[..., 2] - expected[..., 2])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6, err_msg=name)


class PerScene(wm.Metric):
    needs = ("navsim_group_scores", "navsim_group_weights")

    def measure(self, batch):
        records = []
        for sample, scores, weights in zip(batch.samples, *(batch[field] for field in self.needs), strict=True):
            columns = {name: values.ravel() for name, values in scores.items()} | {"weight": [1, 1, *weights.ravel()]}
            rows = ({name: values[index] for name, values in columns.items()} for index in range(len(sample.locator)))
            records.append([{"token": f.token, "scores": row} for f, row in zip(sample.locator, rows, strict=True)])
        return {"": np.zeros(len(batch)), "records": records}


def test_submissions_match_upstream_in_python_and_on_command_line(pipeline, wmeval):
    recipe = make_recipe(pipeline).with_metrics(["epdms", PerScene()])
    for name, expected in json.loads((pipeline / "expected.json").read_text()).items():
        result = wm.evaluate(recipe, predictions=pipeline / f"{name}.pkl")
        assert {record["token"] for record in result.records} == expected["tokens"].keys()
        for record in result.records:
            assert record["scores"] == pytest.approx(expected["tokens"][record["token"]], abs=1e-5), record["token"]
        means = {
            f"epdms/{key}": 100 * value for key, value in (expected["summary"] | expected["sub_score_means"]).items()
        }
        assert result.scalars() == pytest.approx(means | {"per_scene": 0}, abs=1e-3)
        replayed = 100 * expected["contrast_log_replay"]["summary"]["combined"]
        assert result["epdms/combined"].value != pytest.approx(replayed, abs=1e-3)
        document = wmeval.json(
            "run", "navsim-two-stage", "--data", pipeline / "metric_cache", "--predictions", pipeline / f"{name}.pkl",
            "--set", f"dataset.maps={pipeline / 'maps'}", "--set", f"dataset.mapping={pipeline / 'mapping.yaml'}",
        )  # fmt: skip
        assert {key: score["value"] for key, score in document["scores"].items()} == pytest.approx(means, abs=1e-3)


def test_limit_keeps_group_complete_for_live_planner(pipeline):
    complete = {row["sample"]: row for row in wm.evaluate(make_recipe(pipeline), "constant-velocity").rows()}
    (row,) = wm.evaluate(make_recipe(pipeline, limit=1), "constant-velocity").rows()
    assert row == pytest.approx(complete[row["sample"]]) and len(complete) == len(
        read_mapping(pipeline / "mapping.yaml")
    )


def test_missing_scene_and_map_are_named_together(pipeline, tmp_path):
    token = read_mapping(pipeline / "mapping.yaml")[0][-1]
    (tmp_path / "mapping.yaml").write_text((pipeline / "mapping.yaml").read_text().replace(token, "absent"))
    shutil.copy(next(pipeline.glob("maps/*.json")), tmp_path)
    recipe = make_recipe(pipeline, {"dataset.maps": tmp_path, "dataset.mapping": tmp_path / "mapping.yaml"})
    with pytest.raises(wm.UserError, match=r"(?s)lacks 1 scenes of the mapping: absent.*map\.gpkg"):
        wm.evaluate(recipe, "constant-velocity")


def test_missing_plan_is_named_or_skips_its_group(pipeline):
    tokens = [token for group in read_mapping(pipeline / "mapping.yaml") for token in group]
    plans = {
        "ids": tokens[:-1],
        "trajectories": np.tile(np.arange(1, 9)[:, None] * [3.0, 0, 0], (len(tokens) - 1, 1, 1)),
    }
    with pytest.raises(wm.UserError, match=tokens[-1]):
        wm.evaluate(make_recipe(pipeline), predictions=plans)
    result = wm.evaluate(make_recipe(pipeline, {"task.partial": True}), predictions=plans)
    assert result.coverage["listed"] - result.coverage["scored"] == 1


def test_one_stage_recipe_points_to_two_stage_recipe(pipeline):
    result = wm.evaluate(wm.recipe("navsim", data=pipeline / "metric_cache"), "constant-velocity")
    assert "navsim-two-stage" in " ".join(result.warnings())
