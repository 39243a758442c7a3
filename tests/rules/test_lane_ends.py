"""`off_road` at lane ends, both at the edge of the map and inside it."""

import attrs
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.rules.cases import TIMES, build_scene, evaluate_rules, transform_scene
from wmeval_sdk import lanes
from wmeval_sdk.scenes import Lane, RoadMap


def make_road(*spans, drivable=()):
    """Build straight lanes of width 4 m, each from one complex position to another."""
    lanes_by_id = {}
    for index, (start, end) in enumerate(spans):
        centre, normal = np.array([start, end]), 2j * (end - start) / abs(end - start)
        lanes_by_id[str(index)] = Lane(
            id=str(index), left=lanes.to_points(centre + normal), right=lanes.to_points(centre - normal)
        )
    return RoadMap(lanes=lanes_by_id, drivable=drivable)


def make_drive(start, velocity):
    path = start + velocity * TIMES + 0j
    return np.stack(np.broadcast_arrays(path.real, path.imag, np.angle(velocity), abs(velocity)), -1)


def count_violations(road, states, **options):
    case = transform_scene(build_scene(road, states), 0.7, 587_000 + 4_477_000j)
    return evaluate_rules(case, ["off_road"], **options)["off_road/violations"].value


LANE = (0, 100)
DISTANT_LANES = ((-300 - 90j, -300 + 90j), (400 - 90j, 400 + 90j))


@pytest.mark.parametrize("other_lanes", [(), DISTANT_LANES, (*DISTANT_LANES, (200 + 4j, -100 + 4j))])
@pytest.mark.parametrize(
    ("start", "speed", "options"),
    [(0, 10, {}), (-40, 10, {}), (60, 10, {}), (60, 20, {"task__horizon": 2}), (95, 30, {"task__interval": 1})],
)
def test_off_road_map_entry_or_exit_along_lane_complies(other_lanes, start, speed, options):
    assert count_violations(make_road(LANE, *other_lanes), make_drive(start, speed), **options) == 0


def test_off_road_exit_across_drivable_area_complies():
    apron = np.array([[90, -3], [125, -3], [125, 3], [90, 3]])
    assert count_violations(make_road(LANE, *DISTANT_LANES, drivable=(apron,)), make_drive(80, 10)) == 0


@pytest.mark.parametrize(
    ("other_lanes", "start", "velocity"),
    [
        pytest.param([], 20, 10 + 1j, id="sideways"),
        pytest.param([(4j, 300 + 4j)], 60, 10, id="past a lane drop"),
        pytest.param([(102 - 50j, 102 + 50j)], 60, 10, id="across a T-junction"),
        pytest.param([(150 - 50j, 150 + 50j)], 150 - 40j, 10j - 1, id="from a road that faces an exit"),
        pytest.param([(150 - 50j, 150 + 50j)], 144 - 10j, 2j, id="on the verge of that road"),
    ],
)
def test_off_road_departure_outside_exit_violates(other_lanes, start, velocity):
    assert count_violations(make_road(LANE, *DISTANT_LANES, *other_lanes), make_drive(start, velocity)) == 1


def test_scene_pdm_does_not_depend_on_distant_lanes():
    cases = [
        attrs.evolve(build_scene(make_road(LANE, *other_lanes), make_drive(70, 15)))
        for other_lanes in ((), DISTANT_LANES)
    ]
    recipes = [wm.recipe("navsim", data=case, options={"scene_pdm.human_filter": False}) for case in cases]
    isolated, enclosed = (wm.evaluate(recipe, "constant-velocity").scalars() for recipe in recipes)
    assert enclosed == pytest.approx(isolated)
    assert enclosed["scene_pdm/drivable_area_compliance"] == 100
