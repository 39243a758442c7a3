import attrs
import numpy as np
import pytest
import shapely

import wmeval_sdk as wm
from tests.rules.cases import UNCONTROLLED_ROAD, build_scene, simulate_car, transform_scene
from wmeval_sdk import lanes
from wmeval_sdk.scenes import Lane, Light, LightState, RoadMap
from wmeval_sdk.storage import digest


def test_locate_matches_shapely():
    road = transform_scene(build_scene(UNCONTROLLED_ROAD, simulate_car()), 0.7, 587_000 + 4_477_000j).map
    rng, network = np.random.default_rng(0), lanes.get_network(road)
    positions = 587_000 + 4_477_000j + lanes.to_complex(rng.uniform(-25, 25, (4000, 2)))
    lane_indices, _ = network.locate(positions, np.exp(1j * rng.uniform(-3, 3, 4000)))
    areas = np.array([shapely.Polygon(np.concatenate([lane.left, lane.right[::-1]])) for lane in network.lanes])
    contains = shapely.contains_xy(areas[:, None], positions.real, positions.imag)
    assert np.array_equal(lane_indices >= 0, contains.any(0))
    assert contains[lane_indices, np.arange(4000)][lane_indices >= 0].all()


def test_locate_overlapping_lanes_selects_by_direction():
    network = lanes.get_network(UNCONTROLLED_ROAD)
    lane_indices, _ = network.locate(np.array([1.75 - 1.75j] * 2 + [np.nan, 1e300]), np.array([1, 1j, 1, 1]))
    assert [network.lanes[index].id for index in lane_indices[:2]] == ["west-straight", "south-straight"]
    assert lane_indices[2:].tolist() == [-1, -1]


@pytest.mark.parametrize("turn", lanes.TURNS)
def test_find_crossings_returns_time_and_turn_direction(turn):
    network = lanes.get_network(UNCONTROLLED_ROAD)
    crossed = network.find_crossings(lanes.to_complex(simulate_car("north", turn, before=10.75)[None]))
    assert [network.gates[gate].lane.id for gate in crossed.gate] == ["north-in"]
    assert crossed.step + crossed.fraction == pytest.approx([13])
    assert crossed.turns.tolist() == [[turn == other for other in lanes.TURNS]]


def test_signals_repeat_cycle_and_retain_last_recorded_state():
    states = np.array([LightState.GREEN, LightState.RED])
    recorded_light = Light(id="a", times=np.array([1.0, 3.0]), states=states)
    signals = lanes.Signals([[recorded_light], [attrs.evolve(recorded_light, period=5.0)], []])
    actual = signals.get_states(np.arange(3)[:, None], np.array([[0, 1, 3, 5.5, 6, -3]]))
    assert actual.tolist() == [[0, 1, 3, 3, 3, 0], [3, 1, 3, 3, 1, 1], [0] * 6]


def test_road_map_digest_includes_crosswalks_only_if_present():
    assert digest(RoadMap()) == "aeaa653e85f7077deb45ba5d4eb6ff7890ff401eb90691194b4d3a32718f8d85"  # format 1
    assert digest(RoadMap(crosswalks=[np.eye(3, 2)])) != digest(RoadMap())


def test_network_wrong_map_units_raises():
    lane = Lane(id="a", left=np.array([[0, 3e3], [1e12, 3e3]]), right=np.array([[0, 0], [1e12, 0]]))
    with pytest.raises(wm.UserError, match="units"):
        lanes.get_network(RoadMap(lanes={"a": lane}))
