import json

import numpy as np
import pytest
from PIL import Image

import wmeval_sdk as wm
from tests.media.lerobot_files import write_video
from wmeval_sdk.media import find_recordings, find_videos, list_videos
from wmeval_sdk.storage import digest

FRAMES = np.random.default_rng(0).integers(0, 256, (6, 8, 12, 3), np.uint8)
ACTIONS = [[0.5, -1.0], [1.5, 2.0], [0.0, 0.25]]


def write_file(path):
    """Write a video of 3 frames, or one of its side files, as the suffix of `path` implies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix.lower():
        case ".mp4":
            write_video(path, 3)
        case ".npy":
            np.save(path, ACTIONS)
        case ".json":
            path.write_text(json.dumps(ACTIONS))
        case ".txt":
            path.write_text("\ufeffpush it\n")
        case "":
            path.mkdir(exist_ok=True)
            for index in range(3):
                Image.fromarray(FRAMES[index]).save(path / f"{index}.png")


@pytest.mark.parametrize(
    "names",
    [
        ("a.mp4", "a.txt", "a.actions.npy", "a.states.json"),
        ("a.1.MP4", "A.1_Prompt.TXT", "a.1_action.json", "a.1-state.npy"),
        ("a", "a/prompt.txt", "a/actions.npy", "a/states.npy"),
        ("a", "a.txt", "a_actions.npy", "a_states.npy"),
        ("a/rgb.mp4", "a/caption.txt", "a/actions.npy", "a/states.json"),
        ("videos/a.mp4", "metas/a.txt", "actions/a.npy", "states/a.json"),
    ],
)
def test_side_files_are_read_in_each_layout(tmp_path, names):
    for name in names:
        write_file(tmp_path / name)
    (recording,) = find_recordings(tmp_path)
    assert (recording.prompt, recording.actions.tolist(), recording.states.tolist()) == ("push it", ACTIONS, ACTIONS)
    assert (len(recording.cameras[""]), list(recording.videos)) == (3, list(find_videos(tmp_path)))
    assert not recording.actions.flags.writeable
    assert not list_videos(tmp_path, side_files=True).ignored


def test_npz_members_are_conditions(tmp_path):
    actions = np.arange(24).reshape(2, 6, 2)
    np.savez(tmp_path / "a.npz", frames=FRAMES, action=actions[1])
    np.savez(tmp_path / "b.npz", frames=[FRAMES, FRAMES], actions=actions)
    assert {r.id: r.actions[0].tolist() for r in find_recordings(tmp_path)} == {
        "a": [12, 13],
        "b/0": [0, 1],
        "b/1": [12, 13],
    }


def read_actions(directory, text):
    write_file(directory / "a.mp4")
    (directory / "a.actions.csv").write_text(text)
    return find_recordings(directory)[0].actions.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1\n1.5,2\n0,0.25",
        "\ufeffActions of run 3\r\n\r\ndx;dy\r\n0,5;-1\r\n;\r\n1,5;2\r\n0;0,25\r\n",
        ",0,1\n0,0.5,-1\n1,1.5,2\n2,0,0.25\n",
        "Frame\tdx\tdy\t\n1\t0.5\t-1\t\n2\t1.5\t2\t\n3\t0\t0.25\t\n",
        "# dx dy\n5e-01 -1e+00\n1.5e+00 2e+00\n0e+00 2.5e-01\n",
        "t,dx,dy\n,m,m\n0,0.5,-1\n0.1,1.5,2\n0.2,0,0.25\n",
        "dx,dy\n,m\n0.5,-1\n1.5,2\n0,0.25\n",
        "# frame,dx,dy\n0,0.5,-1\n1,1.5,2\n2,0,0.25\n",
        "dx, dy\n0.5, -1\n1.5, 2\n0, 0.25\n",
    ],
)
def test_csv_variants_give_same_actions(tmp_path, text):
    assert read_actions(tmp_path, text) == ACTIONS


@pytest.mark.parametrize("last_row", ["", "nan,nan"])
def test_last_action_may_be_absent(tmp_path, last_row):
    assert read_actions(tmp_path, f"1,2\n3,4\n{last_row}") == [[1, 2], [3, 4], [0, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row of numbers"),
        ("dx,dy\n1,\n2,\n3,", "Line 2 .* must contain 2 numbers"),
        ("1\n2\n3\n4", r"shape \(4, 1\), but the video has 3 frames"),
        ("1,x\n2,3\n4,5", "Line 1 .* must contain 2 numbers"),
        ("1,2\n3\n4,5", "Line 2 .* must contain 2 numbers"),
        ("1,2\nnan,3\n4,5", "not finite at frame 1"),
        ("0,1\n0.5,2\n1.5,3", "column numbers or values"),
        ("frame,dx\n2,1\n1,1\n0,1", "'frame' .* must increase"),
    ],
)
def test_invalid_csv_is_rejected(tmp_path, text, message):
    with pytest.raises(wm.UserError, match=message):
        read_actions(tmp_path, text)


@pytest.mark.parametrize("text", ["1,1\n2,2\n,\n3,3\n4,4\n5,5", "frame,dx\n0,1\n2,1\n3,1\n4,1\n5,1"])
def test_missing_inner_row_is_not_read_as_absent_last_action(tmp_path, text):
    np.save(tmp_path / "a.npy", FRAMES)
    (tmp_path / "a.actions.csv").write_text(text)
    with pytest.raises(wm.UserError, match="missing after line 2"):
        find_recordings(tmp_path)


def test_unequal_action_widths_are_rejected():
    with pytest.raises(wm.UserError, match="got 2 in 0, 3 in 1"):
        list_torch_recordings([{"frames": FRAMES, "actions": np.zeros((6, width))} for width in (2, 3)])


def test_ambiguous_side_file_fails_only_when_read(tmp_path):
    for name in ("a.mp4", "a.txt", "a.actions.npy", "a.actions.json"):
        write_file(tmp_path / name)
    conditions = find_videos(tmp_path, side_files=True)["a"].conditions
    assert ("actions" in conditions, conditions["prompt"]) == (True, "push it")
    with pytest.raises(wm.UserError, match="Several files could be the actions"):
        conditions["actions"]


def test_digest_changes_only_with_side_files(tmp_path):
    write_file(tmp_path / "a.mp4")
    plain_digest = digest(find_videos(tmp_path))
    values = [digest(find_videos(tmp_path, side_files=True))]
    for prompt in ("push", "pull"):
        (tmp_path / "a.txt").write_text(prompt)
        values.append(digest(find_videos(tmp_path, side_files=True)))
    assert values[0] == plain_digest == digest(find_videos(tmp_path))
    assert len(set(values)) == 3


def list_torch_recordings(items, **options):
    return [episode.recording for episode in wm.dataset("torch", dataset=items, **options).episodes()]


@pytest.mark.parametrize(
    ("item", "options"),
    [
        ({"video": FRAMES, "action": np.arange(6), "caption": "push"}, {}),
        (
            {"rgb": FRAMES, "mask": FRAMES // 2, "actions": list(range(6)), "prompt": "push", "state": None},
            {"frames_key": "rgb", "condition_keys": ["actions", "prompt"]},
        ),
        (
            ("push", FRAMES.transpose(0, 3, 1, 2) / 127.5 - 1, np.arange(6)),
            {"frames_key": 1, "condition_keys": {"actions": 2, "prompt": 0}, "value_range": "-1..1"},
        ),
    ],
)
def test_torch_dataset_reads_items(item, options):
    _, recording = list_torch_recordings([item, item], **options)
    assert (recording.id, recording.prompt, recording.actions.tolist()) == ("1", "push", [[i] for i in range(6)])
    np.testing.assert_array_equal(list(recording.cameras[""].frames()), FRAMES)


def test_torch_dataset_reads_several_cameras():
    (recording,) = list_torch_recordings([{"top": FRAMES, "wrist": FRAMES[::-1]}], frames_key=["top", "wrist"])
    assert list(recording.videos) == ["0/top", "0/wrist"]
    np.testing.assert_array_equal(recording.cameras["wrist"].read_frame(0), FRAMES[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames_key": "rgb"}, "no key 'rgb'. Choose from: top, wrist, control"),
        ({"frames_key": ["top", "wrist"]}, "equally many frames"),
        ({"frames_key": "top", "condition_keys": ["control"]}, "Unknown condition 'control'"),
        ({"frames_key": "top", "condition_keys": {"actions": "control"}}, "item 0 of list .* 6 frames"),
        ({"frames_key": "top", "condition_keys": {"prompt": "control"}}, "must be a str"),
    ],
)
def test_torch_dataset_rejects_invalid_keys(options, message):
    with pytest.raises(wm.UserError, match=message):
        list_torch_recordings([{"top": FRAMES, "wrist": FRAMES[1:], "control": np.zeros(2)}], **options)


def test_torch_dataset_rejects_random_windows():
    class RandomWindows:
        starts = iter(range(3))

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return FRAMES[next(self.starts) :][:3]

    with pytest.raises(wm.UserError, match="differ between calls"):
        digest(list_torch_recordings(RandomWindows()))
