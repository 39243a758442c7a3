import json

import numpy as np
import pytest
import torch
from PIL import Image

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting.examples import PatchColour

STEP_COUNTS = {"short": 1, "mid": 3}
KITTI_DRIVE = "2011_09_26_drive_0001_sync"


class UnloadableEncoder(PatchColour):
    def required_weights(self):
        pytest.fail("The encoder's weights were requested.")

    def load(self, runtime):
        pytest.fail("The encoder was loaded.")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return layouts.write_vspw(tmp_path_factory.mktemp("vspw"), [("a", 20, (40, 80))])


@pytest.fixture(scope="module")
def mask(root):
    return np.array(Image.open(root / "data/a/mask/00000138.png"))


@pytest.fixture(scope="module")
def frame(root):
    return np.array(Image.open(root / "data/a/origin/00000138.jpg"))


def save_steps(path, steps):
    for index, step in enumerate(steps):
        layouts.save_image(path / f"{index}.png", step)


def save_palette(path, steps):
    image = Image.fromarray(steps[-1]).convert("P")
    image.putpalette(list(range(255, -1, -1)) * 3)
    image.save(f"{path}.png")


WRITERS = {
    "directory": save_steps,
    "palette image of the target": save_palette,
    "npy of the target": lambda path, steps: np.save(path, steps[-1].astype(np.int64)),
    "npy with a channel axis": lambda path, steps: np.save(path, steps[:, None]),
    "npz of floats": lambda path, steps: np.savez_compressed(path, labels=steps[..., None].astype(np.float32)),
    "tensor": lambda path, steps: torch.save(torch.tensor(steps), f"{path}.pt"),
}


def save_forecasts(directory, target, write=save_steps, sample="a/138"):
    """Save `target` as the last step of each horizon, after steps that differ from it."""
    (directory / sample).mkdir(parents=True, exist_ok=True)
    for horizon, step_count in STEP_COUNTS.items():
        write(directory / sample / horizon, np.stack([target[::-1]] * (step_count - 1) + [target]))
    return directory


def evaluate(root, predictions, recipe="vspw-seg", **options):
    options = {"task.encoder": UnloadableEncoder(), "task.short_side": 60} | options
    return wm.evaluate(wm.recipe(recipe, data=root, options=options), predictions=predictions)


@pytest.mark.parametrize("form", WRITERS)
def test_true_label_maps_score_100_without_an_encoder(root, mask, tmp_path, form):
    result = evaluate(root, save_forecasts(tmp_path, mask, WRITERS[form]), **{"dataset.train_split": "absent"})
    assert (result["short/miou"].value, result["mid/miou"].value) == (100, 100)
    assert "present/miou" not in result


def test_label_map_iou_matches_the_pixel_counts_and_identifies_the_run(root, mask, tmp_path):
    predicted = np.roll(mask, 3, axis=0)
    result = evaluate(root, save_forecasts(tmp_path, predicted), **{"task.short_side": None})
    ious = [((predicted == v) & (mask == v)).sum() / ((predicted == v) | (mask == v)).sum() for v in np.unique(mask)]
    assert result["mid/miou"].value == pytest.approx(100 * np.mean(ious))
    other_result = evaluate(root, save_forecasts(tmp_path, mask), **{"task.short_side": None})
    assert other_result.provenance["setup"]["predictions"] != result.provenance["setup"]["predictions"]


def test_class_indices_are_rejected_until_declared(root, mask, tmp_path):
    with pytest.raises(wm.UserError, match=r'"task\.label_encoding": \'index\''):
        evaluate(root, save_forecasts(tmp_path, mask - 1))
    assert evaluate(root, tmp_path, **{"task.label_encoding": "index"})["mid/miou"].value == 100


def test_cityscapes_maps_store_label_ids(tmp_path):
    root = layouts.write_cityscapes(tmp_path / "data")
    for path in root.glob("gtFine/val/*/*.png"):
        name = path.name.removesuffix("_gtFine_labelIds.png")
        save_forecasts(tmp_path / "maps", np.asarray(Image.open(path)), sample=f"{name}/{int(name[-6:])}")
    assert evaluate(root, tmp_path / "maps", "cityscapes-seg")["mid/miou"].value == 100


def test_letterboxed_maps_are_unpadded(root, mask, tmp_path, wmeval):
    wmeval(
        "export", "vspw-seg", "--data", root, "--out", tmp_path, "--set=model.size=80,80", "--set=model.fit=letterbox"
    )
    assert json.loads((tmp_path / "manifest.json").read_text())["forecasts"][0]["pad"] == [20, 20, 0, 0]
    save_forecasts(tmp_path / "predictions", np.pad(mask, ((20, 20), (0, 0))))
    assert evaluate(root, tmp_path)["mid/miou"].value == 100


def test_label_maps_saved_as_rgb_are_rejected(root, mask, tmp_path):
    palette = np.random.default_rng(0).integers(0, 256, (6, 3), np.uint8)
    for directory, image in {"colours": palette[mask], "grey": np.dstack([mask] * 3)}.items():
        with pytest.raises(wm.UserError, match="grey or have few colours"):
            evaluate(root, save_forecasts(tmp_path / directory, image))
    assert evaluate(root, tmp_path / "grey", **{"task.prediction_type": "maps"})["mid/miou"].value == 100


def test_greyscale_frames_are_rejected_until_declared(root, frame, tmp_path):
    with pytest.raises(wm.UserError, match=r"expected integers from 1 to 5.*'frames'"):
        evaluate(root, save_forecasts(tmp_path, frame[..., 1]))
    assert "present/miou" in evaluate(
        root, tmp_path, **layouts.SEGMENTATION_OPTIONS, **{"task.prediction_type": "frames"}
    )


def test_all_problems_of_maps_are_reported_together(root, mask, frame, tmp_path):
    layouts.save_image(tmp_path / "a/138/short.png", mask[:, :40])
    layouts.save_image(tmp_path / "a/138/mid.png", frame)
    with pytest.raises(wm.UserError, match=r"(?s)3 problems(?=.*missing 1 of 3).*is 40x40.*mid\.png is not a map"):
        evaluate(root, tmp_path, **{"task.horizons": {"short": 1, "medium": 2, "mid": 3}})


def test_all_problems_of_frames_are_reported_together(root, frame, tmp_path):
    save_steps(tmp_path / "a/138/short", [frame[:, :40]])
    save_steps(tmp_path / "a/138/mid", [frame])
    with pytest.raises(wm.UserError, match=r"(?s)3 problems.*missing 1 of 3.*is 40x40.*has 1 frames, and needs 3"):
        evaluate(root, tmp_path, **{"task.horizons": {"short": 1, "medium": 2, "mid": 3}})


def test_frames_rounded_to_macroblocks_are_resized_back(root, frame, tmp_path):
    stretched = Image.fromarray(frame).resize((80, 48), Image.BICUBIC)
    scores = []
    for name, image in {"stretched": stretched, "restored": stretched.resize((80, 40), Image.BILINEAR)}.items():
        directory = save_forecasts(tmp_path / name, np.asarray(image), sample="origin/19")
        scores.append(dict(evaluate(root / "data/a", directory, "feature-forecast", **{"task.encoder": PatchColour()})))
    assert scores[0] == scores[1]


def test_frames_scaled_twice_are_rejected(root, frame, tmp_path):
    with pytest.raises(wm.UserError, match="scaled twice"):
        evaluate(root, save_forecasts(tmp_path, (frame > 127).astype(np.uint8)))


def test_value_range_option_reads_signed_frames(root, frame, tmp_path):
    save_forecasts(tmp_path, frame / 127.5 - 1, np.save, "origin/19")
    with pytest.raises(wm.UserError, match=r"task\.value_range"):
        evaluate(root / "data/a", tmp_path, "feature-forecast")
    options = {"task.encoder": PatchColour(), "task.value_range": "-1..1"}
    result = evaluate(root / "data/a", tmp_path, "feature-forecast", **options)
    assert result["mid/feature_distance/l1"].value == pytest.approx(0, abs=2e-3)


def test_depth_maps_are_scored_in_metres(tmp_path):
    root = layouts.write_kitti(tmp_path / "data", frame_count=14)
    (root / "test.txt").write_text(f"2011_09_26/{KITTI_DRIVE} 13 l")
    stored = np.asarray(Image.open(next(root.glob(f"val/{KITTI_DRIVE}/**/{13:010}.png"))))[23:, 13:1229]

    def compute_rmse(name, depth, write, **options):
        directory = save_forecasts(tmp_path / name, depth, write, f"{KITTI_DRIVE}/13")
        options |= {"dataset.test_list": "test.txt", "task.short_side": None}
        return evaluate(root, directory, "kitti-depth", **options)["mid/rmse"].value

    assert compute_rmse("png", stored, save_steps) == 0
    assert compute_rmse("metres", stored / 256 - 0.5, np.save) == pytest.approx(0.5, abs=1e-4)
    with pytest.raises(wm.UserError, match=r"times the ground truth.*task\.depth_scale"):
        compute_rmse("millimetres", stored / 0.256, np.save)
    assert compute_rmse("millimetres", stored / 0.256, np.save, **{"task.depth_scale": 1000}) == pytest.approx(
        0, abs=1e-4
    )
    with pytest.raises(wm.UserError, match="contains NaN"):
        compute_rmse("nan", stored * np.nan, np.save)
