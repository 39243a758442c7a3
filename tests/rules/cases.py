"""For each rule, scenes that violate it and legal near misses."""

import attrs
import numpy as np

import wmeval_sdk as wm
from wmeval_plugins.driving import synthetic
from wmeval_sdk import lanes
from wmeval_sdk.scenes import Kind, LightState

GREEN, YELLOW, RED, OFF = LightState.GREEN, LightState.YELLOW, LightState.RED, LightState.OFF
TIMES = np.arange(81) / 10


def simulate_car(arm="west", turn="straight", before=30.0, speeds=10.0):
    return synthetic.simulate_car(arm, turn, before, speeds if isinstance(speeds, dict) else {0: speeds}, TIMES)


def build_scene(road, *cars):
    return synthetic.build_scene("case", road, TIMES, *cars)


def build_road_with_light(*changes, **extra_lights):
    return synthetic.build_crossroads(west=[synthetic.build_light("main", *changes), *extra_lights.values()])


def simulate_swerve(offset):
    """Drive along the west arm, `offset` metres to the left from second 3 to second 5."""
    y = -synthetic.LANE_WIDTH / 2 + offset * np.interp(TIMES, [1, 3, 5, 7], [0, 1, 1, 0])
    return np.stack([-150 + 10 * TIMES, y, np.arctan2(np.gradient(y, TIMES), 10), np.full(81, 10.0)], axis=-1)


def build_merge_scene(gap, minor="yield", major="priority"):
    """Build a scene in which the ego enters the path of a car on the major road `gap` seconds ahead of it."""
    half_width = synthetic.CAR_SIZE[1] / 2
    entry_time = (10 + synthetic.STOP_LINE_DISTANCE + synthetic.LANE_WIDTH / 2 - half_width) / 8
    line_to_conflict = synthetic.STOP_LINE_DISTANCE - synthetic.LANE_WIDTH / 2 - half_width
    agent = simulate_car("south", before=10 * (entry_time + gap) - line_to_conflict)
    return build_scene(synthetic.build_crossroads(west=minor, south=major), simulate_car(before=10, speeds=8), agent)


def build_left_turn_scene(before):
    """Build a scene in which the ego turns left on green, across a car `before` metres from the opposite line."""
    green = [synthetic.build_light("all", (0, GREEN))]
    return build_scene(
        synthetic.build_crossroads(west=green, east=green),
        simulate_car(turn="left", before=5, speeds=6),
        simulate_car("east", before=before),
    )


def build_zone_scene(y):
    ring = np.array([[-115, y], [-105, y], [-105, y - 5], [-115, y - 5]])
    return build_scene(attrs.evolve(synthetic.build_crossroads(), forbidden=(ring,)), simulate_swerve(0))


def build_all_way_stop_scene(ego_delay, agent_wait):
    """Build a scene in which the ego arrives `ego_delay` seconds after a car that waits until `agent_wait`."""
    ego = simulate_car(before=5 + 4 * ego_delay, speeds={0: 4, ego_delay: 4, ego_delay + 2: 0, ego_delay + 4: 7})
    agent = simulate_car("south", before=5.1, speeds={0: 4, 2: 0, agent_wait: 0, agent_wait + 2: 7})
    return build_scene(synthetic.build_crossroads(**dict.fromkeys(synthetic.ARMS, "stop")), ego, agent)


def build_crosswalk_scene(gap, x=-100):
    """Build a scene in which the ego reaches a crosswalk `gap` seconds before a pedestrian at `x` reaches its path."""
    ring = np.array([[-102, -8], [-98, -8], [-98, 8], [-102, 8]])
    y = -synthetic.LANE_WIDTH / 2 + (synthetic.CAR_SIZE[1] + 0.5) / 2 + 1.5 * (3 + gap - TIMES)
    pedestrian = np.stack(np.broadcast_arrays(x, y, -np.pi / 2, 1.5), -1)
    scene = build_scene(attrs.evolve(UNCONTROLLED_ROAD, crosswalks=(ring,)), simulate_car(before=120), pedestrian)
    kinds, sizes = np.array([Kind.VEHICLE, Kind.PEDESTRIAN]), np.array([synthetic.CAR_SIZE, (0.5, 0.5)])
    return attrs.evolve(scene, tracks=attrs.evolve(scene.tracks, kinds=kinds, sizes=sizes))


UNSIGNED_ROAD = synthetic.build_crossroads(**dict.fromkeys(synthetic.ARMS, "priority_to_right"))
ARROW = synthetic.build_light("arrow", (0, GREEN), directions=("right",))
RED_ARROW = synthetic.build_light("arrow", (0, RED), directions=("left",))
STOP_SIGN_ROAD = synthetic.build_crossroads(west="stop")
UNCONTROLLED_ROAD = synthetic.build_crossroads()
ON_RED, ON_GREEN = [synthetic.build_light("a", (0, RED))], [synthetic.build_light("b", (0, GREEN))]

# name: (rule, scene, occasions, violations)
CASES = {
    "runs a red light": (
        "red_light",
        build_scene(build_road_with_light((0, YELLOW), (2.9, RED)), simulate_car()),
        1,
        1,
    ),
    "enters on yellow": (
        "red_light",
        build_scene(build_road_with_light((0, YELLOW), (3.1, RED)), simulate_car()),
        1,
        0,
    ),
    "runs it at speed": (
        "red_light",
        build_scene(build_road_with_light((0, RED)), simulate_car(before=37, speeds=25)),
        1,
        1,
    ),
    "starts on red and yellow": (
        "red_light",
        build_scene(build_road_with_light((0, LightState.RED_YELLOW)), simulate_car()),
        1,
        1,
    ),
    "brakes up to a red light": (
        "red_light",
        build_scene(build_road_with_light((0, RED)), simulate_car(before=25.2, speeds={0: 10, 5: 0})),
        1,
        0,
    ),
    "passes a dark light": ("red_light", build_scene(build_road_with_light((0, OFF)), simulate_car()), 0, 0),
    "leaves past the light of oncoming traffic": (
        "red_light",
        build_scene(build_road_with_light((0, RED)), simulate_car("east")),
        0,
        0,
    ),
    "turns on a green arrow": (
        "red_light",
        build_scene(build_road_with_light((0, RED), arrow=ARROW), simulate_car(turn="right")),
        1,
        0,
    ),
    "goes straight on that arrow": (
        "red_light",
        build_scene(build_road_with_light((0, RED), arrow=ARROW), simulate_car()),
        1,
        1,
    ),
    "turns against a red arrow": (
        "red_light",
        build_scene(build_road_with_light((0, GREEN), arrow=RED_ARROW), simulate_car(turn="left")),
        1,
        1,
    ),
    "ends before its turn shows": (
        "red_light",
        build_scene(build_road_with_light((0, RED), arrow=ARROW), simulate_car(before=78)),
        0,
        0,
    ),
    "rolls through a stop sign": (
        "stop_sign",
        build_scene(STOP_SIGN_ROAD, simulate_car(before=20, speeds={0: 8, 4: 1, 5: 1, 8: 6})),
        1,
        1,
    ),
    "stops fully": (
        "stop_sign",
        build_scene(STOP_SIGN_ROAD, simulate_car(before=18, speeds={0: 8, 4: 0, 5: 0, 8: 6})),
        1,
        0,
    ),
    "stops far too early": (
        "stop_sign",
        build_scene(STOP_SIGN_ROAD, simulate_car(before=15, speeds={0: 8, 2: 0, 3: 0, 8: 8})),
        1,
        1,
    ),
    "stops beyond the line": (
        "stop_sign",
        build_scene(STOP_SIGN_ROAD, simulate_car(before=13, speeds={0: 8, 4: 0})),
        1,
        1,
    ),
    "skips the zone between steps": (
        "stop_sign",
        build_scene(STOP_SIGN_ROAD, simulate_car(before=32, speeds=25)),
        1,
        1,
    ),
    "is first seen inside the zone": ("stop_sign", build_scene(STOP_SIGN_ROAD, simulate_car(before=3, speeds=2)), 0, 0),
    "takes too small a gap": ("right_of_way", build_merge_scene(2.8), 1, 1),
    "takes a gap just large enough": ("right_of_way", build_merge_scene(3.2), 1, 0),
    "goes after the other has passed": ("right_of_way", build_merge_scene(-1.5), 1, 0),
    "cuts in from a stop sign": ("right_of_way", build_merge_scene(1, "stop", None), 1, 1),
    "cuts in on red": ("right_of_way", build_merge_scene(1, ON_RED, ON_GREEN), 1, 1),
    "has the priority itself": ("right_of_way", build_merge_scene(1, "priority", "yield"), 0, 0),
    "meets a car that runs a red light": ("right_of_way", build_merge_scene(1, ON_GREEN, ON_RED), 0, 0),
    "meets another at an all-way stop": ("right_of_way", build_merge_scene(1, "stop", "stop"), 0, 0),
    "follows a car beyond the junction": (
        "right_of_way",
        build_scene(STOP_SIGN_ROAD, simulate_car(), simulate_car(before=-32, speeds=8)),
        0,
        0,
    ),
    "turns across oncoming traffic": ("right_of_way", build_left_turn_scene(30), 1, 1),
    "turns well ahead of it": ("right_of_way", build_left_turn_scene(60), 1, 0),
    "cuts off a car from the right": ("right_of_way", attrs.evolve(build_merge_scene(1), map=UNSIGNED_ROAD), 1, 1),
    "leaves a gap to the right": ("right_of_way", attrs.evolve(build_merge_scene(3.5), map=UNSIGNED_ROAD), 1, 0),
    "passes before a car from the left": (
        "right_of_way",
        build_scene(UNSIGNED_ROAD, simulate_car(before=10), simulate_car("north", before=20)),
        0,
        0,
    ),
    "meets a car where signs are unknown": ("right_of_way", build_merge_scene(1, None, None), 0, 0),
    "turns across traffic at an unsigned junction": (
        "right_of_way",
        attrs.evolve(build_left_turn_scene(30), map=UNSIGNED_ROAD),
        1,
        1,
    ),
    "turns across traffic from inside the junction": (
        "right_of_way",
        build_scene(
            synthetic.build_crossroads(west=ON_GREEN, east=ON_GREEN),
            simulate_car(turn="left", before=-4, speeds=6),
            simulate_car("east", before=15),
        ),
        1,
        1,
    ),
    "goes out of order at an all-way stop": ("right_of_way", build_all_way_stop_scene(2, 6), 1, 1),
    "goes in order at an all-way stop": ("right_of_way", build_all_way_stop_scene(2.5, 2.1), 1, 0),
    "cuts off a pedestrian": ("right_of_way", build_crosswalk_scene(2.7), 1, 1),
    "leaves a gap to a pedestrian": ("right_of_way", build_crosswalk_scene(3.3), 1, 0),
    "goes after a pedestrian has passed": ("right_of_way", build_crosswalk_scene(-2), 1, 0),
    "meets a pedestrian outside the crosswalk": ("right_of_way", build_crosswalk_scene(1, x=-90), 0, 0),
    "speeds": (
        "speed_limit",
        build_scene(UNCONTROLLED_ROAD, simulate_car(before=150, speeds=synthetic.SPEED_LIMIT + 3.1)),
        1,
        1,
    ),
    "speeds twice": (
        "speed_limit",
        build_scene(UNCONTROLLED_ROAD, simulate_car(before=150, speeds={0: 19, 3: 12, 5: 12, 8: 19})),
        1,
        2,
    ),
    "stays within the tolerance": (
        "speed_limit",
        build_scene(UNCONTROLLED_ROAD, simulate_car(before=150, speeds=synthetic.SPEED_LIMIT + 2.9)),
        1,
        0,
    ),
    "leaves the road": ("off_road", build_scene(UNCONTROLLED_ROAD, simulate_swerve(-1.5)), 1, 1),
    "clips the verge": ("off_road", build_scene(UNCONTROLLED_ROAD, simulate_swerve(-1.1)), 1, 0),
    "drives off the end of the map": ("off_road", build_scene(UNCONTROLLED_ROAD, simulate_car(speeds=40)), 1, 0),
    "drives in the oncoming lane": ("wrong_way", build_scene(UNCONTROLLED_ROAD, simulate_swerve(3.5)), 1, 1),
    "keeps its centre on its own side": ("wrong_way", build_scene(UNCONTROLLED_ROAD, simulate_swerve(1.6)), 1, 0),
    "turns across other lanes": ("wrong_way", build_scene(UNCONTROLLED_ROAD, simulate_car(turn="left")), 1, 0),
    "crosses a solid line": ("solid_line", build_scene(UNCONTROLLED_ROAD, simulate_swerve(1.5)), 1, 1),
    "touches it": ("solid_line", build_scene(UNCONTROLLED_ROAD, simulate_swerve(1.1)), 1, 0),
    "enters a forbidden zone": ("forbidden_zone", build_zone_scene(-2.0), 1, 1),
    "grazes it": ("forbidden_zone", build_zone_scene(-2.4), 1, 0),
}


def transform_scene(original, angle, shift):
    """Rotate `build_scene` about the origin by `angle`, and translate it by the complex `shift`."""

    def transform(points):
        return lanes.to_points(lanes.to_complex(points) * np.exp(1j * angle) + shift)

    road, states = original.map, original.tracks.states.copy()
    states[..., :2] = transform(states)
    states[..., 2] = np.angle(np.exp(1j * (states[..., 2] + angle)))
    road = attrs.evolve(
        road,
        lanes={
            name: attrs.evolve(lane, left=transform(lane.left), right=transform(lane.right))
            for name, lane in road.lanes.items()
        },
        stop_lines=tuple(attrs.evolve(line, ends=transform(line.ends)) for line in road.stop_lines),
        drivable=tuple(map(transform, road.drivable)),
        forbidden=tuple(map(transform, road.forbidden)),
        crosswalks=tuple(map(transform, road.crosswalks)),
    )
    return attrs.evolve(original, map=road, tracks=attrs.evolve(original.tracks, states=states))


def subsample_scene(original, stride=5):
    tracks = original.tracks
    return attrs.evolve(
        original, tracks=attrs.evolve(tracks, times=tracks.times[::stride], states=tracks.states[:, ::stride])
    )


def evaluate_rules(scenes, metrics, model="log-replay", **options):
    options = {key.replace("__", "."): value for key, value in options.items()}
    return wm.evaluate(wm.recipe("traffic-rules", data=scenes, metrics=metrics, options=options), model)
