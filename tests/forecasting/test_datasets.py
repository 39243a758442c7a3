import shutil

import numpy as np
import pytest
from PIL import Image
lazy from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling
lazy from cityscapesscripts.helpers.labels import trainId2label

import wmeval_sdk as wm
from tests.forecasting import layouts
from wmeval_plugins.forecasting.datasets.kitti import load_eigen_split, read_split
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_sdk.testing import check_dataset


def evaluate(root, recipe="vspw-seg", **options):
    return wm.evaluate(wm.recipe(recipe, data=root, options=layouts.SEGMENTATION_OPTIONS | options), "copy-last")


@pytest.fixture(scope="module")
def clean_root(tmp_path_factory):
    return layouts.write_vspw(tmp_path_factory.mktemp("vspw"))


@pytest.fixture
def root(clean_root, tmp_path):
    return shutil.copytree(clean_root, tmp_path / "vspw")


def test_vspw_irregular_files_score_as_clean_files(clean_root, root):
    (root / "val.txt").write_bytes(b"\xef\xbb\xbf\r\na \r\n\r\n")
    (root / "classes.txt").write_bytes((root / "classes.txt").read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    for ignored_name in ("origin/._00000100.jpg", "origin/.DS_Store", "origin/Thumbs.db", "mask/._00000100.png"):
        (root / "data/a" / ignored_name).write_bytes(b"junk")
    (root / "data/a/origin/00000120.jpg").rename(root / "data/a/origin/00000120.JPG")
    for path in (root / "data/a/mask").glob("0*.png"):
        mask = Image.open(path).convert("P")
        mask.putpalette(list(range(255, -1, -1)) * 3)
        mask.save(path)
    result = evaluate(root)
    assert dict(result) == dict(evaluate(clean_root))
    assert result.coverage == {"listed": 3, "scored": 3, "skipped": {}}


def test_vspw_scores_portrait_and_mixed_sizes_and_counts_short_videos(tmp_path):
    videos = [("wide", 21, (48, 80)), ("tall", 20, (90, 50)), ("short", 19, (48, 80))]
    root = layouts.write_vspw(tmp_path, videos)
    for name in ("origin/00000132.jpg", "mask/00000138.png"):
        Image.open(root / "data/wide" / name).resize((160, 96), Image.NEAREST).save(root / "data/wide" / name)
    result = evaluate(root)
    assert result.coverage["scored"] == 3
    assert result.coverage["notes"] == {"videos too short for a window of 20 frames": 1}
    assert result["present/miou"].value > result["mid/miou"].value > 20


def test_invalid_mask_values_become_void_and_are_counted(root, caplog):
    def evaluate_with_mask_value(value):
        mask = np.array(Image.open(root / "data/a/mask/00000140.png"))
        mask[:12] = value
        layouts.save_image(root / "data/a/mask/00000140.png", mask)
        return evaluate(root)

    result = evaluate_with_mask_value(253)
    assert result.coverage["notes"] == {"label pixels with a stray value, scored as void": 14 * 93}
    assert "stray value" in caplog.text
    assert dict(result) == dict(evaluate_with_mask_value(0)) == dict(evaluate_with_mask_value(255))


def test_window_with_missing_frame_is_skipped_unless_frames_are_counted_by_index(root):
    (root / "data/a/origin/00000102.jpg").unlink()
    assert evaluate(root).coverage == {"listed": 2, "scored": 1, "skipped": {"a frame of the window is missing": 1}}
    coverage = evaluate(root, **{"task.frame_rate": None}).coverage
    assert (coverage["scored"], coverage["notes"]) == (2, {"windows that span a missing frame": 1})


def shift_masks(root, offset):
    for path in root.glob("data/*/mask/*.png"):
        layouts.save_image(path, (np.asarray(Image.open(path)).astype(int) + offset).astype(np.uint8))


def test_zero_based_masks_are_rejected_until_declared(clean_root, root):
    shift_masks(root, -1)
    with pytest.raises(wm.UserError, match=r'the masks contain 0.*"dataset.first_mask_value": 0'):
        evaluate(root)
    assert dict(evaluate(root, **{"dataset.first_mask_value": 0})) == dict(evaluate(clean_root))


def test_training_masks_rule_out_zero_based_values_when_head_is_given(root, tmp_path):
    for path in root.glob("data/a/mask/*.png"):
        mask = np.asarray(Image.open(path))
        layouts.save_image(path, np.where(mask == 5, 0, mask).astype(np.uint8))  # the last class becomes void
    recipe = wm.recipe("vspw-seg", data=root, options=layouts.SEGMENTATION_OPTIONS)
    expected = dict(wm.evaluate(recipe, "copy-last", out=tmp_path / "run"))
    head_option = {"task.head": next((tmp_path / "run").glob("head-*"))}
    assert dict(evaluate(root, **head_option)) == expected
    (root / "train.txt").unlink()
    with pytest.raises(wm.UserError, match="may count from 0"):
        evaluate(root, **head_option)


@pytest.mark.parametrize("first_line", ["background", "__background__", "0 Unlabelled", "Class name"])
def test_class_list_that_starts_with_background_is_rejected_until_declared(clean_root, root, first_line):
    (root / "classes.txt").write_text(f"{first_line}\n{(clean_root / 'classes.txt').read_text()}")
    with pytest.raises(wm.UserError, match=f"starts with '{first_line}'"):
        evaluate(root)
    key = "short/miou/class/road"
    assert evaluate(root, **{"dataset.first_mask_value": 0})[key].value == pytest.approx(
        evaluate(clean_root)[key].value, abs=2
    )


def test_mask_value_without_a_class_name_is_rejected(root):
    shift_masks(root, 1)
    with pytest.raises(wm.UserError, match=r"contains the value 6, .* names only the values 1 to 5"):
        evaluate(root)


def test_custom_videos_without_a_class_list_are_rejected(root):
    (root / "classes.txt").unlink()
    with pytest.raises(wm.UserError, match=r"classes\.txt is missing"):
        evaluate(root)
    for name, split in {"a": "val", "t": "train"}.items():
        (root / "data" / name).rename(root / f"data/12_{name * 11}")
        (root / f"{split}.txt").write_text(f"12_{name * 11}")
    assert evaluate(root).coverage["scored"] == 3


@pytest.mark.parametrize("line", ["a", "./a/", "link"])
def test_scored_video_in_training_list_is_rejected_unless_a_head_is_given(clean_root, root, tmp_path, line):
    (root / "data/link").symlink_to("a")
    (root / "train.txt").write_text(f"t\n{line}")
    with pytest.raises(wm.UserError, match="trained on videos that it is scored on: a"):
        evaluate(root)
    trained = wm.evaluate(
        wm.recipe("vspw-seg", data=clean_root, options=layouts.SEGMENTATION_OPTIONS), "copy-last", out=tmp_path / "run"
    )
    assert dict(evaluate(root, **{"task.head": next((tmp_path / "run").glob("head-*"))})) == dict(trained)


def test_input_problems_are_reported_together_before_the_encoder_loads(root):
    class UnloadableEncoder(PatchColour):
        def load(self, runtime):
            pytest.fail("The encoder was loaded.")

    (root / "train.txt").write_text("t\na")
    (root / "data/a/mask/00000140.png").unlink()
    with pytest.raises(wm.UserError, match=r"(?s)2 problems.*scored on: a.*00000140\.png is missing"):
        evaluate(root, **{"task.encoder": UnloadableEncoder()})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "val.txt").unlink(), r"val\.txt.*data=PATH"),
        (lambda root: (root / "train.txt").unlink(), r"train\.txt.*head=FILE"),
        (lambda root: (root / "val.txt").write_text(""), "nothing to score"),
        (lambda root: (root / "val.txt").write_text("b"), "lists 'b'"),
        (lambda root: (root / "data/a/origin/00000132.jpg").write_bytes(b""), r"00000132\.jpg is not a readable"),
        (lambda root: (root / "data/a/mask/00000140.png").unlink(), r"00000140\.png is missing"),
        (
            lambda root: Image.new("RGB", (80, 48), "red").save(root / "data/a/mask/00000140.png"),
            "(holds|contains|has) colours",
        ),
        (lambda root: Image.new("L", (48, 80)).save(root / "data/a/mask/00000140.png"), "labels are 80x48"),
    ],
)
def test_vspw_invalid_input_error_names_file(root, corrupt, message):
    corrupt(root)
    with pytest.raises(wm.UserError, match=message):
        evaluate(root)


def test_vspw_classes_default_to_official_list(root):
    (root / "classes.txt").unlink()
    assert len(wm.dataset("vspw", root=root).classes()) == 124
    (root / "label_num_dic_final.json").write_text('{"b": "2", "others": "0", "c": "10", "a": "1"}')
    assert wm.dataset("vspw", root=root).classes() == ("a", "b", "c")


def test_cityscapes_scores_match_the_official_scripts(tmp_path):
    official = evalPixelLevelSemanticLabeling
    root, files = layouts.write_cityscapes(tmp_path), {}

    class LabelWriter(wm.Metric):
        needs = ("predicted_labels",)

        def measure(self, batch):
            for sample, labels in zip(batch.samples, batch["predicted_labels"], strict=True):
                path = tmp_path / batch.part / f"{sample.episode.id}.png"
                layouts.save_image(path, np.array([trainId2label[i].id for i in range(19)], np.uint8)[labels.cpu()])
                files.setdefault(batch.part, []).append((str(path), str(sample.episode.mask)))
            return np.zeros(len(batch))

    options = layouts.SEGMENTATION_OPTIONS | {"task.label_grid": "native"}
    result = wm.evaluate(
        wm.recipe("cityscapes-seg", data=root, metrics=["miou", LabelWriter], options=options), "copy-last"
    )
    assert result.coverage["scored"] == 3 and result["short/miou/class/road"].value == 0
    official.args.evalInstLevelScore, official.args.quiet, official.args.JSONOutput = False, True, False
    official.args.exportFile = str(tmp_path / "official.json")
    for part, pairs in files.items():
        expected = official.evaluateImgLists(*map(list, zip(*pairs, strict=True)), official.args)
        assert result[f"{part}/miou"].value == pytest.approx(100 * expected["averageScoreClasses"], abs=1e-9)
        for label in map(trainId2label.get, range(19)):
            iou = expected["classScores"][label.name]
            assert result[f"{part}/miou/class/{label.name}"].value == (
                None if np.isnan(iou) else pytest.approx(100 * iou)
            )
    check_dataset(wm.dataset("cityscapes", root=root))
    with pytest.raises(wm.UserError, match="trained on videos that it is scored on"):
        evaluate(root, "cityscapes-seg", **{"dataset.train_split": "val"})

    (root / "leftImg8bit_sequence").rename(root / "leftImg8bit")
    with pytest.raises(wm.UserError, match=r"leftImg8bit_sequence_trainvaltest\.zip.*stills"):
        evaluate(root, "cityscapes-seg")


def test_eigen_split_has_published_frame_counts():
    test_frames = [frame for frames in load_eigen_split("test").values() for frame in frames]
    assert (len(test_frames), sum(frame >= 13 for frame in test_frames)) == (652, 623)
    assert sum(map(len, load_eigen_split("train").values())) == 23_158
    assert not load_eigen_split("test").keys() & load_eigen_split("train").keys()


def test_read_split_accepts_monodepth2_and_bts_formats(tmp_path):
    drive = "2011_09_26_drive_0002_sync"
    (tmp_path / "monodepth2.txt").write_text(f"2011_09_26/{drive} 69 l\r\n\r\n2011_09_26/{drive} 0000000054 l\r\n")
    (tmp_path / "bts.txt").write_text(
        "\n".join(f"2011_09_26/{drive}/image_02/data/{frame:010}.png None 721.5377" for frame in (69, 54))
    )
    assert (
        read_split(tmp_path / "monodepth2.txt") == read_split(tmp_path / "bts.txt") == {(drive, "image_02"): [54, 69]}
    )


def test_kitti_skips_frames_without_window_and_rejects_partial_download(tmp_path):
    root = layouts.write_kitti(tmp_path)
    result = wm.evaluate(layouts.build_kitti_recipe(root), "copy-last")
    assert result.coverage == {"listed": 4, "scored": 2, "skipped": {"fewer than 13 frames before the target": 2}}
    check_dataset(layouts.build_kitti_recipe(root).dataset)
    (root / "overlap.txt").write_text("2011_09_26/2011_09_26_drive_0001_sync 12 l")
    with pytest.raises(wm.UserError, match="scored on: 2011_09_26_drive_0001_sync"):
        wm.evaluate(layouts.build_kitti_recipe(root, **{"dataset.train_list": "overlap.txt"}), "copy-last")
    with pytest.raises(wm.UserError, match=r"drive_0002_sync.*is missing.*dataset\.test_list"):
        wm.evaluate(wm.recipe("kitti-depth", data=root), "copy-last")
