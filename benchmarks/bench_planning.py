"""Open-loop planning. The Argoverse peer is `pip install --no-deps av2 universal_pathlib pathlib_abc`."""

import inspect
import json
import subprocess
import sys

import numpy as np

from benchmarks.harness import BenchmarkCase, case, run_cli

EGO = np.array([4.084, 1.85])
AV2_KEYS = [f"argoverse/{name}_6" for name in ("min_ade", "min_fde", "miss_rate", "brier_min_fde")]


def make_trajectories(random, shape, step_count, interval, initial_yaw=0.0):
    """(*shape, steps, 3) Poses of cars that change speed and turn."""
    times = interval * np.arange(1, step_count + 1)
    speed = np.abs(random.uniform(0, 14, (*shape, 1)) + random.normal(0, 0.5, (*shape, 1)) * times)
    yaw = initial_yaw + random.normal(0, 0.04, (*shape, 1)) * times
    return np.stack([*((speed * turn(yaw)).cumsum(-1) * interval for turn in (np.cos, np.sin)), yaw], -1)


def make_forecasts(count):
    """Six modes of 60 steps around the ground truth, as in Argoverse 2."""
    random = np.random.default_rng(0)
    ground_truth = make_trajectories(random, (count,), 60, 0.1)[..., :2].copy()
    drift = random.normal(0, 2, (count, 6, 1, 2)) * np.linspace(0, 1, 60)[:, None] ** 2
    return ground_truth[:, None] + drift, ground_truth, random.dirichlet(np.ones(6), count)


def make_traffic(count, agents=30):
    """Plans, truths and boxes over 3 s, with y forward. The boxes start at time 0."""
    random = np.random.default_rng(0)
    ground_truth = make_trajectories(random, (count,), 6, 0.5, np.pi / 2)
    plans = ground_truth + random.normal(0, 0.1, (count, 1, 3)) * np.arange(1, 7)[:, None] * [1, 2, 0.1]
    poses = make_trajectories(random, (count, agents), 7, 0.5, random.uniform(-np.pi, np.pi, (count, agents, 1)))
    poses[..., :2] += random.uniform(-40, 40, (count, agents, 1, 2))
    return plans, ground_truth, poses, random.uniform([3.5, 1.6], [6, 2.2], (count, agents, 2))


def run_av2_loop(modes, ground_truth, probabilities):
    from av2.datasets.motion_forecasting.eval import metrics

    rows = []
    for sample_modes, sample_ground_truth, sample_probabilities in zip(modes, ground_truth, probabilities, strict=True):
        fde = metrics.compute_fde(sample_modes, sample_ground_truth)
        best = fde.argmin()
        missed = metrics.compute_is_missed_prediction(sample_modes, sample_ground_truth)
        brier = metrics.compute_brier_fde(sample_modes, sample_ground_truth, sample_probabilities)
        rows.append(
            (metrics.compute_ade(sample_modes, sample_ground_truth)[best], fde[best], missed[best], brier[best])
        )
    return np.array(rows)


def run_av2_on_files(directory):
    plans, ground_truth = np.load(f"{directory}/plans.npz"), np.load(f"{directory}/truth.npz")
    return run_av2_loop(plans["trajectories"], ground_truth["trajectories"], plans["probabilities"]).mean(0).tolist()


def run_av2_script(directory):
    """The same in a new process, which imports only what it needs."""
    source = "\n".join(map(inspect.getsource, (run_av2_loop, run_av2_on_files)))
    script = f"import sys\nimport numpy as np\n{source}\nprint(run_av2_on_files(sys.argv[1]))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script, directory]))


def make_polygons(poses, sizes):
    import shapely

    along = np.stack([np.cos(poses[:, 2]), np.sin(poses[:, 2])], -1)[:, None]
    offsets = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * sizes[..., None, :] / 2
    across = along[..., ::-1] * [-1, 1]
    return shapely.polygons(poses[:, None, :2] + offsets[..., :1] * along + offsets[..., 1:] * across)


def shapely_collisions(ego, poses, sizes):
    import shapely

    radius = (np.hypot(*EGO) + np.hypot(sizes[..., 0], sizes[..., 1])) / 2
    squared = (poses[..., 0] - ego[:, None, :, 0]) ** 2 + (poses[..., 1] - ego[:, None, :, 1]) ** 2
    sample, agent, step = np.nonzero(squared <= radius[..., None] ** 2)
    hit = shapely.intersects(
        make_polygons(ego[sample, step], EGO), make_polygons(poses[sample, agent, step], sizes[sample, agent])
    )
    collisions = np.zeros(ego.shape[:2], bool)
    collisions[sample[hit], step[hit]] = True
    return collisions


def draw_raster_collisions(plans, poses, sizes):
    """UniAD's way: a raster for each step."""
    import cv2

    from wmeval_sdk.scenes import box_corners

    outlines = np.rint(2 * box_corners(poses, sizes[:, :, None]) + 100).astype(np.int32)
    collisions = np.zeros(plans.shape[:2], bool)
    for sample, step in np.ndindex(collisions.shape):
        raster = np.zeros((200, 200), np.uint8)
        for outline in outlines[sample, :, step]:
            cv2.fillPoly(raster, [outline], 1)
        x, y = 2 * plans[sample, step, :2]
        rows, columns = (
            (offset + np.arange(*span)).astype(int).clip(0, 199) for offset, span in ((y, (97, 105)), (x, (98, 102)))
        )
        collisions[sample, step] = raster[np.ix_(rows, columns)].any()
    return collisions


def run_recipe(recipe, scratch, keys, *, command_line, metrics=None):
    """Score `plans.npz` against `truth.npz`."""
    import wmeval_sdk as wm

    ground_truth, plans = scratch / "truth.npz", scratch / "plans.npz"
    if command_line:
        metric_arguments = ("--metrics", ",".join(metrics)) if metrics else ()
        scores = run_cli("run", recipe, "--data", ground_truth, "--predictions", plans, *metric_arguments)
        return [scores[key] for key in keys]
    result = wm.evaluate(wm.recipe(recipe, data=ground_truth, metrics=metrics), predictions=plans)
    return [result[key].value for key in keys]


def save_inputs(scratch, ground_truth, plans):
    ids = np.arange(len(ground_truth["trajectories"])).astype(str)
    np.savez(scratch / "truth.npz", ids=ids, **ground_truth)
    np.savez(scratch / "plans.npz", ids=ids, **plans)


@case
def displacement(large, scratch):
    from wmeval_plugins.driving.planning.displacement import argoverse_scores, displacement_errors

    modes, ground_truth, probabilities = make_forecasts(25_000 if large else 500)

    def run_wmeval():
        scores = argoverse_scores(displacement_errors(modes, ground_truth), probabilities)
        return np.stack([scores[name] for name in ("min_ade", "min_fde", "miss_rate", "brier_min_fde")], 1)

    return BenchmarkCase(
        input=f"{len(ground_truth):,} scenarios, 6 modes, 60 steps",
        run_wmeval=run_wmeval,
        peer=lambda: run_av2_loop(modes, ground_truth, probabilities),
        peer_name="av2, in a loop",
    )


@case
def dtw(large, scratch):
    from dtaidistance import dtw_cc

    from wmeval_plugins.driving.planning.warping import dtw

    modes, ground_truth, _ = make_forecasts(25_000 if large else 500)
    plans = modes[:, 0].copy()
    return BenchmarkCase(
        input=f"{len(ground_truth):,} pairs, 60 steps, window 10",
        run_wmeval=lambda: dtw(plans, ground_truth),
        peer=lambda: (
            np.array([dtw_cc.distance_ndim(a, b, window=11) for a, b in zip(plans, ground_truth, strict=True)]) ** 2
            / 60
        ),
        peer_name="dtaidistance's C function, called directly",
    )


@case
def exact_collision(large, scratch):
    from wmeval_plugins.driving.planning.collisions import exact_collisions

    plans, _, poses, sizes = make_traffic(25_000 if large else 500)
    poses = poses[:, :, 1:].copy()
    return BenchmarkCase(
        input=f"{len(plans):,} plans, 6 steps, 30 agents",
        run_wmeval=lambda: exact_collisions(plans, EGO, poses, sizes),
        peer=lambda: shapely_collisions(plans, poses, sizes),
        peer_name="shapely, vectorised, behind a circle filter",
    )


@case
def raster_collision(large, scratch):
    from wmeval_plugins.driving.planning.collisions import raster_collisions

    plans, _, poses, sizes = make_traffic(25_000 if large else 500)
    poses = poses[:, :, 1:].copy()
    return BenchmarkCase(
        input=f"{len(plans):,} plans, 6 steps, 30 agents",
        run_wmeval=lambda: raster_collisions(plans, poses, sizes, "uniad"),
        peer=lambda: draw_raster_collisions(plans[:500], poses[:500], sizes[:500]),
        peer_name="a raster a step with OpenCV, as UniAD draws it",
        peer_scale=len(plans) / 500,
    )


@case
def box_iou(large, scratch):
    import shapely

    from wmeval_sdk.scenes import iou_bev

    random, count = np.random.default_rng(0), 100_000 if large else 1_000
    (a, b), (a_size, b_size) = random.uniform(-3, 3, (2, count, 3)), random.uniform(1, 5, (2, count, 2))

    def run_peer():
        intersection_area = shapely.area(shapely.intersection(make_polygons(a, a_size), make_polygons(b, b_size)))
        return intersection_area / (a_size.prod(1) + b_size.prod(1) - intersection_area)

    return BenchmarkCase(
        input=f"{count:,} pairs", run_wmeval=lambda: iou_bev(a, a_size, b, b_size), peer=run_peer, peer_name="shapely"
    )


def run_comfort_loop(paths, interval, width):
    from scipy.signal import savgol_filter

    def peak(path, order):
        return np.linalg.norm(savgol_filter(path, width, 3, deriv=order, delta=interval, axis=0), axis=1).max()

    return np.array([peak(path, 2) < 3 and peak(path, 3) < 5 for path in paths], float)


@case
def comfort(large, scratch):
    from wmeval_plugins.driving.motion import comfortable

    random = np.random.default_rng(0)
    paths = make_trajectories(random, (25_000 if large else 500,), 80, 0.1)[..., :2]
    paths += random.normal(0, 0.02, paths.shape)
    return BenchmarkCase(
        input=f"{len(paths):,} paths, 80 steps",
        run_wmeval=lambda: comfortable(paths, 0.1 * np.arange(80)),
        peer=lambda: run_comfort_loop(paths[:500], 0.1, 15),
        peer_name="SciPy's savgol_filter, in a loop",
        peer_scale=len(paths) / 500,
    )


def save_forecasts(large, scratch):
    modes, ground_truth, probabilities = make_forecasts(25_000 if large else 500)
    save_inputs(
        scratch,
        {"trajectories": ground_truth, "interval": 0.1},
        {"trajectories": modes, "probabilities": probabilities},
    )
    return f"{len(ground_truth):,} scenarios, from npz"


def make_trajectory_case(large, scratch, command_line):
    return BenchmarkCase(
        input=f"{save_forecasts(large, scratch)}, all 7 metrics with intervals",
        run_wmeval=lambda: run_recipe("trajectory", scratch, AV2_KEYS, command_line=command_line),
        peer=lambda: run_av2_on_files(scratch),
        peer_name="av2, in a loop: 4 scores, no intervals, no start-up",
        repeat_count=1 if large else 2,
    )


@case
def trajectory_python(large, scratch):
    return make_trajectory_case(large, scratch, command_line=False)


@case
def trajectory_command(large, scratch):
    return make_trajectory_case(large, scratch, command_line=True)


def make_argoverse_case(large, scratch, command_line):
    """Only the metric that av2 has, and on the command line both sides start a process."""
    return BenchmarkCase(
        input=f"{save_forecasts(large, scratch)}, the metric argoverse with intervals",
        run_wmeval=lambda: run_recipe(
            "trajectory", scratch, AV2_KEYS, command_line=command_line, metrics=["argoverse"]
        ),
        peer=lambda: (run_av2_script if command_line else run_av2_on_files)(scratch),
        peer_name=f"av2, in a {'script' if command_line else 'loop'}: 4 scores, no intervals",
    )


@case
def argoverse_python(large, scratch):
    return make_argoverse_case(large, scratch, command_line=False)


@case
def argoverse_command(large, scratch):
    return make_argoverse_case(large, scratch, command_line=True)


def make_nuscenes_planning_case(large, scratch, command_line):
    plans, ground_truth, poses, sizes = make_traffic(6_019 if large else 200)
    boxes = np.concatenate([poses, np.broadcast_to(sizes[:, :, None], (*poses.shape[:3], 2))], -1)
    from_now = np.concatenate([np.zeros_like(ground_truth[:, :1, :2]), ground_truth[..., :2]], 1)
    data = {"trajectories": from_now, "times": np.arange(7) / 2, "agents": boxes}
    save_inputs(scratch, data | {"agent_kinds": np.zeros(boxes.shape[:2], int)}, {"trajectories": plans[..., :2]})

    def run_peer():
        plan_collisions, true_collisions = (
            draw_raster_collisions(paths, poses[:, :, 1:], sizes) for paths in (plans, ground_truth)
        )
        return [100 * (plan_collisions & ~true_collisions)[:, -1].mean()]

    return BenchmarkCase(
        input=f"{len(plans):,} samples, 30 agents, from npz, all 5 protocols",
        run_wmeval=lambda: run_recipe("nuscenes-planning", scratch, ["uniad/collision_3s"], command_line=command_line),
        peer=run_peer,
        peer_name="UniAD's protocol alone, a raster a step",
        repeat_count=1 if large else 2,
    )


@case
def nuscenes_planning_python(large, scratch):
    return make_nuscenes_planning_case(large, scratch, command_line=False)


@case
def nuscenes_planning_command(large, scratch):
    return make_nuscenes_planning_case(large, scratch, command_line=True)


def make_long_horizon_case(large, scratch, command_line):
    random, count = np.random.default_rng(0), 10_000 if large else 200
    ground_truth = make_trajectories(random, (count,), 17, 0.5)[..., :2]
    plans = ground_truth + random.normal(0, 0.3, ground_truth.shape) * (np.arange(17) > 0)[:, None]
    save_inputs(scratch, {"trajectories": ground_truth, "times": np.arange(17) / 2}, {"trajectories": plans[:, 1:]})
    return BenchmarkCase(
        input=f"{count:,} samples, from npz",
        run_wmeval=lambda: run_recipe("long-horizon-planning", scratch, ["comfort_rate"], command_line=command_line),
        peer=lambda: [100 * run_comfort_loop(plans, 0.5, 5).mean()],
        peer_name="comfort alone, by SciPy's savgol_filter in a loop",
        repeat_count=1 if large else 2,
    )


@case
def long_horizon_python(large, scratch):
    return make_long_horizon_case(large, scratch, command_line=False)


@case
def long_horizon_command(large, scratch):
    return make_long_horizon_case(large, scratch, command_line=True)
