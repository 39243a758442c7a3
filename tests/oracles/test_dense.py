import json

import numpy as np
import pytest
import torch

import wmeval_sdk as wm
from wmeval_plugins.forecasting import metrics
from wmeval_plugins.forecasting.datasets.kitti import read_depth
from wmeval_plugins.forecasting.depth import clamp_depth, mask_out_of_range
from wmeval_sdk.geometry import compute_window_starts, resize_labels
from wmeval_sdk.media import read_mask, visible_files


def read_oracle(shared, name):
    return json.loads((shared / "oracles/dense" / name).read_text())


def evaluate(metric_list, fields, pairs):
    """Evaluate (prediction, ground truth) `pairs` through the engine, each as one sample."""

    class PairDataset(wm.Dataset):
        def episodes(self):
            return [wm.Episode(str(index)) for index in range(len(pairs))]

    class PairTask(wm.Task):
        def prepare(self, job):
            def run(samples):
                for sample in samples:
                    tensors = (torch.as_tensor(np.array(values))[None] for values in pairs[int(sample.id)])
                    yield wm.Batch([sample], dict(zip(fields, tensors, strict=True)))

            return run

    PairTask.fields = fields
    return wm.evaluate(wm.Recipe(dataset=PairDataset, task=PairTask, metrics=metric_list), wm.ModelAdapter())


def to_fraction(score):
    return None if score.value is None else score.value / 100


def evaluate_iou(pairs, class_count, movable=()):
    names = tuple(map(str, range(class_count)))
    iou_metrics = [wm.metric("miou", rule=rule, classes=names, movable=movable) for rule in ("union", "labelled")]
    return [evaluate([metric], ("predicted_labels", "true_labels"), pairs) for metric in iou_metrics]


def test_miou_matches_oracle_cases(shared):
    oracle = read_oracle(shared, "seg_tiny.json")
    for case in oracle["cases"]:
        predicted, label = np.array(case["pred"]), np.array(case["label"])
        pairs = list(zip(predicted, label, strict=True)) if label.ndim == 3 else [(predicted, label)]
        union, labelled = evaluate_iou(pairs, oracle["num_classes"], tuple(map(str, range(11, 19))))
        actual = {
            "miou": to_fraction(union["miou"]),
            "miou_movable": to_fraction(union["miou/movable"]),
            "miou_gt_present": to_fraction(labelled["miou"]),
            "wiou": to_fraction(labelled["miou/weighted"]),
        }
        assert actual == pytest.approx({key: case[key] for key in actual}, abs=1e-6), case["name"]
        per_class = [to_fraction(union[f"miou/class/{index}"]) for index in range(oracle["num_classes"])]
        assert per_class == pytest.approx(case["iou"], abs=1e-6)
        assert sum(row["miou/counts"][1].sum() for row in union.rows()) == case["valid_pixels"]
        if None in case["iou"] and case["miou"]:
            assert actual["miou"] != pytest.approx(case["miou_absent_as_zero"], abs=1e-6)


def read_label_videos(shared, name):
    if name == "davis-mini":
        root = shared / "data" / name
        videos = (root / "ImageSets/2016/val.txt").read_text().split()
        return [
            [(read_mask(path) > 0).astype(np.uint8) for path in visible_files(root / "Annotations/480p" / video)]
            for video in videos
        ]
    clips = wm.dataset("vspw", root=shared / "data" / name).episodes()
    return [[clip.labels(index) for index in range(len(clip.video))] for clip in clips]


def test_miou_of_copied_labels_matches_oracle(shared):
    case_count = 0
    for name, entry in read_oracle(shared, "label_copy.json").items():
        for grid, horizons in entry.items():
            if not grid.startswith(("native", "resized")):
                continue
            size = tuple(map(int, grid.partition("_")[2].split("x")))
            videos = [[resize_labels(mask, size) for mask in masks] for masks in read_label_videos(shared, name)]
            for expected in (horizons["short"], horizons["mid"]):
                pairs = [
                    (video[start + expected["source_frame"]], video[start + 19])
                    for video in videos
                    for start in range(len(video) - 19)
                ]
                union, labelled = evaluate_iou(pairs, len(entry["classes"]))
                correct, true, predicted = sum(row["miou/counts"].astype(np.int64) for row in union.rows())
                assert (len(pairs), correct.tolist()) == (expected["windows"], expected["intersection"])
                assert (true + predicted - correct).tolist() == expected["union"]
                actual = [
                    to_fraction(union["miou"]),
                    to_fraction(labelled["miou"]),
                    to_fraction(labelled["miou/weighted"]),
                ]
                assert actual == pytest.approx([expected[key] for key in ("miou", "miou_gt_present", "wiou")], abs=1e-6)
                assert actual[0] != pytest.approx(expected["mean_of_per_window_miou"], abs=1e-6)
                case_count += 1
    assert case_count


@pytest.mark.parametrize(
    ("key", "crop"),
    [
        ("garg_on_full_frame", "garg"),
        ("garg_inside_kb", "garg-inside-kb"),
        ("eigen_on_full_frame", "eigen"),
        ("kb_only", "none"),
    ],
)
def test_depth_metrics_match_oracle_for_each_crop(shared, key, crop):
    oracle = read_oracle(shared, "depth_kitti.json")
    pairs = [
        (
            clamp_depth(
                torch.tensor(read_mask(shared / "oracles/dense" / pair["pred"]).astype(np.float32) / 256)
            ).numpy(),
            mask_out_of_range(read_depth(shared / "data" / pair["gt"], crop)),
        )
        for pair in oracle["pairs"]
    ]
    result = evaluate([metrics.Rmse, metrics.AbsRel, metrics.Delta1], ("predicted_depth", "true_depth"), pairs)
    for row, expected in zip(result.rows(), oracle[key]["per_image"], strict=True):
        actual = {
            "pixels": row["rmse/pixels"],
            "rmse": row["rmse"],
            "abs_rel": row["abs_rel"],
            "delta1": row["delta1"] / 100,
        }
        assert actual == pytest.approx(expected, abs=1e-4)
    actual = {"rmse": result["rmse"].value, "abs_rel": result["abs_rel"].value, "delta1": to_fraction(result["delta1"])}
    assert actual == pytest.approx(oracle[key]["mean_of_images"], abs=1e-4)
    assert result["rmse/pooled"].value == pytest.approx(oracle[key]["pooled"]["rmse"], abs=1e-4)


def test_window_starts_match_oracle(shared):
    oracle = read_oracle(shared, "sliding_windows.json")
    assert {
        length: compute_window_starts(int(length), oracle["crop"], oracle["stride"]) for length in oracle["starts"]
    } == oracle["starts"]
