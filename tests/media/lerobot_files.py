"""A writer of small LeRobot v3.0 datasets, in which each frame shows its row's index in binary."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 10
CAMERAS = ("observation.images.top", "observation.images.wrist")
DATA_PATH = "data/chunk-000/file-000.parquet"
EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
VIDEO_PATH = f"videos/{CAMERAS[0]}/chunk-000/file-000.mp4"


def decode_rows(frames):
    return [int((frame.reshape(32, 8, -1).mean((0, 2)) > 127) @ (1 << np.arange(8))) for frame in frames]


def write_video(path, frame_count):
    """Encode H.264 with B-frames, whose key frames are not at the episode boundaries."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, height=32, width=64, options={"g": "4", "bf": "2"})
        for row in range(frame_count):
            bits = (row >> np.arange(8) & 1).repeat(8)[None, :, None]
            image = np.broadcast_to(255 * bits, (32, 64, 3)).astype(np.uint8, order="C")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


def edit_records(path, edit):
    write_records(path, edit(pq.read_table(path).to_pylist()))


def edit_info(root, **entries):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def write_dataset(root, lengths=(6, 7, 9)):
    """Write a dataset in which row r has the action (r, -r) and the state (2r,)."""
    rows, episodes = [], []
    for episode_index, length in enumerate(lengths):
        start = len(rows)
        rows += [
            {"episode_index": episode_index, "frame_index": row - start, "timestamp": (row - start) / FPS}
            | {"task_index": episode_index % 2, "action": [1.0 * row, -1.0 * row], "observation.state": 2.0 * row}
            for row in range(start, start + length)
        ]
        segment = {"chunk_index": 0, "file_index": 0, "from_timestamp": start / FPS, "to_timestamp": len(rows) / FPS}
        episodes.append(
            {"episode_index": episode_index, "length": length, "data/chunk_index": 0, "data/file_index": 0}
            | {f"videos/{camera}/{name}": value for camera in CAMERAS for name, value in segment.items()}
        )
    write_records(root / DATA_PATH, rows)
    write_records(root / EPISODES_PATH, episodes)
    write_records(root / "meta/tasks.parquet", [{"task_index": 0, "task": "push"}, {"task_index": 1, "task": "pull"}])
    for camera in CAMERAS:
        write_video(root / f"videos/{camera}/chunk-000/file-000.mp4", len(rows))
    features = dict.fromkeys(CAMERAS, "video") | dict.fromkeys(["action", "observation.state"], "float32")
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "total_episodes": len(lengths),
        "splits": {"train": "0:2", "val": f"2:{len(lengths)}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": {key: {"dtype": dtype} for key, dtype in features.items()},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
