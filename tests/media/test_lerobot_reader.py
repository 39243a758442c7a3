import json
import shutil

import av
import numpy as np
import pytest

import wmeval_sdk as wm
from tests.media.lerobot_files import (
    CAMERAS,
    DATA_PATH,
    EPISODES_PATH,
    VIDEO_PATH,
    decode_rows,
    edit_info,
    edit_records,
    write_dataset,
    write_records,
    write_video,
)
from wmeval_sdk.media import VideoFile, find_recordings, find_videos, list_videos
from wmeval_sdk.storage import digest, digests

TOP, WRIST = CAMERAS
ROWS = [list(range(6)), list(range(6, 13)), list(range(13, 22))]


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "dataset")


def read_rows(source):
    """Return the row of each frame by episode, after checking that the actions are of the same rows."""
    recordings = find_recordings(source)
    rows = [decode_rows(recording.cameras[TOP].frames()) for recording in recordings]
    assert [recording.actions[:, 0].tolist() for recording in recordings] == rows
    return rows


def shift_times(root, seconds_per_episode):
    edit_records(
        root / EPISODES_PATH,
        lambda episodes: [
            {key: value + index * seconds_per_episode if "timestamp" in key else value for key, value in record.items()}
            for index, record in enumerate(episodes)
        ],
    )


def test_find_videos_lists_each_episode_and_camera(root):
    videos = find_videos(root)
    assert list(videos) == [f"episode_00000{index}/{camera}" for index in range(3) for camera in CAMERAS]
    video = videos[f"episode_000001/{WRIST}"]
    assert (video.episode_id, video.tags) == ("episode_000001", {"camera": WRIST, "task": "pull"})
    assert (video.conditions["prompt"], video.conditions["states"].tolist()) == ("pull", [[2 * r] for r in ROWS[1]])
    assert read_rows(root) == ROWS


@pytest.mark.parametrize("subpath", ["videos", f"videos/{TOP}", f"videos/{TOP}/chunk-000", VIDEO_PATH, ".."])
def test_shared_file_is_split_from_any_path(root, subpath):
    assert read_rows(root / subpath) == ROWS
    assert len(find_videos(root / subpath)) == (3 if TOP in subpath else 6)


def test_shared_file_is_split_through_cache_links(root, tmp_path):
    (root / VIDEO_PATH).symlink_to((root / VIDEO_PATH).rename(tmp_path / "blob"))
    assert read_rows(root / "videos") == read_rows(root / VIDEO_PATH) == ROWS


def test_episodes_of_sibling_datasets_have_distinct_ids(root):
    shutil.copytree(root, root.with_name("other"))
    assert [r.id for r in find_recordings(root.parent, split="val")] == [
        "dataset/episode_000002",
        "other/episode_000002",
    ]


def test_shared_file_without_metadata_is_rejected(root):
    shutil.rmtree(root / "meta")
    with pytest.raises(wm.UserError, match="concatenates episodes"):
        find_videos(root)


def test_options_select_cameras_split_and_features(root):
    options = {"cameras": ["wrist"], "split": "val", "action_keys": ["observation.state", "action"]}
    (episode,) = wm.dataset("lerobot", root=root, **options).episodes()
    assert (episode.id, episode.tags, list(episode.recording.cameras)) == ("episode_000002", {"task": "push"}, [WRIST])
    assert episode.recording.actions[0].tolist() == [26, 13, -13]
    assert [recording.id[-1] for recording in find_recordings(root, split="0:1,2:9")] == ["0", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cameras": ["left"]}, "Unknown camera 'left'.*images.top"),
        ({"split": "test"}, "Unknown split 'test'.*train, val"),
        ({"split": "5:9"}, "selects none of the 3 episodes"),
        ({"state_keys": [TOP]}, "state_keys.*Unknown numeric feature"),
    ],
)
def test_invalid_selection_is_rejected(root, options, message):
    with pytest.raises(wm.UserError, match=message):
        find_recordings(root, **options)


def test_selection_of_plain_videos_is_rejected(tmp_path):
    write_video(tmp_path / "a.mp4", 3)
    with pytest.raises(wm.UserError, match="not in a LeRobot dataset"):
        find_recordings(tmp_path, split="val")


def test_depth_camera_is_reported_and_not_read(root):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_info(root, features=features | {WRIST: {"dtype": "video", "info": {"is_depth_map": True}}})
    listing = list_videos(root)
    assert {video.camera for video in listing.videos.values()} == {TOP}
    assert list(listing.describe_ignored()) == [f"depth cameras, which were ignored ({WRIST})"]
    with pytest.raises(wm.UserError, match="is a depth map"):
        find_recordings(root, cameras=["wrist"])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"storage_format": "lance"}, "unsupported storage_format 'lance'"),
        ({"codebase_version": "v1.6"}, "codebase_version v1.6"),
        ({"total_episodes": 4}, "3 records of 3 episodes, but total_episodes in info.json is 4"),
        ({"fps": 30}, "episode_000000.* span 18.0 frames, but its length is 6"),
        ({"video_path": "../{video_key}.mp4"}, "must name a file inside it"),
        ({"data_path": "{video_key.__class__}"}, "must name a file inside it"),
        ({"features": {"action": {}}}, "lacks the entry 'dtype'"),
    ],
)
def test_invalid_metadata_is_rejected(root, entries, message):
    edit_info(root, **entries)
    with pytest.raises(wm.UserError, match=message):
        find_videos(root)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[:8] + rows[9:], "6 rows of episode_000001 .*length is 7"),
        (lambda rows: [*rows[:8], rows[7], *rows[9:]], "repeated frame_index in episode_000001"),
        (lambda rows: [*rows[:8], rows[8] | {"task_index": 5}, *rows[9:]], "episode_000001 .* task_index 5"),
        (lambda rows: [*rows[:8], rows[8] | {"action": [None, 1.0]}, *rows[9:]], "episode_000001 .* at frame 2"),
    ],
)
def test_damaged_rows_name_episode_and_split_omits_it(root, edit, message):
    edit_records(root / DATA_PATH, edit)
    with pytest.raises(wm.UserError, match=message):
        find_recordings(root)
    assert len(find_recordings(root, split="0:1,2:3")) == 2


@pytest.mark.parametrize("name", [DATA_PATH, EPISODES_PATH, VIDEO_PATH, "meta/tasks.parquet", "meta/info.json"])
@pytest.mark.parametrize("byte_count", [None, 0, 200])
def test_missing_or_truncated_file_raises_user_error(root, name, byte_count):
    path = root / name
    path.unlink() if byte_count is None else path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(wm.UserError, match=f"{path.name}|total_episodes|concatenates episodes"):
        _ = [video.size for video in find_videos(root).values()]


def test_short_video_names_episode(root):
    write_video(root / VIDEO_PATH, 20)
    *intact_videos, short_video = find_videos(root / VIDEO_PATH).values()
    assert [decode_rows(video.frames()) for video in intact_videos] == ROWS[:2]
    with pytest.raises(wm.UserError, match=r"episode_000002.*no frame for row 7.*20 frames.*22"):
        _ = short_video.size


def test_damaged_packet_fails_only_its_episode(root):
    path = root / VIDEO_PATH
    with av.open(path) as container:
        packet = next(container.demux(video=0))
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    first, _, last = find_videos(path).values()
    assert (last.size, decode_rows(last.frames())) == ((32, 64), ROWS[2])
    with pytest.raises(wm.UserError, match="episode_000000"):
        list(first.frames())


def test_row_order_and_wrong_file_index_do_not_change_result(root):
    def move_last_episode(rows):
        write_records(root / "data/chunk-000/file-001.parquet", rows[:12:-1])
        return rows[12::-1]

    edit_records(root / DATA_PATH, move_last_episode)
    assert read_rows(root) == ROWS


def test_start_time_drift_beyond_one_frame_is_corrected(tmp_path):
    root = write_dataset(tmp_path, [3] * 20)
    shift_times(root, -0.007)
    assert read_rows(root) == np.arange(60).reshape(20, 3).tolist()


def test_frames_of_deleted_episode_are_skipped(root):
    edit_records(root / EPISODES_PATH, lambda episodes: episodes[::2])
    edit_info(root, total_episodes=2)
    assert read_rows(root) == ROWS[::2]


def test_episode_with_several_tasks_joins_them(root):
    write_records(root / "meta/tasks.parquet", [{"task_index": i, "__index_level_0__": t} for i, t in enumerate("ab")])
    edit_records(root / DATA_PATH, lambda rows: [rows[0] | {"task_index": 1}, *rows[1:]])
    assert [recording.prompt for recording in find_recordings(root)] == ["b; a", "b", "a"]


def test_shared_file_is_decoded_in_linear_time(tmp_path, monkeypatch):
    root, decoded_indices, decode_from = write_dataset(tmp_path, [10] * 20), [], VideoFile._decode_from

    def record_indices(*args, **kwargs):
        for index, frame in decode_from(*args, **kwargs):
            decoded_indices.append(index)
            yield index, frame

    monkeypatch.setattr(VideoFile, "_decode_from", record_indices)
    assert read_rows(root) == np.arange(200).reshape(20, 10).tolist()
    assert len(decoded_indices) < 200 + 20 * 4  # at most one key frame interval more for each episode


def test_digest_reads_shared_file_once_and_depends_on_content(root, monkeypatch):
    hashed_paths, compute_sha256 = [], digests._compute_sha256
    monkeypatch.setattr(digests, "_compute_sha256", lambda path: hashed_paths.append(path) or compute_sha256(path))

    def digest_videos(source):
        return [digest(video) for video in find_videos(source / "videos" / TOP).values()]

    original = digest_videos(root)
    assert (hashed_paths, len(set(original))) == ([root / VIDEO_PATH], 3)
    assert digest_videos(shutil.copytree(root, root.with_name("copy"))) == original
    edit_records(root / DATA_PATH, lambda rows: [rows[0] | {"action": [9.0, 9.0]}, *rows[1:]])
    assert [a == b for a, b in zip(digest_videos(root), original, strict=True)] == [False, True, True]
    write_video(root / VIDEO_PATH, 23)
    assert not set(digest_videos(root)) & set(original)
