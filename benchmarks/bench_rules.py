"""Traffic rules and the closed loop. No peer checks these rules, so the baseline is a shapely reference."""

import attrs
import numpy as np
lazy import shapely

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case, run_cli
lazy from wmeval_plugins.driving import synthetic
lazy from wmeval_sdk.lanes import TURNS
lazy from wmeval_sdk.scenes import LightState, box_corners

TIMES = np.arange(81) / 10


def build_traffic_scenes(scene_count, car_count):
    """Build crossroads with lights or signs, and cars from all arms that ignore them at constant speed."""

    rng, scenes = np.random.default_rng(7), []
    for index in range(scene_count):
        change_time = rng.uniform(2, 6)
        first = [synthetic.build_light("first", (0, LightState.GREEN), (change_time, LightState.RED))]
        second = [synthetic.build_light("second", (0, LightState.RED), (change_time + 1, LightState.GREEN))]
        minor, major = (first, second) if index % 2 else (("stop", "yield")[index // 2 % 2], "priority")
        road = synthetic.build_crossroads(west=minor, east=minor, south=major, north=major)
        speeds = rng.uniform(8, 17, 4)
        tracks = [
            synthetic.simulate_car(
                synthetic.ARMS[car % 4],
                rng.choice(TURNS, p=[0.15, 0.7, 0.15]),
                6 + car // 4 * 14 + rng.uniform(0, 5),
                {0: speeds[car % 4] + rng.uniform(0, 1)},
                TIMES,
            )
            for car in range(car_count)
        ]
        scenes.append(attrs.evolve(synthetic.build_scene(f"scene-{index}", road, TIMES, *tracks), ego=None))
    return scenes


def _write_commonroad(scene, path):
    """Write a scene of `build_traffic_scenes` as a CommonRoad 2020a file."""

    def format_points(array):
        return "".join(f"<point><x>{x:.4f}</x><y>{y:.4f}</y></point>" for x, y in array)

    def format_state(tag, step, x, y, yaw, speed):
        exact = {"orientation": f"{yaw:.4f}", "time": step, "velocity": f"{speed:.4f}"}
        values = "".join(f"<{name}><exact>{value}</exact></{name}>" for name, value in exact.items())
        return f"<{tag}><position>{format_points([(x, y)])}</position>{values}</{tag}>"

    road, signs = scene.map, {"limit": "274", "stop": "206", "yield": "205", "priority": "306"}
    colours = {1: "green", 3: "red"}
    light_by_lane = {line.lane: line.lights[0] for line in road.stop_lines}
    parts = [
        f'<lanelet id="{lane.id}"><leftBound>{format_points(lane.left)}'
        + f"<lineMarking>{'solid' if lane.left_solid else 'no_marking'}</lineMarking></leftBound>"
        + f"<rightBound>{format_points(lane.right)}</rightBound>"
        + "".join(f'<successor ref="{successor}"/>' for successor in lane.successors)
        + f"<laneletType>{'intersection' if lane.in_intersection else 'urban'}</laneletType>"
        + "".join(f'<trafficSignRef ref="{sign}"/>' for sign in filter(None, ("limit", lane.sign)))
        + (f'<trafficLightRef ref="{light_by_lane[lane.id]}"/>' if lane.id in light_by_lane else "")
        + "</lanelet>"
        for lane in road.lanes.values()
    ]
    parts += [
        f'<trafficSign id="{name}"><trafficSignElement><trafficSignID>{sign_code}</trafficSignID>'
        "<additionalValue>13.9</additionalValue></trafficSignElement></trafficSign>"
        for name, sign_code in signs.items()
    ]
    for light in road.lights.values():
        phases = "".join(
            f"<cycleElement><duration>{steps}</duration><color>{colours[state]}</color></cycleElement>"
            for steps, state in zip((round(light.times[1] * 10), 200), light.states, strict=True)
        )
        parts.append(f'<trafficLight id="{light.id}"><cycle>{phases}</cycle></trafficLight>')
    for name, (length, width), states in zip(scene.tracks.ids, scene.tracks.sizes, scene.tracks.states, strict=True):
        trajectory = "".join(format_state("state", step, *states[step]) for step in range(1, len(states)))
        parts.append(
            f'<dynamicObstacle id="{name}"><type>car</type><shape><rectangle><length>{length}</length>'
            f"<width>{width}</width></rectangle></shape>{format_state('initialState', 0, *states[0])}"
            f"<trajectory>{trajectory}</trajectory></dynamicObstacle>"
        )
    path.write_text(f'<commonRoad commonRoadVersion="2020a" timeStepSize="0.1">{"".join(parts)}</commonRoad>')


def write_commonroad_files(scenes, scratch):
    for scene in scenes:
        _write_commonroad(scene, scratch / f"{scene.id}.xml")
    return scratch


def _check_rules_with_shapely(scenes):
    """Return whether each car violates `red_light`, `speed_limit` and `off_road`, without records."""

    verdicts = []
    for scene in scenes:
        road, lanes = scene.map, list(scene.map.lanes.values())
        areas = [shapely.Polygon(np.concatenate([lane.left, lane.right[::-1]])) for lane in lanes]
        tree = shapely.STRtree(areas)
        surface = shapely.union_all([*areas, *map(shapely.Polygon, road.drivable)]).buffer(0.5)
        shapely.prepare(surface)
        for states, size in zip(scene.tracks.states, scene.tracks.sizes, strict=True):
            corners = box_corners(states, size)
            fronts, runs_red = corners[:, [0, 3]].mean(1), False
            moves = shapely.linestrings(np.stack([fronts[:-1], fronts[1:]], axis=1))
            for line in road.stop_lines:
                stop_line, light = shapely.LineString(line.ends), road.lights[line.lights[0]]
                for step in np.flatnonzero(shapely.intersects(stop_line, moves)):
                    fraction = moves[step].project(stop_line.intersection(moves[step]), normalized=True)
                    light_state = light.states[np.searchsorted(light.times, (step + fraction) / 10, "right") - 1]
                    runs_red |= light_state == LightState.RED
            steps, lane_indices = tree.query(shapely.points(states[:, :2]), predicate="within")
            is_speeding = (states[steps, 3] > np.array([lanes[index].speed_limit for index in lane_indices]) + 3).any()
            verdicts.append([runs_red, is_speeding, not shapely.contains_xy(surface, *corners.reshape(-1, 2).T).all()])
    return np.array(verdicts)


def _get_violation_mask(result, rules):
    return np.array([[row[f"{rule}/violations"] > 0 for rule in rules] for row in result.rows()])


def _evaluate_rules(scenes, rules=None):
    copies = [attrs.evolve(scene, map=attrs.evolve(scene.map)) for scene in scenes]  # so that no map is indexed yet
    return wm.evaluate(wm.recipe("traffic-rules", data=copies, metrics=rules), "log-replay")


@case
def traffic_rules(large, scratch):
    scenes = build_traffic_scenes(250 if large else 2, 40)
    return BenchmarkCase(
        input=f"{40 * len(scenes):,} plans of 80 steps on {len(scenes)} maps, 8 rules",
        run_wmeval=lambda: _evaluate_rules(scenes),
        target="under 10 s" if large else "",
        repeat_count=2,
    )


@case
def traffic_rules_three(large, scratch):
    scenes, rules = build_traffic_scenes(100 if large else 2, 40), ("red_light", "speed_limit", "off_road")
    return BenchmarkCase(
        input=f"{40 * len(scenes):,} plans of 80 steps on {len(scenes)} maps, 3 rules with records",
        run_wmeval=lambda: _get_violation_mask(_evaluate_rules(scenes, rules), rules),
        peer=lambda: _check_rules_with_shapely(scenes),
        peer_name="shapely reference, no records",
        repeat_count=2,
    )


@case
def traffic_rules_command(large, scratch):
    count = 25 if large else 1
    data = write_commonroad_files(build_traffic_scenes(count, 40), scratch)
    return BenchmarkCase(
        input=f"{count} CommonRoad files of 40 cars",
        run_wmeval=lambda: run_cli("run", "traffic-rules", "--data", data, "--model", "constant-velocity"),
        repeat_count=2,
    )


def _build_closed_loop_case(large, world):
    count = 33 if large else 1
    scenes = build_traffic_scenes(count, 31)
    # A tiny goal at the end of the recording prevents rollouts from ending early.
    options = {"task.goal_share": 1.0, "task.goal_radius": 1e-6}
    return BenchmarkCase(
        input=f"{count * 31:,} rollouts of 80 steps among 30 agents, idm policy, 8 rules",
        run_wmeval=lambda: wm.evaluate(wm.recipe("closed-loop", data=scenes, options=options), world),
        target="under 10 s" if large else "",
        repeat_count=2,
    )


@case
def closed_loop_replay(large, scratch):
    return _build_closed_loop_case(large, "kinematic")


@case
def closed_loop_reactive(large, scratch):
    return _build_closed_loop_case(large, "kinematic-idm")


@case
def adversarial_safety(large, scratch):
    scenes = build_traffic_scenes(10 if large else 1, 16)
    return BenchmarkCase(
        input=f"12 variants drawn for each of {16 * len(scenes)} scenarios, idm policy",
        run_wmeval=lambda: wm.evaluate(wm.recipe("adversarial-safety", data=scenes), "idm"),
        repeat_count=2,
    )


@case
def closed_loop_command(large, scratch):
    count = 10 if large else 1
    data = write_commonroad_files(build_traffic_scenes(count, 31), scratch)
    return BenchmarkCase(
        input=f"{count} CommonRoad files of 31 cars",
        run_wmeval=lambda: run_cli("run", "closed-loop", "--data", data, "--model", "kinematic-idm"),
        repeat_count=2,
    )
