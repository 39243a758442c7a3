"""Time and peak memory for ten times the data, in each family. Trivial networks expose all other costs."""

import functools
import json
import zipfile

import attrs
import numpy as np
from PIL import Image

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case


def _build_scaling_case(build_recipe, count, description, scratch, model=None, predictions=None):
    """`predictions` names a file that `build_recipe` writes in its directory."""

    def prepare_run(count, directory):
        saved = predictions and directory / predictions
        return functools.partial(wm.evaluate, build_recipe(count, directory), model, predictions=saved, progress=False)

    prepare_run(2, scratch / "warm-up")()  # imports take the same time for any data
    run = prepare_run(count, scratch / "data")

    def run_wmeval():
        assert run(out=scratch / "run").coverage["scored"] == count

    target = "10x the time, and no more memory than the rows"
    return BenchmarkCase(
        input=f"{count:,} {description}",
        run_wmeval=run_wmeval,
        target=target,
        repeat_count=1,
        run_directory=scratch / "run",
    )


@case
def scaling_forecasting(large, scratch):
    from tests.forecasting import layouts

    def build_recipe(window_count, directory):
        video = layouts.write_vspw(directory, [("a", 20, (112, 192))]) / "data/a"
        (directory / "classes.txt").write_text("\n".join(f"class-{value}" for value in range(1, 125)))  # as in VSPW
        for files in (sorted(video.glob("origin/*")), sorted(video.glob("mask/*"))):
            for index in range(20, 19 + window_count):
                files[0].with_stem(f"{100 + 2 * index:08}").hardlink_to(files[index % 20])
        options = {"task.short_side": 112, "task.crop": 112, "task.stride": 80, "dataset.first_mask_value": 1}
        return wm.recipe("vspw-seg", data=directory, options=layouts.FAST_OPTIONS | options)

    return _build_scaling_case(
        build_recipe, 10_000 if large else 1000, "windows of one video", scratch, model="extrapolate"
    )


def _add_arrays(file, count, **templates):
    """Stream arrays into an npz file, repeating their rows to `count`, so that they do not raise peak memory."""
    with zipfile.ZipFile(file, "a") as archive:
        for name, rows in templates.items():
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (count, *rows.shape[1:])}
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(rows[index % len(rows)].tobytes() for index in range(count))


def _write_noise_videos(directory, video_count, shape):
    random = np.random.default_rng(0)
    for video in range(video_count):
        (directory / str(video)).mkdir(parents=True)
        for index, frame in enumerate(random.integers(256, size=(*shape, 3), dtype=np.uint8)):
            Image.fromarray(frame).save(directory / f"{video}/{index}.bmp")
    return directory


@case
def scaling_video(large, scratch):
    def build_recipe(video_count, directory):
        data = _write_noise_videos(directory, video_count, (9, 96, 128))
        return wm.recipe("video-quality", data=data, metrics=["ssim", "flow_consistency"])

    return _build_scaling_case(build_recipe, 500 if large else 50, "videos of 9 frames", scratch, model="blurred")


@case
def scaling_video_npz(large, scratch):
    def build_recipe(video_count, directory):
        directory.mkdir()
        templates = np.random.default_rng(0).integers(256, size=(7, 9, 48, 64, 3), dtype=np.uint8)
        _add_arrays(directory / "videos.npz", video_count, videos=templates)
        return wm.recipe("video-quality", data=directory / "videos.npz", metrics=["ssim", "flow_consistency"])

    return _build_scaling_case(
        build_recipe, 10_000 if large else 1000, "videos of 9 frames in one npz", scratch, model="blurred"
    )


@attrs.frozen
class Pixels(wm.Extractor):
    """Returns 2,048 values of each frame, the size of FID's features."""

    def load(self, runtime):
        return lambda frames: frames.flatten(1)[:, :2048]


@case
def scaling_video_sets(large, scratch):
    def build_recipe(video_count, directory):
        data = _write_noise_videos(directory, video_count, (17, 32, 32))
        return wm.recipe("video-quality", data=data, metrics=[wm.metric("frechet_distance", extractor=Pixels())])

    return _build_scaling_case(
        build_recipe, 3000 if large else 300, "videos with features like FID's", scratch, model="flickering"
    )


@case
def scaling_closed_loop(large, scratch):
    def build_recipe(scene_count, directory):
        return wm.recipe("demo-closed-loop", options={"dataset.count": scene_count})

    return _build_scaling_case(build_recipe, 5000 if large else 500, "rollouts of the demo", scratch, model="kinematic")


@case
def scaling_closed_loop_files(large, scratch):
    from benchmarks.bench_rules import build_traffic_scenes, write_commonroad_files

    def build_recipe(rollout_count, directory):
        directory.mkdir()
        templates = build_traffic_scenes(50, 2)  # few, so that building the input does not raise peak memory
        scenes = (attrs.evolve(templates[index % 50], id=f"scene-{index}") for index in range(rollout_count // 2))
        return wm.recipe("closed-loop", data=write_commonroad_files(scenes, directory))

    return _build_scaling_case(
        build_recipe, 5000 if large else 500, "rollouts in files of 2 cars", scratch, model="kinematic"
    )


@case
def scaling_planning_files(large, scratch):
    from benchmarks.bench_rules import build_traffic_scenes

    def build_recipe(scene_count, directory):
        directory.mkdir()
        tracks = [attrs.asdict(scene.tracks) for scene in build_traffic_scenes(10, 40)]
        for index in range(scene_count):
            np.savez(directory / f"{index}.npz", **tracks[index % 10])
        return wm.recipe("trajectory", data=directory, options={"task.horizon": 8})

    count = 10_000 if large else 1000
    return _build_scaling_case(build_recipe, count, "plans in npz files of 40 cars", scratch, model="constant-velocity")


def _save_npz(file, count, interval=0.1, **templates):
    np.savez(file, ids=np.arange(count).astype(str), interval=interval)
    _add_arrays(file, count, **templates)


def _save_json(file, count, trajectories, probabilities):
    pairs = zip(trajectories.tolist(), probabilities.tolist(), strict=True)
    templates = [json.dumps({"trajectory": modes, "probabilities": weights}) for modes, weights in pairs]
    with file.open("w") as text:
        text.writelines(f'{"," if n else "{"}"{n}": {templates[n % len(templates)]}' for n in range(count))
        text.write("}")


def _save_csv(file, count, trajectories, probabilities):
    templates = [
        "".join(
            f"ID,{mode},{weights[mode]},{(step + 1) / 10},{modes[mode, step, 0]},{modes[mode, step, 1]}\n"
            for mode, step in np.ndindex(modes.shape[:2])
        )
        for modes, weights in zip(trajectories, probabilities, strict=True)
    ]
    with file.open("w") as text:
        text.write("id,mode,probability,t,x,y\n")
        text.writelines(templates[n % len(templates)].replace("ID", str(n)) for n in range(count))


def _save_parquet(file, count, trajectories, probabilities):
    import pyarrow as pa
    import pyarrow.parquet

    def build_table(start):
        ids = np.arange(start, min(start + len(trajectories), count)).astype(str).repeat(6)
        x, y = (list(trajectories[..., axis].reshape(-1, 60)[: len(ids)]) for axis in range(2))
        columns = {"scenario_id": ids, "track_id": ids, "probability": probabilities.ravel()[: len(ids)]}
        return pa.table(columns | {"predicted_trajectory_x": x, "predicted_trajectory_y": y})

    with pyarrow.parquet.ParquetWriter(file, build_table(0).schema) as writer:
        for start in range(0, count, len(trajectories)):
            writer.write_table(build_table(start))


def _build_saved_plans_case(save, name, count, scratch):
    from benchmarks.bench_planning import forecasts

    def build_recipe(count, directory):
        directory.mkdir()
        modes, ground_truth, probabilities = forecasts(100)
        _save_npz(directory / "truth.npz", count, trajectories=ground_truth)
        save(directory / name, count, trajectories=modes, probabilities=probabilities)
        return wm.recipe("trajectory", data=directory / "truth.npz")

    return _build_scaling_case(
        build_recipe, count, f"plans of 6 modes and 60 steps in {name}", scratch, predictions=name
    )


@case
def scaling_plans_npz(large, scratch):
    return _build_saved_plans_case(_save_npz, "plans.npz", 50_000 if large else 5000, scratch)


@case
def scaling_plans_json(large, scratch):
    return _build_saved_plans_case(_save_json, "plans.json", 50_000 if large else 5000, scratch)


@case
def scaling_plans_csv(large, scratch):
    return _build_saved_plans_case(_save_csv, "plans.csv", 50_000 if large else 5000, scratch)


@case
def scaling_plans_parquet(large, scratch):
    return _build_saved_plans_case(_save_parquet, "plans.parquet", 50_000 if large else 5000, scratch)


@case
def scaling_plans_among_agents(large, scratch):
    from benchmarks.bench_planning import build_traffic_scenes

    def build_recipe(count, directory):
        directory.mkdir()
        plans, ground_truth, poses, sizes = build_traffic_scenes(100)
        agents = np.concatenate([poses, sizes[:, :, None].repeat(7, 2)], -1)
        ego = np.insert(ground_truth, 0, [0, 0, np.pi / 2], 1)
        np.savez(file := directory / "truth.npz", ids=np.arange(count).astype(str), times=np.arange(7) / 2)
        _add_arrays(file, count, trajectories=ego, agents=agents, agent_kinds=np.full(sizes.shape[:2], "vehicle"))
        _save_npz(directory / "plans.npz", count, 0.5, trajectories=plans)
        return wm.recipe("nuscenes-planning", data=file)

    count = 60_000 if large else 6000
    return _build_scaling_case(
        build_recipe, count, "plans of 6 steps among 30 agents", scratch, predictions="plans.npz"
    )
