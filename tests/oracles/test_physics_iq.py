import csv
import json
import shutil

import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.video.physics_iq.masks import MotionDetector
from wmeval_plugins.video.physics_iq.metrics import GENERATED, SECOND_TAKE
from wmeval_plugins.video.physics_iq.resampling import open_at_rate
from wmeval_sdk.media import VideoFile

COMPONENTS = {
    "spatial_iou": "spatial",
    "spatiotemporal_iou": "spatiotemporal",
    "weighted_spatial_iou": "weighted_spatial",
    "mse": "mse",
}
TABLE_COLUMNS = {
    (GENERATED, "spatial_iou"): "spatial_iou_v1",
    (GENERATED, "frame_ious"): "spatiotemporal_iou_v1",
    (GENERATED, "weighted_spatial_iou"): "weighted_spatial_iou_v1",
    (GENERATED, "frame_mses"): "v1_mse",
    (SECOND_TAKE, "spatial_iou"): "variance_spatial",
    (SECOND_TAKE, "frame_ious"): "variance_spatiotemporal_iou",
    (SECOND_TAKE, "weighted_spatial_iou"): "variance_weighted_spatial",
    (SECOND_TAKE, "frame_mses"): "variance_mse",
}


@pytest.fixture(scope="module")
def oracle(shared):
    return shared / "oracles" / "physics_iq"


@pytest.fixture(scope="module")
def expected(oracle):
    return json.loads((oracle / "expected.json").read_text())


class AgreementRecorder(wm.Metric):
    needs = (GENERATED, SECOND_TAKE)

    def measure(self, batch):
        values = {column: getattr(batch[field][0], name) for (field, name), column in TABLE_COLUMNS.items()}
        record = {"perspective": batch.samples[0].locator.view.perspective, "scenario": batch.samples[0].episode.id}
        return {"count": [1], "records": [[record | values]]}


class RepeatLastFrame(wm.PixelAdapter):
    def forecast(self, past, steps):
        return past.frames[:, -1:].expand(-1, steps, -1, -1, -1)


def assert_headline_scores(scores, expected_scores, metric="physics_iq"):
    assert scores[f"{metric}/original"] == pytest.approx(expected_scores["final_score_origround"], abs=0.011)
    assert scores[f"{metric}/verified"] / 100 == pytest.approx(expected_scores["final_score_view"], abs=1e-4)


def assert_components(scores, expected_scores):
    assert scores["physics_iq/original/unrounded"] / 100 == pytest.approx(expected_scores["final_score_orig"], abs=1e-5)
    for name, key in COMPONENTS.items():
        original = scores[f"physics_iq/original/{'excess_mse' if name == 'mse' else name}"]
        variance = expected_scores.get(f"variance_{key}", expected_scores.get(f"variance_{name}"))
        assert original / 100 == pytest.approx(expected_scores[f"score_{key}"], abs=1e-5)
        assert scores[f"physics_iq/variance/{name}"] == pytest.approx(variance, abs=1e-5)
        verified = scores[f"physics_iq/verified/{name}"] / 100
        assert verified == pytest.approx(expected_scores[f"score_{key}_view"], abs=1e-4)


def test_scores_and_tables_match_upstream(oracle, expected, empty_cache):
    """The first submission of each storage fills the cache, and the others read it."""
    for submission, scores_by_storage in expected["scores"].items():
        for storage, expected_scores in scores_by_storage.items():
            real_codec, generated_codec = storage.split("_")
            recipe = wm.recipe("physics-iq", data=oracle / "dataset")
            recipe = recipe.with_metrics([*recipe.metrics, AgreementRecorder()])
            options = {"task.real_mask_codec": real_codec, "task.generated_mask_codec": generated_codec}
            result = wm.evaluate(recipe.with_options(options), predictions=oracle / "generated" / submission)
            assert_headline_scores(result.scalars(), expected_scores)
            assert_components(result.scalars(), expected_scores)
            assert_headline_scores(result.scalars(), expected["scores"]["copy_last"][storage], "physics_iq_frozen")
            with (oracle / "results" / f"{submission}_{storage}.csv").open() as file:
                table = {row["scenario"]: row for row in csv.DictReader(file)}
            assert len(result.records) == 3 * expected["scenario_count"]
            for record in result.records:
                row = table[f"trimmed-{record['scenario']}.mp4"]
                for column in TABLE_COLUMNS.values():
                    values = json.loads(row[f"{column}_perspective-{record['perspective']}"])
                    np.testing.assert_allclose(record[column], values, rtol=0, atol=1e-7 if "mse" in column else 1e-9)


def test_masks_match_upstream(oracle):
    with np.load(oracle / "masks.npz") as masks:
        for key in masks:
            source, file_id = key.split("/")
            directory = oracle / ("dataset/split-videos/testing" if source == "real" else f"generated/{source}")
            (path,) = directory.rglob(f"{file_id}_*.mp4")
            detector = MotionDetector()
            actual = np.stack([detector.compute_mask(frame) for frame in VideoFile(path).frames()])
            np.testing.assert_array_equal(actual, 255 * masks[key], err_msg=key)


def test_resampling_matches_upstream(oracle):
    with np.load(oracle / "resampling" / "expected.npz") as frames:
        for key in frames:
            video = open_at_rate({30: oracle / "resampling" / "source_30FPS.mp4"}, float(key.removesuffix("FPS")), 5)
            np.testing.assert_array_equal(np.stack(list(video.frames())), frames[key], err_msg=key)


def test_computed_real_masks_equal_distributed_masks(oracle, expected, tmp_path):
    shutil.copytree(oracle / "dataset", tmp_path / "data", ignore=shutil.ignore_patterns("video-masks"))
    result = wm.evaluate(
        wm.recipe("physics-iq", data=tmp_path / "data"), predictions=oracle / "generated" / "perturbed"
    )
    assert_components(result.scalars(), expected["scores"]["perturbed"]["mp4v_mp4v"])
    assert any("real masks are missing" in warning for warning in result.warnings())


def test_model_that_repeats_last_frame_matches_upstream(oracle, expected):
    result = wm.evaluate(wm.recipe("physics-iq", data=oracle / "dataset"), model=RepeatLastFrame())
    assert_headline_scores(result.scalars(), expected["scores"]["copy_last"]["mp4v_mp4v"])


def test_categories_match_descriptions(oracle):
    with (oracle / "descriptions.csv").open() as file:
        expected_categories = {row["scenario"][:4]: row["category"] for row in csv.DictReader(file)}
    scenarios = wm.dataset("physics-iq", root=oracle / "dataset").episodes()
    actual = {view.id: scenario.tags["category"] for scenario in scenarios for view in scenario.views}
    assert actual == {view_id: category for view_id, category in expected_categories.items() if int(view_id) <= 198}


def test_command_line_scores_official_layout(oracle, expected, wmeval, tmp_path):
    predictions = oracle / "generated" / "perturbed"
    arguments = (
        "run",
        "physics-iq",
        "--data",
        oracle / "dataset",
        "--predictions",
        predictions,
        "--out",
        tmp_path / "run",
    )
    scores = {key: score["value"] for key, score in wmeval.json(*arguments)["scores"].items()}
    assert_headline_scores(scores, expected["scores"]["perturbed"]["mp4v_mp4v"])
    assert f"Partial Physics-IQ: {3 * expected['scenario_count']} of 198 views" in wmeval(*arguments).out
