"""Chunked parsing, with chunks so small that small files cross every kind of chunk boundary."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import wmeval_sdk as wm
from wmeval_plugins.driving.readers import csv_table, json_members
from wmeval_plugins.driving.readers.trajectories import read_trajectories

SAMPLE_COUNT, MODE_COUNT, STEP_COUNT = 300, 4, 3
RANDOM = np.random.default_rng(0)
IDS = [f"s{index}" for index in range(SAMPLE_COUNT)]
TIMES = 0.1 * np.arange(1, STEP_COUNT + 1)
TRUTH = RANDOM.normal(size=(SAMPLE_COUNT, STEP_COUNT, 2))
PLANS = TRUTH[:, None] + RANDOM.normal(size=(SAMPLE_COUNT, MODE_COUNT, STEP_COUNT, 2)) / 4
PROBABILITIES = RANDOM.dirichlet(np.ones(MODE_COUNT), SAMPLE_COUNT)
ORDER = RANDOM.permutation(SAMPLE_COUNT)


@pytest.fixture(autouse=True, scope="module")
def _use_small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_table, "_ROW_CHUNK_SIZE", 50)
        patch.setattr(json_members, "_BUFFER_SIZE", 3)
        yield


def write_json(file, content):
    file.write_text(json.dumps(content, default=np.ndarray.tolist))


def create_columns():
    return {"ids": np.array(IDS)[ORDER], "trajectories": PLANS[ORDER], "probabilities": PROBABILITIES[ORDER]}


def create_entries():
    return {IDS[n]: {"trajectory": PLANS[n], "probabilities": PROBABILITIES[n], "times": TIMES} for n in ORDER}


def write_shuffled_csv(file):
    rows = [
        f"{IDS[n]};{mode};{PROBABILITIES[n, mode]};{TIMES[step]};{PLANS[n, mode, step, 0]};{PLANS[n, mode, step, 1]}"
        for n, mode, step in np.random.default_rng(0).permutation(list(np.ndindex(PLANS.shape[:3])))
    ]
    file.write_text("\n".join(["id;mode;prob;t;x;y", *rows]).replace(".", ","))


def write_parquet_by_mode(file):
    rows = [
        {"scenario_id": IDS[n], "track_id": "1", "probability": PROBABILITIES[n, mode]}
        | {f"predicted_trajectory_{name}": PLANS[n, mode, :, axis] for axis, name in enumerate("xy")}
        for mode in range(MODE_COUNT)
        for n in ORDER
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file)


WRITERS = {
    "columns.npz": lambda file: np.savez_compressed(file, **create_columns()),
    "columns.json": lambda file: write_json(file, create_columns()),
    "by-id.json": lambda file: write_json(file, create_entries()),
    "list.json": lambda file: write_json(file, [entry | {"id": name} for name, entry in create_entries().items()]),
    "shuffled.csv": write_shuffled_csv,
    "by-mode.parquet": write_parquet_by_mode,
}


@pytest.mark.parametrize("name", WRITERS)
def test_shuffled_plans_match_ground_truth_by_id(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.savez(tmp_path / "truth.npz", interval=0.1, ids=IDS, trajectories=TRUTH)
    result = wm.evaluate(wm.recipe("trajectory", data=tmp_path / "truth.npz"), predictions=tmp_path / name)
    most_likely = PLANS[np.arange(SAMPLE_COUNT), PROBABILITIES.argmax(1)]
    assert result["ade"].value == pytest.approx(np.linalg.norm(most_likely - TRUTH, axis=-1).mean(), rel=1e-12)


def test_npz_with_array_per_id_is_read(tmp_path):
    np.savez(tmp_path / "plans.npz", **dict(zip(IDS, PLANS, strict=True)))
    actual = read_trajectories(tmp_path / "plans.npz")
    assert actual.ids == IDS
    assert_array_equal(actual.poses, PLANS)


def test_plans_overwritten_after_reading_keep_original_score(tmp_path):
    np.savez(file := tmp_path / "plans.npz", ids=IDS, trajectories=TRUTH + np.array([0, 0.5]))
    recipe = wm.recipe("trajectory", data={"ids": IDS, "trajectories": TRUTH, "interval": 0.1})
    saved = recipe.task.read_predictions(file)
    np.savez(file, ids=IDS, trajectories=TRUTH)
    assert wm.evaluate(recipe, saved)["ade"].value == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("s0;1;2;2", r"line 303: a duplicate row for s0"),
        ("S0;2;2;2", r"line 303: 'S0' and 's0' may be one id"),
        ("Total;;;", r"line 303: this looks like a row of totals"),
    ],
)
def test_csv_row_is_validated_against_earlier_chunks(tmp_path, last, message):
    (tmp_path / "plans.csv").write_text("\n".join(["Plans", "id;t;x;y", *(f"{name};1;1;1" for name in IDS), last]))
    with pytest.raises(wm.UserError, match=message):
        read_trajectories(tmp_path / "plans.csv")


@pytest.mark.parametrize(("separator", "last", "x"), [(";", "0,5", 1500), (",", '"0,5"', 1500), (";", "0.5", 1.5)])
def test_last_csv_cell_determines_decimal_mark(tmp_path, separator, last, x):
    rows = [("id", "t", "x", "y"), *((name, "1", "1.500", "2") for name in IDS), ("last", "1", "0", last)]
    (tmp_path / "plans.csv").write_text("\n".join(map(separator.join, rows)))
    assert_array_equal(read_trajectories(tmp_path / "plans.csv").poses[[0, SAMPLE_COUNT]][:, 0, 0], [[x, 2], [0, 0.5]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trajectory": PLANS[0, :, :1]}, r"most trajectories have the shape \(3, 2\), but not odd \(4, 1, 2\)"),
        ({"trajectory": PLANS[0, :1]}, "odd has 4 probabilities and 1 modes"),
        ({"times": 2 * TIMES}, "the samples differ in `times`"),
        ({"interval": 0.1}, "lacks 'interval'"),
        ({"id": "s7"}, "duplicate ids: s7"),
    ],
)
@pytest.mark.parametrize("index", [0, SAMPLE_COUNT])
def test_inconsistent_json_entry_is_rejected_at_either_end(tmp_path, change, message, index):
    entries = [entry | {"id": name} for name, entry in create_entries().items()]
    entries.insert(index, entries[0] | {"id": "odd"} | change)
    write_json(tmp_path / "plans.json", entries)
    with pytest.raises(wm.UserError, match=message):
        read_trajectories(tmp_path / "plans.json")


def test_interleaved_csv_scenes_are_separated(tmp_path):
    rows = [f"{scene},car,{t},{scene * t},{scene},4,2" for t in range(3) for scene in range(40)]
    (tmp_path / "scenes.csv").write_text("\n".join(["scene,track,t,x,y,length,width", *rows]))
    episodes = wm.recipe("trajectory", data=tmp_path / "scenes.csv").dataset.episodes()
    actual = {episode.id: episode.read().tracks.states[0, :, :2].tolist() for episode in list(episodes)}
    assert actual == {str(scene): [[scene * t, scene] for t in range(3)] for scene in range(40)}


def create_containers(values):
    return st.lists(values, max_size=4) | st.dictionaries(st.text(max_size=3), values, max_size=4)


documents = create_containers(
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), create_containers)
)


@given(documents, st.sampled_from([None, 0, 5]), st.data())
def test_json_members_match_standard_parser(tmp_path_factory, document, indent, data):
    text, file = json.dumps(document, indent=indent), tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(f" {text}\n")
    expected = document.items() if isinstance(document, dict) else [(None, value) for value in document]
    assert json.dumps(list(json_members.iter_json_members(file))) == json.dumps(list(expected))
    file.write_text(data.draw(st.sampled_from([text + "]", *(text[:end] for end in range(len(text)))])))
    with pytest.raises(wm.UserError, match=r"not valid JSON \(.*line \d+ column \d+"):
        list(json_members.iter_json_members(file))
