"""The LeRobot reader against the output of LeRobot's own, on datasets that LeRobot wrote."""

import json

import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_sdk.media import find_videos


@pytest.fixture
def oracles(shared):
    paths = sorted((shared / "oracles" / "lerobot").glob("*.npz"))
    assert paths
    return [(path.with_suffix(""), dict(np.load(path))) for path in paths]


def list_cameras(expected):
    return [key.removeprefix("frames/") for key in expected if key.startswith("frames/")]


def test_lerobot_dataset_reproduces_rows(oracles):
    for root, expected in oracles:
        recordings = [episode.recording for episode in wm.dataset("lerobot", root=root).episodes()]
        assert [r.id for r in recordings] == [f"episode_{i:06d}" for i in np.unique(expected["episode_index"])]
        np.testing.assert_array_equal(np.concatenate([r.actions for r in recordings]), expected["action"])
        np.testing.assert_array_equal(np.concatenate([r.states for r in recordings]), expected["observation.state"])
        assert [r.prompt for r in recordings for _ in r.actions] == expected["task"].tolist()
        for camera in list_cameras(expected):
            videos = [recording.cameras[camera] for recording in recordings]
            assert [index for video in videos for index in range(len(video))] == expected["frame_index"].tolist()
            timestamps = np.concatenate([video.timestamps for video in videos]).astype(np.float32)
            np.testing.assert_array_equal(timestamps, expected["timestamp"])
            assert {video.fps for video in videos} == {json.loads((root / "meta/info.json").read_text())["fps"]}


def test_lerobot_dataset_reproduces_pixels(oracles):
    for root, expected in oracles:
        recordings = [episode.recording for episode in wm.dataset("lerobot", root=root).episodes()]
        assert list(recordings[0].cameras) == list_cameras(expected)
        for camera in list_cameras(expected):
            frames = np.stack([frame for recording in recordings for frame in recording.cameras[camera].frames()])
            np.testing.assert_array_equal(frames[expected["selected_index"]], expected[f"frames/{camera}"], root.name)
            np.testing.assert_array_equal(frames.mean((1, 2, 3)), expected[f"mean/{camera}"], root.name)
            bits = frames[:, :8].reshape(len(frames), 8, -1, 8, 3).mean((1, 3, 4)) > 127.5
            np.testing.assert_array_equal(bits[:, :8] @ (1 << np.arange(8)), expected[f"code/{camera}"], root.name)


def test_find_videos_seeks_to_selected_frames(oracles):
    for root, expected in oracles:
        videos = find_videos(root)
        for camera in list_cameras(expected):
            for row, frame in zip(expected["selected_index"], expected[f"frames/{camera}"], strict=True):
                video = videos[f"episode_{expected['episode_index'][row]:06d}/{camera}"]
                frame_index = expected["frame_index"][row]
                assert video.size == frame.shape[:2]
                np.testing.assert_array_equal(video.read_frame(frame_index), frame, root.name)
                np.testing.assert_array_equal(video.conditions["actions"][frame_index], expected["action"][row])
