"""Action following, signal recognition, and the physics of videos."""

import collections
import csv
import itertools

import numpy as np

import wmeval_sdk as wm
from benchmarks.harness import BenchmarkCase, case, run_cli


def _render_drive(size, frame_count):
    """Return the frames of a constant turn at 10 fps, their poses, and the focal length."""
    from wmeval_sdk import synthetic

    camera, yaw = synthetic.Camera(size, focal=0.6 * size[1]), -0.025 * np.arange(frame_count)
    poses = np.stack([-36 * np.sin(yaw), -36 * (1 - np.cos(yaw)), yaw], axis=1)
    _, boxes, kinds = synthetic.Drive(7).world(0)
    return (
        np.stack([synthetic.render(camera, pose, boxes[:12], kinds[:12]).frame for pose in poses]),
        poses,
        camera.focal,
    )


def _run_reference_odometry(frames, focal):
    """Track road corners and fit a planar rigid motion, without pitch or exposure compensation."""
    import cv2

    height, width = frames.shape[1:3]
    road = np.zeros((height, width), np.uint8)
    road[int(height / 2 + focal / 10) :] = 1
    pose, path = np.eye(3), [[0, 0]]
    for before, after in itertools.pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames):
        start = cv2.goodFeaturesToTrack(before, 300, 0.01, width / 60, mask=road)
        end, status, _ = cv2.calcOpticalFlowPyrLK(before, after, start, None)
        pixels = np.stack([end, start])[:, status[:, 0] > 0, 0] - [width / 2 - 0.5, height / 2 - 0.5]
        ground = np.stack([focal / pixels[..., 1], -pixels[..., 0] / pixels[..., 1]], axis=-1) * 1.5
        _, inliers = cv2.estimateAffinePartial2D(*ground.copy(), ransacReprojThreshold=0.1)
        new, old = ground[:, inliers[:, 0] > 0] @ [1, 1j]
        turn = np.exp(1j * np.angle(np.vdot(new - new.mean(), old - old.mean())))
        shift = old.mean() - turn * new.mean()
        pose = pose @ [[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag], [0, 0, 1]]
        path.append(pose[:2, 2])
    return np.array(path)


@case
def ego_motion(large, scratch):
    from wmeval_plugins.driving.perception.camera import Camera
    from wmeval_plugins.driving.perception.ego_motion import read_path

    (height, width), frame_count = ((576, 1024), 25) if large else ((180, 320), 16)
    frames, poses, focal = _render_drive((height, width), frame_count)
    camera = Camera(size=(height, width), fx=focal, fy=focal, cx=width / 2 - 0.5, cy=height / 2 - 0.5, height=1.5)
    return BenchmarkCase(
        input=f"{frame_count} frames of {height}x{width}",
        run_wmeval=lambda: read_path(frames, camera).poses[:, :2],
        peer=lambda: _run_reference_odometry(frames, focal),
        peer_name="basic OpenCV odometry",
        atol=0.1 * poses[-1, 0],  # each may be off by 5% of the length
    )


def _write_commanded_drives(large, scratch):
    count, (frames, poses, focal) = 12 if large else 2, _render_drive((180, 320), 21)
    clips, paths = ["clip,image_height,image_width,fx,fy,cx,cy,camera_height,fps"], ["clip,time,x,y,yaw"]
    (scratch / "generated").mkdir()
    for clip in range(count):
        np.save(scratch / "generated" / str(clip), frames)
        clips.append(f"{clip},180,320,{focal},{focal},159.5,89.5,1.5,10")
        paths += [f"{clip},{step / 10},{x},{y},{yaw}" for step, (x, y, yaw) in enumerate(poses)]
    (scratch / "clips.csv").write_text("\n".join(clips))
    (scratch / "paths.csv").write_text("\n".join(paths))
    return f"{count} clips of 21 frames, 180x320"


def _check_path_error(path_error):
    assert path_error < 5
    return path_error


@case
def action_following(large, scratch):
    recipe = wm.recipe("action-following", data=scratch)
    return BenchmarkCase(
        input=_write_commanded_drives(large, scratch),
        run_wmeval=lambda: _check_path_error(
            wm.evaluate(recipe, predictions=scratch / "generated")["path_error"].value
        ),
        repeat_count=1,
    )


@case
def action_following_cli(large, scratch):
    command = "run", "action-following", "--data", scratch, "--predictions", scratch / "generated"
    return BenchmarkCase(
        input=_write_commanded_drives(large, scratch),
        run_wmeval=lambda: _check_path_error(run_cli(*command)["path_error"]),
        repeat_count=1,
    )


def _build_signal_case(large, scratch, compute_scores):
    light_count, random = 100_000 if large else 1000, np.random.default_rng(0)
    ground_truth, random_signals = random.choice(["red", "yellow", "green", "red_left", "green_left"], (2, light_count))
    weather, glare = random.choice(["clear", "rain", "fog"], light_count), random.choice(["", "yes"], light_count)
    labels = (f"l{i},{ground_truth[i]},log{i // 100},{weather[i]},{glare[i]}" for i in range(light_count))
    (scratch / "labels.csv").write_text("\n".join(["id,signal,log,weather,glare", *labels]))
    predictions = (
        f"l{i},{signal}"
        for i, signal in enumerate(np.where(random.random(light_count) < 0.8, ground_truth, random_signals))
    )
    (scratch / "read.csv").write_text("\n".join(["id,signal", *predictions]))

    def run_reference():
        predicted = dict(csv.reader((scratch / "read.csv").read_text().splitlines()))
        is_correct, confusion = collections.defaultdict(list), collections.Counter()
        for row in csv.DictReader((scratch / "labels.csv").read_text().splitlines()):
            for subset in ("all", row["weather"], *filter(None, [row["glare"]])):
                is_correct[subset].append(predicted[row["id"]] == row["signal"])
                confusion[subset, row["signal"], predicted[row["id"]]] += 1
        accuracy = {subset: 100 * np.mean(outcomes) for subset, outcomes in is_correct.items()}
        return [accuracy.pop("all"), min(accuracy.values()), confusion["all", "red", "green"]]

    keys = "signal_accuracy", "signal_accuracy/worst_subset", "signal_confusion/red/green"
    return BenchmarkCase(
        input=f"{light_count:,} lights",
        run_wmeval=lambda: list(map(compute_scores().get, keys)),
        peer=run_reference,
        peer_name="a reference loop, without intervals or checks",
        repeat_count=1,
    )


@case
def signal_recognition(large, scratch):
    recipe = wm.recipe("signal-recognition", data=scratch)
    return _build_signal_case(large, scratch, lambda: wm.evaluate(recipe, predictions=scratch / "read.csv").scalars())


@case
def signal_recognition_cli(large, scratch):
    command = "run", "signal-recognition", "--data", scratch, "--predictions", scratch / "read.csv"
    return _build_signal_case(large, scratch, lambda: run_cli(*command))


@case
def collisions(large, scratch):
    import shapely

    from wmeval_plugins.video.physics.box_files import read_boxes
    from wmeval_plugins.video.physics.collisions import overlapping_pairs
    from wmeval_sdk.scenes import box_corners

    frame_count, box_count = (2000, 100) if large else (40, 30)
    cuboids = np.random.default_rng(0).uniform(
        [-50, -50, 0.7, 4, 1.7, 1.4, -3], [50, 50, 1, 5, 2, 2, 3], (frame_count, box_count, 7)
    )
    np.savez(scratch / "boxes.npz", frames=np.repeat(range(frame_count), box_count), cuboids=cuboids.reshape(-1, 7))

    def peer():
        overlaps = []
        for boxes in np.load(scratch / "boxes.npz")["cuboids"].reshape(frame_count, box_count, 7):
            footprints = shapely.polygons(box_corners(boxes[:, [0, 1, 6]], boxes[:, 3:5]))
            first, second = shapely.STRtree(footprints).query(footprints)
            first, second = first[first < second], second[first < second]
            a, b = boxes[first].T, boxes[second].T
            height = np.minimum(np.minimum(a[5], b[5]), (a[5] + b[5]) / 2 - np.abs(a[2] - b[2]))
            intersection = shapely.area(shapely.intersection(footprints[first], footprints[second])) * height
            overlaps.append(intersection / (a[3:6].prod(0) + b[3:6].prod(0) - intersection))
        return np.concatenate(overlaps).sum()

    return BenchmarkCase(
        input=f"{frame_count} frames of {box_count} boxes, from npz",
        run_wmeval=lambda: overlapping_pairs(read_boxes(scratch / "boxes.npz"))[1].sum(),
        peer=peer,
        peer_name="shapely with an STRtree",
        rtol=1e-8,
    )


@case
def object_tracking(large, scratch):
    from wmeval_plugins.video.physics.detections import Detections
    from wmeval_plugins.video.physics.tracking import track_objects

    (frame_count, object_count), random = (1000, 40) if large else (50, 8), np.random.default_rng(0)
    offsets = 20 * np.sin(np.arange(frame_count)[:, None, None] / 20 + random.uniform(0, 6, (object_count, 2)))
    corners = 100 + 110 * np.stack(np.divmod(np.arange(object_count), 7), axis=1) + offsets
    appearances = random.random((object_count, 64))
    detections = Detections.from_frames([{"boxes": np.hstack([c, c + 60]), "appearance": appearances} for c in corners])

    def run_wmeval():
        assert [track.seen_count for track in track_objects(detections, frame_count, (1000, 1000))] == [
            frame_count
        ] * object_count

    return BenchmarkCase(input=f"{frame_count} frames of {object_count} objects", run_wmeval=run_wmeval)


@case
def detr(large, scratch):
    import torch
    import transformers
    from skimage import data

    size, frame_count = (800, 3) if large else (256, 4)
    frames = np.stack([np.roll(data.coffee(), 8 * shift, axis=1) for shift in range(frame_count)])
    extractor = wm.extractor("detr", size=size, merged=())
    detect, directory = wm.Runtime().extractor(extractor), next(iter(extractor.required_weights())).fetch().parent
    network = transformers.DetrForObjectDetection.from_pretrained(directory).to(wm.Runtime().device)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": size, "longest_edge": size * 1333 // 800})

    @torch.no_grad()
    def peer():
        output = network(**processor(list(frames), return_tensors="pt").to(network.device))
        return [detection["scores"].max().item() for detection in processor.post_process_object_detection(output, 0.1)]

    return BenchmarkCase(
        input=f"{frame_count} frames at a short side of {size}",
        run_wmeval=lambda: [detection["scores"][0] for detection in detect(torch.from_numpy(frames).movedim(-1, 1))],
        peer=peer,
        peer_name="transformers, batched",
        atol=5e-3,
        repeat_count=1 if large else 2,
    )
