"""A reference implementation of NAVSIM's score for one plan, with loops, SciPy and shapely. It shares no code."""

import math

import numpy as np
import shapely
from scipy.signal import savgol_filter

DT, WHEELBASE, CENTRE = 0.1, 3.089, 1.461


def wrap_angle(angle):
    return np.arctan2(np.sin(angle), np.cos(angle))


def simulate(start, poses):
    """(41, 11) States on the map, from poses in the ego's frame that are evenly spaced from 0 to 4 s."""
    pose_times, steps = np.linspace(0, 4, len(poses)), np.arange(41) * DT
    ahead, left, turn = (np.interp(steps, pose_times, values) for values in (*poses.T[:2], np.unwrap(poses[:, 2])))
    position, path_heading = complex(*start[:2]) + (ahead + 1j * left) * np.exp(1j * start[2]), start[2] + turn
    integral = np.column_stack([np.ones(40), np.tri(40, 39, -1) * DT])

    def fit(scale, target, penalty):
        design = np.vstack([scale[:, None] * integral, penalty])
        return integral @ np.linalg.lstsq(design, np.r_[target, np.zeros(len(penalty))], rcond=None)[0]

    penalty = np.vstack([np.eye(40)[1:38], np.eye(40)[39] - np.eye(40)[38]])
    speeds = fit(np.full(40, DT), (np.diff(position) * np.exp(-1j * path_heading[:-1])).real, 0.01 * penalty)
    curvatures = fit(speeds * DT, wrap_angle(np.diff(path_heading)), np.diag([1e-5] + [0.1] * 39))
    states = [start]
    for k in range(40):
        x, y, heading, v, _, a, _, steering, _, yaw_rate, _ = states[-1]
        target_speed = speeds[min(k + 10, 39)]
        command, rate = 0.5 * (target_speed - v), 0
        if v > 0.2 or target_speed > 0.2:
            command = 10 / 11 * (target_speed - v)
            z0, z1 = (
                ((complex(x, y) - position[k]) * np.exp(-1j * path_heading[k])).imag,
                wrap_angle(heading - path_heading[k]),
            )
            b0 = b1 = 0
            for i in range(10):
                d = (v + command * i * DT) * DT
                z0, z1 = z0 + d * z1, z1 + d * (steering / WHEELBASE - curvatures[min(k + i, 39)])
                b0, b1 = b0 + d * b1, b1 + d * i * DT / WHEELBASE
            rate = -2 / 3 * (b0 * z0 + 10 * b1 * wrap_angle(z1)) / (b0**2 + 10 * b1**2 + 1)
        a += (command - a) / 3
        pose = x + v * DT * math.cos(heading), y + v * DT * math.sin(heading)
        heading += v * DT * math.tan(steering) / WHEELBASE
        v, steering = v + a * DT, min(max(steering + rate * DT, -math.pi / 3), math.pi / 3)
        turning = v * math.tan(steering) / WHEELBASE
        states.append([*pose, heading, v, 0, a, 0, steering, rate, turning, (turning - yaw_rate) / DT])
    return np.array(states)


def compute_corners(x, y, yaw, length, width):
    offsets = np.multiply.outer(length / 2, [1, -1, -1, 1]) + 1j * np.multiply.outer(width / 2, [1, 1, -1, -1])
    points = (x + 1j * y)[..., None] + offsets * np.exp(1j * yaw)[..., None]
    return np.stack([points.real, points.imag], -1)


def apply_filter(values, window, order=2, derivative=0):
    return savgol_filter(values, window, order, deriv=derivative, delta=DT).round(8)


def is_comfortable(states, version):
    ax, ay, heading = states[:, 5], states[:, 6], np.unwrap(states[:, 2])
    forward = ax + CENTRE * (states[:, 9] ** 2 + states[:, 10]) * (version == 2)
    short, long = (8, 15) if version == 2 else (41, 41)
    bounded_signals = [
        (apply_filter(forward, short) + 0.825, 3.225),
        (apply_filter(ay, short), 4.89),
        (apply_filter(apply_filter(np.hypot(ax, ay), 8), long, 2, 1), 8.37),
        (apply_filter(apply_filter(forward, 8), long, 2, 1), 4.13),
        (apply_filter(heading, 5, 3, 2), 1.93),
        (apply_filter(heading, 5, 2, 1), 0.95),
    ]
    return all(np.abs(signal).max() < limit for signal, limit in bounded_signals)


class ReferenceScorer:
    """Indexes a scene and scores its reference and its human once, for any number of plans."""

    def __init__(self, scene):
        self.scene, self.line = scene, shapely.LineString(scene.centerline)
        self.trees = {
            name: shapely.STRtree(list(getattr(scene, name)))
            for name in ("drivable", "lanes", "route", "intersections")
        }
        states, sizes = scene.agents.states, scene.agents.sizes
        present = ~np.isnan(states[..., 0])
        self.boxes = np.full(present.shape, None)
        self.boxes[present] = shapely.polygons(
            compute_corners(*np.moveaxis(states[..., :3], -1, 0), *sizes.T[..., None])[present]
        )
        self.stopped = (scene.agents.kinds == 3) | (np.abs(states[range(len(states)), present.argmax(1), 3]) <= 0.05)
        self.traffic = [shapely.STRtree(boxes) for boxes in self.boxes.T]
        self.human = self.compute_sub_scores(np.vstack([np.zeros(3), scene.human])) if scene.version == 2 else {}
        self.reference = (
            self.human | {"multiplier": 1} if scene.reference is None else self.compute_sub_scores(scene.reference)
        )

    def find_containing(self, layer, points):
        """Return whether each point is within each polygon of `layer`, as (points, polygons)."""
        is_within = np.zeros((len(points), len(self.trees[layer].geometries)), bool)
        is_within[*self.trees[layer].query(shapely.points(points), "within")] = True
        return is_within

    def compute_sub_scores(self, poses):
        scene, is_v2 = self.scene, self.scene.version == 2
        states = simulate(scene.start, poses)
        axle, yaw, speed = states[:, :2], states[:, 2], np.hypot(states[:, 3], states[:, 4])
        forward = np.stack([np.cos(yaw), np.sin(yaw)], -1)
        centre = axle + CENTRE * forward
        ego = compute_corners(*centre.T, yaw, *scene.ego_size)
        outlines = shapely.polygons(ego)
        off_road = ~self.find_containing("drivable", ego.reshape(-1, 2)).any(1).reshape(41, 4).all(1)
        corner_counts = self.find_containing("lanes", ego.reshape(-1, 2)).reshape(41, 4, -1).sum(1)
        is_between_lanes = off_road | (((corner_counts > 0).sum(1) > 1) & (corner_counts < 4).all(1))
        in_junction, axle_in_junction = (
            self.find_containing("intersections", points).any(1) for points in (centre, axle)
        )

        def angle(step, agent, later):
            towards = scene.agents.states[agent, later, :2] - axle[step]
            return math.degrees(math.acos(np.clip(towards @ forward[step] / np.hypot(*towards), -1, 1)))

        dropped = set(self.traffic[0].query(outlines[0], "intersects")) if is_v2 else set()
        nc, ttc, ignored_by_nc, ignored_by_ttc = 1, 1, set(dropped), set(dropped)
        for step in range(41):
            for agent in set(self.traffic[step].query(outlines[step], "intersects")) - ignored_by_nc:
                front = shapely.LineString(ego[step, [0, 3]]).intersects(self.boxes[agent, step])
                active = angle(step, agent, step) <= 150 and (front or is_between_lanes[step])
                if speed[step] > 0.05 and (self.stopped[agent] or active):
                    nc = min(nc, 0.5 * (scene.agents.kinds[agent] == 3))
                else:
                    ignored_by_nc.add(agent)
        for lead, step in sorted(np.ndindex(4, 32 if is_v2 else 41), key=lambda pair: pair[::-1]):
            if speed[step] >= 0.005:
                moved = shapely.polygons(ego[step] + forward[step] * speed[step] * 3 * lead * DT)
                for agent in set(self.traffic[step + 3 * lead].query(moved, "intersects")) - ignored_by_ttc:
                    degrees = angle(step, agent, step + 3 * lead)
                    if degrees < 30 or (degrees <= 150 and (is_between_lanes[step] or axle_in_junction[step])):
                        ttc = 0
                    else:
                        ignored_by_ttc.add(agent)

        allowed = self.find_containing("route", centre).any(1) | (in_junction & is_v2)
        wrong_way_distance = np.convolve(np.hypot(*np.diff(centre, axis=0).T) * ~allowed[1:], np.ones(11)).max()
        scores = {
            "no_at_fault_collisions": nc,
            "drivable_area_compliance": not off_road.any(),
            "driving_direction_compliance": 1 if wrong_way_distance < 2 else 0.5 if wrong_way_distance < 6 else 0,
            "time_to_collision_within_bound": ttc,
            "ego_progress": max(np.diff(self.line.project(shapely.points(centre[[0, -1]])))[0], 0),
        }
        if not is_v2:
            return scores | {"comfort": is_comfortable(states, 1), "multiplier": nc * (not off_road.any())}
        deviations = "".join(
            "x" if far else "." for far in self.line.distance(shapely.points(centre[~in_junction])) > 0.5
        )
        obeys_lights = not any(lane.intersects(outlines[red]).any() for lane, red in scene.red_lanes)
        times = np.arange(round(scene.past_times[0] * 1e6), 0, 100_000)[:-1] / 1e6
        past = np.column_stack([scene.past[:, :2], np.unwrap(scene.past[:, 2]), scene.past[:, 3:] * (np.arange(8) < 6)])
        history = np.column_stack([np.interp(times, scene.past_times, column) for column in past.T])
        return scores | {
            "traffic_light_compliance": obeys_lights,
            "lane_keeping": "x" * 20 not in deviations,
            "history_comfort": is_comfortable(np.vstack([history, states]), 2),
            "multiplier": nc * (not off_road.any()) * scores["driving_direction_compliance"] * obeys_lights,
        }

    def __call__(self, plan, human_filter=True):
        scores = self.compute_sub_scores(np.vstack([np.zeros(3), plan]))
        progress, multiplier = scores["ego_progress"], scores.pop("multiplier")
        max_progress = max(progress * multiplier, self.reference["ego_progress"] * self.reference["multiplier"])
        if self.scene.version == 1:
            scores["ego_progress"] = progress * multiplier / max_progress if max_progress > 5 else multiplier > 0
            weighted = 5 * scores["ego_progress"] + 5 * scores["time_to_collision_within_bound"] + 2 * scores["comfort"]
            return scores | {"score": multiplier * weighted / 12}
        scores["ego_progress"] = min(progress / max_progress, 1) if max_progress > 5 else 1
        for name in scores.keys() - {"ego_progress", "history_comfort"}:
            scores[name] = 1 if human_filter and not self.human[name] else scores[name]
        multiplier = math.prod(value for name, value in scores.items() if name.endswith(("compliance", "collisions")))
        weighted = 5 * scores["ego_progress"] + 5 * scores["time_to_collision_within_bound"]
        return scores | {
            "score": multiplier * (weighted + 2 * scores["lane_keeping"] + 2 * scores["history_comfort"]) / 14
        }
