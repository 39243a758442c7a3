"""Synthetic files in each dataset's official layout."""

from pathlib import Path

import numpy as np
from PIL import Image

import wmeval_sdk as wm
from wmeval_plugins.forecasting.examples import PatchColour
from wmeval_plugins.forecasting.training import Training
from wmeval_sdk.synthetic import CLASSES, Camera, Drive

FAST_OPTIONS = {"task.encoder": PatchColour(), "task.training": Training(steps=60, crops=8, learning_rate=0.3)}
SEGMENTATION_OPTIONS = FAST_OPTIONS | {"task.short_side": 56, "task.crop": 56, "task.stride": 35}
STREET_LABEL_IDS = np.array([23, 7, 22, 11, 26], np.uint8)  # the synthetic classes, as Cityscapes label ids


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, compress_level=1)


def render_view(seed, frame, size):
    return Drive(seed, Camera(size, 0.6 * size[1])).view(frame)


def write_vspw(root, val=(("a", 22, (48, 80)),)):
    for split, videos in {"train": [("t", 6, (48, 80))], "val": val}.items():
        for seed, (name, frame_count, size) in enumerate(videos):
            for frame in range(frame_count):
                view = render_view(seed, frame, size)
                save_image(root / f"data/{name}/origin/{100 + 2 * frame:08}.jpg", view.frame)
                save_image(root / f"data/{name}/mask/{100 + 2 * frame:08}.png", view.labels + 1)
        (root / f"{split}.txt").write_text("".join(f"{name}\n" for name, *_ in videos))
    (root / "classes.txt").write_text("\n".join(CLASSES))
    return root


def write_cityscapes(root, size=(64, 128)):
    # One city numbers frames within a snippet, and one within a long sequence that has two snippets.
    snippets = [("train", "ulm", 0, 19), ("val", "bonn", 3, 19), ("val", "mainz", 1, 552), ("val", "mainz", 1, 600)]
    for seed, (split, city, sequence, labelled_number) in enumerate(snippets):
        for frame in range(20):
            view, name = (
                render_view(seed, frame, size),
                f"{split}/{city}/{city}_{sequence:06}_{labelled_number - 19 + frame:06}",
            )
            save_image(root / f"leftImg8bit_sequence/{name}_leftImg8bit.png", view.frame)
        ids = STREET_LABEL_IDS[view.labels]
        ids[-4:] = 1  # the ego vehicle, which is ignored
        if split == "val":
            ids[ids == 7], ids[:3, :9] = 8, 24  # road is then only predicted, and two classes only labelled
        save_image(root / f"gtFine/{name}_gtFine_labelIds.png", ids)
    return root


def write_kitti(root, frame_count=15):
    drive = "2011_09_26_drive_0001_sync"
    for frame in range(frame_count):
        view = render_view(0, frame, (75, 249))
        upsampling_index = np.s_[np.arange(375)[:, None] // 5, np.arange(1242) // 5]
        save_image(root / f"2011_09_26/{drive}/image_02/data/{frame:010}.png", view.frame[upsampling_index])
        if frame >= 12:
            depth = (np.where(view.depth < 85, view.depth, 0) * 256).astype(np.uint16)[upsampling_index]
            save_image(root / f"val/{drive}/proj_depth/groundtruth/image_02/{frame:010}.png", depth)
    (root / "test.txt").write_text("".join(f"2011_09_26/{drive} {frame} l\n" for frame in (3, 12, 13, 14)))
    training_drive = drive.replace("0001", "0002")
    for path in list(root.glob(f"*/{drive}/**/{12:010}.png")):
        save_image(Path(str(path).replace(drive, training_drive)), np.asarray(Image.open(path)))
    (root / "train.txt").write_text(f"2011_09_26/{training_drive} 12 l\n")
    return root


def build_kitti_recipe(root, **options):
    lists = {"dataset.test_list": "test.txt", "dataset.train_list": "train.txt"}
    return wm.recipe("kitti-depth", data=root, options=FAST_OPTIONS | {"task.training.crops": 2} | lists | options)
