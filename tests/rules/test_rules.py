import functools
import json
import weakref

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wmeval_sdk as wm
from tests.rules.cases import (
    CASES,
    GREEN,
    RED,
    STOP_SIGN_ROAD,
    UNCONTROLLED_ROAD,
    YELLOW,
    build_merge_scene,
    build_road_with_light,
    build_scene,
    evaluate_rules,
    simulate_car,
    subsample_scene,
    transform_scene,
)
from wmeval_plugins.driving import episodes, synthetic
from wmeval_plugins.driving.road_geometry import get_road_geometry
from wmeval_plugins.driving.rules.rule import Rule, Verdicts, Violation
from wmeval_plugins.driving.rules.task import RULE_NAMES
from wmeval_sdk.scenes import Kind, RoadMap
from wmeval_sdk.testing import check_metric

SCENES = [attrs.evolve(case[1], id=name) for name, case in CASES.items()]
EXPECTED = {name: case[2:] for name, case in CASES.items()}


def count_verdicts(scenes, **options):
    rows = {row["episode"]: row for row in evaluate_rules(scenes, RULE_NAMES, **options).rows()}
    return {
        name: tuple(rows[name][f"{case[0]}/{column}"] for column in ("occasions", "violations"))
        for name, case in CASES.items()
    }


def remove_speeds(original):
    states = original.tracks.states.copy()
    states[..., 3] = np.nan
    return attrs.evolve(original, tracks=attrs.evolve(original.tracks, states=states))


def test_rules_distinguish_violations_from_near_misses():
    for rule in RULE_NAMES:
        assert {(1, 1), (1, 0)} <= {case[2:] for case in CASES.values() if case[0] == rule}
    assert count_verdicts(SCENES) == EXPECTED


@settings(max_examples=4)
@given(st.floats(-np.pi, np.pi), st.sampled_from([0, 587_000.3 + 4_477_000.7j]))
def test_verdicts_invariant_to_rigid_transform(angle, shift):
    assert count_verdicts([transform_scene(original, angle, shift) for original in SCENES]) == EXPECTED


def test_road_surface_area_invariant_to_rotation():
    angles = np.random.default_rng(0).uniform(-np.pi, np.pi, 300)
    areas = [
        get_road_geometry(transform_scene(build_scene(UNCONTROLLED_ROAD, simulate_car()), angle, 0).map).surface.area
        for angle in angles
    ]
    assert areas == pytest.approx([get_road_geometry(UNCONTROLLED_ROAD).surface.area] * 300, abs=0.01)


def test_road_surface_ignores_zero_width_lane():
    name, lane = next(iter(UNCONTROLLED_ROAD.lanes.items()))
    line = attrs.evolve(lane, left=lane.left + 500, right=lane.left + 500)
    assert get_road_geometry(
        attrs.evolve(UNCONTROLLED_ROAD, lanes={**UNCONTROLLED_ROAD.lanes, name: line, "again": lane})
    ).surface.area == pytest.approx(get_road_geometry(UNCONTROLLED_ROAD).surface.area)


@pytest.mark.parametrize("interval", [0.1, 0.5])
def test_verdicts_unchanged_at_2_hz_in_utm(interval):
    scenes = [transform_scene(subsample_scene(original), 2.1, 587_000.3 + 4_477_000.7j) for original in SCENES]
    assert count_verdicts(scenes, task__interval=interval) == EXPECTED


def test_verdicts_unchanged_with_derived_speed():
    assert count_verdicts(list(map(remove_speeds, SCENES))) == EXPECTED


def test_speed_limit_prefers_recorded_speed():
    states = simulate_car(before=150)
    states[:, 3] = 20
    assert [
        record["measured"] for record in evaluate_rules(build_scene(UNCONTROLLED_ROAD, states), ["speed_limit"]).records
    ] == [20]


def test_speed_limit_noise_counts_as_one_event():
    states = simulate_car(before=150, speeds=17)
    states[::2, 3] = 16
    assert evaluate_rules(build_scene(UNCONTROLLED_ROAD, states), ["speed_limit"])["speed_limit/violations"].value == 1


@pytest.mark.parametrize(
    ("name", "option", "violations"),
    [
        ("enters on yellow", {"red_light__yellow": True}, 1),
        ("goes straight on that arrow", {"red_light__arrows": False}, 0),
        ("goes straight on that arrow", {"red_light__turn_on_red": True}, 1),
        ("rolls through a stop sign", {"stop_sign__speed": 1.1}, 0),
        ("stops far too early", {"stop_sign__distance": 8}, 0),
        ("takes a gap just large enough", {"right_of_way__gap": 4}, 1),
        ("stays within the tolerance", {"speed_limit__tolerance": 0}, 1),
        ("clips the verge", {"off_road__tolerance": 0.1}, 1),
        ("drives in the oncoming lane", {"wrong_way__distance": 50}, 0),
        ("touches it", {"solid_line__tolerance": 0}, 1),
        ("grazes it", {"forbidden_zone__tolerance": 0}, 1),
    ],
)
def test_rule_option_changes_verdict(name, option, violations):
    rule, case, *_ = CASES[name]
    assert evaluate_rules(case, [rule], **option)[f"{rule}/violations"].value == violations


def test_red_light_turn_on_red_allows_right_turn():
    case = build_scene(build_road_with_light((0, RED)), simulate_car(turn="right"))
    violation_counts = [
        evaluate_rules(case, ["red_light"], red_light__turn_on_red=is_allowed)["red_light/violations"].value
        for is_allowed in (False, True)
    ]
    assert violation_counts == [1, 0]


def test_stop_sign_stop_before_plan_start_complies():
    case = build_scene(STOP_SIGN_ROAD, simulate_car(before=10, speeds={0: 8, 2: 0, 3: 0, 8: 8}))
    result = evaluate_rules(case, ["stop_sign"], task__horizon=4)
    assert [row["stop_sign/complied"] for row in result.rows()] == [1, 1]
    assert result["stop_sign/violations"].value == 0


def test_stop_sign_active_light_overrides_sign():
    road = build_road_with_light((0, GREEN))
    road = attrs.evolve(road, lanes={**road.lanes, "west-in": attrs.evolve(road.lanes["west-in"], sign="stop")})
    assert evaluate_rules(build_scene(road, simulate_car()), ["stop_sign"])["stop_sign/occasions"].value == 0


def test_violation_record_matches_scene_geometry():
    (record,) = evaluate_rules(
        build_scene(build_road_with_light((0, YELLOW), (2, RED)), simulate_car(before=25)), ["red_light"]
    ).records
    assert (record["scene"], record["vehicle"], record["rule"]) == ("case", "ego", "red_light")
    assert (record["measured"], record["limit"], record["lane"]) == ("red", "green or yellow", "west-in")
    assert record["time"] == pytest.approx(2.5)
    assert record["place"] == [-synthetic.STOP_LINE_DISTANCE - synthetic.CAR_SIZE[0] / 2, -synthetic.LANE_WIDTH / 2]
    shapes = {shape["role"]: shape["points"] for shape in record["sketch"]}
    assert shapes.keys() == {"road", "line", "prediction", "ego", "alert"}
    assert shapes["alert"] == [
        [-synthetic.STOP_LINE_DISTANCE, 0],
        [-synthetic.STOP_LINE_DISTANCE, -synthetic.LANE_WIDTH],
    ]
    assert max(x for x, _ in shapes["ego"]) == -synthetic.STOP_LINE_DISTANCE
    assert len(json.dumps(record)) < 2000


@pytest.mark.parametrize("gap", [0.5, 1.5, 2.5])
def test_right_of_way_records_time_gap(gap):
    (record,) = evaluate_rules(build_merge_scene(gap), ["right_of_way"]).records
    assert record["measured"] == pytest.approx(gap, abs=0.25 / 8)  # the ego's entry is found to 0.25 m, at 8 m/s
    assert record["other"] == "1"


def test_rule_without_occasion_is_null_and_excluded_from_overall():
    scenes = [attrs.evolve(CASES[name][1], id=name) for name in ("runs a red light", "enters on yellow", "speeds")]
    result = evaluate_rules(scenes, ["overall", "red_light", "stop_sign", "speed_limit"])
    assert result["stop_sign/compliance"].value is result["stop_sign/violations"].value is None
    assert "occasion" in result["stop_sign/compliance"].reason
    assert result["overall"].value == pytest.approx((50 + 200 / 3) / 2)
    assert result["overall/rules"].value == 2


def test_rules_without_map_are_null():
    result = evaluate_rules(attrs.evolve(SCENES[0], map=None), None)
    assert {key for key, value in result.scalars().items() if value} == set()
    assert result["overall"].value is None


@attrs.frozen
class NoWestwardDriving(Rule):
    calls = []  # noqa: RUF012

    def judge(self, drives):
        self.calls.append(len(drives))
        violations = [
            Violation(drive=drive, time=drives.times[drive, steps[0]], measured="west", limit="east")
            for drive, steps in drives.spells(drives.directions.real < -0.9)
        ]
        return Verdicts(1, violations)


def test_custom_rule_counts_in_overall_and_runs_once():
    NoWestwardDriving.calls.clear()
    two_way_scene = attrs.evolve(build_scene(UNCONTROLLED_ROAD, simulate_car(), simulate_car("east")), ego=None)
    result = evaluate_rules(two_way_scene, ["overall", "speed_limit", NoWestwardDriving()])
    assert result["no_westward_driving/compliance"].value == 50
    assert result["overall"].value == 75
    assert NoWestwardDriving.calls == [2]
    assert [record["vehicle"] for record in result.records] == ["1"]


def test_rules_score_plan_instead_of_recording():
    case = CASES["brakes up to a red light"][1]
    assert evaluate_rules(case, ["red_light"], "constant-velocity")["red_light/violations"].value == 1
    assert evaluate_rules(case, ["red_light"], "idm")["red_light/compliance"].value == 100


def test_saved_plans_at_2_hz_without_yaw_are_scored():
    case = CASES["brakes up to a red light"][1]
    plans = {
        "ids": ["case/ego/0"],
        "trajectories": simulate_car(before=25.2)[None, 5::5, :2],
        "times": np.arange(1, 17) / 2,
    }
    result = wm.evaluate(wm.recipe("traffic-rules", data=case), predictions=plans)
    assert [(record["rule"], round(record["time"], 2)) for record in result.records] == [("red_light", 2.52)]


def test_long_recording_is_covered_without_overlap():
    times = np.arange(301) / 10
    states = synthetic.simulate_car("west", "straight", 160.2, {0: 10}, times)
    result = evaluate_rules(
        synthetic.build_scene("long", build_road_with_light((0, RED)), times, states), ["red_light"]
    )
    assert result.coverage["scored"] == 4
    assert [record["time"] for record in result.records] == pytest.approx([16.02])


@pytest.mark.parametrize("name", ["overall", *RULE_NAMES, "step_compliance"])
def test_rule_metrics_pass_contract_check(name):
    check_metric(name)


@pytest.mark.parametrize("horizon", [1, 2, 2.8, 2.9, 3, 8])
def test_right_of_way_counts_once_for_any_horizon(horizon):
    scores = evaluate_rules(build_merge_scene(1.5), ["right_of_way"], task__horizon=horizon).scalars()
    assert (scores["right_of_way/occasions"], scores["right_of_way/violations"]) == (1, 1)


def test_sketch_includes_zone_and_neighbours():
    case = CASES["enters a forbidden zone"][1]
    case = build_scene(case.map, case.tracks.states[0], simulate_car(before=126))
    (record,) = evaluate_rules(case, ["forbidden_zone"]).records
    assert [shape["role"] for shape in record["sketch"]].count("agent") == 1
    lines = [{tuple(point) for point in shape["points"]} for shape in record["sketch"] if shape["role"] == "line"]
    assert set(map(tuple, case.map.forbidden[0].tolist())) in lines


def test_map_without_lanes_scores_only_off_road():
    strip = np.array([[-200, 0], [-100, 0], [-100, -4], [-200, -4]])
    scores = evaluate_rules(build_scene(RoadMap(drivable=(strip,)), simulate_car(before=150)), None).scalars()
    assert (scores["overall/rules"], scores["off_road/violations"]) == (1, 1)


def test_right_of_way_ignores_pedestrians_outside_crosswalks():
    case = build_merge_scene(1)
    case = attrs.evolve(case, tracks=attrs.evolve(case.tracks, kinds=np.full(2, Kind.PEDESTRIAN)))
    assert evaluate_rules(case, ["right_of_way"])["right_of_way/occasions"].value == 0


def test_maps_of_earlier_batches_are_released(monkeypatch):
    monkeypatch.setattr(episodes, "SCENE_CACHE_SIZE", 8)
    monkeypatch.setattr(episodes, "_load_scene", functools.lru_cache(8)(episodes._load_scene.__wrapped__))
    monkeypatch.setattr(episodes, "_load_road_map", functools.lru_cache(8)(episodes._load_road_map.__wrapped__))
    live_maps, counts = weakref.WeakSet(), []

    class LazyEpisode(episodes.SceneEpisode):
        def read(self):
            live_maps.add(road := synthetic.build_crossroads())
            counts.append(len(live_maps))
            return build_scene(road, simulate_car(before=100))

    class LazyDataset(wm.Dataset):
        def episodes(self):
            return [LazyEpisode(str(index)) for index in range(40)]

    result = wm.evaluate(wm.Recipe(dataset=LazyDataset(), task="traffic-rules", metrics=["speed_limit"]), "log-replay")
    assert result["speed_limit/occasions"].value >= 40
    assert max(counts) <= 2 * 8 + 1  # the batch that is being read, and the one before it
