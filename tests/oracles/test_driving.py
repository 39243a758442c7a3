"""The driving family against the established implementations."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import shapely
import torch
from numpy.testing import assert_allclose, assert_array_equal

import wmeval_sdk as wm
from tests.rules.cases import evaluate_rules, subsample_scene, transform_scene
from wmeval_plugins.driving import motion
from wmeval_plugins.driving.episodes import extract_windows
from wmeval_plugins.driving.navsim import comfort
from wmeval_plugins.driving.navsim.cache import read_scene
from wmeval_plugins.driving.navsim.dataset import LoadedScenes
from wmeval_plugins.driving.navsim.scene import NavsimScene
from wmeval_plugins.driving.navsim.score import COLUMNS, EC, score_plans, simulate
from wmeval_plugins.driving.navsim.simulator import interpolate_plans
from wmeval_plugins.driving.planning import displacement
from wmeval_plugins.driving.planning.collisions import compute_sparsedrive_yaw, raster_collisions
from wmeval_plugins.driving.planning.protocols import Surroundings
from wmeval_plugins.driving.planning.warping import dtw
from wmeval_plugins.driving.readers.commonroad import read_commonroad
from wmeval_plugins.driving.rules.rule import Rule, Verdicts, Violation
from wmeval_sdk import lanes, scenes
from wmeval_sdk.scenes import Kind, Tracks

DISPLACEMENT = ["displacement", "displacement_av2_noncommercial"]
HORIZONS = ("1s", "2s", "3s")
KINDS = {"VEHICLE": Kind.VEHICLE, "PEDESTRIAN": Kind.PEDESTRIAN, "BICYCLE": Kind.CYCLIST}
ATOL = 1e-5
COLOURS = ["inactive", "green", "yellow", "red", "redYellow"]


@pytest.fixture(scope="module")
def oracles(shared):
    return shared / "oracles" / "driving"


@pytest.fixture(scope="module")
def oracle(oracles):
    def load(name):
        path = oracles / name
        return json.loads(path.read_text()) if name.endswith(".json") else dict(np.load(f"{path}.npz"))

    return load


def assert_close(actual, expected, tolerance):
    assert_allclose(actual, expected, rtol=0, atol=tolerance)


# Displacement, DTW, boxes, the nuScenes protocols and readers.


def test_box_functions_match_oracle(oracle):
    oracle_data = oracle("boxes")
    a, b = oracle_data["a"], oracle_data["b"]
    flat = a[:, [0, 1, 6]], a[:, 3:5], b[:, [0, 1, 6]], b[:, 3:5]
    assert_array_equal(scenes.boxes_overlap(*flat), oracle_data["intersects"])
    actual = {
        "distance": scenes.box_distance(*flat),
        "area": scenes.intersection_area(*flat),
        "iou_bev": scenes.iou_bev(*flat),
        "iou_3d": scenes.iou_3d(a, b),
    }
    for name, values in actual.items():
        assert (
            np.abs(values - oracle_data[name]) <= np.where(oracle_data["case"] == "random-utm", 1e-6, 1e-9)
        ).all(), name


@pytest.mark.parametrize("name", DISPLACEMENT)
def test_per_mode_displacement_matches_oracle(oracle, name):
    oracle_data = oracle(name)
    errors = displacement.displacement_errors(oracle_data["pred"], oracle_data["gt"])
    pairs = {"min_ade": "ade", "min_fde": "fde", "miss_rate": "missed"}
    pairs |= {"brier_min_ade": "brier_ade", "brier_min_fde": "brier_fde"}
    for mode in range(errors.shape[1]):
        single_mode = displacement.argoverse_scores(errors[:, [mode]], oracle_data["prob"][:, [mode]])
        for key, oracle_key in pairs.items():
            assert_close(single_mode[key], oracle_data[f"av2_{oracle_key}"][:, mode], 1e-9)
        best = displacement.nuscenes_scores(errors, oracle_data["prob"], top=mode + 1)
        for key, oracle_key in {"min_ade": "min_ade", "min_fde": "min_fde", "miss_rate": "miss"}.items():
            assert_close(best[key], oracle_data[f"nuscenes_{oracle_key}"][:, mode], 1e-9)


@pytest.mark.parametrize("name", DISPLACEMENT)
def test_trajectory_recipe_matches_both_conventions(oracle, name, tmp_path, wmeval):
    oracle_data = oracle(name)
    count, modes = oracle_data["prob"].shape
    ids = [f"s{row}" for row in range(count)]
    np.savez(tmp_path / "truth.npz", ids=ids, trajectories=oracle_data["gt"], interval=0.1)
    np.savez(
        tmp_path / "model.npz",
        ids=ids[::-1],
        trajectories=oracle_data["pred"][::-1],
        probabilities=oracle_data["prob"][::-1],
    )
    tops = "--set", f"argoverse.top={modes}", "--set", f"nuscenes.top=1,{modes}"
    run = wmeval.json(
        "run", "trajectory", "--data", tmp_path / "truth.npz", "--predictions", tmp_path / "model.npz", *tops
    )
    rows, first = np.arange(count), oracle_data["prob"].argmax(1)
    best = np.lexsort((-oracle_data["prob"], oracle_data["av2_fde"]))[:, 0]  # ties in FDE go to the more likely mode
    expected = {
        "ade": oracle_data["av2_ade"][rows, first],
        "fde": oracle_data["av2_fde"][rows, first],
        "ade/mean_of_modes": oracle_data["av2_ade"],
        "fde/mean_of_modes": oracle_data["av2_fde"],
        f"argoverse/min_ade_{modes}": oracle_data["av2_ade"][rows, best],
        f"argoverse/min_fde_{modes}": oracle_data["av2_fde"][rows, best],
        f"argoverse/miss_rate_{modes}": oracle_data["av2_missed"][rows, best],
        f"argoverse/brier_min_fde_{modes}": oracle_data["av2_brier_fde"][rows, best],
        "nuscenes/min_fde_1": oracle_data["nuscenes_min_fde"][:, 0],
        f"nuscenes/min_ade_{modes}": oracle_data["nuscenes_min_ade"][:, -1],
        f"nuscenes/miss_rate_{modes}": oracle_data["nuscenes_miss"][:, -1],
    }
    for key, values in expected.items():
        assert run["scores"][key]["value"] == pytest.approx(values.mean(), abs=1e-9), key


def test_dtw_matches_oracle(oracle):
    oracle_data = oracle("dtw")
    a, b = (
        np.where(
            np.arange(oracle_data[side].shape[1])[:, None] < oracle_data[f"len_{side}"][:, None, None],
            oracle_data[side],
            np.nan,
        )
        for side in "ab"
    )
    actual = np.empty(len(a))
    for window in np.unique(oracle_data["window"]).tolist():
        rows = oracle_data["window"] == window
        actual[rows] = dtw(a[rows], b[rows], window=window)
    assert_close(actual, oracle_data["dtaidistance"], 1e-9)
    assert_close(actual, oracle_data["tslearn"], 1e-9)
    assert_close(dtw(a, b, window=None), oracle_data["unbanded"], 1e-9)
    assert not np.allclose(actual, oracle_data["seed_literal"])
    assert not np.allclose(actual, oracle_data["strict_band"])


def test_nuplan_bounds_match_oracle(oracle):
    oracle_data = oracle("comfort")
    names = list(motion.COMFORT_BOUNDS["nuplan"])
    signals = SimpleNamespace(**dict(zip(names, oracle_data["nuplan_range"].swapaxes(0, 1), strict=True)))
    assert_array_equal(np.stack(list(motion.check_bounds(signals, "nuplan").values()), 1), oracle_data["nuplan_ok"])


@pytest.fixture(scope="module")
def planning(oracle):
    oracle_data = oracle("nuscenes_planning")
    agents = oracle_data["agents"].swapaxes(1, 2)[..., [0, 1, 4, 2, 3]].astype(float)
    ground_truth = np.where(oracle_data["gt_valid"][..., None], oracle_data["gt"].astype(float), np.nan)
    kinds = np.where(oracle_data["is_pedestrian"], Kind.PEDESTRIAN, Kind.VEHICLE)
    surroundings = Surroundings(
        ego_box=None,
        poses=agents[:, :, 1:, :3],
        sizes=np.fmax.reduce(agents[..., 3:], 2),
        kinds=kinds,
        present=~np.isnan(agents[:, :, 0, 0]),
        seen=np.ones(kinds.shape, bool),
        sensed=np.ones(agents[:, :, 1:, 0].shape, bool),
    )
    return oracle_data, agents, ground_truth, surroundings


@pytest.mark.parametrize("name", ["uniad", "stp3", "vad", "sparsedrive"])
def test_protocol_steps_match_oracle(planning, name):
    oracle_data, _, ground_truth, surroundings = planning
    l2, collides, true_collisions = wm.metric(name).measure_steps(
        oracle_data["pred"].astype(float), ground_truth, surroundings
    )
    counted = oracle_data["gt_valid"] & (name == "uniad" or oracle_data["gt_valid"].all(1, keepdims=True))
    assert_array_equal(
        collides[counted], oracle_data["vad_step_box_col" if name == "vad" else f"{name}_obj_box_col"][counted]
    )
    if f"{name}_gt_box_col" in oracle_data:
        assert_array_equal(true_collisions[counted], oracle_data[f"{name}_gt_box_col"][counted])
    if name != "vad":
        assert_close(l2[counted], oracle_data[f"{name}_l2"][counted], 1e-5)
    else:
        is_complete = oracle_data["gt_valid"].all(1)
        assert_close(
            wm.metric(name).reduce_to_horizons(l2, oracle_data["gt_valid"])[is_complete, 1::2],
            oracle_data["vad_l2"][is_complete],
            1e-5,
        )


def test_sparsedrive_yaw_matches_oracle(planning):
    oracle_data = planning[0]
    is_complete = oracle_data["gt_valid"].all(1)
    assert_close(
        compute_sparsedrive_yaw(oracle_data["pred"].astype(float))[is_complete],
        oracle_data["sparsedrive_yaw"][is_complete],
        1e-5,
    )


@pytest.mark.parametrize("name", ["uniad", "stp3", "vad"])
def test_raster_collisions_match_upstream_rasters(planning, name):
    oracle_data, _, ground_truth, surroundings = planning
    rasters, is_complete = np.unpackbits(oracle_data[f"{name}_occupancy"], axis=-1), oracle_data["gt_valid"].all(1)
    random, verdicts = np.random.default_rng(0), []
    nearest = np.take_along_axis(surroundings.poses, np.isnan(surroundings.poses[..., :1]).argsort(1, kind="stable"), 1)
    for agent in range(min(nearest.shape[1], 12)):
        probes = np.nan_to_num(nearest[:, agent, :, :2]) + random.uniform(-5, 5, ground_truth.shape)
        rows = 2 * probes[..., 1, None] + np.arange(97, 105)
        columns = (-2 if name == "stp3" else 2) * probes[..., 0, None] + np.arange(98, 102)
        rows, columns = (np.trunc(v).astype(int).clip(0, 199) for v in (200 - rows if name == "vad" else rows, columns))
        sample, step = np.indices(ground_truth.shape[:2])[..., None, None]
        expected = rasters[sample, step, rows[..., None], columns[..., None, :]].any((2, 3))
        assert_array_equal(wm.metric(name).detect_collisions(probes, surroundings)[is_complete], expected[is_complete])
        verdicts.append(expected[is_complete])
    assert 0.1 < np.mean(verdicts) < 0.9
    assert not raster_collisions(ground_truth, surroundings.poses[:, :0], surroundings.sizes[:, :0], name).any()


def test_nuscenes_planning_recipe_matches_upstream_means(oracle, planning, tmp_path, wmeval):
    oracle_data, agents, ground_truth, surroundings = planning
    ids = [f"s{row}" for row in range(len(ground_truth))]
    from_now = np.concatenate([np.zeros_like(ground_truth[:, :1]), ground_truth], 1)
    times = np.arange(from_now.shape[1]) / 2
    np.savez(
        tmp_path / "data.npz",
        ids=ids,
        trajectories=from_now,
        times=times,
        agents=agents,
        agent_kinds=surroundings.kinds,
    )
    np.savez(tmp_path / "plans.npz", ids=ids, trajectories=oracle_data["pred"])
    command = "run", "nuscenes-planning", "--data", tmp_path / "data.npz", "--predictions", tmp_path / "plans.npz"
    scores = wmeval.json(*command)["scores"]
    running = wmeval.json(*command, "--metrics", "uniad", "--set", "uniad.running_mean=true")["scores"]
    keys = {"l2": ("l2", 1), "obj_box_col": ("collision", 100), "gt_box_col": ("gt_collision", 100)}
    for protocol, summary in oracle("nuscenes_planning_summary.json").items():
        name, actual = protocol.split("_")[0], running if protocol == "uniad_running_average" else scores
        for oracle_key in summary.keys() & keys:
            key, scale = keys[oracle_key]
            values = [actual[f"{name}/{key}_{horizon}"]["value"] / scale for horizon in (*HORIZONS, "avg")]
            assert_close(values, [*summary[oracle_key], np.mean(summary[oracle_key])], 1e-5)
    assert (scores["uniad/l2_3s"]["n"], scores["vad/l2_3s"]["n"]) == (len(ids), oracle_data["gt_valid"].all(1).sum())


def test_nuscenes_reader_matches_oracle(oracle, shared):
    directory = shared / "data/driving/nuscenes-format"
    oracle_data = oracle("nuscenes_reader.json")
    annotations = json.loads(next(directory.glob("v1.0-*/sample_annotation.json")).read_text())
    instance_of = {row["token"]: row["instance_token"] for row in annotations}
    episodes = [episode.to_lidar_frame() for episode in wm.dataset("scenes", root=directory).episodes()]
    samples = [sample for episode in episodes for sample in episode.samples(future=3, stride=None)]
    assert {sample.id for sample in samples} == set(oracle_data)
    longest = max(len(entry["ego_future"]) for entry in oracle_data.values())
    windows = extract_windows(samples, np.arange(longest + 1) / 2)
    for row, sample in enumerate(samples):
        future = np.reshape(oracle_data[sample.id]["ego_future"], (-1, 2))
        assert_close(windows.ego[row, 1 : len(future) + 1, :2], future, 1e-5)
        assert np.isnan(windows.ego[row, len(future) + 1 :]).all()
        boxes = oracle_data[sample.id]["boxes"]
        assert (~np.isnan(windows.agents[row, :, 0, 0])).sum() == len(boxes)
        for token, (x, y, _, length, width, _, yaw) in boxes.items():
            slot = list(windows.agent_ids[row]).index(instance_of[token])
            assert_close(
                [*windows.agents[row, slot, 0, :2], *windows.agent_sizes[row, slot]], [x, y, length, width], 1e-5
            )
            assert_close(motion.wrap_angle(windows.agents[row, slot, 0, 2] - yaw), 0, 1e-5)


@pytest.mark.parametrize(
    ("recipe", "data"),
    [
        *[
            (recipe, data)
            for recipe in ("trajectory", "nuscenes-planning", "long-horizon-planning")
            for data in ("commonroad", "nuscenes-format", "av2-noncommercial/sensor")
        ],
        ("trajectory", "av2-noncommercial/forecasting"),
    ],
)
def test_baselines_on_real_scenes_are_ordered(shared, recipe, data):
    configured = wm.recipe(recipe, data=shared / "data/driving" / data)
    replay, straight = (wm.evaluate(configured, model) for model in ("log-replay", "constant-velocity"))
    key = "exact/l2_3s" if recipe == "nuscenes-planning" else "fde"
    assert replay[key].value == pytest.approx(0, abs=1e-9)
    assert straight[key].value > 0.1
    if recipe == "nuscenes-planning":
        assert replay["exact/collision_3s"].value == replay["exact/gt_collision_3s"].value
        assert replay["vad/collision_avg"].value == 0
    if recipe == "long-horizon-planning":
        assert straight["expert_similarity"].value < replay["expert_similarity"].value == pytest.approx(1)
        assert replay["comfort_rate"].value == replay["comfort_rate/expert"].value


def test_argoverse_sensor_logs_have_fixed_static_objects_and_ego_on_road(shared):
    for episode in wm.dataset("scenes", root=shared / "data/driving/av2-noncommercial/sensor").episodes():
        scene = episode.scene()
        static_positions = scene.tracks.states[scene.tracks.kinds == Kind.STATIC, :, :2]
        assert np.median(np.nanmax(static_positions, 1) - np.nanmin(static_positions, 1)) < 0.3
        ego = scene.tracks.states[scene.tracks.ids.index(scene.ego)]
        road = shapely.union_all([shapely.Polygon(ring) for ring in scene.map.drivable])
        assert shapely.contains_xy(road, ego[:, 0], ego[:, 1]).all()
        assert (
            np.nanmax(np.abs(motion.wrap_angle(motion.compute_travel_direction(ego, scene.tracks.times) - ego[:, 2])))
            < 0.5
        )


# NAVSIM v1.1 and v2 themselves, on recorded scenes and on files that they wrote.


def load_pdm_scenes(directory, version):
    """Each scene of the oracle, with its plans."""
    described, inputs = json.loads((directory / "pdm_scenes.json").read_text()), np.load(directory / "pdm_inputs.npz")
    for n, scene in enumerate(described["scenes"]):
        areas = [(area["id"], area["layer"], shapely.Polygon(area["ring"])) for area in described["maps"][scene["map"]]]
        lanes = {id: polygon for id, layer, polygon in areas if layer in ("LANE", "LANE_CONNECTOR")}
        boxes, plans = inputs[f"s{n}_agents"].swapaxes(0, 1), inputs[f"s{n}_plans"]
        red = np.arange(len(boxes[0])) >= scene["red"]["first_step"]
        agents = Tracks(
            ids=tuple(map(str, range(len(boxes)))),
            kinds=np.array([KINDS.get(kind, Kind.STATIC) for kind in scene["agent_types"]]),
            sizes=np.fmax.reduce(boxes[..., 2:4], axis=1),
            times=np.arange(boxes.shape[1]) / 10,
            states=boxes[..., [0, 1, 4, 5]],
        )
        built = NavsimScene(
            id=f"s{n}",
            log=f"log{n}",
            version=version,
            time_us=10**7,
            start=inputs[f"s{n}_init"],
            reference=np.vstack([np.zeros(3), inputs[f"s{n}_reference"]]),
            agents=agents,
            drivable=[
                p for _, layer, p in areas if layer in ("ROADBLOCK", "INTERSECTION", "DRIVABLE_AREA", "CARPARK_AREA")
            ],
            intersections=[polygon for _, layer, polygon in areas if layer == "INTERSECTION"],
            lanes=list(lanes.values()),
            route=[lanes[id] for id in scene["route_lane_ids"] if id in lanes],
            centerline=np.array(scene["centerline"])[:, :2],
            red_lanes=[(lanes[id], red) for id in scene["red"]["lane_ids"]],
            human=plans[0],
            past=inputs[f"s{n}_history"],
            past_times=np.arange(1 - len(inputs[f"s{n}_history"]), 1) / 2,
        )
        yield built, plans


def assert_scores(scores, expected, version, prefix="", atol=1e-6):
    names = {name: name for name in COLUMNS[version] if name != EC} | {"score": ("score", "score_no_ec")[version - 1]}
    for key, oracle_key in names.items():
        assert_allclose(scores[key], expected[prefix + oracle_key], rtol=0, atol=atol, err_msg=key)


def test_simulator_matches_navsim(oracles):
    expected = np.load(oracles / "pdm_v1.npz")
    for n, (scene, plans) in enumerate(load_pdm_scenes(oracles, 1)):
        paths = interpolate_plans(torch.tensor(plans).double())
        for actual, expected_states in (
            (paths, expected["interpolated"][n]),
            (simulate(scene, plans), expected["simulated"][n]),
        ):
            error = motion.from_frame(actual.numpy(), scene.start) - expected_states
            error[..., 2] = motion.wrap_angle(error[..., 2])
            assert np.abs(error).max() < 1e-6


@pytest.mark.parametrize(("version", "prefix"), [(1, ""), (2, ""), (2, "filtered_")])
def test_plan_scores_match_navsim(oracles, version, prefix):
    scored = [
        score_plans(scene, plans, human_filter=bool(prefix)) for scene, plans in load_pdm_scenes(oracles, version)
    ]
    scores = {name: torch.stack([entry[name] for entry in scored]) for name in scored[0]}
    assert_scores(scores, np.load(oracles / f"pdm_v{version}.npz"), version, prefix)


@pytest.mark.parametrize("version", [1, 2])
def test_comfort_matches_navsim(oracles, version):
    expected = np.load(oracles / "comfort.npz")
    states = torch.tensor(expected["states"])
    signals = comfort.compute_comfort_signals(states, version)
    ranges = torch.stack([signals.amin(-1).T, signals.amax(-1).T], -1)
    assert_allclose(ranges, expected[f"navsim_v{version}_range"], rtol=0, atol=1e-6)
    assert_array_equal(comfort.is_within_bounds(states, version), expected[f"navsim_v{version}_ok"])


def test_extended_comfort_matches_navsim(oracles):
    expected = np.load(oracles / "comfort.npz")
    now, earlier = torch.tensor(expected["states"][expected["ec_pairs"].T])
    assert_array_equal(comfort.compute_extended_comfort(now, earlier), expected["ec_ok"])


@pytest.mark.parametrize(("version", "prefix"), [(1, ""), (2, ""), (2, "filtered_")])
def test_cached_scene_scores_match_navsim(oracles, version, prefix):
    directory, plans = oracles / "navsim_files" / f"v{version}", np.load(oracles / "navsim_files" / "plans.npz")
    for token, expected in json.loads((directory / "expected.json").read_text()).items():
        (path,) = directory.glob(f"metric_cache/*/*/{token}/metric_cache.pkl")
        scores = score_plans(read_scene(path), plans[f"s{expected['scene']}_plans"], human_filter=bool(prefix))
        assert_scores(scores, expected["all_plans"], version, prefix, atol=1e-5)


@pytest.mark.parametrize(("version", "prefix"), [(1, ""), (2, ""), (2, "filtered_")])
def test_cli_submission_scores_match_navsim(wmeval, oracles, version, prefix):
    directory, metric = oracles / "navsim_files" / f"v{version}", ("pdms", "epdms")[version - 1]
    expected = [entry["scores"] for entry in json.loads((directory / "expected.json").read_text()).values()]
    unfiltered = ["--set", "epdms.human_filter=false"] * (version == 2 and not prefix)
    output = wmeval.json(
        "run",
        "navsim",
        "--data",
        directory / "metric_cache",
        "--predictions",
        directory / "submission.pkl",
        *unfiltered,
    )
    assert output["coverage"]["scored"] == len(expected)
    scores = {
        key.removeprefix(metric).strip("/") or "score": score["value"] / 100
        for key, score in output["scores"].items()
        if not key.endswith(EC)
    }
    assert_scores(
        scores, {name: np.mean([entry[name] for entry in expected]) for name in expected[0]}, version, prefix, 1e-5
    )


@pytest.mark.parametrize("prefix", ["", "filtered_"])
def test_consecutive_sample_scores_match_navsim(oracles, prefix):
    """Each plan follows a sample with the human's plan, and one with the same plan."""
    expected, samples, predictions, totals = np.load(oracles / "pdm_v2.npz"), [], {}, {}
    simulated, verdicts = torch.tensor(np.load(oracles / "pdm_v1.npz")["simulated"]), set()
    for n, (scene, plans) in enumerate(load_pdm_scenes(oracles, 2)):
        for now in range(len(plans)):
            for before in {0, now}:
                log = f"{n}/{now}/{before}"
                samples += [
                    attrs.evolve(scene, id=f"{log}/before", log=log, time_us=scene.time_us - 500_000),
                    attrs.evolve(scene, id=f"{log}/now", log=log),
                ]
                predictions |= {f"{log}/before": plans[before], f"{log}/now": plans[now]}
                verdicts.add(verdict := int(comfort.compute_extended_comfort(simulated[n, now], simulated[n, before])))
                totals[f"{log}/before"] = expected[f"{prefix}score_no_ec"][n, before]
                totals[f"{log}/now"] = expected[f"{prefix}score_ec{verdict}"][n, now]
    recipe = wm.Recipe(
        dataset=LoadedScenes(scenes=samples), task="navsim", metrics=[wm.metric("epdms", human_filter=bool(prefix))]
    )
    result = wm.evaluate(recipe, predictions=predictions)
    assert verdicts == {0, 1}
    assert {row["sample"]: row["epdms"] / 100 for row in result.rows()} == pytest.approx(totals, abs=1e-6)


# The CommonRoad reader against commonroad-io, and the rules against verdicts made with it and shapely.


def load_cases(shared, name):
    oracle = json.loads((shared / "oracles/driving" / name).read_text())
    assert oracle
    return [(shared / "data/driving/commonroad" / file, expected) for file, expected in oracle.items()]


def replay(file, metrics, **options):
    """Evaluate each vehicle's complete track as one drive."""
    tracks = read_commonroad(file).tracks
    timing = {"task.interval": tracks.times[1] - tracks.times[0], "task.horizon": np.ptp(tracks.times)}
    return wm.evaluate(wm.recipe("traffic-rules", data=file, metrics=metrics, options=timing | options), "log-replay")


def test_commonroad_maps_match_oracle(shared):
    for file, expected in load_cases(shared, "commonroad_reader.json"):
        road = read_commonroad(file).map
        forward_lanes = {
            name: lane for name, lane in road.lanes.items() if not name.endswith("-back")
        }  # of a two-way lanelet
        assert len(forward_lanes) + len(road.drivable) + len(road.forbidden) == expected["lanelets"]
        limits = {name: lane.speed_limit for name, lane in forward_lanes.items() if lane.speed_limit is not None}
        assert limits == pytest.approx(expected["speed_limit_mps"], abs=ATOL)
        assert {line.lane for line in road.stop_lines} == expected["stop_lines"].keys()
        for line in road.stop_lines:
            expected_entry = expected["stop_lines"][line.lane]
            assert_allclose(line.ends, [expected_entry["start"], expected_entry["end"]], rtol=0, atol=ATOL)
            assert sorted(map(int, line.lights)) == sorted(expected_entry["lights"])


def test_commonroad_lights_match_oracle(shared):
    for file, expected in load_cases(shared, "commonroad_reader.json"):
        lights = read_commonroad(file).map.lights
        assert lights.keys() == expected["lights"].keys()
        for name, expected_entry in expected["lights"].items():
            steps = np.arange(expected_entry["changes"][-1][0] + 1)
            light_states = lanes.Signals([[lights[name]]]).get_states(np.zeros_like(steps), steps * expected["dt"])
            assert [
                [step, COLOURS[light_states[step]]] for step in np.diff(light_states, prepend=-1).nonzero()[0]
            ] == expected_entry["changes"]
            directions = lights[name].directions
            assert ("all" if len(directions) == 3 else "".join(directions)) == expected_entry["direction"].lower()


def test_commonroad_obstacles_match_oracle(shared):
    for file, expected in load_cases(shared, "commonroad_reader.json"):
        scene = read_commonroad(file)
        tracks, network = scene.tracks, lanes.get_network(scene.map)
        assert (tracks.kinds != Kind.STATIC).sum() == expected["dynamic_obstacles"]
        areas = [shapely.Polygon(lane.outline) for lane in network.lanes]
        for name, expected_entry in expected["obstacles"].items():
            row = tracks.ids.index(name)
            assert np.isfinite(tracks.states[row, :, :3]).all(-1).sum() == expected_entry["states"]
            for probe in expected_entry.get("probes", ()):
                (state,) = tracks.states[row, np.isclose(tracks.times, probe["step"] * expected["dt"])]
                assert_allclose(state, [*probe["xy"], probe["yaw"], probe["v"]], rtol=0, atol=ATOL)
                assert tracks.sizes[row] == pytest.approx([expected_entry["length"], expected_entry["width"]], abs=ATOL)
                containing = np.flatnonzero(shapely.intersects_xy(areas, *state[:2]))
                assert sorted(int(network.lanes[index].id) for index in containing) == sorted(probe["lanelets"])
                actual = network.locate(lanes.to_complex(state[None]), np.exp(1j * state[None, 2]))[0][0]
                assert actual in (containing if len(containing) else [-1])


class EveryCrossing(Rule):
    def judge(self, drives):
        crossed, gates = drives.crossings, drives.network.gates
        actual = zip(crossed.path, crossed.gate, crossed.interpolate(drives.times), strict=True)
        return Verdicts(
            1,
            [Violation(drive=d, time=t, measured=gates[g].lane.id, limit="") for d, g, t in actual if gates[g].lights],
        )


def assert_crossings(records, lane, expected, dt):
    actual = {(int(record["vehicle"]), int(record[lane])): record["time"] / dt for record in records}
    assert len(actual) == len(records)
    expected_entry = {
        (crossing["vehicle"], crossing["lanelet"]): crossing["step"] + crossing["fraction"] for crossing in expected
    }
    assert actual == pytest.approx(expected_entry, abs=ATOL)


def test_stop_line_crossings_match_oracle(shared):
    for file, expected in load_cases(shared, "traffic_rules.json"):
        assert_crossings(
            replay(file, [EveryCrossing()]).records, "measured", expected["stop_line_crossings"], expected["dt"]
        )


def filter_by_colour(colours, crossings):
    lit = ({light["colour"] for light in crossing["lights"]} - {"inactive"} for crossing in crossings)
    return [
        c
        for c, light_states in zip(crossings, lit, strict=True)
        if light_states and light_states <= colours | {"redYellow"}
    ]


def test_red_light_violations_match_oracle(shared):
    for file, expected in load_cases(shared, "traffic_rules.json"):
        for yellow, colours in ((False, {"red"}), (True, {"red", "yellow"})):
            records = replay(file, ["red_light"], **{"red_light.yellow": yellow}).records
            assert_crossings(
                records, "lane", filter_by_colour(colours, expected["stop_line_crossings"]), expected["dt"]
            )


def test_rule_results_are_invariant_to_frame_and_rate(shared):
    for file, expected in load_cases(shared, "traffic_rules.json"):
        scene = read_commonroad(file)
        transformed = transform_scene(scene, 2.1, 587_000.3 + 4_477_000.7j)
        assert evaluate_rules(transformed, None).scalars() == evaluate_rules(scene, None).scalars()
        records = evaluate_rules(
            subsample_scene(transformed, round(0.5 / expected["dt"])), ["red_light"], task__interval=0.5
        ).records
        violators = {crossing["vehicle"] for crossing in filter_by_colour({"red"}, expected["stop_line_crossings"])}
        assert {int(record["vehicle"]) for record in records} == violators


def test_speed_violations_match_oracle(shared):
    for file, expected in load_cases(shared, "traffic_rules.json"):
        records = replay(file, ["speed_limit"], **{"speed_limit.tolerance": -1000}).records
        assert {record["vehicle"] for record in records} == expected["speed"].keys()
        for record in records:
            expected_entry = expected["speed"][record["vehicle"]]
            actual = record["measured"] - record["limit"], record["limit"], record["time"] / expected["dt"]
            assert actual == pytest.approx(
                (expected_entry["max_excess_mps"], expected_entry["limit_mps"], expected_entry["step"]), abs=ATOL
            )
            assert int(record["lane"]) == expected_entry["lanelet"]


def test_cli_traffic_rules_defaults_match_oracle(shared, wmeval):
    tolerance = wm.metric("speed_limit").tolerance
    for file, expected in load_cases(shared, "traffic_rules.json"):
        scores = wmeval.json("run", "traffic-rules", "--data", file, "--model", "log-replay")["scores"]
        speeding = sum(vehicle["max_excess_mps"] > tolerance for vehicle in expected["speed"].values())
        assert scores["red_light/violations"]["value"] == len(
            filter_by_colour({"red"}, expected["stop_line_crossings"])
        )
        assert scores["red_light/occasions"]["value"] >= len(expected["stop_line_crossings"])
        assert scores["speed_limit/compliance"]["value"] == pytest.approx(100 - 100 * speeding / len(expected["speed"]))


def test_closed_loop_runs_with_each_policy_and_world(shared):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/learned_dynamics.py"))
    results = example["main"](shared / "data/driving/commonroad")
    assert len(results) == 2 * 3  # policies, worlds
    for result in results:
        assert result["success"].value <= min(result["collision_free"].value, result["progress"].value)
        assert (result["drift/final"].value > 0) == result.model.endswith("learned-dynamics")
        assert result["drift/final"].value < 1
